//! The rule, the explanations and the log, on made-up steps with a made-up clock.

use std::sync::Arc;

use fastrand::Rng;

use super::judge::{MAX_BYTES, StepJudge};
use super::log::{HOUR_NS, STEPS_PER_HOUR, SlowLog, SlowStepSink};
use super::report::SlowSteps;
use crate::clock::SECOND;
use crate::model::{
    Batch, CallPath, Entry, EntryId, Fields, Node, NodeData, PathData, Sink, Site, Step, StepSpan, StepSplit,
    Thread, Untimed, Value, Verdict,
};

const MS: f64 = 1e6;

/// Makes steps `decode` with the spans `attn` and `mlp`, and gives them to a sink.
struct MadeUpServer {
    paths: [CallPath; 3],
    log: SlowLog,
    sink: SlowStepSink,
    now: u64,
}

impl MadeUpServer {
    fn new() -> Self {
        let path = |id, name: &str, parent: Option<&CallPath>| {
            let site = Arc::new(Site { name: name.into(), ..Site::default() });
            CallPath(Arc::new(PathData { id, parent: parent.cloned(), site, device: None }))
        };
        let (decode, log) = (path(0, "decode", None), SlowLog::default());
        let paths = [path(1, "attn", Some(&decode)), path(2, "mlp", Some(&decode)), decode];
        let now = 1000 * 24 * HOUR_NS + (3 * 3600 + 12 * 60 + 7) * SECOND;
        Self { paths, sink: SlowStepSink::new(log.clone()), log, now }
    }

    fn node(&self, id: u32, model: &str) -> Node {
        let mut labels = Fields::default();
        labels.set("model".into(), Value::Text(model.into()));
        Node(Arc::new(NodeData { id, path: self.paths[2].clone(), labels }))
    }

    /// A step whose spans were measured exactly, with the host far ahead.
    fn step(&self, attn_ms: f64, mlp_ms: f64) -> Step {
        let span = |(path, ms): (&CallPath, f64)| StepSpan {
            path: path.clone(),
            ns: ms * MS,
            error_ns: 0.0,
            queued_ns: ms * MS,
        };
        let entry = Entry {
            id: EntryId::MIN,
            parent: None,
            is_step: true,
            site: Arc::default(),
            thread: Arc::new(Thread { id: 1, name: None }),
            fields: Fields::default(),
            host_start_ns: self.now,
            host_ns: 100_000,
            gpu: Err(Untimed::Pending),
        };
        let split = StepSplit {
            ns: ((attn_ms + mlp_ms) * MS).round() as u64,
            idle_before_ns: Some(20_000),
            work: None,
            verdict: None,
            spans: self.paths.iter().zip([attn_ms, mlp_ms]).map(span).collect(),
        };
        Step { entry, node: self.node(0, "code"), split }
    }

    fn run_with(&mut self, attn_ms: f64, mlp_ms: f64, change: impl FnOnce(&mut Step)) {
        let mut step = self.step(attn_ms, mlp_ms);
        change(&mut step);
        self.sink.consume(&Batch { steps: vec![step], ..Batch::default() });
    }

    fn run(&mut self, count: usize, attn_ms: f64, mlp_ms: f64) {
        (0..count).for_each(|_| self.run_with(attn_ms, mlp_ms, |_| ()));
    }

    fn report(&self) -> SlowSteps {
        self.log.read(self.now)
    }

    /// The last step's line, from after its labels.
    fn last_line(&self) -> String {
        let text = self.report().to_string();
        text.lines().nth_back(1).unwrap().split_once("model=code  ").unwrap().1.to_owned()
    }
}

fn set(step: &mut Step, name: &'static str, value: Value) {
    step.entry.fields.set(name.into(), value);
}

#[test]
fn a_line_names_the_span_and_the_fields_that_differ_but_no_counter() {
    let mut server = MadeUpServer::new();
    for number in 0..=50 {
        let is_slow = number == 50;
        server.run_with(if is_slow { 5.4 } else { 1.0 }, 1.4, |step| {
            set(step, "batch", Value::Int(number));
            set(step, "context", Value::Int(if is_slow { 32_000 } else { 1000 }));
            set(step, "cached", Value::Bool(!is_slow));
            set(step, "loss", Value::Float(f64::NAN));
        });
    }
    assert_eq!(
        server.report().to_string(),
        "03:12:07  decode  model=code  6.8ms (usual 2.4ms)  attn +4.4ms  context=32000 (usual 1000)  \
         cached=false (usual true)  GPU late\n\
         Slow in the last day: 1 of 51 measured steps. 5 ran too early to have a usual time. The clock is UTC."
    );
}

#[test]
fn a_span_whose_error_could_hide_its_excess_is_not_named() {
    let mut server = MadeUpServer::new();
    server.run(20, 1.0, 1.0);
    server.run_with(4.0, 2.0, |step| step.split.spans.iter_mut().for_each(|span| span.error_ns = 1.7 * MS));
    assert_eq!(
        server.last_line(),
        "6.0ms (usual 2.0ms)  the samples do not show where +4.0ms went  GPU late"
    );
    assert!(server.report().steps[0].spans.is_empty());
}

