//! Splits measured lengths among call paths, and estimates the steps that were too short to measure.
//!
//! The shares of a piece always add up to its measured length. Nothing is carried from one piece to the next but
//! means.

use foldhash::HashMap;

use super::means::Means;
use super::skipped::{Observed, Rate, Skipped};
use super::{Key, row};

/// Means over all kinds. Beyond this they are forgotten and learnt again.
const MAX_MEANS: usize = 64 * 1024;
/// The reported error is that of about this much of the latest GPU time.
const ERROR_MEMORY_NS: f64 = 5e9;

/// A timed segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) key: Key,
    pub(crate) block: u32,
    /// Less the cost of its event, so a short one can be negative.
    pub(crate) ns: f64,
}

/// A long time that the host spent in one untimed segment, as when a server's loop waits for a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pause {
    pub(crate) key: Key,
    pub(crate) ns: f64,
}

/// A measured entry, or a stretch of a long one, less the measured entries inside it.
#[derive(Debug, Default)]
pub(crate) struct Piece {
    /// The measured entry's own path.
    pub(crate) key: Key,
    /// How many entries that were not measured it stands for.
    pub(crate) weight: f64,
    /// The work field of the outermost entry around it, or zero.
    pub(crate) work: f64,
    /// Whether pieces like it have untimed segments, so that means are needed.
    pub(crate) is_sampled: bool,
    pub(crate) timed: Vec<Segment>,
    /// How many untimed segments each path had, and how long they all took together.
    pub(crate) counts: Vec<(Key, u32)>,
    pub(crate) untimed_ns: f64,
    pub(crate) pause: Option<Pause>,
}

/// What a piece gave one path.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Share {
    pub(crate) key: Key,
    pub(crate) timed_ns: f64,
    pub(crate) estimated_ns: f64,
    segments: u32,
    untimed_segments: u32,
    has_own_mean: bool,
}

/// Steps of one path differ: a prefill can have the same name as a decode. Their time per segment tells them apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    key: Key,
    /// In factors of four.
    segment_size: u32,
}

#[derive(Default)]
struct Path {
    /// Its mean in whichever kind sampled it last, for kinds that have not sampled it.
    pooled_ns: Option<f64>,
    rate: Rate,
}

#[derive(Default)]
pub(crate) struct Estimator {
    kinds: HashMap<Kind, Means>,
    means: usize,
    paths: Vec<Path>,
    shares: Vec<Share>,
    /// By key: one more than its place in `shares`.
    places: Vec<usize>,
    unsampled_ns: f64,
    recent_ns: f64,
    recent_error_ns: f64,
}

impl Piece {
    pub(crate) fn clear(&mut self) {
        self.timed.clear();
        self.counts.clear();
        (self.weight, self.untimed_ns, self.pause) = (0.0, 0.0, None);
    }
}

impl Estimator {
    pub(crate) fn split(&mut self, piece: &mut Piece) -> &[Share] {
        self.add_up(piece);
        let timed_ns: f64 = self.shares.iter().map(|share| share.timed_ns).sum();
        let length_ns = timed_ns + piece.untimed_ns.max(0.0);
        let mut error_ns = 0.0;
        if piece.is_sampled || !piece.counts.is_empty() {
            let segments: u32 = self.shares.iter().map(|share| share.segments).sum();
            let segment_ns = (length_ns / f64::from(segments.max(1))) as u64;
            let kind = Kind { key: piece.key, segment_size: segment_ns.max(1).ilog(4) };
            self.learn(kind, piece, length_ns);
            error_ns = self.estimate(kind, piece);
            self.note_rates(piece);
        }
        self.note_error(length_ns, error_ns);
        &self.shares
    }

    /// Makes one share for each path in the piece.
    fn add_up(&mut self, piece: &mut Piece) {
        for share in self.shares.drain(..) {
            self.places[share.key as usize] = 0;
        }
        // Exits out of order can leave measured time with no count. It is the entry's own.
        if piece.counts.is_empty() && piece.untimed_ns > 0.0 {
            piece.counts.push((piece.key, 1));
        }
        for segment in &piece.timed {
            let share = self.share(segment.key);
            share.timed_ns += segment.ns;
            share.segments += 1;
        }
        for &(key, count) in &piece.counts {
            let share = self.share(key);
            share.untimed_segments = share.untimed_segments.saturating_add(count);
            share.segments = share.segments.saturating_add(count);
        }
        for share in &mut self.shares {
            share.timed_ns = share.timed_ns.max(0.0);
        }
    }

    #[inline]
    fn share(&mut self, key: Key) -> &mut Share {
        let place = row(&mut self.places, key);
        if *place == 0 {
            self.shares.push(Share { key, ..Share::default() });
            *place = self.shares.len();
        }
        &mut self.shares[*place - 1]
    }

    fn learn(&mut self, kind: Kind, piece: &mut Piece, length_ns: f64) {
        if self.means + self.kinds.len() > MAX_MEANS {
            self.kinds.clear();
            self.means = 0;
        }
        let means = self.kinds.entry(kind).or_default();
        means.pass_time(length_ns * (1.0 + piece.weight));
        piece.timed.sort_unstable_by_key(|segment| (segment.block, segment.key));
        for window in piece.timed.chunk_by(|a, b| a.block == b.block) {
            self.means += means.learn(window);
        }
        for share in self.shares.iter().filter(|share| share.segments > share.untimed_segments) {
            row(&mut self.paths, share.key).pooled_ns = means.get(share.key);
        }
    }

