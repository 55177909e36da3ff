//! Starts the calling threads, hands them rounds, and sums up what they measured. None outlives the run.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use super::caller::{Job, Measured};
use super::failure::{Failure, Place};
use super::latency::Latencies;
use super::progress::Progress;
use super::round::{Round, Timing};
use super::spans::Spans;
use super::stats::{self, ExecutionStats, Figures};
use super::{Module, Options, gpu};
use crate::clock;
use crate::cuda::{Context, Stream};
use crate::error::{Error, Result};

const MAX_ROUNDS: usize = 1000;
/// With fewer, the least and the greatest do not hold the true median 99 times in 100.
const STEADY_ROUNDS: usize = 8;
/// That of a main thread, where the module was probably tried first.
const STACK_BYTES: usize = 8 << 20;

struct Callers<'scope> {
    threads: Vec<ScopedJoinHandle<'scope, Option<Measured>>>,
    rounds: Vec<Sender<Arc<Round>>>,
    answers: Receiver<Result<()>>,
}

pub(super) fn run<M: Module<I>, I: Sync>(
    module: &M,
    inputs: &[I],
    amounts: &[f64],
    options: &Options,
) -> Result<ExecutionStats> {
    let mut spans = Spans::new(options)?;
    let warm_up = Round::new(0, (options.warmup_iters + 1) * options.threads as u64, options.threads);
    let is_profiled = spans.is_profiled();
    let job = Job { module, inputs, amounts, options, is_profiled, warm_up, has_failed: false.into() };

    let mut figures = thread::scope(|scope| {
        let (done, answers) = mpsc::channel();
        let mut callers = Callers { threads: Vec::new(), rounds: Vec::new(), answers };
        let context = gpu::current_context();
        let started =
            (0..options.threads).try_for_each(|_| callers.add(scope, &job, context, &spans, done.clone()));
        drop(done);
        let timings = started.and_then(|()| callers.run_rounds(&job.warm_up, options, &mut spans));
        job.has_failed.store(timings.is_err(), Relaxed);
        let measured = callers.join();
        Ok::<_, Error>(sum_up(options, &timings?, &measured?))
    })?;
    if is_profiled {
        figures.notes.push("Spans were recorded, and the times include what that cost.".into());
    }
    Ok(ExecutionStats { figures, profile: spans.finish()? })
}

impl<'scope> Callers<'scope> {
    fn add<M: Module<I>, I: Sync>(
        &mut self,
        scope: &'scope Scope<'scope, '_>,
        job: &'scope Job<M, I>,
        context: Option<Context>,
        spans: &Spans,
        done: Sender<Result<()>>,
    ) -> Result<()> {
        let (index, (sender, rounds)) = (self.threads.len(), mpsc::channel());
        let (stream, dispatch) = (Stream::bound(), spans.dispatch());
        let body = move || {
            // If that fails, the module's own calls will say so.
            if let Some(context) = context {
                context.adopt().ok();
            }
            let _bound = stream.as_ref().map(Stream::bind);
            let _subscriber = dispatch.as_ref().map(tracing::dispatcher::set_default);
            // Calls catch their own panics. This is for one in the state's destructor.
            let ended = catch_unwind(AssertUnwindSafe(|| job.call(index, rounds, &done)));
            let ended =
                ended.unwrap_or_else(|panic| Err(Failure::panic(panic).at(Place::Ending { thread: index })));
            match ended {
                Ok(measured) => Some(measured),
                Err(error) => {
                    // The receiver outlives every calling thread.
                    done.send(Err(error)).ok();
                    job.has_failed.store(true, Relaxed);
                    None
                }
            }
        };
        let builder = thread::Builder::new().name(format!("benchmark-{index}")).stack_size(STACK_BYTES);
        let thread = builder.spawn_scoped(scope, body);
        self.threads
            .push(thread.map_err(|error| Error::io(format_args!("cannot start thread {index}"), error))?);
        self.rounds.push(sender);
        Ok(())
    }

