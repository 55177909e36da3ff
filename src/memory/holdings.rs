//! Who holds the bytes in use now, and how fast that grows.
//!
//! A server's cache is allocated in steps and freed between them, so what the steps have kept rises for ever. To say what
//! they hold now, the bytes are kept as a stack, and a free takes the newest.

use foldhash::HashMap;

use crate::clock::SECOND;
use crate::shared::PathId;

/// Beyond this, the layers of each holder are joined.
const MAX_LAYERS: usize = 256;
/// Growth is measured over one to two of these.
const TREND_NS: u64 = 30 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Holder {
    Step(PathId),
    /// Only a report has this holder: see [`Holdings::set_apart_running`].
    RunningStep(PathId),
    Outside,
    SeveralThreads,
    Unread,
}

/// What a holder had at the end of a step.
#[derive(Clone, Copy)]
struct Checkpoint {
    at_ns: u64,
    bytes: u64,
}

#[derive(Clone, Copy, Default)]
struct Holding {
    bytes: u64,
    /// The start of the trend, the start of the next one, and the latest.
    checkpoints: Option<[Checkpoint; 3]>,
    /// The bytes at the start of the holder's latest step, unless that is its first.
    before_step: Option<u64>,
}

#[derive(Clone, Default)]
pub(super) struct Holdings {
    /// Oldest first.
    layers: Vec<(Holder, u64)>,
    by_holder: HashMap<Holder, Holding>,
}

impl Holdings {
    pub(super) fn add(&mut self, holder: Holder, growth: i64) {
        let bytes = growth.unsigned_abs();
        if growth <= 0 {
            return self.free(bytes);
        }
        self.by_holder.entry(holder).or_default().bytes += bytes;
        match self.layers.last_mut() {
            Some((last, held)) if *last == holder => *held += bytes,
            _ => self.layers.push((holder, bytes)),
        }
        if self.layers.len() > MAX_LAYERS + self.by_holder.len() {
            let mut unplaced = self.by_holder.clone();
            self.layers
                .retain_mut(|(holder, held)| unplaced.remove(holder).map(|all| *held = all.bytes).is_some());
        }
    }

    /// Adds what steps that were not read have kept. It is known to be no temporary, so it counts towards the trend.
    pub(super) fn add_kept(&mut self, step: PathId, growth: i64) {
        self.add(Holder::Step(step), growth);
        if let Some([.., latest]) =
            self.by_holder.get_mut(&Holder::Step(step)).and_then(|it| it.checkpoints.as_mut())
        {
            latest.bytes = latest.bytes.saturating_add_signed(growth);
        }
    }

    fn free(&mut self, mut bytes: u64) {
        while bytes > 0
            && let Some((holder, held)) = self.layers.last_mut()
        {
            let taken = bytes.min(*held);
            self.by_holder.entry(*holder).or_default().bytes -= taken;
            (bytes, *held) = (bytes - taken, *held - taken);
            if *held == 0 {
                self.layers.pop();
            }
        }
    }

    pub(super) fn begin_step(&mut self, step: PathId) {
        if let Some(holding) = self.by_holder.get_mut(&Holder::Step(step)) {
            holding.before_step = holding.checkpoints.map(|_| holding.bytes);
        }
    }

    /// Takes what an open step has allocated so far out of what its path holds. That is mostly temporaries, which would
    /// make a cache look larger than it is. Call this only on a copy, since nothing can be booked afterwards.
    pub(super) fn set_apart_running(&mut self, step: PathId) {
        let Some(holding) = self.by_holder.get_mut(&Holder::Step(step)) else { return };
        let bytes = holding.before_step.map_or(0, |before| holding.bytes.saturating_sub(before));
        holding.bytes -= bytes;
        self.by_holder.entry(Holder::RunningStep(step)).or_default().bytes += bytes;
    }

    /// Trends are taken at the ends of steps, where no temporary is in the way.
    pub(super) fn end_step(&mut self, step: PathId, now: u64) {
        for holder in [Holder::Step(step), Holder::Outside, Holder::SeveralThreads, Holder::Unread] {
            let Some(holding) = self.by_holder.get_mut(&holder) else { continue };
            let latest = Checkpoint { at_ns: now, bytes: holding.bytes };
            let [start, next, _] = holding.checkpoints.unwrap_or([latest; 3]);
            let is_old = now.saturating_sub(next.at_ns) >= TREND_NS;
            holding.checkpoints = Some(if is_old { [next, latest, latest] } else { [start, next, latest] });
        }
    }

    /// Each holder that has any bytes, with those and their growth per second.
    pub(super) fn each(&self, now: u64) -> impl Iterator<Item = (Holder, u64, f64)> {
        let held = self.by_holder.iter().filter(|(_, holding)| holding.bytes > 0);
        held.map(move |(&holder, holding)| (holder, holding.bytes, holding.growth_per_second(now)))
    }
}

impl Holding {
    fn growth_per_second(&self, now: u64) -> f64 {
        match self.checkpoints {
            Some([start, _, latest]) if now > start.at_ns && now.saturating_sub(latest.at_ns) < TREND_NS => {
                let growth = latest.bytes.min(self.bytes) as f64 - start.bytes as f64;
                growth * SECOND as f64 / (now - start.at_ns) as f64
            }
            _ => 0.0,
        }
    }
}
