//! What the samples so far say of each call path: how long its segments take, and how much that varies.

use super::plan::Key;
use super::stretch::SlotRange;

/// A path's later segments in a step share one mean, and so do all new ones once the layer has this many slots in all.
const SLOTS_A_PATH: usize = 512;
const SLOTS_IN_ALL: usize = 256 * 1024;
/// About how many of the latest samples make up a slot's mean, a path's figures, and a path's drift.
const SLOT_MEMORY: f32 = 32.0;
const PATH_MEMORY: f32 = 256.0;
const DRIFT_MEMORY: f64 = 16.0;
/// No segment is known more exactly than this, since events cost a little more or less each time.
const TIMER_NOISE_NS: f64 = 300.0;
/// A sample that is this many times its slot's mean is a spike. It counts only up to there in the mean.
const SPIKE: f64 = 10.0;

/// The length that a segment's differences are shares of. The timer's noise must not be a large share of a short one.
pub(super) fn scale_ns(mean_ns: f64) -> f64 {
    mean_ns.max(0.0) + 10.0 * TIMER_NOISE_NS
}

/// The share by which a sample differs from what was expected, leaving out what makes it a spike.
pub(super) fn miss(ns: f64, expected_ns: f64) -> f64 {
    ((ns - expected_ns) / scale_ns(expected_ns)).min(SPIKE)
}

/// A path's nth segment in a step.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slot {
    samples: f32,
    mean_ns: f32,
    variance: f32,
    /// How many segments the slot has had lately, timed or not.
    pub(super) uses: f32,
    /// The time lately that was seen in a spike in this slot, or that may have been one. It draws samples to the slot.
    pub(super) excess_ns: f32,
}

/// What is expected of some segments before the step's own samples are looked at.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Prediction {
    pub(super) ns: f64,
    /// The sum of the segments' variances, and the sum of their standard deviations.
    pub(super) variance: f64,
    pub(super) deviation: f64,
}

impl Prediction {
    pub(super) fn scaled(self, scale: f64) -> Self {
        Self {
            ns: scale * self.ns,
            variance: scale * scale * self.variance,
            deviation: scale * self.deviation,
        }
    }
}

/// The figures that all slots of a path share.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PathFigures {
    samples: f64,
    /// How many slots have had a sample, and the sums of their means and of the squares of those. A slot that has had
    /// no sample is taken to be like one of them, drawn at random.
    known_slots: f64,
    sum_of_means: f64,
    sum_of_squares: f64,
    /// The mean square of the samples' [`miss`].
    pub(super) square_miss: f64,
    /// The mean miss of the last few samples. It follows a change long before each slot has had samples of it.
    drift: f64,
}

#[derive(Debug, Default)]
pub(super) struct PathHistory {
    pub(super) slots: Vec<Slot>,
    pub(super) later: Slot,
    pub(super) figures: PathFigures,
    /// The part of the square miss that the samples of one step have in common, and how many steps that is known from.
    common_miss: f64,
    steps: f64,
    /// The time that samples have found in spikes, and the path's usual time over the same minutes.
    pub(super) spike_ns: f64,
    pub(super) usual_ns: f64,
}

#[derive(Debug, Default)]
pub(super) struct History {
    pub(super) paths: Vec<PathHistory>,
    slots: usize,
}

impl History {
    pub(super) fn path(&mut self, key: Key) -> &mut PathHistory {
        if key as usize >= self.paths.len() {
            self.paths.resize_with(key as usize + 1, PathHistory::default);
        }
        &mut self.paths[key as usize]
    }

    /// Notes that these segments have run, and says what they are expected to have taken.
    pub(super) fn use_slots(&mut self, key: Key, range: SlotRange) -> Option<Prediction> {
        let room = SLOTS_IN_ALL - self.slots;
        let path = self.path(key);
        let known = path.slots.len();
        let end = range.first().map_or(0, |first| first as usize + range.count as usize);
        let added = end.min(SLOTS_A_PATH).saturating_sub(known).min(room);
        path.slots.resize(known + added, Slot::default());
        let prediction = path.predict(range);
        path.usual_ns += prediction.map_or(0.0, |prediction| prediction.ns);
        path.for_each_slot(range, |slot, count| slot.uses += count);
        self.slots += added;
        prediction
    }
}