    fn run_rounds(&self, warm_up: &Round, options: &Options, spans: &mut Spans) -> Result<Vec<Timing>> {
        let mut progress = Progress::default();
        self.wait(warm_up, &mut progress, "Warming up")?;
        spans.start();

        let (start, mut timings, mut label) = (Instant::now(), Vec::new(), "Timing".to_owned());
        loop {
            let first = timings.len() as u64 * options.iters;
            let round = Arc::new(Round::new(first, options.iters, options.threads));
            // Every thread has answered, so each is waiting for this.
            for thread in &self.rounds {
                thread.send(Arc::clone(&round)).ok();
            }
            self.wait(&round, &mut progress, &label)?;
            timings.extend(round.timing());

            let Some(goal) = options.steady else { return Ok(timings) };
            let rounds_ns = rounds_ns(&timings);
            if is_steady(&rounds_ns, goal.percent)
                || start.elapsed() >= goal.time_limit
                || timings.len() >= MAX_ROUNDS
            {
                return Ok(timings);
            }
            label = format!("Round {}", timings.len() + 1);
            label.extend(stats::noise_percent(&rounds_ns).map(|noise| format!(", noise {noise:.1}%")));
        }
    }

    /// Until every thread has answered, or one has failed.
    fn wait(&self, round: &Round, progress: &mut Progress, label: &str) -> Result<()> {
        let mut left = self.threads.len();
        while left > 0 {
            match self.answers.recv_timeout(Progress::INTERVAL) {
                Ok(answer) => left -= answer.map(|()| 1)?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    unreachable!("a thread that ends early sends its error")
                }
            }
            progress.show(label, round.claimed(), round.calls);
        }
        Ok(())
    }

    /// Unlike the end of the scope, joining also waits for thread-local destructors.
    fn join(self) -> Result<Vec<Measured>> {
        drop(self.rounds);
        let measured = self.threads.into_iter().filter_map(|thread| thread.join().ok().flatten()).collect();
        self.answers.try_iter().collect::<Result<()>>().map(|()| measured)
    }
}

/// A round is never shorter than the clock's step, so that rates are finite.
fn rounds_ns(timings: &[Timing]) -> Vec<u64> {
    timings.iter().map(|timing| clock::nanos(timing.wall).max(1)).collect()
}

fn is_steady(rounds_ns: &[u64], percent: f64) -> bool {
    rounds_ns.len() >= STEADY_ROUNDS && stats::noise_percent(rounds_ns).is_some_and(|noise| noise <= percent)
}

fn sum_up(options: &Options, timings: &[Timing], measured: &[Measured]) -> Figures {
    let mut figures = Figures::of_rounds(rounds_ns(timings), options.iters, options.threads);
    let (mut host, mut gpu) = (Latencies::new(), Latencies::new());
    for thread in measured {
        host.add(&thread.host);
        if let Some((latencies, device)) = &thread.gpu {
            gpu.add(latencies);
            figures.devices.insert(device.name.clone());
        }
    }
    (figures.host_latency, figures.gpu_latency, figures.seed) =
        (host.summary(), gpu.summary(), Some(options.seed));
    let calls = timings.len() as f64 * options.iters as f64;
    figures.work_per_iter = measured.iter().map(|thread| thread.work).sum::<f64>() / calls;
    figures.is_steady = options.steady.is_some_and(|goal| is_steady(&figures.rounds_ns, goal.percent));

    if let Some(goal) = options.steady.filter(|_| !figures.is_steady) {
        let advice = "allow more time, or more iterations in a round";
        figures.notes.push(format!("Not steady within {}%: {advice}.", goal.percent));
    }
    if figures.gpu_latency.is_some() && timings.iter().all(ran_elsewhere) {
        figures.gpu_latency = None;
        figures
            .notes
            .push("No GPU latency: most of the work ran on another stream than the bound one.".into());
    } else if figures.devices.is_empty() && timings.iter().any(|timing| timing.waited_for_gpu) {
        figures.notes.push("The clock waited for the GPU. For GPU latency, bind the module's stream.".into());
    }
    figures
}

/// Events on a stream that the module does not use read next to nothing.
fn ran_elsewhere(timing: &Timing) -> bool {
    timing.other_streams > (timing.wall / 2).max(Duration::from_micros(200))
}
