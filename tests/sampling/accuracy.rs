//! The sums, their reported error and their cost, for every load.

use super::loads;
use super::world::{Second, Sums, World};

/// The first seconds are not judged: the layer starts with no samples.
const WARM_UP: usize = 2;

#[derive(Debug, Default)]
struct Outcome {
    /// The largest share of any 10 s that was under the wrong span, and the mean share.
    worst_misplaced: f64,
    mean_misplaced: f64,
    /// The largest error in any minute of a span with 5% of the time.
    worst_span: f64,
    mean_reported_error: f64,
    /// The least that the reported error was of the real one, while that was over 1%.
    least_honesty: f64,
    cost: f64,
}

fn add_up(seconds: &[Second]) -> (Sums, Sums) {
    let (mut truth, mut reported) = (Sums::new(), Sums::new());
    for second in seconds {
        second.truth.iter().for_each(|(name, ns)| *truth.entry(name).or_default() += ns);
        second.reported.iter().for_each(|(name, ns)| *reported.entry(name).or_default() += ns);
    }
    (truth, reported)
}

fn run(load: &str, seconds: usize, seed: u64) -> Vec<Second> {
    let (mut world, mut step) = (World::new(seed), loads::named(load));
    while world.seconds.len() <= seconds {
        step(&mut world);
    }
    world.seconds[WARM_UP..seconds].to_vec()
}

fn judge(seconds: &[Second]) -> Outcome {
    let mut outcome = Outcome { least_honesty: f64::MAX, ..Outcome::default() };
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
const USUAL: (f64, f64) = (0.02, 0.05);
const HARD: (f64, f64) = (0.05, 0.08);

#[track_caller]
fn check(load: &str, seconds: usize, seed: u64, (misplaced, span): (f64, f64)) {
    let outcome = judge(&run(load, seconds, seed));
    let text = format!("{load}, seed {seed}: {outcome:.4?}");
    println!("{text}");
    assert!(outcome.worst_misplaced <= misplaced && outcome.worst_span <= span, "{text}");
    assert!(outcome.least_honesty >= 0.5, "the reported error is too low: {text}");
    assert!(
        outcome.mean_reported_error <= 4.0 * outcome.mean_misplaced + 0.01,
        "the reported error is too high: {text}"
    );
    assert!(outcome.cost <= 0.01, "{text}");
}

macro_rules! loads {
    ($($test:ident: $load:literal, $limits:ident;)*) => {$(
        #[test]
        #[cfg_attr(debug_assertions, ignore = "it takes minutes unless it is optimised")]
        fn $test() {
            check($load, 75, 1, $limits);
            check($load, 75, 22, $limits);
        }
    )*};
}

loads! {
    steps_that_are_all_alike: "steady", USUAL;
    every_kernel_is_log_normal: "log-normal", USUAL;
    every_kernel_has_a_heavy_tail: "pareto", HARD;
    one_span_follows_a_length_that_no_field_gives: "lengths", USUAL;
    one_step_in_ten_has_a_prompt: "prefills", USUAL;
    one_step_in_ten_has_a_prompt_and_says_so: "prefills with a field", USUAL;
    a_span_that_runs_once_has_spikes: "spike in all_reduce", USUAL;
    every_call_of_a_span_has_a_spike_in_some_steps: "spike in every attn", USUAL;
    one_call_among_many_has_a_spike: "spike in one attn", HARD;
    a_span_works_in_every_eighth_step: "periodic", USUAL;
    a_span_becomes_slower: "regression", USUAL;
    the_host_blocks_in_one_span: "host blocks", USUAL;
    the_routing_to_experts_drifts: "experts", USUAL;
    the_shape_of_steps_changes: "changing shape", USUAL;
    a_step_is_one_prefill_and_up_to_60_decodes: "flat request", USUAL;
    two_models_share_their_spans: "two models", USUAL;
    the_first_step_is_far_slower: "slow warm-up", USUAL;
    a_rare_step_is_a_hundred_times_as_long: "rare long step", USUAL;
    a_rare_step_is_a_hundred_times_as_long_and_says_so: "rare long step with a field", USUAL;
    steps_are_too_short_to_measure_singly: "short steps", HARD;
    short_steps_have_a_rare_stall: "short steps that stall", HARD;
    short_steps_come_in_bursts: "short steps in bursts", HARD;
    recorded_minilm: "minilm", USUAL;
    recorded_llama: "llama", USUAL;
    recorded_bert: "bert", USUAL;
}

#[test]
#[cfg_attr(debug_assertions, ignore = "it takes minutes unless it is optimised")]
fn nothing_drifts_in_an_hour() {
    check("two models", 3600, 3, USUAL);
}

#[test]
fn the_reported_times_add_up_to_the_time_in_spans() {
    for load in ["prefills", "experts", "host blocks", "flat request"] {
        let (truth, reported) = add_up(&run(load, 6, 4));
        let (truth, reported): (f64, f64) = (truth.values().sum(), reported.values().sum());
        assert!((reported / truth - 1.0).abs() < 1e-3, "{load}: {reported} for {truth}");
    }
}

#[test]
fn a_rare_span_gets_as_many_entries_for_its_histogram_as_a_frequent_one() {
    let seconds = run("steady", 12, 5);
    let drawn = |name| f64::from(seconds.iter().filter_map(|second| second.drawn.get(name)).sum::<u32>());
    assert!(drawn("head") > 100.0 && (0.7..1.4).contains(&(drawn("norm") / drawn("head"))));
}
