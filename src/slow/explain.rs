//! Works out what set a slow step apart from the usual ones.

use std::cmp::Reverse;
use std::time::UNIX_EPOCH;

use serde::Serialize;

use super::judge::Slowness;
use super::usual::{UsualStep, field_number, queued_ns, step_ns};
use crate::clock;
use crate::model::{CallPath, Node, Step, Value, Verdict};

/// A span's excess counts as shown by the samples only if it is this many times the span's error.
const CERTAINTY: f64 = 3.0;
/// A span is named if it has this share of the step's excess.
const LEAST_SHARE: f64 = 0.1;
const MAX_SPANS: usize = 5;
/// A field differs if it is this many mean deviations from its mean, and also this share of the larger of the two.
const FIELD_DEVIATIONS: f64 = 4.0;
const FIELD_SHARE: f64 = 0.25;
/// An idle time is long if it is this many times the usual one, and longer than both this time and a usual step.
const IDLE_RATIO: f64 = 10.0;
const LEAST_IDLE_NS: f64 = 10e6;
/// The share of the excess that has to point to the host or to the GPU.
const MAJORITY: f64 = 0.6;

/// A step that was slow, and what is known of the cause.
#[derive(Debug)]
pub(super) struct SlowStep {
    /// Nanoseconds since the Unix epoch.
    pub(super) start_ns: u64,
    pub(super) node: Node,
    pub(super) work: Option<f64>,
    pub(super) ns: u64,
    pub(super) usual_ns: u64,
    pub(super) severity: f64,
    /// Largest excess first.
    pub(super) spans: Vec<SlowSpan>,
    /// The excess that the samples show to be in spans with too little of it to be named.
    pub(super) other_spans_ns: u64,
    /// The excess that the samples do not show to be in any one span.
    pub(super) unexplained_ns: u64,
    pub(super) fields: Vec<UnusualField>,
    pub(super) long_idle_ns: Option<u64>,
    pub(super) late: Option<LateSide>,
}

#[derive(Debug)]
pub(super) struct SlowSpan {
    pub(super) path: CallPath,
    pub(super) ns: u64,
    pub(super) excess_ns: u64,
    pub(super) error_ns: u64,
}

#[derive(Debug)]
pub(super) struct UnusualField {
    pub(super) name: String,
    pub(super) value: Value,
    pub(super) usual: Value,
}

/// Which side held a slow step up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum LateSide {
    /// The GPU had work queued during the excess.
    Gpu,
    /// The GPU kept running out of work.
    Host,
    /// The host stood still. Events cannot tell a host that is busy from one that waits for the GPU.
    HostOrWait,
}

impl SlowStep {
    pub(super) fn explain(step: &Step, slowness: &Slowness<'_>) -> Self {
        let &Slowness { usual, usual_ns, severity } = slowness;
        let excess_ns = step_ns(step) - usual_ns;
        let mut spans = spans_with_excess(step, slowness);
        let shown_ns: u64 = spans.iter().map(|span| span.excess_ns).sum();
        spans.retain(|span| span.excess_ns as f64 >= LEAST_SHARE * excess_ns);
        spans.sort_by_key(|span| Reverse(span.excess_ns));
        spans.truncate(MAX_SPANS);
        spans.shrink_to_fit();
        let named_ns: u64 = spans.iter().map(|span| span.excess_ns).sum();

        let least_idle_ns = (IDLE_RATIO * usual.idle_ns().unwrap_or(0.0)).max(LEAST_IDLE_NS).max(usual_ns);
        Self {
            start_ns: start_ns(step),
            node: step.node().clone(),
            work: step.work(),
            ns: clock::nanos(step.time()),
            usual_ns: usual_ns as u64,
            severity,
            spans,
            other_spans_ns: shown_ns - named_ns,
            unexplained_ns: (excess_ns as u64).saturating_sub(shown_ns),
            fields: unusual_fields(step, usual),
            long_idle_ns: step.idle_before().map(clock::nanos).filter(|&ns| ns as f64 > least_idle_ns),
            late: late_side(step, slowness, shown_ns as f64),
        }
    }
}

/// When the host entered the step, in nanoseconds since the Unix epoch.
pub(super) fn start_ns(step: &Step) -> u64 {
    step.entry().host_start().duration_since(UNIX_EPOCH).map_or(0, clock::nanos)
}

/// The spans that the step's samples show to have taken longer than usual.
fn spans_with_excess(step: &Step, slowness: &Slowness<'_>) -> Vec<SlowSpan> {
    let mut spans = Vec::new();
    for span in step.spans() {
        let (ns, error_ns) = (clock::nanos(span.time()), clock::nanos(span.error()));
        let excess_ns = ns as f64 - slowness.usual.share_of(span) * slowness.usual_ns;
        if excess_ns > CERTAINTY * error_ns as f64 {
            spans.push(SlowSpan { path: span.path().clone(), ns, excess_ns: excess_ns as u64, error_ns });
        }
    }
    spans
}

fn unusual_fields(step: &Step, usual: &UsualStep) -> Vec<UnusualField> {
    let mut fields = Vec::new();
    for (name, value) in step.entry().fields() {
        let Some((number, field)) = field_number(value).zip(usual.field(name)) else { continue };
        let least =
            (FIELD_DEVIATIONS * field.deviation).max(FIELD_SHARE * number.abs().max(field.mean.abs()));
        let usual = match value {
            Value::Bool(_) => Value::Bool(field.mean > 0.5),
            Value::Int(_) => Value::Int(field.mean.round() as i64),
            _ => Value::Float(field.mean),
        };
        if (number - field.mean).abs() > least && usual != *value {
            fields.push(UnusualField { name: name.to_owned(), value: value.clone(), usual });
        }
    }
    fields
}

/// `shown_ns` is the part of the excess that the samples show to be in some span.
fn late_side(step: &Step, slowness: &Slowness<'_>, shown_ns: f64) -> Option<LateSide> {
    let most_ns = MAJORITY * (step_ns(step) - slowness.usual_ns);
    let more_queued_ns = queued_ns(step) - slowness.usual.queued_share() * slowness.usual_ns;
    // The GPU had all of the step's work for at least this long, since the host had already left the step.
    let after_host_ns = step_ns(step) - step.entry().host_time().as_nanos() as f64;
    if more_queued_ns.max(after_host_ns) >= most_ns {
        Some(LateSide::Gpu)
    } else if step.verdict() == Some(Verdict::HostBound) && shown_ns >= most_ns {
        Some(LateSide::Host)
    } else if queued_ns(step) < most_ns {
        Some(LateSide::HostOrWait)
    } else {
        None
    }
}
