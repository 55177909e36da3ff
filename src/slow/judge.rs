//! The one rule by which a step is slow. The list of slow steps and the flight recorder both follow it.

use foldhash::HashMap;

use super::usual::{UsualStep, step_ns};
use crate::model::Step;

/// Beyond this much memory, the half of the kinds of step that ran longest ago is forgotten.
pub(super) const MAX_BYTES: usize = 8 << 20;
/// Steps are of one kind if their work is in the same third of a doubling.
const SIZES_PER_DOUBLING: f64 = 3.0;
/// Steps are ranked as if each usually took this much longer, so that the jitter of tiny steps does not outrank all else.
const RANKING_OFFSET_NS: f64 = 1e6;

/// A node's id, and a class of the amount of work.
type SlowStepKind = (usize, Option<i32>);

/// How a step compares with the earlier steps of its kind.
pub(super) enum Judgement<'a> {
    /// Too few steps of its kind have run.
    Unknown,
    Ordinary,
    Slow(Slowness<'a>),
}

pub(super) struct Slowness<'a> {
    pub(super) usual: &'a UsualStep,
    pub(super) usual_ns: f64,
    /// The worse of two slow steps has the higher severity.
    pub(super) severity: f64,
}

#[derive(Debug, Default)]
pub(crate) struct StepJudge {
    /// Each kind, with the number of its latest step.
    kinds: HashMap<SlowStepKind, (UsualStep, u64)>,
    steps: u64,
    pub(super) bytes: usize,
}

impl StepJudge {
    /// Learns from a step, and gives its severity if it is slow.
    pub(crate) fn severity(&mut self, step: &Step) -> Option<f64> {
        match self.judge(step) {
            Judgement::Slow(slowness) => Some(slowness.severity),
            Judgement::Unknown | Judgement::Ordinary => None,
        }
    }

    /// Compares a step with the earlier ones of its kind, and learns from it.
    pub(super) fn judge(&mut self, step: &Step) -> Judgement<'_> {
        if self.bytes > MAX_BYTES {
            self.forget_oldest();
        }
        self.steps += 1;
        let size = step.work().map(|work| (SIZES_PER_DOUBLING * work.log2()).round() as i32);
        let (usual, latest_step) = self.kinds.entry((step.node().id(), size)).or_insert_with(|| {
            self.bytes += UsualStep::default().bytes();
            Default::default()
        });
        *latest_step = self.steps;
        let expected = usual.expected_time(step.work());
        self.bytes -= usual.bytes();
        usual.learn(step, expected);
        self.bytes += usual.bytes();

        let Some(expected) = expected else { return Judgement::Unknown };
        let (ns, usual_ns) = (step_ns(step), expected.usual_ns);
        if ns <= expected.limit_ns {
            return Judgement::Ordinary;
        }
        let severity = (ns - usual_ns) / (usual_ns + RANKING_OFFSET_NS);
        Judgement::Slow(Slowness { usual, usual_ns, severity })
    }

    #[cold]
    fn forget_oldest(&mut self) {
        let mut latest_steps: Vec<u64> = self.kinds.values().map(|&(_, latest)| latest).collect();
        let middle = *latest_steps.select_nth_unstable(self.kinds.len() / 2).1;
        self.kinds.retain(|_, (_, latest)| *latest > middle);
        self.bytes = self.kinds.values().map(|(usual, _)| usual.bytes()).sum();
    }
}
