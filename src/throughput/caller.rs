//! A calling thread: setup, warm-up, then its part of each round.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

use super::failure::{self, Failure, Place};
use super::gpu::{self, CallTimer};
use super::latency::Latencies;
use super::round::Round;
use super::{CallingThread, Module, Options};
use crate::clock;
use crate::cuda::Identity;
use crate::error::Result;

/// What is the same for all calling threads.
pub(super) struct Job<'a, M, I> {
    pub(super) module: &'a M,
    pub(super) inputs: &'a [I],
    pub(super) amounts: &'a [f64],
    pub(super) options: &'a Options,
    pub(super) is_profiled: bool,
    pub(super) warm_up: Round,
    pub(super) has_failed: AtomicBool,
}

/// What one thread measured, in all rounds.
pub(super) struct Measured {
    pub(super) host: Latencies,
    pub(super) gpu: Option<(Latencies, &'static Identity)>,
    pub(super) work: f64,
}

struct Caller<'a, M: Module<I>, I> {
    job: &'a Job<'a, M, I>,
    thread: usize,
    state: M::State,
    timer: Option<CallTimer>,
    host: Latencies,
    work: f64,
}

impl<M: Module<I>, I> Job<'_, M, I> {
    /// Answers on `done` after the warm-up and after each round, until the rounds stop coming or it fails.
    pub(super) fn call(
        &self,
        thread: usize,
        rounds: Receiver<Arc<Round>>,
        done: &Sender<Result<()>>,
    ) -> Result<Measured> {
        let mut calling = CallingThread::new(thread);
        let state = failure::catch(|| self.module.setup(&mut calling));
        let state = state.map_err(|failure| failure.at(Place::Setup { thread }))?;
        let mut caller = Caller { job: self, thread, state, timer: None, host: Latencies::new(), work: 0.0 };
        caller.warm_up()?;
        // The receiver outlives every calling thread.
        let _ = done.send(Ok(()));
        for round in rounds {
            caller.take_part(&round)?;
            let _ = done.send(Ok(()));
        }
        let gpu = caller.timer.map(|timer| (timer.latencies, timer.device));
        Ok(Measured { host: caller.host, gpu, work: caller.work })
    }

    /// The input of a call is settled by its number, so drawing needs no memory and no order among threads.
    #[inline]
    fn draw(&self, call: u64) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        fastrand::Rng::with_seed(self.options.seed.wrapping_add(call.wrapping_mul(GOLDEN_RATIO)))
            .usize(..self.inputs.len())
    }
}

impl<M: Module<I>, I> Caller<'_, M, I> {
    fn warm_up(&mut self) -> Result<()> {
        let (job, thread, start) = (self.job, self.thread, Instant::now());
        for call in (0..job.options.warmup_iters).take_while(|_| !job.has_failed.load(Relaxed)) {
            job.warm_up.claim();
            // The thread may have no context until the module has run.
            self.find_stream()?;
            let (input, is_timed) = (job.draw(!call), self.is_due()?);
            self.timed_if(is_timed, |caller| {
                caller.forward(input).map_err(|failure| failure.at(Place::WarmUp { thread, call, input }))
            })?;
        }
        self.find_stream()?;
        // Setup counts as a call, since it too may have left work on the GPU.
        self.finish(&job.warm_up, job.options.warmup_iters + 1, start)
    }

    fn take_part(&mut self, round: &Round) -> Result<()> {
        let (job, thread) = (self.job, self.thread);
        let prepared = self.prepare(round);
        round.line_up();
        prepared?;

        let start = Instant::now();
        let (mut calls, mut last) = (0, start);
        while !job.has_failed.load(Relaxed) {
            let is_timed = self.is_due()?;
            let Some(call) = round.claim() else { break };
            let input = job.draw(call);
            self.timed_if(is_timed, |caller| {
                // One reading of the clock ends a call and starts the next, unless events came between.
                let began = if is_timed { Instant::now() } else { last };
                let span = job.is_profiled.then(|| tracing::info_span!("iteration").entered());
                caller.forward(input).map_err(|failure| failure.at(Place::Timed { thread, call, input }))?;
                drop(span);
                last = Instant::now();
                caller.host.record(clock::nanos(last - began));
                Ok(())
            })?;
            if is_timed {
                last = Instant::now();
            }
            self.work += job.amounts[input];
            calls += 1;
        }
        if calls == 0 { Ok(()) } else { self.finish(round, calls, start) }
    }

    fn prepare(&mut self, round: &Round) -> Result<()> {
        self.find_stream()?;
        let Some(timer) = &mut self.timer else { return Ok(()) };
        timer.prepare(round.calls.div_ceil(self.job.options.threads as u64))?;
        if round.first == 0 {
            timer.latencies = Latencies::new();
        }
        Ok(())
    }

    fn find_stream(&mut self) -> Result<()> {
        if self.timer.is_none() {
            self.timer = CallTimer::new(self.thread as u64)?;
        }
        Ok(())
    }

    #[inline]
    fn is_due(&mut self) -> Result<bool> {
        self.timer.as_mut().map_or(Ok(false), CallTimer::is_due)
    }

    #[inline]
    fn timed_if(&mut self, is_timed: bool, call: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let pair = self.timer.as_mut().filter(|_| is_timed).map(CallTimer::start).transpose()?;
        call(self)?;
        pair.zip(self.timer.as_mut()).map_or(Ok(()), |(pair, timer)| timer.end(pair))
    }

    #[inline]
    fn forward(&mut self, input: usize) -> Result<(), Failure> {
        let (module, input) = (self.job.module, black_box(&self.job.inputs[input]));
        failure::catch(|| module.forward(&mut self.state, input).map(|output| drop(black_box(output))))
    }

    fn finish(&mut self, round: &Round, calls: u64, start: Instant) -> Result<()> {
        // After another thread's failure, the GPU is not worth waiting for.
        if self.job.has_failed.load(Relaxed) {
            return Ok(());
        }
        round.finish(calls, start, gpu::finish_stream(self.timer.as_ref())?)?;
        self.timer.as_mut().map_or(Ok(()), |timer| timer.read_until(0))
    }
}
