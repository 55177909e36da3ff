//! An hour of each kind of workload through the sampler and the estimator, with a made-up clock.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;

const EVENT_NS: f64 = 2000.0;
const SECOND: u64 = 1_000_000_000;
const HOUR: u64 = 3600 * SECOND;

/// The segments of one shape of step.
struct Step {
    key: Key,
    segments: Vec<(Key, f64)>,
    /// For each path: its segments and their time.
    totals: BTreeMap<Key, (u32, f64)>,
}

impl Step {
    fn new(key: Key, segments: Vec<(Key, f64)>) -> Self {
        let mut totals = BTreeMap::<_, (u32, f64)>::new();
        for &(key, ns) in &segments {
            let (count, total_ns) = totals.entry(key).or_default();
            (*count, *total_ns) = (*count + 1, *total_ns + ns);
        }
        Self { key, segments, totals }
    }

    /// A step whose children have these paths and microseconds, and which launches nothing itself.
    fn flat(key: Key, children: impl IntoIterator<Item = (Key, f64)>) -> Self {
        let children = children.into_iter().flat_map(|(child, micros)| [(child, micros * 1e3), (key, 0.0)]);
        Self::new(key, [(key, 0.0)].into_iter().chain(children).collect())
    }

    /// The recorded Llama, with keys from `first`. `time` gives a segment's from its span, host time and kernel time.
    fn llama(first: Key, time: impl Fn(&str, f64, f64) -> f64) -> Self {
        let (mut keys, mut open, mut segments) = (Vec::new(), Vec::new(), Vec::new());
        let (mut began_at, mut kernel_ns) = (0.0, 0.0);
        for line in include_str!("../../tests/data/recordings/llama.tsv").lines().skip(1) {
            let columns: Vec<_> = line.split('\t').collect();
            let host_ns: f64 = columns[0].parse().unwrap();
            kernel_ns += columns[3].parse::<f64>().unwrap();
            if !["enter", "exit"].contains(&columns[1]) {
                continue;
            }
            if let Some(name) = open.last().copied() {
                if !keys.contains(&open) {
                    keys.push(open.clone());
                }
                let key = first + keys.iter().position(|path| *path == open).unwrap() as Key;
                segments.push((key, time(name, host_ns - began_at, kernel_ns)));
            }
            (began_at, kernel_ns) = (host_ns, 0.0);
            if columns[1] == "enter" {
                open.push(columns[2]);
            } else {
                open.pop();
            }
        }
        Self::new(first, segments)
    }

    fn decode(first: Key) -> Self {
        Self::llama(first, |_, host_ns, _| host_ns)
    }

    /// GPU-bound, with other shares than a decode.
    fn prefill(first: Key, factor: f64) -> Self {
        Self::llama(first, |name, _, kernel_ns| kernel_ns * factor * if name == "linear" { 2.0 } else { 1.0 })
    }
}

struct Run {
    now: u64,
    rng: Rng,
    limiter: Limiter,
    samplers: Vec<Sampler>,
    estimator: Estimator,
    piece: Piece,
    /// For each path: its true and its estimated time since the last check.
    times: Vec<[f64; 2]>,
    events: u64,
    /// The chance that the queue has room for a window on this block.
    room: fn(u32) -> f64,
}

impl Run {
    fn new() -> Self {
        Self {
            now: 1,
            rng: Rng::with_seed(7),
            limiter: Limiter::new(Budget::default()),
            samplers: Vec::new(),
            estimator: Estimator::default(),
            piece: Piece::default(),
            times: Vec::new(),
            events: 0,
            room: |_| 1.0,
        }
    }

    fn step(&mut self, step: &Step) {
        // Whole steps vary by 10%.
        let factor = 0.9 + 0.2 * self.rng.f64();
        let plan = row(&mut self.samplers, step.key).choose(self.now, EVENT_NS, &self.limiter, &mut self.rng);
        let mut length_ns = 0.0;
        for (&key, &(count, ns)) in &step.totals {
            length_ns += ns * factor;
            let times = row(&mut self.times, key);
            times[0] += ns * factor;
            if plan.is_none() {
                times[1] +=
                    self.estimator.skipped(key, Skipped { segments: count.into(), work: 0.0 }).unwrap_or(0.0);
            }
        }
        if let Some(plan) = plan {
            self.measure(step, plan, factor, length_ns);
        }
        self.now += length_ns as u64;
    }

