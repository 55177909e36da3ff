//! The one way from counts and measured lengths to a batch's times and its samples' weights.
//!
//! Time and calls that no sample has of its own are added to the next samples of the same path. So weights add up to
//! the exact calls, and scaled times to the batch's times.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::MILLISECOND;
use crate::model::{Batch, Sample, SpanTime};
use crate::sampling::{Estimator, Piece, Skipped, Thinning, row};
use crate::shared::{Path, PathId, TICK_NS};

/// Events at the ends of entries this long cost under 0.1% of them.
const LONG_NS: f64 = (5 * MILLISECOND) as f64;

#[derive(Default)]
struct Sum {
    /// Since the last batch. `None` if the path is not in `changed`.
    time_ns: Option<f64>,
    samples: u32,
    /// What the path's next samples will stand for, beyond themselves.
    extra_ns: f64,
    extra_calls: f64,
    /// Segments of skipped steps that wait for the path's first time.
    skipped: Skipped,
    mean_total_ns: Option<f64>,
}

/// What a sample's weight is worked out from.
struct Origin {
    path: PathId,
    is_partial: bool,
}

pub(super) struct Sums {
    estimator: Estimator,
    thinning: Thinning,
    thinned_at: u64,
    sums: Vec<Sum>,
    /// The paths that have time, and those that have skipped segments.
    changed: Vec<PathId>,
    skipped: Vec<PathId>,
    samples: Vec<Sample>,
    origins: Vec<Origin>,
    told_unsampled_ns: u64,
}

fn add_time(sum: &mut Sum, path: PathId, ns: f64, changed: &mut Vec<PathId>) {
    if sum.time_ns.is_none() {
        changed.push(path);
    }
    *sum.time_ns.get_or_insert(0.0) += ns;
}

impl Sums {
    pub(super) fn new(now: u64) -> Self {
        Self {
            estimator: Estimator::default(),
            thinning: Thinning::new(now),
            thinned_at: now,
            sums: Vec::new(),
            changed: Vec::new(),
            skipped: Vec::new(),
            samples: Vec::new(),
            origins: Vec::new(),
            told_unsampled_ns: 0,
        }
    }

    pub(super) fn add_piece(&mut self, piece: &mut Piece) {
        for share in self.estimator.split(piece) {
            let sum = row(&mut self.sums, share.key);
            add_time(sum, share.key, share.timed_ns + share.estimated_ns, &mut self.changed);
            sum.extra_ns += share.estimated_ns;
        }
    }

    pub(super) fn add_skipped(&mut self, path: PathId, skipped: Skipped) {
        let sum = row(&mut self.sums, path);
        if sum.skipped.segments == 0 && skipped.segments > 0 {
            self.skipped.push(path);
        }
        sum.skipped.segments += skipped.segments;
        sum.skipped.work += skipped.work;
    }

    pub(super) fn add_calls(&mut self, path: &Path, timed: u64, untimed: u64) {
        self.thinning.count(path.id, path.series_id, timed, untimed);
        row(&mut self.sums, path.id).extra_calls += untimed as f64;
    }

    /// For an entry that gives no sample. `calls` is 1 if it was counted as timed, and `own_ns` is its timed segments.
    pub(super) fn add_unsampled(&mut self, path: PathId, calls: u64, own_ns: f64) {
        let sum = row(&mut self.sums, path);
        sum.extra_calls += calls as f64;
        sum.extra_ns += own_ns;
    }

    #[inline]
    pub(super) fn add_sample(&mut self, path: &Path, sample: Sample, net_ns: u64, is_partial: bool) {
        let sum = row(&mut self.sums, path.id);
        sum.samples += 1;
        let mean_ns = sum.mean_total_ns.get_or_insert(net_ns as f64);
        *mean_ns += (net_ns as f64 - *mean_ns) / 4.0;
        // Launching threads read it all the time, so it is written only when it changes.
        if path.is_long.load(Relaxed) != (*mean_ns >= LONG_NS) {
            path.is_long.store(*mean_ns >= LONG_NS, Relaxed);
        }
        self.samples.push(sample);
        self.origins.push(Origin { path: path.id, is_partial });
    }

    pub(super) fn split_error(&self) -> f64 {
        self.estimator.error()
    }

    pub(super) fn unsampled_ns(&self) -> u64 {
        self.estimator.unsampled_ns() as u64
    }

    pub(super) fn fill(&mut self, batch: &mut Batch, paths: &[Arc<Path>], now: u64) {
        self.skipped.retain(|&path| {
            let sum = &mut self.sums[path as usize];
            let Some(ns) = self.estimator.skipped(path, sum.skipped) else { return true };
            add_time(sum, path, ns, &mut self.changed);
            (sum.extra_ns, sum.skipped) = (sum.extra_ns + ns, Skipped::default());
            false
        });
        for path in self.changed.drain(..) {
            let ns = self.sums[path as usize].time_ns.take().unwrap_or(0.0);
            batch.times.push(SpanTime { series: paths[path as usize].series.clone(), ns });
        }
        if !self.samples.is_empty() && now.saturating_sub(self.thinned_at) >= TICK_NS {
            self.thinning.update(now - std::mem::replace(&mut self.thinned_at, now));
        }
        self.weigh_samples();
        std::mem::swap(&mut batch.samples, &mut self.samples);
        batch.split_error = self.split_error();
        batch.unsampled_ns = self.unsampled_ns() - self.told_unsampled_ns;
        self.told_unsampled_ns += batch.unsampled_ns;
    }

    fn weigh_samples(&mut self) {
        for (sample, origin) in self.samples.iter_mut().zip(self.origins.drain(..)) {
            let sum = &mut self.sums[origin.path as usize];
            let (ns, calls) =
                (sum.extra_ns.max(0.0) / f64::from(sum.samples), sum.extra_calls / f64::from(sum.samples));
            (sum.extra_ns, sum.extra_calls, sum.samples) =
                (sum.extra_ns - ns, sum.extra_calls - calls, sum.samples - 1);
            sample.scaled_ns += ns;
            sample.weight += calls;
            if let Some(gpu) = sample.entry.gpu.as_mut().ok().filter(|_| origin.is_partial) {
                gpu.self_ns = gpu.self_ns.min((sample.scaled_ns / sample.weight) as u64);
            }
            if !self.thinning.keeps(origin.path) {
                sample.typical_ns = None;
            }
        }
    }
}