impl PathHistory {
    pub(super) fn all_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().chain([&self.later])
    }

    /// Calls back with each slot of the range and the number of its segments there.
    pub(super) fn for_each_slot(&mut self, range: SlotRange, mut visit: impl FnMut(&mut Slot, f32)) {
        let Some(first) = range.first() else {
            // The segments of several steps are taken to be spread over the slots as those of single steps have been.
            let uses: f32 = self.all_slots().map(|slot| slot.uses).sum();
            if uses == 0.0 {
                return visit(&mut self.later, range.count as f32);
            }
            for slot in self.slots.iter_mut().chain([&mut self.later]) {
                visit(slot, range.count as f32 * slot.uses / uses);
            }
            return;
        };
        let own = self.slots.iter_mut().skip(first as usize).take(range.count as usize);
        let later = range.count as usize - own.len();
        own.for_each(|slot| visit(slot, 1.0));
        if later > 0 {
            visit(&mut self.later, later as f32);
        }
    }

    /// `None` if the path has never had a sample.
    pub(super) fn predict(&mut self, range: SlotRange) -> Option<Prediction> {
        let (figures, mut sum) = (self.figures, Prediction::default());
        if figures.samples == 0.0 {
            return None;
        }
        self.for_each_slot(range, |slot, count| {
            let (ns, variance) = slot.expectation(&figures);
            sum.ns += f64::from(count) * ns * (1.0 + figures.drift);
            sum.variance += f64::from(count) * variance;
            sum.deviation += f64::from(count) * variance.sqrt();
        });
        Some(sum)
    }

    /// How much of a sample's miss the path's other segments in the same step share, from 0 to 1.
    pub(super) fn correlation(&self) -> f64 {
        // Until some steps have had two samples, they are taken to share half.
        let seen = (self.common_miss / self.figures.square_miss.max(1e-9)).clamp(0.0, 1.0);
        ((seen * self.steps + 0.5 * 4.0) / (self.steps + 4.0)).clamp(0.02, 0.99)
    }

    /// Learns from the mean product of the misses of two samples in one step.
    pub(super) fn learn_pair(&mut self, product: f64) {
        self.steps = (self.steps + 1.0).min(PATH_MEMORY.into());
        self.common_miss += (product - self.common_miss) / self.steps;
    }

    /// The mean of a slot's own samples, if it has had any.
    pub(super) fn mean_ns(&self, slot: Option<u32>) -> Option<f64> {
        let slot = slot.and_then(|slot| self.slots.get(slot as usize)).unwrap_or(&self.later);
        (slot.samples > 0.0).then_some(f64::from(slot.mean_ns).max(0.0))
    }

    pub(super) fn learn(&mut self, slot: Option<u32>, ns: f64) {
        let own = slot.and_then(|slot| self.slots.get_mut(slot as usize));
        let (slot, memory) = own.map_or((&mut self.later, PATH_MEMORY), |slot| (slot, SLOT_MEMORY));
        self.figures.count_slot(slot, -1.0);
        // A program's first steps can be far slower than all later ones, and are then forgotten.
        if slot.samples <= 3.0 && f64::from(slot.mean_ns) > SPIKE * scale_ns(ns) {
            *slot = Slot { uses: slot.uses, ..Slot::default() };
        }
        let (figures, mean_ns, mut usual_ns) = (&mut self.figures, f64::from(slot.mean_ns), ns);
        if slot.samples > 0.0 {
            let miss = miss(ns, mean_ns);
            usual_ns = mean_ns + miss * scale_ns(mean_ns);
            figures.square_miss += (miss * miss - figures.square_miss) / figures.samples;
            figures.drift += (miss.clamp(-1.0, 3.0) - figures.drift) / DRIFT_MEMORY;
        }
        slot.learn(usual_ns, memory);
        figures.samples = (figures.samples + 1.0).min(PATH_MEMORY.into());
        figures.count_slot(slot, 1.0);
        slot.excess_ns += (ns - usual_ns) as f32;
        self.spike_ns += ns - usual_ns;
    }
}

impl PathFigures {
    /// Adds a slot to the sums or, with a sign of -1, takes it out.
    fn count_slot(&mut self, slot: &Slot, sign: f64) {
        if slot.samples > 0.0 {
            let mean_ns = f64::from(slot.mean_ns);
            self.known_slots += sign;
            self.sum_of_means += sign * mean_ns;
            self.sum_of_squares += sign * mean_ns * mean_ns;
        }
    }
}

impl Slot {
    fn learn(&mut self, ns: f64, memory: f32) {
        let difference = ns as f32 - self.mean_ns;
        if self.samples > 0.0 {
            self.variance += (difference * difference - self.variance) / self.samples;
        }
        self.samples = (self.samples + 1.0).min(memory);
        self.mean_ns += difference / self.samples;
    }

    /// The mean and the variance of the slot's next segment. While it has few samples, its path's figures fill in.
    pub(super) fn expectation(&self, path: &PathFigures) -> (f64, f64) {
        let noise = TIMER_NOISE_NS * TIMER_NOISE_NS;
        if self.samples == 0.0 {
            let ns = (path.sum_of_means / path.known_slots.max(1.0)).max(0.0);
            let mean_square = (path.sum_of_squares / path.known_slots.max(1.0)).max(0.0);
            return (ns, mean_square * (path.square_miss + 1.0) + noise);
        }
        let (ns, own) = (f64::from(self.mean_ns).max(0.0), f64::from(self.samples) - 1.0);
        let variance = (own * f64::from(self.variance) + 4.0 * path.square_miss * ns * ns) / (own + 4.0);
        // Even a segment that has never varied is taken to vary by 2%.
        (ns, variance + 4e-4 * ns * ns + noise)
    }
}
