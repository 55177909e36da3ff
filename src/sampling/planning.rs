//! Turns the allowance into chances, so that samples go where the time is.

use super::allowance::Allowance;
use super::estimator::Estimator;
use super::history::{PathHistory, Slot};
use super::plan::{Key, OUTSIDE, Plan};

/// The rates at which slots and entries come are those of about this much of the latest activity.
const RATE_MEMORY_NS: f64 = 3e9;
/// A path is remembered to have had spikes for about this long.
const SPIKE_MEMORY_NS: f64 = 120e9;
/// The part of the events that is for whole entries, which histograms need.
const FOR_ENTRIES: f64 = 0.2;
/// The part of the samples that is spread evenly over paths, so that a small one that grows is noticed.
const SPREAD_EVENLY: f64 = 0.1;

/// A host that is this far ahead of the GPU is going to wait for it, so its own time does not slow the program.
const FAR_AHEAD_NS: u64 = 500_000;

/// What the launching threads have done since the last plan.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spending {
    pub(crate) now: u64,
    pub(crate) elapsed_ns: f64,
    /// The cost of all but events, and how many events the ends of steps cost as much as.
    pub(crate) other_ns: f64,
    pub(crate) step_events: f64,
    /// What one event costs.
    pub(crate) event_ns: f64,
    /// Whether an event was refused for lack of room in a stream's queue.
    pub(crate) was_crowded: bool,
}

#[derive(Debug)]
pub(crate) struct PlanMaker {
    /// These four fade together. The program is active while some stream is in a span.
    elapsed_ns: f64,
    span_ns: f64,
    other_ns: f64,
    step_events: f64,
    /// By path: the number of its span's name, and its recent calls.
    calls: Vec<(u32, f64)>,
    /// The share of recent events that the host recorded far ahead of the GPU.
    far_ahead: f64,
    /// The part of the allowance that fits in the streams' queues.
    room: f64,
}

impl Default for PlanMaker {
    fn default() -> Self {
        Self {
            elapsed_ns: 0.0,
            span_ns: 0.0,
            other_ns: 0.0,
            step_events: 0.0,
            calls: Vec::new(),
            far_ahead: 0.0,
            room: 1.0,
        }
    }
}

/// How much a sample of the slot is worth: its usual length, and more if that varies or has had spikes.
fn size(slot: &Slot, path: &PathHistory) -> f64 {
    let (ns, variance) = slot.expectation(&path.figures);
    (0.25 * ns * ns + variance).sqrt() + 2.0 * f64::from(slot.excess_ns / slot.uses.max(1.0))
}

/// How many segments the path has had lately.
fn uses(path: &PathHistory) -> f64 {
    path.all_slots().map(|slot| f64::from(slot.uses)).sum()
}

/// Times every segment and entry of the paths that have run.
fn timing_all(paths: &[PathHistory]) -> Plan {
    let mut plan = Plan::default();
    for (key, _) in paths.iter().enumerate().filter(|(_, path)| uses(path) > 0.0) {
        plan.add(key as Key, std::iter::empty(), 1.0, 1.0);
    }
    plan
}

impl PlanMaker {
    /// `name` is the same for all paths that share a histogram.
    pub(crate) fn count_calls(&mut self, key: Key, name: u32, calls: u64) {
        if key as usize >= self.calls.len() {
            self.calls.resize(key as usize + 1, (0, 0.0));
        }
        self.calls[key as usize] = (name, self.calls[key as usize].1 + calls as f64);
    }

    /// Call for each event, with the time from its record until the GPU reached it.
    pub(crate) fn note_lag(&mut self, lag_ns: u64) {
        // The least share keeps the arithmetic clear of subnormal numbers, which are slow.
        self.far_ahead += (f64::from(lag_ns > FAR_AHEAD_NS).max(1e-9) - self.far_ahead) / 1024.0;
    }