    fn measure(&mut self, step: &Step, mut plan: Plan, factor: f64, length_ns: f64) {
        let (piece, sampler) = (&mut self.piece, &mut self.samplers[step.key as usize]);
        piece.clear();
        (piece.key, piece.weight, piece.is_sampled) = (step.key, plan.weight.into(), true);
        piece.counts.extend(step.totals.iter().map(|(&key, &(count, _))| (key, count)));
        piece.untimed_ns = length_ns;
        self.limiter.ends.spend(2.0 * EVENT_NS, self.now);
        self.limiter.events.spend(2.0 * EVENT_NS, self.now);
        for (block, segments) in (0..).zip(step.segments.chunks(BLOCK as usize)) {
            let now = self.now + length_ns as u64 * u64::from(block * BLOCK) / step.segments.len() as u64;
            let window = plan.window(block, now, EVENT_NS, &self.limiter, &mut self.rng);
            if window.is_none() || self.rng.f64() >= (self.room)(block) {
                continue;
            }
            if window == Some(Window::Due) {
                sampler.note_due_window();
            }
            self.limiter.events.spend((segments.len() - 1) as f64 * EVENT_NS, now);
            self.events += segments.len() as u64 - 1;
            for &(key, ns) in segments {
                piece.timed.push(Segment { key, block, ns: ns * factor });
                piece.untimed_ns -= ns * factor;
                piece.counts.iter_mut().find(|(counted, _)| *counted == key).unwrap().1 -= 1;
            }
        }
        self.events += 2;
        piece.counts.retain(|&(_, count)| count > 0);
        sampler.note_exit(&plan, step.segments.len() as u32);
        for share in self.estimator.split(piece) {
            self.times[share.key as usize][1] += share.timed_ns + share.estimated_ns;
        }
    }

    /// The worst error in any `period` after the first 8 s, among paths with 5% of the time.
    fn worst_error<'a>(
        &mut self,
        until: u64,
        period: u64,
        mut next: impl FnMut(&mut Self) -> &'a Step,
    ) -> f64 {
        let mut worst = 0.0f64;
        let (mut check_at, mut is_warm) = (self.now + 8 * SECOND, false);
        while self.now < until {
            let step = next(self);
            self.step(step);
            if self.now >= check_at {
                let total: f64 = self.times.iter().map(|[truth, _]| truth).sum();
                for [truth, estimate] in
                    self.times.iter().filter(|[truth, _]| is_warm && *truth > total / 20.0)
                {
                    worst = worst.max((estimate / truth - 1.0).abs());
                }
                self.times.clear();
                (check_at, is_warm) = (self.now + period, true);
            }
        }
        let cost = self.events as f64 * EVENT_NS / self.now as f64;
        assert!(cost < 0.0075, "events took {cost} of the time");
        println!("worst error {:.2}%, events {:.2}% of the time", 100.0 * worst, 100.0 * cost);
        worst
    }
}

fn halves(spans: usize, micros: f64) -> Step {
    Step::flat(0, (0..spans).map(|index| if index < spans / 2 { (1, micros) } else { (2, 3.0 * micros) }))
}

#[test]
fn a_decode_and_a_prefill_are_within_5_percent() {
    for step in [Step::decode(0), Step::prefill(0, 32.0)] {
        let mut run = Run::new();
        assert!(run.worst_error(HOUR, 10 * SECOND, |_| &step) < 0.05);
        assert!(run.estimator.error() < 0.02 && run.estimator.unsampled_ns() < 2e9);
    }
}

#[test]
fn steps_of_any_size_are_within_5_percent_when_the_queue_refuses_most_later_windows() {
    for spans in [12, 100, 400, 2000] {
        let (step, mut run) = (halves(spans, 300.0), Run::new());
        run.room = |block| if block < 2 { 1.0 } else { 0.3 };
        assert!(run.worst_error(HOUR, 10 * SECOND, |_| &step) < 0.05, "{spans} spans");
    }
}

#[test]
fn a_rare_long_step_is_within_5_percent_with_a_work_field_and_10_without() {
    // A work field gives steps of each size their own keys.
    for (prefill_keys, limit) in [(100, 0.05), (0, 0.1)] {
        for one_in in [40, 200] {
            let (decode, prefill) = (Step::decode(0), Step::prefill(prefill_keys, 250.0));
            let next = |run: &mut Run| if run.rng.u32(..one_in) == 0 { &prefill } else { &decode };
            assert!(Run::new().worst_error(HOUR, 30 * SECOND, next) < limit, "1 in {one_in}, {prefill_keys}");
        }
    }
}

#[test]
fn requests_of_a_prefill_and_1_to_60_decodes_are_within_5_percent() {
    // The layer measures long spans inside a step on their own, so each of these is one piece.
    let (prefill, decode, mut decodes_left) = (Step::prefill(0, 32.0), Step::decode(100), 0);
    let next = |run: &mut Run| {
        if decodes_left == 0 {
            decodes_left = run.rng.u32(1..=60);
            return &prefill;
        }
        decodes_left -= 1;
        &decode
    };
    assert!(Run::new().worst_error(HOUR, 10 * SECOND, next) < 0.05);
}

