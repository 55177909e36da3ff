//! One event of a Chrome trace, borrowed from the text and decoded only as far as it is used.

use std::borrow::Cow;

use foldhash::HashMap;
use serde::Deserialize;

use crate::model::text::bounded;
use crate::profile::Fields;
use crate::profile::read::json::bare_quotes::JsonPlace;
use crate::profile::read::json::skim::{Flaw, Skimmer};
use crate::profile::saved::{Args, SELF_TIME_KEY};

/// Ten years. A longer slice has the time since 1970, or the largest integer, for an end that never came.
const MAX_DURATION_NS: u64 = 10 * 365 * 86_400 * 1_000_000_000;

/// The text of one JSON value. It is empty for a member that is missing.
#[derive(Clone, Copy, Default)]
pub(super) struct Json<'a>(pub(super) &'a [u8]);

impl<'a> Json<'a> {
    pub(super) fn present(self) -> Option<Self> {
        (!matches!(self.0, b"" | b"null")).then_some(self)
    }

    /// A number's text, or a string's with its escapes as they are.
    pub(super) fn unquoted(self) -> &'a [u8] {
        match self.0 {
            [b'"', inside @ .., b'"'] => inside,
            other => other,
        }
    }

    /// A `pid` or `tid`, also after a tool has rewritten `7` as `7.0`.
    pub(super) fn id(self) -> Self {
        Self(self.0.strip_suffix(b".0").unwrap_or(self.0))
    }

    /// A string's content. torch.profiler writes names as it finds them, so bad escapes and UTF-8 are let pass.
    pub(super) fn text(self) -> Cow<'a, str> {
        let decoded = || serde_json::from_str(&String::from_utf8_lossy(self.0)).ok().map(Cow::Owned);
        self.0
            .contains(&b'\\')
            .then(decoded)
            .flatten()
            .unwrap_or_else(|| String::from_utf8_lossy(self.unquoted()))
    }

    /// `key` is what an error calls the value.
    pub(super) fn parse<T: Deserialize<'a>>(self, key: &str) -> Result<T, String> {
        let text = str::from_utf8(self.0).map_err(|_| format!("`{key}` is not UTF-8"))?;
        serde_json::from_str(text).map_err(|error| {
            // serde_json's position is not the file's.
            let error = error.to_string();
            format!(
                "in `{key}`: {}",
                bounded(error.rsplit_once(" at line ").map_or(&*error, |(cause, _)| cause))
            )
        })
    }

    /// A whole number, also after a tool has rewritten it as a float or a string.
    pub(super) fn whole(self, key: &str) -> Result<Option<i128>, String> {
        let parse = |json: Self| {
            let float = || json.float().filter(|float| float.fract() == 0.0).map(|float| float as i128);
            let whole = digits(json.unquoted()).map(i128::from).or_else(float);
            whole.ok_or_else(|| format!("`{key}` is no whole number: {}", bounded(json.text())))
        };
        self.present().map(parse).transpose()
    }

    /// Gives `member` each key and value of an object, or nothing if this is missing.
    pub(super) fn members(self, key: &str, mut member: impl FnMut(&[u8], Self)) -> Result<(), String> {
        let skim = |json: Self| {
            Skimmer::new(json.0, false).loose_object(JsonPlace::Object, |key, value| member(key, Self(value)))
        };
        match self.present().map(skim) {
            Some(Err(_)) => Err(format!("`{key}` is no object")),
            _ => Ok(()),
        }
    }

    /// A whole number that fits, for values that a trace can do without.
    pub(super) fn count<T: TryFrom<i128>>(self) -> Option<T> {
        self.whole("").ok()??.try_into().ok()
    }

    /// The members of an object that is not quite JSON. Those that do not parse are text.
    fn loose_fields(self) -> Result<Fields, String> {
        let mut members = serde_json::Map::new();
        self.members("args", |key, value| {
            if value.present().is_some() {
                let value = value.parse("").unwrap_or_else(|_| value.text().into());
                members.insert(String::from_utf8_lossy(key).into_owned(), value);
            }
        })?;
        let Args(fields) =
            Args::deserialize(serde_json::Value::from(members)).map_err(|error| error.to_string())?;
        Ok(fields)
    }

    fn float(self) -> Option<f64> {
        str::from_utf8(self.unquoted()).ok()?.parse().ok()
    }

    /// Microseconds, to the nearest nanosecond. An f64 could not hold those, so plain decimals are read exactly.
    fn time_ns(self, key: &str) -> Result<i64, String> {
        let text = self.present().ok_or_else(|| format!("the event has no `{key}`"))?.unquoted();
        let exact = || {
            let point = text.iter().rposition(|&byte| byte == b'.').unwrap_or(text.len());
            let (whole, fraction) = (digits(&text[..point])?, text.get(point + 1..).unwrap_or_default());
            let digit =
                |place: usize| fraction.get(place).map_or(0, |byte| u64::from(byte.wrapping_sub(b'0')));
            let ns = digit(0) * 100 + digit(1) * 10 + digit(2) + u64::from(digit(3) >= 5);
            let ns = whole.checked_mul(1000)?.checked_add(ns)?;
            i64::try_from(ns).ok().filter(|_| fraction.iter().all(u8::is_ascii_digit))
        };
        let rounded = || self.float().map(|us| (us * 1e3).round()).filter(|ns| ns.abs() < i64::MAX as f64);
        let ns = exact().or_else(|| rounded().map(|ns| ns as i64));
        ns.ok_or_else(|| format!("the event's `{key}` is no time in microseconds: {}", bounded(self.text())))
    }
}

