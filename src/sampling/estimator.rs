//! Splits each measured interval among its segments.
//!
//! 1. Each segment is predicted by the mean of its slot, scaled for its labels.
//! 2. The stretch's own samples then move the other segments of their paths, as far as those have moved together before.
//! 3. What an interval's measured length leaves over goes to the segments in it that are least predictable.
//!
//! The parts of an interval therefore always add up to its length, and nothing but means is carried to the next step.

use super::history::{History, Prediction, Slot, miss, scale_ns};
use super::label_scales::LabelScales;
use super::pauses::{LONG_PAUSE_NS, PauseHistory};
use super::plan::{Key, OUTSIDE};
use super::split_error::SplitError;
use super::stretch::{IntervalEnd, LabelKeys, Part, Pause, SlotRange, Stretch};

/// A difference of more standard deviations than this is not explained by the usual variation.
const SURPRISE: f64 = 3.0;

/// What is known of one path in the stretch that is being split.
#[derive(Clone, Copy, Debug, Default)]
struct PathInStretch {
    is_listed: bool,
    samples: f64,
    /// The sum of the samples' misses, and of their squares.
    misses: f64,
    square_misses: f64,
    /// The sum of the misses with their spikes left in.
    ratios: f64,
    /// The quotient of these is the number of standard deviations by which the samples are above their means. A
    /// sample counts for more if its slot varies more, since a steady slot says little about the others.
    weighted_misses: f64,
    weights: f64,
    /// The sums over the path's parts that are not measured on their own.
    estimated_ns: f64,
    deviation: f64,
}

impl PathInStretch {
    /// By how many standard deviations the samples are above their means.
    fn score(&self) -> f64 {
        if self.samples > 0.0 { self.weighted_misses / self.weights } else { 0.0 }
    }

    fn has_surprising_samples(&self) -> bool {
        self.score().abs() > SURPRISE && self.misses.abs() > 0.5 * self.samples
    }
}

#[derive(Debug, Default)]
pub(crate) struct Estimator {
    pub(super) history: History,
    scales: LabelScales,
    pauses: PauseHistory,
    /// The time in spans since the last plan was made.
    pub(super) span_ns: f64,
    error: SplitError,
    unsampled_ns: f64,
    /// These three are about one stretch, and are kept for their memory. `listed` has the keys that `paths` uses.
    predictions: Vec<Option<Prediction>>,
    paths: Vec<PathInStretch>,
    listed: Vec<Key>,
}

fn sum<T>(parts: &[Part<T>], of: impl Fn(&Part<T>) -> f64) -> f64 {
    parts.iter().map(of).sum()
}

impl Estimator {
    /// Gives each part of the stretch's ended intervals its time. `labels` gives the labels of a part from its tag.
    pub(crate) fn split<T>(&mut self, stretch: &mut Stretch<T>, mut labels: impl FnMut(&T) -> LabelKeys) {
        let ended = stretch.ended_parts();
        let (parts, ends) = (&mut stretch.parts[..ended], &stretch.intervals);
        self.predictions.clear();
        for part in parts.iter_mut() {
            part.labels = labels(&part.tag);
            let usual = self.history.use_slots(part.key, part.slots);
            self.predictions.push(usual.map(|usual| usual.scaled(self.scales.of(part.key, part.labels))));
        }
        self.paths.resize(self.history.paths.len(), PathInStretch::default());
        let intervals = || std::iter::once(0).chain(ends.iter().map(|end| end.parts)).zip(ends);
        let sample = |parts: &[Part<T>], start: usize, end: &IntervalEnd| {
            if end.parts == start + 1 && parts[start].slots.count == 1 { end.ns } else { None }
        };

        for (start, end) in intervals() {
            match (sample(parts, start, end), self.predictions.get(start).copied().flatten()) {
                (Some(ns), Some(prediction)) => self.note_sample(parts[start].key, ns, prediction),
                (Some(ns), None) => self.learn(&parts[start], ns),
                (None, _) => {}
            }
        }
        // A new path's first samples are all that is known of it, so they predict its other segments at once.
        for (start, end) in intervals().filter(|&(start, end)| sample(parts, start, end).is_none()) {
            for (part, prediction) in parts[start..end.parts].iter().zip(&mut self.predictions[start..]) {
                *prediction = prediction.or_else(|| self.history.path(part.key).predict(part.slots));
            }
        }
        for (start, end) in intervals() {
            match (&mut parts[start..end.parts], end.ns) {
                ([only], Some(ns)) => only.ns = ns.max(0.0),
                (parts, _) => self.split_interval(parts, start, end),
            }
        }
        for (start, end) in intervals() {
            if let Some(ns) = sample(parts, start, end)
                && !end.is_extra
                && self.predictions[start].is_some()
            {
                self.learn(&parts[start], ns);
            }
        }
        self.finish_paths();
        let span_ns = sum(parts, |part| if part.key == OUTSIDE { 0.0 } else { part.ns });
        self.span_ns += span_ns;
        self.error.add_time(span_ns);
    }

