//! A calling thread's GPU latencies, and the wait for the GPU that ends a phase.

use std::collections::VecDeque;

use super::latency::Latencies;
use crate::cuda::{Context, ContextId, Device, Event, Identity, Relaxed, Stream};
use crate::error::Result;

/// A pair of events costs its stream about 4 us. One for this much GPU time keeps that to 1%.
const NS_PER_PAIR: u64 = 400_000;
const MAX_STRIDE: u64 = 256;
const MAX_IN_FLIGHT: u64 = 64;

/// Puts a pair of events around some of a thread's calls.
pub(super) struct CallTimer {
    stream: Stream,
    pub(super) device: &'static Identity,
    pub(super) latencies: Latencies,
    free: Vec<Pair>,
    in_flight: VecDeque<Pair>,
    window: usize,
    /// On average, one call in this many is timed.
    stride: u64,
    to_skip: u64,
    random: fastrand::Rng,
}

pub(super) struct Pair([Event; 2]);

impl CallTimer {
    /// For the stream that this thread has bound. `None` without one, a driver or a context.
    pub(super) fn new(seed: u64) -> Result<Option<Self>> {
        let Some(stream) = Stream::bound() else { return Ok(None) };
        let location = match stream.context_id().and_then(|context| stream.locate(context)) {
            Err(error) if error.is_no_driver() || error.is_no_context() => return Ok(None),
            location => location?,
        };
        Ok(Some(Self {
            stream: stream.pinned_to(&location),
            device: location.device,
            latencies: Latencies::new(),
            free: Vec::new(),
            in_flight: VecDeque::new(),
            window: MAX_IN_FLIGHT as usize,
            stride: 1,
            to_skip: 0,
            random: fastrand::Rng::with_seed(seed),
        }))
    }

    /// Gets ready for a round of which this thread's even share is `share` calls, going by the times so far.
    pub(super) fn prepare(&mut self, share: u64) -> Result<()> {
        if let Some(seen) = self.latencies.summary() {
            self.stride = NS_PER_PAIR.div_ceil(seen.p50().as_nanos().max(1) as u64).min(MAX_STRIDE);
        }
        // Launching is quick, so a thread that could queue without limit would take the other streams' calls too.
        self.window = (share / 2 / self.stride).clamp(share.min(2), MAX_IN_FLIGHT) as usize;
        // The first call meets an idle stream, so it must be no likelier to be timed than another.
        self.to_skip = self.random.u64(..self.stride.min(share));
        while self.free.len() < self.window {
            let pair = Pair::new();
            for event in &pair.0 {
                event.create_for(&self.stream)?;
            }
            self.free.push(pair);
        }
        Ok(())
    }

    /// Whether the next call is one to time. If so, this has waited until the window has room for it.
    #[inline]
    pub(super) fn is_due(&mut self) -> Result<bool> {
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return Ok(false);
        }
        // Uneven gaps cannot fall into step with a module that is slow on every nth call.
        self.to_skip = self.random.u64(..2 * self.stride - 1);
        self.read_until(self.window - 1)?;
        Ok(true)
    }

    pub(super) fn start(&mut self) -> Result<Pair> {
        let pair = self.free.pop().unwrap_or_else(Pair::new);
        pair.0[0].record_on(&self.stream)?;
        Ok(pair)
    }

    pub(super) fn end(&mut self, pair: Pair) -> Result<()> {
        pair.0[1].record_on(&self.stream)?;
        self.in_flight.push_back(pair);
        Ok(())
    }

    /// Waits for the oldest pairs and takes their times, until no more than `left` are in flight.
    pub(super) fn read_until(&mut self, left: usize) -> Result<()> {
        let _relaxed = Relaxed::enter();
        for pair in self.in_flight.drain(..self.in_flight.len().saturating_sub(left)) {
            let Pair([start, end]) = &pair;
            end.synchronize()?;
            self.latencies.record((f64::from(start.elapsed_time(end)?) * 1e6).round() as u64);
            self.free.push(pair);
        }
        Ok(())
    }
}

impl Pair {
    fn new() -> Self {
        Self([(); 2].map(|()| Event::options().timing(true).build()))
    }
}

/// This thread's context. One that the program has destroyed stays current, and no call may be made with it.
pub(super) fn current_context() -> Option<Context> {
    let is_destroyed = |context| ContextId::of(context).is_err_and(|error| error.is_teardown());
    Context::current().ok().filter(|&context| !is_destroyed(context))
}

/// Waits for this thread's own stream, and gives the contexts in which it may have left other work.
pub(super) fn finish_stream(timer: Option<&CallTimer>) -> Result<[Option<Context>; 2]> {
    let _relaxed = timer.map(|_| Relaxed::enter());
    timer.map(|timer| timer.stream.synchronize()).transpose()?;
    Ok([current_context(), timer.and_then(|timer| timer.stream.context().ok())])
}

/// Waits for all work in `contexts`. If there are any, the module may have used other devices too.
pub(super) fn finish_all(contexts: &[Context]) -> Result<()> {
    for context in contexts {
        // The module may have destroyed it since, and then it has no work.
        context.synchronize().or_else(|error| if error.is_teardown() { Ok(()) } else { Err(error) })?;
    }
    if contexts.is_empty() { Ok(()) } else { Device::synchronize_all() }
}
