//! The list of slow steps, and its text.

use std::fmt;
use std::io;
use std::sync::Arc;

use super::explain::{LateSide, SlowSpan, SlowStep};
use super::json;
use crate::clock::SECOND;
use crate::model::Value;
use crate::profile::text::escape::printable;
use crate::profile::text::format::count;

/// The text leaves out a remainder that is less than this share of a step's excess.
const LEAST_REMAINDER: f64 = 0.2;

/// The slow steps of the last day, from [`Handle::slow_steps`](crate::Handle::slow_steps). `Display` gives a line for
/// each, oldest first.
///
/// A step is slow if it took over 1.5 times the usual time of steps with its call path, labels and amount of work, and
/// is far outside their usual spread. The worst 100 of each hour are kept.
#[derive(Clone, Debug, Default)]
pub struct SlowSteps {
    pub(super) steps: Vec<Arc<SlowStep>>,
    pub(super) counts: StepCounts,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StepCounts {
    pub(super) measured: u64,
    /// The measured steps of a kind that had no usual time yet.
    pub(super) unjudged: u64,
    /// The slow steps, kept or not.
    pub(super) slow: u64,
}

impl SlowSteps {
    /// How many steps are listed.
    pub fn len(&self) -> usize {
        self.steps.len()
    }

    /// Whether no step is listed.
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Writes the JSON that `GET /slow?format=json` serves. It has `version` (1), the counts `measured_steps`,
    /// `unjudged_steps` and `slow_steps`, and the steps that were kept as `steps`, oldest first. Each has these members:
    ///
    /// | Members | Content |
    /// | --- | --- |
    /// | `start_unix_ms`, `path`, `device_id`, `labels`, `work` | Which step it was |
    /// | `time_ns`, `usual_ns` | Its GPU time, and the usual one |
    /// | `spans` | The spans that took the excess, largest first, each with `path`, `time_ns`, `excess_ns` and `error_ns` |
    /// | `other_spans_ns`, `unexplained_ns` | The excess in smaller spans, and the excess that the samples do not place |
    /// | `fields`, `long_idle_ns` | Unusual fields, each with `name`, `value` and `usual`, and a long idle time before the step |
    /// | `late` | `gpu`, `host`, `null`, or `host_or_wait` if the host may have been waiting for the GPU |
    ///
    /// # Errors
    /// If `out` fails.
    pub fn write_json(&self, out: impl io::Write) -> io::Result<()> {
        let StepCounts { measured, unjudged, slow } = self.counts;
        json::write(out, &self.steps, measured, unjudged, slow)
    }
}

impl fmt::Display for SlowSteps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let StepCounts { measured, unjudged, slow } = self.counts;
        if measured == 0 {
            return f.write_str("No step has been measured in the last day. The layer's status says why.");
        }
        for step in &self.steps {
            // Names and labels are the user's text, and must not act on a terminal or begin a line of their own.
            writeln!(f, "{}", printable(&line(step)))?;
        }
        write!(f, "Slow in the last day: {slow} of {}.", count(measured, "measured step"))?;
        if slow > self.len() as u64 {
            write!(f, " Only the worst of each hour are listed, {} in all.", self.len())?;
        }
        if unjudged > 0 {
            write!(f, " {unjudged} ran too early to have a usual time.")?;
        }
        if !self.is_empty() {
            f.write_str(" The clock is UTC.")?;
        }
        Ok(())
    }
}

fn line(step: &SlowStep) -> String {
    let second = step.start_ns / SECOND;
    let mut parts = vec![
        format!("{:02}:{:02}:{:02}", second / 3600 % 24, second / 60 % 60, second % 60),
        step.node.path().to_string(),
    ];
    let labels = Vec::from_iter(step.node.labels().map(|(name, value)| format!("{name}={value}")));
    if !labels.is_empty() {
        parts.push(labels.join(" "));
    }
    parts.push(format!("{} (usual {})", short_time(step.ns), short_time(step.usual_ns)));
    for span in &step.spans {
        parts.push(format!("{} +{}", name_in_step(span, step), short_time(span.excess_ns)));
    }
    let is_sizeable = |ns: u64| ns as f64 >= LEAST_REMAINDER * (step.ns - step.usual_ns) as f64;
    if is_sizeable(step.other_spans_ns) {
        parts.push(format!("+{} spread over spans", short_time(step.other_spans_ns)));
    }
    if is_sizeable(step.unexplained_ns) {
        parts.push(format!("the samples do not show where +{} went", short_time(step.unexplained_ns)));
    }
    for field in &step.fields {
        parts.push(format!(
            "{}={} (usual {})",
            field.name,
            short_value(&field.value),
            short_value(&field.usual)
        ));
    }
    parts.extend(step.long_idle_ns.map(|ns| format!("after {} idle", short_time(ns))));
    parts.extend(step.late.map(|side| {
        String::from(match side {
            LateSide::Gpu => "GPU late",
            LateSide::Host => "host late",
            LateSide::HostOrWait => "host late or in a synchronize",
        })
    }));
    parts.join("  ")
}

/// The span's path from below the step, whose own path is on the line already.
fn name_in_step(span: &SlowSpan, step: &SlowStep) -> String {
    let below_step = span.path.ancestors().take_while(|path| path.id() != step.node.path().id());
    let mut names = Vec::from_iter(below_step.map(|path| path.name()));
    if names.is_empty() {
        return format!("{} itself", span.path.name());
    }
    names.reverse();
    names.join("/")
}

fn short_time(ns: u64) -> String {
    match ns as f64 {
        ns @ 1e9.. => format!("{:.1}s", ns / 1e9),
        ns @ 1e6.. => format!("{:.1}ms", ns / 1e6),
        ns => format!("{:.0}us", ns / 1e3),
    }
}

/// A float gets about four digits.
fn short_value(value: &Value) -> String {
    match *value {
        Value::Float(number) if number != 0.0 && !(1e-3..1e9).contains(&number.abs()) => {
            format!("{number:.3e}")
        }
        Value::Float(number) => {
            let decimals = (3.0 - number.abs().log10().floor()).clamp(0.0, 6.0) as usize;
            format!("{number:.decimals$}")
        }
        _ => value.to_string(),
    }
}
