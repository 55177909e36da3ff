//! The slow steps as JSON.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use serde::Serialize;

use super::explain::{LateSide, SlowStep};
use crate::model::Value;

const VERSION: u32 = 1;

#[derive(Serialize)]
struct SlowStepsJson<'a> {
    version: u32,
    measured_steps: u64,
    unjudged_steps: u64,
    slow_steps: u64,
    steps: Vec<SlowStepJson<'a>>,
}

#[derive(Serialize)]
struct SlowStepJson<'a> {
    start_unix_ms: u64,
    path: String,
    device_id: Option<&'a str>,
    labels: BTreeMap<&'a str, serde_json::Value>,
    work: Option<f64>,
    time_ns: u64,
    usual_ns: u64,
    spans: Vec<SlowSpanJson>,
    other_spans_ns: u64,
    unexplained_ns: u64,
    fields: Vec<UnusualFieldJson<'a>>,
    long_idle_ns: Option<u64>,
    late: Option<LateSide>,
}

#[derive(Serialize)]
struct SlowSpanJson {
    path: String,
    time_ns: u64,
    excess_ns: u64,
    error_ns: u64,
}

#[derive(Serialize)]
struct UnusualFieldJson<'a> {
    name: &'a str,
    value: serde_json::Value,
    usual: serde_json::Value,
}

pub(super) fn write(
    mut out: impl io::Write,
    steps: &[Arc<SlowStep>],
    measured_steps: u64,
    unjudged_steps: u64,
    slow_steps: u64,
) -> io::Result<()> {
    let steps = steps.iter().map(|step| step_json(step)).collect();
    let document = SlowStepsJson { version: VERSION, measured_steps, unjudged_steps, slow_steps, steps };
    serde_json::to_writer(&mut out, &document)?;
    writeln!(out)
}

fn step_json(step: &SlowStep) -> SlowStepJson<'_> {
    let spans = step.spans.iter().map(|span| SlowSpanJson {
        path: span.path.to_string(),
        time_ns: span.ns,
        excess_ns: span.excess_ns,
        error_ns: span.error_ns,
    });
    let fields = step.fields.iter().map(|field| UnusualFieldJson {
        name: &field.name,
        value: value_json(&field.value),
        usual: value_json(&field.usual),
    });
    SlowStepJson {
        start_unix_ms: step.start_ns / crate::clock::MILLISECOND,
        path: step.node.path().to_string(),
        device_id: step.node.path().device_id(),
        labels: step.node.labels().map(|(name, value)| (name, value_json(value))).collect(),
        work: step.work,
        time_ns: step.ns,
        usual_ns: step.usual_ns,
        spans: spans.collect(),
        other_spans_ns: step.other_spans_ns,
        unexplained_ns: step.unexplained_ns,
        fields: fields.collect(),
        long_idle_ns: step.long_idle_ns,
        late: step.late,
    }
}

fn value_json(value: &Value) -> serde_json::Value {
    match value {
        Value::Bool(value) => (*value).into(),
        Value::Int(value) => (*value).into(),
        Value::Float(value) => (*value).into(),
        Value::Text(value) => value.as_ref().into(),
    }
}
