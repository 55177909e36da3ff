//! The real planner and estimator with a made-up clock, and events that cost what they do on an H100.

use std::sync::Arc;

use fastrand::Rng;

use crate::judge::{HARD, Second, Sums, USUAL, add_up, check};
use crate::loads;
use crate::sampling::*;
use crate::world::{Machine, StepFields, World};

const EVENT_NS: f64 = 2000.0;
const COUNTING_NS: f64 = 100.0;
const TICK_NS: f64 = 10e6;
const PLAN_EVERY_NS: f64 = 100e6;

struct Open {
    key: Key,
    is_timed: bool,
}

struct Paper {
    rng: Rng,
    now: f64,
    seconds: Vec<Second>,
    planner: Planner,
    gaps: StepGaps,
    allowance: Allowance,
    estimator: Estimator,
    plan_maker: PlanMaker,
    spending: Spending,
    planned_at: f64,
    stretch: Stretch<StepFields>,
    /// The fields of the open step. Between steps there are none.
    fields: StepFields,
    has_labels: bool,
    /// By key: the name, its number, and the keys of the children.
    paths: Vec<(&'static str, u32, Vec<Key>)>,
    open: Vec<Open>,
    interval_ns: f64,
    pause: Option<Pause>,
    /// The true time that the estimator has yet to report: by key for the open step, and by name for earlier ones.
    in_step: Vec<f64>,
    unreported: Sums,
}

impl Paper {
    fn new(seed: u64) -> Self {
        let mut planner = Planner::new(Arc::default(), seed);
        planner.add_path(OUTSIDE);
        Self {
            rng: Rng::with_seed(seed + 1),
            now: 1.0,
            seconds: Vec::new(),
            planner,
            gaps: StepGaps::default(),
            allowance: Allowance::new(tracing_cuda::Budget::default().share()),
            estimator: Estimator::default(),
            plan_maker: PlanMaker::default(),
            spending: Spending::default(),
            planned_at: 0.0,
            stretch: Stretch::default(),
            paths: vec![("", 0, Vec::new())],
            open: Vec::new(),
            interval_ns: 0.0,
            pause: None,
            in_step: vec![0.0],
            unreported: Sums::new(),
            fields: StepFields::default(),
            has_labels: false,
        }
    }

    fn innermost(&self) -> Key {
        self.open.last().map_or(OUTSIDE, |open| open.key)
    }

    fn second(&mut self) -> &mut Second {
        let index = (self.now / 1e9) as usize;
        self.seconds.resize(self.seconds.len().max(index + 1), Second::default());
        &mut self.seconds[index]
    }

    fn may_count(&self) -> bool {
        !self.planner.is_timing_segment() && self.pause.is_none() && !self.allowance.has_free_events()
    }

    fn pass(&mut self, boundary: Boundary, next: Key, own: Option<Purpose>, is_step: bool) -> Decision {
        let now = self.now as u64;
        let decision = self.planner.at_boundary(&boundary, next, now, EVENT_NS, &self.allowance);
        let is_free = self.allowance.has_free_events();
        let purpose = own.or(decision.event).or((is_free || self.pause.is_some()).then_some(Purpose::Sample));
        if let Some(purpose) = purpose {
            if is_free {
                self.allowance.use_free_event();
            } else {
                self.planner.pay(purpose, EVENT_NS, now, &self.allowance);
                self.spending.step_events += f64::from(purpose == Purpose::Step);
                self.second().cost_ns += EVENT_NS;
            }
            self.take_counts();
            // An event's cost is taken off only to within some hundreds of nanoseconds.
            let ns = std::mem::take(&mut self.interval_ns) + 600.0 * (self.rng.f64() - 0.5);
            let (key, gaps_ns) = self.gaps.take();
            let between_steps = (gaps_ns > 0).then_some(Pause { key, ns: gaps_ns as f64 });
            let is_extra = self.planner.is_timing_extra() || self.pause.is_some();
            self.stretch.end_interval(Some(ns), self.pause.take().or(between_steps), is_extra);
            if is_step || self.stretch.is_full() {
                self.report();
            }
        } else if is_step && self.has_labels {
            self.take_counts();
        }
        self.planner.pass_boundary(decision, next, purpose.is_some());
        decision
    }

    fn take_counts(&mut self) {
        self.planner.take_counts(|key, slots| {
            if slots.count() > 0 {
                self.stretch.add(key, slots, self.fields);
            }
        });
    }

    fn label_true_times(&mut self) {
        for (path, ns) in self.paths.iter().zip(&mut self.in_step).skip(1).filter(|(_, ns)| **ns > 0.0) {
            *self.unreported.entry((self.fields.model, path.0)).or_default() += std::mem::take(ns);
        }
    }

