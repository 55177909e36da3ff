//! Calls, times, samples and steps on their way to a batch.
//!
//! A result waits here until its labels have settled, and until its stream is known to be one that work runs on.

use super::labels::{Labels, is_same_scope};
use super::stream_check::{DeviceStream, StreamChecks, StreamState};
use super::tree::{CallTree, LabelSetId};
use crate::model::{Batch, Calls, Entry, KernelTime, Sample, SpanTime, Step, StepSplit, StreamTime, Verdict};
use crate::shared::{KernelPart, PathId};

/// With more results waiting than this, they are all passed on as they stand.
const MAX_WAITING: usize = 64 * 1024;

/// Whether somebody is waiting for results.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    Usual,
    /// An export may be the program's last, so results no longer wait for a verdict on their stream.
    Awaited,
    /// Results do not wait for their labels either.
    Flushing,
}

pub(super) enum Amount {
    Calls { count: u64, work: Option<f64> },
    Time(StreamTime),
    Kernel(KernelPart, u64),
    Sample { entry: Entry, typical_ns: Option<u64>, verdict: Option<Verdict> },
    Step(Box<(Entry, StepSplit)>),
}

struct WaitingResult {
    path: PathId,
    labels: Labels,
    /// Calls have none, since they are right whichever stream is bound.
    stream: Option<DeviceStream>,
    amount: Amount,
}

#[derive(Default)]
pub(super) struct Results {
    waiting: Vec<WaitingResult>,
    spare: Vec<WaitingResult>,
    /// By path, where its latest calls and its latest time may be in `waiting`.
    latest: Vec<[usize; 2]>,
}

impl Results {
    /// Calls and times are added to the path's latest ones if they have the same labels and stream.
    #[inline]
    pub(super) fn add(
        &mut self,
        path: PathId,
        labels: &Labels,
        stream: Option<DeviceStream>,
        amount: Amount,
    ) {
        if let Amount::Calls { .. } | Amount::Time(_) = amount {
            self.latest.resize(self.latest.len().max(path as usize + 1), [0; 2]);
            let index = &mut self.latest[path as usize][usize::from(stream.is_some())];
            let is_alike = |it: &&mut WaitingResult| {
                it.path == path && it.stream == stream && is_same_scope(&it.labels, labels)
            };
            match (self.waiting.get_mut(*index).filter(is_alike).map(|latest| &mut latest.amount), &amount) {
                (Some(Amount::Time(sum)), Amount::Time(more)) => return *sum += *more,
                (Some(Amount::Calls { count, work }), Amount::Calls { count: more, work: more_work }) => {
                    return (*count, *work) =
                        (*count + more, work.zip(*more_work).map(|(one, other)| one + other));
                }
                _ => *index = self.waiting.len(),
            }
        }
        self.waiting.push(WaitingResult { path, labels: labels.clone(), stream, amount });
    }

    /// Moves what need not wait into the batch. Gives how many samples were withheld.
    pub(super) fn release(
        &mut self,
        batch: &mut Batch,
        tree: &mut CallTree,
        checks: &StreamChecks,
        urgency: Urgency,
        now: u64,
    ) -> u64 {
        let urgency = if self.waiting.len() > MAX_WAITING { Urgency::Flushing } else { urgency };
        // Neighbours nearly always have the same labels and stream. The label set is `None` while they are unsettled.
        let mut last_labels: Option<(Labels, Option<LabelSetId>)> = None;
        let (mut last_stream, mut withheld) = ((None, StreamState::Working), 0);
        for result in self.waiting.drain(..) {
            if last_stream.0 != result.stream {
                last_stream =
                    (result.stream, result.stream.map_or(StreamState::Working, |it| checks.state(it, now)));
            }
            last_labels.take_if(|(labels, _)| !is_same_scope(labels, &result.labels));
            let (_, label_set) = last_labels.get_or_insert_with(|| {
                let is_settled = urgency == Urgency::Flushing
                    || result.labels.as_ref().is_none_or(|scope| scope.is_settled(now));
                (result.labels.clone(), is_settled.then(|| tree.label_set(&result.labels)))
            });
            let node = match (last_stream.1, *label_set) {
                (StreamState::Empty, _) => {
                    withheld += u64::from(matches!(result.amount, Amount::Sample { .. }));
                    continue;
                }
                (state, Some(labels)) if state == StreamState::Working || urgency != Urgency::Usual => {
                    tree.node(result.path, labels)
                }
                _ => {
                    self.spare.push(result);
                    continue;
                }
            };
            match result.amount {
                Amount::Calls { count, work } if tree.path(result.path).key.place.is_bound() => {
                    batch.calls.push(Calls { node, count, work });
                }
                Amount::Calls { count, work } => batch.unbound_calls.push(Calls { node, count, work }),
                Amount::Kernel(KernelPart { device, kernel, .. }, ns) => {
                    batch.kernel_times.push(KernelTime { node, device, kernel, ns });
                }
                Amount::Time(time) => batch.times.push(SpanTime { node, time }),
                Amount::Sample { entry, typical_ns, verdict } => {
                    batch.samples.push(Sample { entry, node, typical_ns, verdict })
                }
                Amount::Step(step) => batch.steps.push(Step { entry: step.0, node, split: step.1 }),
            }
        }
        std::mem::swap(&mut self.waiting, &mut self.spare);
        withheld
    }
}