    fn learn<T>(&mut self, sample: &Part<T>, ns: f64) {
        let (path, scale) = (self.history.path(sample.key), self.scales.of(sample.key, sample.labels));
        if let Some(usual_ns) = path.mean_ns(sample.slots.first()) {
            self.scales.learn(sample.key, sample.labels, ns, usual_ns);
        }
        path.learn(sample.slots.first(), ns / scale);
    }

    fn path(&mut self, key: Key) -> &mut PathInStretch {
        let path = &mut self.paths[key as usize];
        if !std::mem::replace(&mut path.is_listed, true) {
            self.listed.push(key);
        }
        path
    }

    fn note_sample(&mut self, key: Key, ns: f64, prediction: Prediction) {
        let (miss, scale_ns) = (miss(ns, prediction.ns), scale_ns(prediction.ns));
        let (path, weight) = (self.path(key), prediction.deviation / scale_ns);
        path.samples += 1.0;
        path.misses += miss;
        path.ratios += (ns - prediction.ns) / scale_ns;
        path.square_misses += miss * miss;
        path.weighted_misses += weight * (ns - prediction.ns) / scale_ns;
        path.weights += weight * weight;
    }

    fn finish_paths(&mut self) {
        for key in self.listed.drain(..) {
            let path = std::mem::take(&mut self.paths[key as usize]);
            if path.samples >= 2.0 {
                let products = path.misses * path.misses - path.square_misses;
                self.history.path(key).learn_pair(products / (path.samples * (path.samples - 1.0)));
            }
            self.error.add_path(key, path.deviation * path.deviation, path.estimated_ns, path.samples);
        }
    }

    /// `parts` are those of one interval, and begin at `start` in the stretch.
    fn split_interval<T>(&mut self, parts: &mut [Part<T>], start: usize, end: &IntervalEnd) {
        // A path that has never had a sample is taken to be like the interval's mean segment, leaving out any pause.
        let busy_ns = end.ns.unwrap_or(0.0) - end.pause.map_or(0.0, |pause| pause.ns);
        let mean_ns = busy_ns.max(0.0) / sum(parts, |part| part.slots.count.into());
        for (part, prediction) in parts.iter_mut().zip(&self.predictions[start..]) {
            let guess_ns = f64::from(part.slots.count) * mean_ns;
            (part.ns, part.variance) = match prediction {
                Some(prediction) => self.believe_samples(part.key, prediction),
                None => (guess_ns, guess_ns * guess_ns),
            };
        }
        let of_gaps = |part: &Part<T>| if part.key == OUTSIDE { part.variance } else { 0.0 };
        let gaps_share = sum(parts, of_gaps) / sum(parts, |part| part.variance).max(1e-9);
        if let Some(ns) = end.ns {
            self.give_remainder(parts, ns.max(0.0), end.pause);
        }
        for (index, part) in parts.iter().enumerate().filter(|(_, part)| part.key != OUTSIDE) {
            if end.ns.is_none() || self.predictions[start + index].is_none() {
                self.unsampled_ns += part.ns;
            }
            self.error.add_beside_gaps(gaps_share * part.ns);
            let path = self.path(part.key);
            path.estimated_ns += part.ns;
            path.deviation += part.variance.sqrt();
        }
    }

    /// Moves a prediction towards what the path's samples in this stretch took. Gives the result and its variance.
    fn believe_samples(&self, key: Key, prediction: &Prediction) -> (f64, f64) {
        let own = &self.paths[key as usize];
        if own.has_surprising_samples() {
            // The usual variation says nothing of such a step, so the other segments are scaled like the samples.
            let shift_ns = prediction.ns * own.ratios / own.samples;
            return (
                (prediction.ns + shift_ns).max(0.0),
                prediction.variance + 0.25 * shift_ns * shift_ns / own.samples,
            );
        }
        let correlation = self.history.paths[key as usize].correlation();
        let belief = own.samples * correlation / (own.samples * correlation + 1.0 - correlation);
        let shift_ns = belief * own.score() * prediction.deviation;
        let shared_variance = correlation * prediction.deviation.powi(2) + shift_ns * shift_ns;
        let variance = (1.0 - correlation) * prediction.variance + (1.0 - belief) * shared_variance;
        ((prediction.ns + shift_ns).max(0.0), variance)
    }

