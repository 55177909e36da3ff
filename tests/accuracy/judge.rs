//! Compares what a layer reported with the truth.

use std::collections::BTreeMap;

/// Nanoseconds by the label `model`, which is empty in most loads, and the name of the span.
pub type Sums = BTreeMap<(&'static str, &'static str), f64>;

/// What happened in one second.
#[derive(Clone, Default)]
pub struct Second {
    pub truth: Sums,
    pub reported: Sums,
    pub error: f64,
    pub cost_ns: f64,
    pub drawn: BTreeMap<&'static str, u32>,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// The largest share of any 10 s that was under the wrong span, and the mean share.
    pub worst_misplaced: f64,
    mean_misplaced: f64,
    /// The largest error in any minute of a span with 5% of the time.
    pub worst_span: f64,
    pub mean_reported_error: f64,
    /// The least that the reported error was of the real one, while that was over 1%.
    least_honesty: f64,
    cost: f64,
}

pub fn add_up(seconds: &[Second]) -> (Sums, Sums) {
    let (mut truth, mut reported) = (Sums::new(), Sums::new());
    for second in seconds {
        second.truth.iter().for_each(|(name, ns)| *truth.entry(*name).or_default() += ns);
        second.reported.iter().for_each(|(name, ns)| *reported.entry(*name).or_default() += ns);
    }
    (truth, reported)
}

pub fn judge(seconds: &[Second]) -> Outcome {
    let mut outcome = Outcome { least_honesty: f64::INFINITY, ..Outcome::default() };
    let windows = (seconds.len() - 9) as f64;
    for window in seconds.windows(10) {
        let (truth, reported) = add_up(window);
        let differences = truth.iter().map(|(name, ns)| reported.get(name).unwrap_or(&0.0) - ns);
        let (over, under) =
            differences.fold((0.0, 0.0), |(over, under), ns| (over + ns.max(0.0), under - ns.min(0.0)));
        let misplaced = f64::max(over, under) / truth.values().sum::<f64>();
        let error = window.iter().rfind(|second| second.error > 0.0).map_or(0.0, |second| second.error);
        outcome.worst_misplaced = outcome.worst_misplaced.max(misplaced);
        outcome.mean_misplaced += misplaced / windows;
        outcome.mean_reported_error += error / windows;
        if misplaced > 0.01 {
            outcome.least_honesty = outcome.least_honesty.min(error / misplaced);
        }
    }
    for minute in seconds.windows(60).step_by(5) {
        let (truth, reported) = add_up(minute);
        let total: f64 = truth.values().sum();
        for (name, ns) in truth.iter().filter(|(_, ns)| **ns >= total / 20.0) {
            outcome.worst_span = outcome.worst_span.max((reported[name] / ns - 1.0).abs());
        }
    }
    outcome.cost = seconds.iter().map(|second| second.cost_ns).sum::<f64>() / (seconds.len() as f64 * 1e9);
    outcome
}

/// The most that may be under the wrong span in any 10 s, and the largest error of a span's sum over a minute.
pub const USUAL: (f64, f64) = (0.02, 0.05);
pub const HARD: (f64, f64) = (0.05, 0.08);

#[track_caller]
pub fn check(load: &str, seconds: &[Second], (misplaced, span): (f64, f64)) {
    let outcome = judge(seconds);
    let text = format!("{load}: {outcome:.4?}");
    println!("{text}");
    assert!(outcome.worst_misplaced <= misplaced && outcome.worst_span <= span, "{text}");
    assert!(outcome.least_honesty >= 0.5, "the reported error is too low: {text}");
    assert!(
        outcome.mean_reported_error <= 4.0 * outcome.mean_misplaced + 0.01,
        "the reported error is too high: {text}"
    );
    assert!(outcome.cost <= 0.01, "{text}");
}