    /// Divides the allowance anew, and gives the chances that spend it.
    pub(crate) fn make(
        &mut self,
        estimator: &mut Estimator,
        spending: Spending,
        allowance: &Allowance,
    ) -> Plan {
        let span_ns = std::mem::take(&mut estimator.span_ns);
        self.elapsed_ns += spending.elapsed_ns;
        self.span_ns += span_ns;
        self.other_ns += spending.other_ns;
        self.step_events += spending.step_events;
        self.room = (self.room * if spending.was_crowded { 0.85 } else { 1.03 }).clamp(0.1, 1.0);
        // A program that works in bursts may not spend the allowance of its pauses on its steps.
        let active_ns = self.elapsed_ns.min(self.span_ns.max(self.other_ns)).max(1.0);
        allowance.divide((1.0 - self.far_ahead) * self.other_ns / active_ns, self.room);

        let events = allowance.share() * active_ns / spending.event_ns.max(1.0);
        let for_entries = FOR_ENTRIES * events;
        let for_segments = (events - for_entries - self.step_events).max(0.25 * events);
        // A sample and an entry each take two events.
        let part = allowance.restraint(spending.now) / 2.0;
        let paths = &estimator.history.paths;
        // Neighbours share their events, so timing everything takes only one event for each segment.
        let can_time_all = paths.iter().map(uses).sum::<f64>() <= 2.0 * part * events;
        let plan = if can_time_all {
            timing_all(paths)
        } else {
            self.chances(paths, part * for_segments, part * for_entries)
        };
        self.fade(&mut estimator.history.paths, spending.elapsed_ns.min(span_ns));
        plan
    }

    /// The chances that would have given this many samples and whole entries lately.
    fn chances(&self, paths: &[PathHistory], samples: f64, entries: f64) -> Plan {
        let active_paths = paths.iter().filter(|path| uses(path) > 0.1).count().max(1) as f64;
        let mut sizes = Vec::new();
        for (key, path) in paths.iter().enumerate() {
            // Time outside spans is not reported, and usually has an event at each end already.
            let worth = if key == OUTSIDE as usize { 0.3 } else { 1.0 };
            sizes.extend(path.all_slots().map(|slot| (worth * size(slot, path), f64::from(slot.uses))));
        }
        let chance_per_ns = level((1.0 - SPREAD_EVENLY) * samples, &sizes);

        let mut names: Vec<(f64, f64)> = Vec::new();
        for &(name, calls) in &self.calls {
            names.resize(names.len().max(name as usize + 1), (0.0, 0.0));
            let all = names[name as usize].1 + calls;
            names[name as usize] = (1.0 / all.max(1e-9), all);
        }
        let entries_a_name = level(entries, &names);

        let (mut plan, mut sizes) = (Plan::default(), sizes.into_iter());
        for (key, path) in paths.iter().enumerate() {
            let even = SPREAD_EVENLY * samples / active_paths / uses(path).max(1e-9);
            let chance = |(size, _): (f64, f64)| match size * chance_per_ns + even {
                chance if chance > 0.6 => 1.0,
                chance => chance,
            };
            let mut chances: Vec<f64> = sizes.by_ref().take(path.slots.len() + 1).map(chance).collect();
            let later = chances.pop().unwrap_or(0.0);
            let entry = self.calls.get(key).map_or(0.0, |&(name, _)| names[name as usize].0 * entries_a_name);
            if uses(path) > 0.0 {
                plan.add(key as Key, chances.into_iter(), later, entry);
            }
        }
        plan
    }

    fn fade(&mut self, paths: &mut [PathHistory], active_ns: f64) {
        let kept = (-active_ns / RATE_MEMORY_NS).exp();
        let spikes_kept = (-active_ns / SPIKE_MEMORY_NS).exp();
        for sum in [&mut self.elapsed_ns, &mut self.span_ns, &mut self.other_ns, &mut self.step_events] {
            *sum *= kept;
        }
        self.calls.iter_mut().for_each(|(_, calls)| *calls *= kept);
        for path in paths {
            path.spike_ns *= spikes_kept;
            path.usual_ns *= spikes_kept;
            for slot in path.slots.iter_mut().chain([&mut path.later]) {
                slot.uses *= kept as f32;
                slot.excess_ns *= kept as f32;
            }
        }
    }
}

/// The factor for which chances of `factor * size`, each at most 1, pick `wanted` items. `items` has sizes and counts.
fn level(wanted: f64, items: &[(f64, f64)]) -> f64 {
    let mut factor = 0.0;
    // Each round gives what the certain items could not use to the others.
    for _ in 0..8 {
        let (mut certain, mut others) = (0.0, 0.0);
        for &(size, count) in items {
            if factor * size >= 1.0 {
                certain += count;
            } else {
                others += size * count;
            }
        }
        if others <= 0.0 {
            break;
        }
        factor = ((wanted - certain) / others).max(factor);
    }
    factor
}