    /// Makes the parts add up to `ns`.
    fn give_remainder<T>(&mut self, parts: &mut [Part<T>], ns: f64, pause: Option<Pause>) {
        let remainder = |parts: &[Part<T>]| ns - sum(parts, |part| part.ns);
        let variance = sum(parts, |part| part.variance).max(1e-9);
        if let Some(pause) = pause
            && let Some(index) = parts.iter().rposition(|part| part.key == pause.key)
        {
            // The host may have paused only to wait for the GPU. So a pause is believed only if it is longer than its
            // path usually takes, and the interval is too long as well.
            let longer_ns = pause.ns - sum(parts, |part| if part.key == pause.key { part.ns } else { 0.0 });
            if longer_ns > variance.sqrt()
                && remainder(parts) >= (longer_ns / 2.0).min(SURPRISE * variance.sqrt())
            {
                parts[index].ns += remainder(parts).min(2.0 * longer_ns);
            }
        }
        parts.iter_mut().for_each(|part| part.guessed_ns = part.ns);
        let beyond_ns = remainder(parts) - SURPRISE * variance.sqrt();
        let surprise_ns = (2.0 * beyond_ns).min(remainder(parts)).max(0.0);

        // A part cannot go below zero, so what it cannot give is asked of the others.
        for _ in 0..3 {
            let left_ns = remainder(parts) - surprise_ns;
            let weight = |part: &Part<T>| if left_ns > 0.0 || part.ns > 0.0 { part.variance } else { 0.0 };
            let weights = sum(parts, weight).max(1e-9);
            for part in parts.iter_mut() {
                part.ns = (part.ns + left_ns * weight(part) / weights).max(0.0);
            }
        }
        let scale = (ns - surprise_ns) / sum(parts, |part| part.ns).max(1e-9);
        for part in parts.iter_mut() {
            part.ns *= scale;
            part.variance *= 1.0 - part.variance / variance;
        }
        if surprise_ns > 0.0 {
            self.give_surprise(parts, surprise_ns);
        }
        // Until here, `guessed_ns` has held each part's time from before the remainder was given out.
        for part in parts {
            let is_shown = self.paths[part.key as usize].has_surprising_samples();
            part.guessed_ns = if is_shown { 0.0 } else { (part.ns - part.guessed_ns).abs() };
        }
    }

    /// Gives time that nothing predicted to the paths that have had spikes or vary most, and otherwise to all by size.
    #[cold]
    fn give_surprise<T>(&mut self, parts: &mut [Part<T>], ns: f64) {
        let weight = |history: &History, part: &Part<T>| {
            let path = &history.paths[part.key as usize];
            let variation = part.variance.sqrt() * path.figures.square_miss.sqrt();
            part.ns * (path.spike_ns / path.usual_ns.max(1.0) + 1e-4) + 0.01 * variation + 1e-9
        };
        let (weights, paths) = (sum(parts, |part| weight(&self.history, part)), parts.len() as f64);
        for part in parts {
            let share = weight(&self.history, part) / weights;
            part.ns += ns * share;
            part.variance += ns * ns * share * (1.0 - share);
            self.error.add_unexplained(ns * share * (1.0 - share));
            // Any slot in the interval may be the guilty one, so they all get more samples for a while.
            let suspected_ns = (ns / paths / f64::from(part.slots.count)) as f32;
            let suspect = |slot: &mut Slot, count: f32| slot.excess_ns += suspected_ns * count;
            self.history.path(part.key).for_each_slot(part.slots, suspect);
        }
    }

    /// Takes note of a pause in an interval that has these parts and took `ns`. Gives how much of the pause was probably a
    /// wait for the kernels of other segments.
    pub(crate) fn note_pause<T>(&mut self, pause: Pause, parts: &[Part<T>], ns: f64) -> f64 {
        let Some(part) =
            parts.iter().rfind(|part| part.key == pause.key).filter(|_| pause.ns >= LONG_PAUSE_NS)
        else {
            return 0.0;
        };
        // The pause's time is at stake however short the segment is on the stream, so its slot gets more samples.
        let suspect =
            |slot: &mut Slot, count: f32| slot.excess_ns += pause.ns as f32 * count / part.slots.count as f32;
        self.history.path(part.key).for_each_slot(part.slots, suspect);
        if parts.len() == 1 && part.slots.count == 1 {
            self.pauses.learn(pause, ns);
            return 0.0;
        }
        self.pauses.waiting_ns(pause)
    }

    /// What these segments usually take.
    pub(crate) fn usual_ns(&mut self, key: Key, slots: SlotRange) -> f64 {
        self.history.path(key).predict(slots).map_or(0.0, |prediction| prediction.ns)
    }

    /// The share of recent time that may be under the wrong path.
    pub(crate) fn error(&self) -> f64 {
        self.error.share(&self.history)
    }

    /// All the time so far that was given to paths that had no sample, or estimated with no measured length.
    pub(crate) fn unsampled_ns(&self) -> f64 {
        self.unsampled_ns
    }
}