    fn report(&mut self) {
        self.label_true_times();
        self.estimator.split(&mut self.stretch, |fields| {
            let mut labels = LabelKeys::default();
            if let Some(letter) = fields.model.bytes().next() {
                labels.push(letter.into());
                labels.push(256 + fields.tenant);
            }
            labels
        });
        let mut second = std::mem::take(self.second());
        for part in self.stretch.take_parts().filter(|part| part.key != OUTSIDE) {
            *second.reported.entry((part.tag.model, self.paths[part.key as usize].0)).or_default() += part.ns;
        }
        for (name, ns) in &mut self.unreported {
            *second.truth.entry(*name).or_default() += std::mem::take(ns);
        }
        if self.now - self.planned_at >= PLAN_EVERY_NS {
            let elapsed_ns = self.now - std::mem::replace(&mut self.planned_at, self.now);
            let spending = Spending {
                now: self.now as u64,
                elapsed_ns,
                event_ns: EVENT_NS,
                ..std::mem::take(&mut self.spending)
            };
            second.cost_ns += spending.other_ns;
            let plan = self.plan_maker.make(&mut self.estimator, spending, &self.allowance);
            self.planner.follow(&Arc::new(plan));
            second.error = self.estimator.error();
        }
        *self.second() = second;
    }
}

impl Machine for Paper {
    fn work(&mut self, micros: f64) {
        let key = self.innermost();
        self.in_step[key as usize] += micros * 1e3;
        self.interval_ns += micros * 1e3;
        self.now += micros * 1e3;
    }

    fn block(&mut self, micros: f64) {
        self.work(micros);
        if micros * 1e3 >= 2.0 * TICK_NS {
            self.pause = Some(Pause { key: self.innermost(), ns: micros * 1e3 });
        }
    }

    fn enter(&mut self, name: &'static str, fields: StepFields) {
        let parent = self.innermost() as usize;
        let known = self.paths[parent].2.iter().copied().find(|&key| self.paths[key as usize].0 == name);
        let key = known.unwrap_or_else(|| {
            let key = self.planner.add_path(self.paths.len() as Key);
            let number = self.paths.iter().find(|path| path.0 == name).map_or(key, |path| path.1);
            self.paths.push((name, number, Vec::new()));
            self.paths[parent].2.push(key);
            self.in_step.push(0.0);

            key
        });
        self.spending.other_ns += COUNTING_NS;
        self.plan_maker.count_calls(key, self.paths[key as usize].1, 1);
        let is_step = self.open.is_empty();
        let mut is_timed = false;
        self.has_labels = !fields.model.is_empty();
        if is_step || !self.may_count() || !self.planner.count_enter(key) {
            let boundary = if is_step {
                Boundary::StepEnter {
                    sizes: [fields.size, 0.0, 0.0, 0.0],
                    idle_ns: self.gaps.begin_step(self.now as u64),
                    waking_ns: 0.0,
                }
            } else {
                Boundary::Enter
            };
            let decision = self.pass(boundary, key, None, is_step);
            is_timed = decision.times_entry;
            *self.second().drawn.entry(name).or_default() += u32::from(decision.is_drawn);
        }
        self.fields = fields;
        self.open.push(Open { key, is_timed });
    }

    fn exit(&mut self) {
        let Open { is_timed, .. } = self.open.pop().expect("a span is open");
        let (parent, is_step) = (self.innermost(), self.open.is_empty());
        if is_step || is_timed || !self.may_count() || !self.planner.count_exit(parent) {
            let own = is_timed.then_some(if is_step { Purpose::Step } else { Purpose::Sample });
            self.pass(Boundary::Exit, parent, own, is_step);
        }
        if is_step {
            self.planner.end_step();
            self.gaps.end_step(parent, self.now as u64);
            self.label_true_times();
            self.fields = StepFields::default();
        }
    }

    fn seconds(&self) -> f64 {
        self.now / 1e9
    }
}

/// The first two seconds are left out, since the layer starts with no samples.
fn run(load: &str, seconds: usize, seed: u64) -> Vec<Second> {
    let (mut paper, mut step) = (Paper::new(seed), loads::named(load));
    let mut world =
        World { rng: Rng::with_seed(seed + 2), fields: StepFields::default(), machine: &mut paper };
    while world.machine.seconds() < seconds as f64 + 1.0 {
        step(&mut world);
    }
    paper.seconds[2..seconds].to_vec()
}

macro_rules! loads {
    ($($test:ident: $load:literal, $limits:ident;)*) => {$(
        #[test]
        #[cfg_attr(debug_assertions, ignore = "it takes minutes unless it is optimised")]
        fn $test() {
            check($load, &run($load, 75, 1), $limits);
            check($load, &run($load, 75, 22), $limits);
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
    two_models_share_short_steps: "short steps of two models", USUAL;
    two_models_take_long_turns_at_short_steps: "short steps of two models in turns", USUAL;
    a_label_tells_prefills_from_decodes: "decodes and prefills by label", USUAL;
    a_label_with_200_values_says_nothing: "tenants that are all alike", USUAL;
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
    for load in ["two models", "decodes and prefills by label"] {
        check(load, &run(load, 3600, 3), USUAL);
    }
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