    /// Divides the piece's untimed length among its shares. Gives how much of it is likely to be misplaced.
    fn estimate(&mut self, kind: Kind, piece: &Piece) -> f64 {
        let means = &self.kinds[&kind];
        let expected_ns = expect(&mut self.shares, means, &self.paths);
        let mut length_ns = piece.untimed_ns.max(0.0);
        // A pause is one segment among thousands, so windows seldom see it. It explains an excess better than they do.
        let pause =
            piece.pause.map(|pause| Pause { ns: pause.ns.min(length_ns - expected_ns).max(0.0), ..pause });
        length_ns -= pause.map_or(0.0, |pause| pause.ns);

        let untimed = || self.shares.iter().filter(|share| share.untimed_segments > 0);
        let segments: f64 = untimed().map(|share| f64::from(share.untimed_segments)).sum();
        let is_certain = untimed().count() <= 1;
        let mut unsampled_ns = 0.0;
        for share in self.shares.iter_mut().filter(|share| share.untimed_segments > 0) {
            let part = if expected_ns > 0.0 {
                share.estimated_ns / expected_ns
            } else {
                f64::from(share.untimed_segments) / segments
            };
            share.estimated_ns = part * length_ns;
            if !share.has_own_mean && !is_certain {
                unsampled_ns += share.estimated_ns;
            }
        }
        let error = if is_certain { 0.0 } else { means.error().unwrap_or(0.0) };
        if let Some(pause) = pause {
            self.share(pause.key).estimated_ns += pause.ns;
        }
        self.unsampled_ns += unsampled_ns;
        unsampled_ns + error * (length_ns - unsampled_ns)
    }

    /// Learns what a segment of each path takes in the entries that are not measured.
    fn note_rates(&mut self, piece: &Piece) {
        for share in self.shares.iter().filter(|share| share.segments > 0) {
            let (ns, segments) = (share.timed_ns + share.estimated_ns, f64::from(share.segments));
            let observed = Observed { ns, segments, work: segments * piece.work };
            row(&mut self.paths, share.key).rate.learn(observed, piece.weight);
        }
    }

    /// The time of segments in entries that were not measured. `None` until the path has been in one that was.
    pub(crate) fn skipped(&mut self, key: Key, skipped: Skipped) -> Option<f64> {
        let rate = &self.paths.get(key as usize)?.rate;
        let ns = rate.estimate(skipped)?;
        if !rate.is_sampled() {
            self.unsampled_ns += ns;
            self.note_error(ns, ns);
        }
        Some(ns)
    }

    fn note_error(&mut self, length_ns: f64, error_ns: f64) {
        let kept = ERROR_MEMORY_NS / (ERROR_MEMORY_NS + length_ns);
        self.recent_ns = self.recent_ns * kept + length_ns;
        self.recent_error_ns = self.recent_error_ns * kept + error_ns;
    }

    /// The share of recent time that may be under the wrong path. Time that was split with no sample counts in full.
    pub(crate) fn error(&self) -> f64 {
        if self.recent_ns > 0.0 { self.recent_error_ns / self.recent_ns } else { 0.0 }
    }

    /// All the time so far that was split without a sample from its own kind of step.
    pub(crate) fn unsampled_ns(&self) -> f64 {
        self.unsampled_ns
    }
}

/// Sets each share's estimate to its count times the best mean that there is, and gives their sum.
fn expect(shares: &mut [Share], means: &Means, paths: &[Path]) -> f64 {
    let pooled = |share: &Share| paths.get(share.key as usize).and_then(|path| path.pooled_ns);
    // Pooled means may come from a faster or slower kind. The paths that have both means say by how much.
    let (mut own_ns, mut pooled_ns) = (0.0, 0.0);
    for share in shares.iter() {
        if let Some((own, pooled)) = means.get(share.key).zip(pooled(share)) {
            own_ns += own * f64::from(share.segments);
            pooled_ns += pooled * f64::from(share.segments);
        }
    }
    let scale = if own_ns > 0.0 && pooled_ns > 0.0 { own_ns / pooled_ns } else { 1.0 };
    let mean = |share: &Share| means.get(share.key).or_else(|| Some(pooled(share)? * scale));

    // A path that was never timed gets the mean of all the others' segments.
    let (mut known_ns, mut known_segments) = (0.0, 0.0);
    for share in shares.iter() {
        if let Some(mean_ns) = mean(share) {
            known_ns += mean_ns * f64::from(share.segments);
            known_segments += f64::from(share.segments);
        }
    }
    let usual_ns = if known_segments > 0.0 { known_ns / known_segments } else { 0.0 };
    for share in shares.iter_mut() {
        share.has_own_mean = means.get(share.key).is_some();
        share.estimated_ns = f64::from(share.untimed_segments) * mean(share).unwrap_or(usual_ns);
    }
    shares.iter().map(|share| share.estimated_ns).sum()
}
