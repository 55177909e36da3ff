//! One event of a Chrome trace, borrowed from the text.

use std::borrow::Cow;
use std::fmt;

use foldhash::HashMap;
use serde::Deserialize;
use serde::de::{Deserializer, Error, Visitor};
use serde_json::value::RawValue;

use super::input::cause;
use super::saved::{Args, SavedActivity, SavedEntry};
use crate::profile::Fields;
use crate::text::bounded;

#[derive(Deserialize)]
#[serde(expecting = "a trace event, which is an object")]
pub(super) struct Event<'a> {
    #[serde(borrow, default)]
    pub(super) ph: Bytes<'a>,
    #[serde(borrow, default)]
    pub(super) cat: Bytes<'a>,
    #[serde(borrow, default)]
    pub(super) name: Bytes<'a>,
    /// Ids are numbers or strings.
    pid: Option<&'a RawValue>,
    tid: Option<&'a RawValue>,
    /// Times stay text, since an f64 cannot hold their nanoseconds.
    ts: Option<&'a RawValue>,
    dur: Option<&'a RawValue>,
    args: Option<&'a RawValue>,
    pub(super) entry: Option<SavedEntry<'a>>,
    pub(super) activity: Option<SavedActivity>,
}

impl<'a> Event<'a> {
    pub(super) fn pid(&self) -> &'a str {
        self.pid.map_or("0", unquoted)
    }

    pub(super) fn tid(&self) -> &'a str {
        self.tid.map_or("0", unquoted)
    }

    pub(super) fn start_ns(&self) -> Result<i64, String> {
        time_ns("ts", self.ts)
    }

    pub(super) fn duration_ns(&self) -> Result<u64, String> {
        u64::try_from(time_ns("dur", self.dur)?).map_err(|_| "the event's `dur` is negative".to_owned())
    }

    pub(super) fn args<T: Deserialize<'a>>(&self) -> Result<T, String> {
        let args = self.args.map_or("{}", RawValue::get);
        serde_json::from_str(args).map_err(|error| format!("in the event's `args`: {}", cause(&error)))
    }

    pub(super) fn fields(&self, cache: &mut FieldCache) -> Result<Fields, String> {
        match self.args.map_or("{}", RawValue::get) {
            "{}" => Ok(Fields::default()),
            args => cache.get(args, || self.args().map(|Args(fields)| fields)),
        }
    }
}

pub(super) fn unquoted(value: &RawValue) -> &str {
    value.get().trim_matches('"')
}

fn time_ns(key: &str, value: Option<&RawValue>) -> Result<i64, String> {
    let text = unquoted(value.ok_or_else(|| format!("the event has no `{key}`"))?);
    micros_to_ns(text)
        .ok_or_else(|| format!("the event's `{key}` is no time in microseconds: {}", bounded(text)))
}

/// Exact for plain decimals, rounded to the nearest nanosecond.
fn micros_to_ns(text: &str) -> Option<i64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if let Ok(whole) = whole.parse::<u64>()
        && fraction.bytes().all(|byte| byte.is_ascii_digit())
    {
        let digits = fraction.bytes().chain(*b"0000").take(4);
        let tenths = digits.fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
        return i64::try_from(whole).ok()?.checked_mul(1000)?.checked_add((tenths + 5) / 10);
    }
    let ns = text.parse::<f64>().ok()? * 1e3;
    (ns.abs() < i64::MAX as f64).then(|| ns.round() as i64)
}

/// A whole number, also after a tool has rewritten it as a float or a string.
pub(super) struct Whole(pub(super) i128);

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = unquoted(<&RawValue>::deserialize(deserializer)?);
        let float =
            || text.parse::<f64>().ok().filter(|float| float.fract() == 0.0).map(|float| float as i128);
        let whole = text.parse().ok().or_else(float).map(Self);
        whole
            .ok_or_else(|| D::Error::custom(format_args!("expected a whole number, found {}", bounded(text))))
    }
}

/// Lets entries with the same arguments share their fields, as those of one span do.
#[derive(Default)]
pub(super) struct FieldCache {
    known: HashMap<Box<str>, Fields>,
    bytes: usize,
}

impl FieldCache {
    const MAX_BYTES: usize = 8 << 20;

    pub(super) fn get(
        &mut self,
        text: &str,
        make: impl FnOnce() -> Result<Fields, String>,
    ) -> Result<Fields, String> {
        if let Some(fields) = self.known.get(text) {
            return Ok(fields.clone());
        }
        if self.bytes > Self::MAX_BYTES {
            *self = Self::default();
        }
        self.bytes += text.len() + size_of::<(Box<str>, Fields)>();
        Ok(self.known.entry(text.into()).or_insert(make()?).clone())
    }
}

/// A string that need not be UTF-8: torch.profiler writes names as it finds them.
#[derive(Default)]
pub(super) struct Bytes<'a>(pub(super) Cow<'a, [u8]>);

impl Bytes<'_> {
    pub(super) fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Bytes<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(BytesVisitor)
    }
}

struct BytesVisitor;

impl<'de> Visitor<'de> for BytesVisitor {
    type Value = Bytes<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
        Ok(Bytes(bytes.into()))
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        Ok(Bytes(bytes.to_vec().into()))
    }
}