#[test]
fn a_span_that_becomes_twice_as_long_is_within_5_percent_after_10_seconds() {
    let before = Step::prefill(0, 32.0);
    let after = Step::llama(0, |name, _, ns| ns * if name == "linear" { 128.0 } else { 32.0 });
    let mut run = Run::new();
    for minute in 0..60 {
        let step = if minute % 2 == 0 { &before } else { &after };
        while run.now < (60 * minute + 2) * SECOND {
            run.step(step);
        }
        assert!(run.worst_error(60 * (minute + 1) * SECOND, 10 * SECOND, |_| step) < 0.05);
    }
}

#[test]
fn short_steps_that_alternate_are_scaled_by_their_exact_count() {
    let steps = [Step::flat(0, [(1, 100.0)]), Step::flat(0, [(2, 100.0), (3, 500.0)])];
    let mut turns = steps.iter().cycle();
    assert!(Run::new().worst_error(HOUR / 6, 10 * SECOND, |_| turns.next().unwrap()) < 0.05);
}

#[test]
fn a_long_step_hidden_among_sampled_ones_is_not_lost_on_average() {
    let (short, long) = (Step::flat(0, [(1, 300.0)]), Step::flat(0, [(1, 30_000.0)]));
    let mut run = Run::new();
    for turn in 0..1_000_000 {
        run.step(if turn % 100 == 0 { &long } else { &short });
    }
    let [truth, estimate] = run.times[1];
    assert!((estimate / truth - 1.0).abs() < 0.02, "{estimate} for {truth}");
}

#[test]
fn skipped_steps_follow_their_work_as_the_measured_ones_do() {
    let (mut rng, mut estimator) = (Rng::with_seed(9), Estimator::default());
    let time_ns = |work: f64| 2e5 + 1e4 * work;
    for _ in 0..5 {
        let work = rng.u32(16..64).into();
        let timed = vec![Segment { key: 0, block: 0, ns: time_ns(work) }];
        estimator.split(&mut Piece { weight: 100.0, work, is_sampled: true, timed, ..Piece::default() });
    }
    for work in [16.0, 63.0] {
        let estimate = estimator.skipped(0, Skipped { segments: 100, work: 100.0 * work }).unwrap();
        assert!((estimate / (100.0 * time_ns(work)) - 1.0).abs() < 1e-6, "{estimate}");
    }
}

#[test]
fn shares_add_up_to_the_measured_length_whatever_the_piece() {
    let (mut rng, mut estimator) = (Rng::with_seed(3), Estimator::default());
    for _ in 0..5000 {
        let segment = |_| Segment { key: rng.u32(..8), block: rng.u32(..200), ns: rng.f64() * 1e5 };
        let timed: Vec<_> = (0..6).map(segment).collect::<Vec<_>>()[..rng.usize(..6)].to_vec();
        let counts = (0..rng.u32(..6)).map(|_| (rng.u32(..12), rng.u32(1..1000))).collect();
        let pause = rng.bool().then(|| Pause { key: 0, ns: rng.f64() * 1e9 });
        let untimed_ns = rng.f64().powi(8) * 1e9;
        let length_ns = untimed_ns + timed.iter().map(|segment| segment.ns).sum::<f64>();
        let mut piece = Piece { key: rng.u32(..3), timed, counts, untimed_ns, pause, ..Piece::default() };
        let shares = estimator.split(&mut piece);
        assert!(shares.iter().all(|share| share.estimated_ns >= 0.0));
        let sum: f64 = shares.iter().map(|share| share.timed_ns + share.estimated_ns).sum();
        assert!((sum - length_ns).abs() <= 1e-6 * length_ns, "{sum} of {length_ns}");
    }
}

#[test]
fn thinning_keeps_a_rare_path_as_seldom_as_the_frequent_one_in_its_series() {
    let (mut thinning, mut kept) = (Thinning::new(1), [0u32; 3]);
    for _ in 0..3600 {
        // Paths 0 and 1 share a series. Path 2 is alone in its own.
        for (key, series, timed, untimed) in [(0, 0, 100, 4900), (1, 0, 20, 0), (2, 1, 20, 0)] {
            thinning.count(key, series, timed, untimed);
        }
        thinning.update(SECOND);
        for (key, timed) in [(0, 100), (1, 20), (2, 20)] {
            kept[key] += (0..timed).filter(|_| thinning.keeps(key as Key)).count() as u32;
        }
    }
    assert_eq!((kept[0], kept[2]), (360_000, 72_000));
    assert!(kept[1].abs_diff(1440) < 150, "{kept:?}");
}
