//! The mean segment of each call path, in one kind of step.
//!
//! Each block has its own fading sums, and all blocks count alike. So a mean does not depend on how often each block
//! happened to be timed, and a full queue, which refuses some blocks more than others, cannot bias it.

use foldhash::HashMap;

use super::{Key, Segment};

/// A block's sums fade over this much of the kind's own time, within the two limits below.
const MEMORY_NS: f64 = 2e9;
/// The least and the most that a new window counts for.
const NEW_WINDOW: (f64, f64) = (1.0 / 8.0, 3.0 / 4.0);
/// Later blocks share the sums of earlier ones.
const MAX_BLOCKS: u32 = 64;

/// What one path's segments in one block add up to, on average.
struct Sums {
    block: u32,
    ns: f64,
    segments: f64,
    windows: u32,
    /// The kind's time at the last update.
    updated_at: f64,
    /// The path's updates in other blocks since then.
    age: usize,
}

#[derive(Default)]
struct Path {
    blocks: Vec<Sums>,
    mean_ns: f64,
}

#[derive(Default)]
pub(super) struct Means {
    paths: HashMap<Key, Path>,
    elapsed_ns: f64,
    /// The share of a window's time that is under other paths than the means predicted, fading.
    error: Option<f64>,
}

/// One path's part of a window.
struct Observed {
    predicted_ns: f64,
    actual_ns: f64,
}

impl Means {
    pub(super) fn get(&self, key: Key) -> Option<f64> {
        self.paths.get(&key).map(|path| path.mean_ns)
    }

    /// `None` until some block has been timed twice.
    pub(super) fn error(&self) -> Option<f64> {
        self.error
    }

    pub(super) fn pass_time(&mut self, ns: f64) {
        self.elapsed_ns += ns;
    }

    /// Learns from the segments of one block, sorted by key. Gives how many paths are new.
    pub(super) fn learn(&mut self, window: &[Segment]) -> usize {
        let (block, known_paths) = (window[0].block % MAX_BLOCKS, self.paths.len());
        let mut observed = Vec::new();
        for segments in window.chunk_by(|a, b| a.key == b.key) {
            let ns = segments.iter().map(|segment| segment.ns).sum();
            observed.extend(self.update(segments[0].key, block, ns, segments.len() as f64));
        }
        if let Some(new) = disagreement(&observed) {
            self.error = Some(self.error.map_or(new, |error| error + (new - error) / 8.0));
        }
        self.paths.len() - known_paths
    }

    fn update(&mut self, key: Key, block: u32, ns: f64, segments: f64) -> Option<Observed> {
        let now = self.elapsed_ns;
        let path = self.paths.entry(key).or_default();
        // Steps change shape. Sums that several rounds of windows did not renew describe steps that have stopped.
        let oldest = 16 * path.blocks.len();
        path.blocks.retain_mut(|sums| {
            sums.age = if sums.block == block { 0 } else { sums.age + 1 };
            sums.age <= oldest
        });

        let mut observed = None;
        match path.blocks.iter_mut().find(|sums| sums.block == block) {
            Some(sums) => {
                let predicted_ns = (sums.ns / sums.segments * segments).max(0.0);
                observed = Some(Observed { predicted_ns, actual_ns: ns.max(0.0) });
                sums.windows = sums.windows.saturating_add(1);
                let by_age = ((now - sums.updated_at) / MEMORY_NS).clamp(NEW_WINDOW.0, NEW_WINDOW.1);
                let change = by_age.max(1.0 / f64::from(sums.windows));
                sums.ns += (ns - sums.ns) * change;
                sums.segments += (segments - sums.segments) * change;
                sums.updated_at = now;
            }
            None => path.blocks.push(Sums { block, ns, segments, windows: 1, updated_at: now, age: 0 }),
        }
        let all_ns: f64 = path.blocks.iter().map(|sums| sums.ns).sum();
        let all_segments: f64 = path.blocks.iter().map(|sums| sums.segments).sum();
        path.mean_ns = (all_ns / all_segments).max(0.0);
        observed
    }
}

/// The share of the time that would have to move between paths for the prediction to be right.
fn disagreement(paths: &[Observed]) -> Option<f64> {
    let predicted_ns: f64 = paths.iter().map(|path| path.predicted_ns).sum();
    let actual_ns: f64 = paths.iter().map(|path| path.actual_ns).sum();
    let difference = |path: &Observed| (path.predicted_ns / predicted_ns - path.actual_ns / actual_ns).abs();
    (predicted_ns > 0.0 && actual_ns > 0.0).then(|| paths.iter().map(difference).sum::<f64>() / 2.0)
}
