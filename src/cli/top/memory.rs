//! Reads what each call path holds of the GPU's memory, from the JSON of `GET /memory`.

use std::collections::HashMap;

use serde::Deserialize;

/// By path, with names joined by `/`. The figures are since the process started, and include the spans inside.
pub type MemoryByPath = HashMap<String, ShownBytes>;

#[derive(Clone, Copy, Default, Deserialize)]
pub struct ShownBytes {
    pub kept_bytes: i64,
    pub peak_bytes: i64,
}

#[derive(Deserialize)]
struct MemoryAnswer {
    spans: Vec<MemoryAnswerSpan>,
}

#[derive(Deserialize)]
struct MemoryAnswerSpan {
    path: String,
    #[serde(flatten)]
    bytes: ShownBytes,
}

/// A path on several devices gets the sum of what it kept, and the highest of its peaks.
pub fn parse_memory(json: &str) -> Option<MemoryByPath> {
    let mut paths = MemoryByPath::new();
    for span in serde_json::from_str::<MemoryAnswer>(json).ok()?.spans {
        let sum = paths.entry(span.path).or_default();
        sum.kept_bytes = sum.kept_bytes.saturating_add(span.bytes.kept_bytes);
        sum.peak_bytes = sum.peak_bytes.max(span.bytes.peak_bytes);
    }
    Some(paths)
}