#[inline]
fn digits(text: &[u8]) -> Option<u64> {
    // Nineteen digits cannot overflow, which spares a check for each.
    if text.is_empty() || text.len() > 19 {
        return str::from_utf8(text).ok()?.parse().ok();
    }
    let mut sum = 0;
    for byte in text {
        let digit = byte.wrapping_sub(b'0');
        if digit > 9 {
            return None;
        }
        sum = sum * 10 + u64::from(digit);
    }
    Some(sum)
}

#[derive(Default)]
pub(super) struct TraceEvent<'a> {
    pub(super) ph: Json<'a>,
    pub(super) cat: Json<'a>,
    pub(super) name: Json<'a>,
    /// Ids are numbers or strings.
    pub(super) pid: Json<'a>,
    pub(super) tid: Json<'a>,
    /// What ties the events of an async slice together.
    pub(super) id: Json<'a>,
    ts: Json<'a>,
    dur: Json<'a>,
    pub(super) args: Json<'a>,
    pub(super) entry: Json<'a>,
    pub(super) activity: Json<'a>,
}

impl<'a> TraceEvent<'a> {
    /// Returns whether the event had quotes that were not escaped.
    pub(super) fn read(&mut self, skimmer: &mut Skimmer<'a>) -> Result<bool, Flaw> {
        skimmer.loose_object(
            JsonPlace::Event,
            #[inline(always)]
            |key, value| {
                *match key {
                    b"ph" => &mut self.ph,
                    b"cat" => &mut self.cat,
                    b"name" => &mut self.name,
                    b"pid" => &mut self.pid,
                    b"tid" => &mut self.tid,
                    b"id" | b"id2" => &mut self.id,
                    b"ts" => &mut self.ts,
                    b"dur" => &mut self.dur,
                    b"args" => &mut self.args,
                    b"entry" => &mut self.entry,
                    b"activity" => &mut self.activity,
                    _ => return,
                } = Json(value);
            },
        )
    }

    pub(super) fn start_ns(&self) -> Result<i64, String> {
        self.ts.time_ns("ts")
    }

    pub(super) fn duration_ns(&self) -> Result<u64, String> {
        u64::try_from(self.dur.time_ns("dur")?).map_err(|_| "the event's `dur` is negative".to_owned())
    }

    /// `None` for a slice that never ended. Writers give it no duration, a negative one, or one that has wrapped.
    pub(super) fn duration_ns_if_ended(&self) -> Result<Option<u64>, String> {
        match self.dur.present().map(|dur| dur.time_ns("dur")) {
            Some(Ok(ns)) => Ok(u64::try_from(ns).ok().filter(|&ns| ns < MAX_DURATION_NS)),
            Some(Err(error)) if self.dur.float().is_none() => Err(error),
            _ => Ok(None),
        }
    }

    pub(super) fn fields(&self, cache: &mut FieldCache) -> Result<Fields, String> {
        match self.args.0 {
            b"" | b"null" | b"{}" => Ok(Fields::default()),
            text => cache.get(without_self_time(text), || {
                self.args.parse("args").map(|Args(fields)| fields).or_else(|_| self.args.loose_fields())
            }),
        }
    }
}

/// A saved slice's arguments start with its self time, which differs from entry to entry and is no field.
fn without_self_time(args: &[u8]) -> &[u8] {
    let rest = args.strip_prefix(b"{\"").and_then(|rest| rest.strip_prefix(SELF_TIME_KEY.as_bytes()));
    rest.and_then(|rest| Some(&rest[memchr::memchr2(b',', b'}', rest)?..])).unwrap_or(args)
}

/// Lets entries with the same arguments share their fields, as those of one span do.
#[derive(Default)]
pub(super) struct FieldCache {
    known: HashMap<Box<[u8]>, Fields>,
    bytes: usize,
}

impl FieldCache {
    const MAX_BYTES: usize = 8 << 20;

    pub(super) fn get(
        &mut self,
        json: &[u8],
        make: impl FnOnce() -> Result<Fields, String>,
    ) -> Result<Fields, String> {
        if let Some(fields) = self.known.get(json) {
            return Ok(fields.clone());
        }
        if self.bytes > Self::MAX_BYTES {
            *self = Self::default();
        }
        self.bytes += json.len() + size_of::<(Box<[u8]>, Fields)>();
        Ok(self.known.entry(json.into()).or_insert(make()?).clone())
    }
}
