//! What a saved profile holds beyond a plain Chrome trace. Viewers ignore all of it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;

use crate::model::text::bounded;
use crate::profile::activity::ActivityKind;
use crate::profile::pool::PoolPeak;
use crate::profile::{EntryId, Fields, Process, Site, Thread, Track, Value};

/// Rises when an older reader would misread a file.
pub(super) const VERSION: u32 = 1;

/// The name of the metadata event whose arguments are the [`SavedHeader`].
pub(super) const HEADER_EVENT: &str = "tracing_cuda_profile";

/// The argument that shows a viewer a slice's self time.
pub(super) const SELF_TIME_KEY: &str = "self time (us)";

/// Comes before a profile's other events, which refer to its lists by position.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedHeader {
    pub(super) version: u32,
    /// The Unix time from which timestamps count.
    pub(super) base_seconds: u32,
    pub(super) process: Process,
    pub(super) over_limit: u64,
    /// By the reason's label.
    pub(super) lost: BTreeMap<String, u64>,
    pub(super) open: u64,
    pub(super) notes: Vec<String>,
    /// Whether allocations were followed, so that an entry without `memory_bytes` had none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_memory: bool,
    /// The levels that lead to this peak are counter events.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) peak_memory: Option<PoolPeak>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) lacks_kernels: bool,
    pub(super) sites: Vec<Arc<Site>>,
    pub(super) threads: Vec<Arc<Thread>>,
    pub(super) tracks: Vec<Arc<Track>>,
}

/// The member `entry` of a host slice. It has the GPU time too, so a file that is cut short holds no half entry.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedEntry<'a> {
    pub(super) id: EntryId,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) parent: Option<EntryId>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) step: bool,
    pub(super) site: usize,
    pub(super) thread: usize,
    /// Only if the slice had to be drawn shorter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) duration_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) gpu: Option<SavedGpuTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) memory_bytes: Option<i64>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub(super) untimed: Option<&'a str>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) waits: Vec<SavedWait>,
}

/// The arguments of a counter event, which give a memory pool's level.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedLevel {
    pub(super) bytes: u64,
}

/// A driver call in which the entry blocked.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedWait {
    pub(super) call: Arc<str>,
    /// From the entry's start.
    pub(super) after_ns: u64,
    pub(super) duration_ns: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedGpuTime {
    pub(super) track: usize,
    /// From the header's base.
    pub(super) start_ns: u64,
    pub(super) total_ns: u64,
    pub(super) self_ns: u64,
    /// At the start, at the end, and their error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) lag_ns: Option<(u64, u64, u32)>,
}

/// The member `activity` of a kernel's slice.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedActivity {
    pub(super) kind: ActivityKind,
    pub(super) track: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) entry: Option<EntryId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) bytes: Option<u64>,
    /// How long before its start it was launched. The two clocks' error can make this negative.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) lag_ns: Option<i64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) in_graph: bool,
    /// Only if the slice had to be drawn shorter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) duration_ns: Option<u64>,
}

/// The most arguments kept of one event. A span has at most 32 fields.
const MAX_FIELDS: usize = 256;

/// Fields as a slice's `args`. JSON has no NaN or infinity, so those are `{"float": "NaN"}`.
pub(super) struct Args<F>(pub(super) F);

impl Serialize for Args<&Value> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self.0 {
            Value::Bool(value) => serializer.serialize_bool(value),
            Value::Int(value) => serializer.serialize_i64(value),
            Value::Float(value) if value.is_finite() => serializer.serialize_f64(value),
            Value::Float(value) => json!({ "float": value.to_string() }).serialize(serializer),
            Value::Text(ref value) => serializer.serialize_str(value),
        }
    }
}

impl<'de> Deserialize<'de> for Args<Fields> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Args(Fields::default()))
    }
}

impl<'de> Visitor<'de> for Args<Fields> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut room = 0..MAX_FIELDS;
        while let Some((name, value)) = map.next_entry::<String, serde_json::Value>()? {
            if name != SELF_TIME_KEY && room.next().is_some() {
                self.0.set(Cow::Owned(name), field_value(value));
            }
        }
        self.0.shrink();
        Ok(self)
    }
}

fn field_value(json: serde_json::Value) -> Value {
    let special_float =
        || json.as_object().filter(|all| all.len() == 1)?.get("float")?.as_str()?.parse().ok();
    if let Some(value) = json.as_bool() {
        Value::Bool(value)
    } else if let Some(value) = json.as_i64() {
        Value::Int(value)
    } else if let Some(value) = json.as_f64().filter(|_| json.is_f64()).or_else(special_float) {
        Value::Float(value)
    } else {
        Value::Text(json.as_str().map_or_else(|| bounded(&json), bounded).into())
    }
}
