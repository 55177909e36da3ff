//! Profiles with chosen times, made through the saved form.

use serde_json::{Value, json};
use tracing_cuda::Profile;

/// One entry. Times are microseconds, and ids count from 1 in the order given.
#[derive(Clone, Debug)]
pub struct Span {
    name: String,
    host: (u64, u64),
    thread: usize,
    fields: Value,
    entry: Value,
}

pub fn span(name: &str, start: u64, end: u64) -> Span {
    let entry = json!({ "step": true, "untimed": "unbound" });
    Span { name: name.to_owned(), host: (start, end), thread: 0, fields: json!({}), entry }
}

impl Span {
    pub fn inside(mut self, parent: usize) -> Self {
        self.entry["parent"] = parent.into();
        self.entry["step"] = false.into();
        self
    }

    pub fn step(mut self) -> Self {
        self.entry["step"] = true.into();
        self
    }

    pub fn on_thread(mut self, thread: usize) -> Self {
        self.thread = thread;
        self
    }

    /// The lags follow from the host's and the GPU's times.
    pub fn gpu(mut self, start: u64, end: u64, own: u64) -> Self {
        let lag = |gpu: u64, host| gpu.saturating_sub(host) * 1000;
        self.entry["untimed"] = Value::Null;
        self.entry["gpu"] = json!({
            "track": 0, "start_ns": start * 1000, "total_ns": (end - start) * 1000, "self_ns": own * 1000,
            "lag_ns": [lag(start, self.host.0), lag(end, self.host.1), 6000],
        });
        self
    }

    pub fn on_stream(mut self, stream: usize) -> Self {
        self.entry["gpu"]["track"] = stream.into();
        self
    }

    pub fn untimed(mut self, label: &str) -> Self {
        self.entry["untimed"] = label.into();
        self
    }

    pub fn field(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.fields[name] = value.into();
        self
    }
}

pub fn profile(spans: &[Span]) -> Profile {
    profile_with(spans, json!({}))
}

/// `header` replaces members of the saved header.
pub fn profile_with(spans: &[Span], header: Value) -> Profile {
    Profile::read_all(saved(spans, header).as_bytes(), "made-up").unwrap().remove(0)
}

pub fn saved(spans: &[Span], changes: Value) -> String {
    let mut names: Vec<_> = spans.iter().map(|span| span.name.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    let site =
        |(line, name)| json!({ "name": name, "target": "model", "file": "src/model.rs", "line": line + 1 });
    let track =
        |id| json!({ "stream_id": id, "device_index": 0, "device_name": "H100", "device_id": "GPU-0" });
    let mut header = json!({
        "version": 1, "base_seconds": 1_790_000_000, "over_limit": 0, "lost": {}, "open": 0, "notes": [],
        "process": { "pid": 4711, "host": "node3", "program": "serve" },
        "sites": names.iter().enumerate().map(site).collect::<Vec<_>>(),
        "threads": [{ "id": 4711, "name": "main" }, { "id": 4712 }],
        "tracks": [track(7), track(8)],
    });
    header.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let mut text = format!(r#"[{{"ph":"M","name":"tracing_cuda_profile","args":{header}}}"#);
    for (span, id) in spans.iter().zip(1..) {
        let mut entry = span.entry.clone();
        entry["id"] = id.into();
        entry["site"] = names.binary_search(&span.name.as_str()).unwrap().into();
        entry["thread"] = span.thread.into();
        let (ts, dur) = (span.host.0, span.host.1 - span.host.0);
        text += &format!(
            ",\n{{\"ph\":\"X\",\"ts\":{ts},\"dur\":{dur},\"args\":{},\"entry\":{entry}}}",
            span.fields
        );
    }
    text + "]"
}
