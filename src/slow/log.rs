//! Keeps the worst slow steps of each hour for a day.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::explain::{SlowStep, start_ns};
use super::judge::{Judgement, StepJudge};
use super::report::{SlowSteps, StepCounts};
use crate::clock::SECOND;
use crate::model::{Batch, Sink, lock};

pub(super) const HOUR_NS: u64 = 3600 * SECOND;
pub(crate) const KEPT_FOR_NS: u64 = 24 * HOUR_NS;
pub(super) const STEPS_PER_HOUR: usize = 100;

#[derive(Default)]
struct LoggedHour {
    /// Worst first.
    steps: Vec<Arc<SlowStep>>,
    counts: StepCounts,
}

/// The slow steps, by hours since the Unix epoch. Clones share them. Only the worker and readers take the lock.
#[derive(Clone, Default)]
pub(crate) struct SlowLog(Arc<Mutex<BTreeMap<u64, LoggedHour>>>);

/// The earliest hour that overlaps the day before `now`.
fn first_hour(now: u64) -> u64 {
    now.saturating_sub(KEPT_FOR_NS) / HOUR_NS
}

impl SlowLog {
    pub(crate) fn read(&self, now: u64) -> SlowSteps {
        let mut report = SlowSteps::default();
        for (_, hour) in lock(&self.0).range(first_hour(now)..) {
            report.steps.extend_from_slice(&hour.steps);
            report.counts.measured += hour.counts.measured;
            report.counts.unjudged += hour.counts.unjudged;
            report.counts.slow += hour.counts.slow;
        }
        report.steps.sort_by_key(|step| step.start_ns);
        report
    }
}

/// Fills a [`SlowLog`] from the steps of each batch.
pub(crate) struct SlowStepSink {
    judge: StepJudge,
    log: SlowLog,
}

impl SlowStepSink {
    pub(crate) fn new(log: SlowLog) -> Self {
        Self { judge: StepJudge::default(), log }
    }
}

impl Sink for SlowStepSink {
    fn consume(&mut self, batch: &Batch) {
        let mut hours = lock(&self.log.0);
        for step in batch.steps() {
            let now = start_ns(step);
            while let Some(oldest) = hours.first_entry().filter(|oldest| *oldest.key() < first_hour(now)) {
                oldest.remove();
            }
            let hour = hours.entry(now / HOUR_NS).or_default();
            hour.counts.measured += 1;
            match self.judge.judge(step) {
                Judgement::Unknown => hour.counts.unjudged += 1,
                Judgement::Ordinary => {}
                Judgement::Slow(slowness) => {
                    hour.counts.slow += 1;
                    let rank = hour.steps.partition_point(|other| other.severity >= slowness.severity);
                    if rank < STEPS_PER_HOUR {
                        hour.steps.truncate(STEPS_PER_HOUR - 1);
                        hour.steps.insert(rank, Arc::new(SlowStep::explain(step, &slowness)));
                    }
                }
            }
        }
    }
}