#[test]
fn a_long_idle_time_and_a_late_host_are_reported() {
    let mut server = MadeUpServer::new();
    server.run(20, 1.0, 1.0);
    for (verdict, late) in
        [(Verdict::HostBound, "host late"), (Verdict::CannotTell, "host late or in a synchronize")]
    {
        server.now += 1;
        server.run_with(2.0, 5.0, |step| {
            step.split.spans.iter_mut().for_each(|span| span.queued_ns = 0.0);
            step.split.idle_before_ns = Some(3 * SECOND);
            (step.split.verdict, step.entry.host_ns) = (Some(verdict), step.split.ns);
        });
        let expected = format!("7.0ms (usual 2.0ms)  mlp +4.0ms  attn +1.0ms  after 3.0s idle  {late}");
        assert_eq!(server.last_line(), expected);
    }
}

#[test]
fn warm_up_is_not_slow_and_does_not_spoil_the_usual_split() {
    for warm_up_steps in [1, 3, 10] {
        let mut server = MadeUpServer::new();
        server.run(warm_up_steps, 1.0, 900.0);
        server.run(40, 1.0, 1.0);
        server.run(1, 1.0, 3.0);
        assert_eq!(server.report().len(), 1);
        assert_eq!(server.last_line(), "4.0ms (usual 2.0ms)  mlp +2.0ms  GPU late");
    }
}

#[test]
fn a_step_is_not_slow_for_its_model_or_its_amount_of_work() {
    for seed in 0..5 {
        let (mut server, mut rng, mut injected) = (MadeUpServer::new(), Rng::with_seed(seed), 0);
        for number in 0..4000 {
            let (model, tokens) =
                (rng.u32(0..2), if rng.bool() { 1.0 } else { (12.0 * rng.f64()).exp2().round() });
            let scale = f64::from(1 + 4 * model) * (0.9 + 0.2 * rng.f64());
            let (mut attn_ms, mlp_ms) =
                (scale * (1.0 + 1e-5 * tokens * tokens), scale * (1.0 + 0.02 * tokens));
            if number > 100 && number % 40 == 0 && tokens == 1.0 {
                attn_ms *= 4.0;
                injected += 1;
            }
            let node = server.node(model, "either");
            server.run_with(attn_ms, mlp_ms, |step| (step.node, step.split.work) = (node, Some(tokens)));
        }
        let steps = server.report().steps;
        assert_eq!(steps.len(), injected, "seed {seed}");
        assert!(steps.iter().all(|step| step.work == Some(1.0) && step.spans[0].path.name() == "attn"));
    }
}

#[test]
fn a_burst_stays_slow_and_a_lasting_change_becomes_usual() {
    let mut server = MadeUpServer::new();
    server.run(100, 1.0, 1.0);
    server.run(100, 5.0, 1.0);
    assert_eq!(server.report().counts.slow, 100);
    server.run(1000, 5.0, 1.0);
    assert!(server.report().counts.slow < 200);
    server.now += 1;
    server.run(1, 5.0, 31.0);
    assert_eq!(server.last_line(), "36.0ms (usual 6.0ms)  mlp +30.0ms  GPU late");
}

#[test]
fn each_hour_keeps_its_worst_steps_for_a_day() {
    let mut server = MadeUpServer::new();
    server.now -= server.now % HOUR_NS;
    server.run(20, 1.0, 1.0);
    for hour in 0..50 {
        // Each hour is milder than those before it, and must still get its places.
        for number in 0..120 {
            server.run(2, 1.0, 1.0);
            server.run(1, f64::from(100 - hour + number * 7 % 120), 1.0);
            server.now += 30 * SECOND;
        }
    }
    let report = server.report();
    assert_eq!((report.len(), report.counts.slow), (24 * STEPS_PER_HOUR, 24 * 120));
    let mildest_of_last_hour = report.steps.iter().rev().take(STEPS_PER_HOUR).map(|step| step.ns).min();
    assert_eq!(mildest_of_last_hour, Some((51 + 20 + 1) * MS as u64));
    assert!(report.to_string().contains("Only the worst of each hour are listed, 2400 in all."));
    // Reading as of long ago shows all that is still held.
    assert_eq!(server.log.read(0).len(), 25 * STEPS_PER_HOUR);
    assert!(server.log.read(server.now + 25 * HOUR_NS).is_empty());
}

#[test]
fn endless_new_kinds_of_step_take_bounded_memory_and_a_busy_kind_is_remembered() {
    let (server, mut judge) = (MadeUpServer::new(), StepJudge::default());
    let (busy, mut rare) = (server.step(1.0, 1.0), server.step(1.0, 1.0));
    for id in 1..100_000 {
        rare.node = server.node(id, "rare");
        judge.severity(&rare);
        assert!(judge.bytes < MAX_BYTES + 1000);
        if id % 100 == 0 {
            assert_eq!(judge.severity(&busy), None);
        }
    }
    assert_eq!(judge.severity(&server.step(4.0, 1.0)), Some(1.0));
}
