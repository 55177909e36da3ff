//! The fields of spans and events, as text and payloads.

use std::cell::Cell;
use std::fmt::{self, Debug, Display};

use tracing::field::{Field, Visit};

use super::tool::Payload;
use crate::text;

thread_local! {
    static READING: Cell<bool> = const { Cell::new(false) };
}

/// The values that were asked for, in the order in which they came.
#[derive(Debug, Default)]
pub(super) struct Fields {
    values: Vec<(&'static str, String)>,
    pub(super) payload: Option<Payload>,
}

impl Fields {
    /// Keeps the text of every field if `as_text`, and the number in the field `payload`.
    ///
    /// This runs users' `Debug` code, so no lock may be held. Returns `None` when called from that code, which
    /// could otherwise recurse for ever.
    pub(super) fn read(
        as_text: bool,
        payload: Option<&str>,
        record: impl FnOnce(&mut dyn Visit),
    ) -> Option<Self> {
        if READING.replace(true) {
            return None;
        }
        let mut reader = Reader { as_text, payload, fields: Self::default() };
        record(&mut reader);
        Some(std::mem::take(&mut reader.fields))
    }

    pub(super) fn update(&mut self, newer: Self) {
        self.payload = newer.payload.or(self.payload);
        for (name, value) in newer.values {
            match self.values.iter_mut().find(|(held, _)| *held == name) {
                Some((_, held)) => *held = value,
                None => self.values.push((name, value)),
            }
        }
    }

    pub(super) fn has_text(&self) -> bool {
        !self.values.is_empty()
    }
}

/// The message, if there is one, and then `name=value` for the rest.
impl Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut space = "";
        for (_, message) in self.values.iter().filter(|(name, _)| *name == "message") {
            write!(f, "{}{message}", std::mem::replace(&mut space, " "))?;
        }
        for (name, value) in self.values.iter().filter(|(name, _)| *name != "message") {
            write!(f, "{}{name}={value}", std::mem::replace(&mut space, " "))?;
        }
        Ok(())
    }
}

struct Reader<'a> {
    as_text: bool,
    payload: Option<&'a str>,
    fields: Fields,
}

impl Reader<'_> {
    fn text(&mut self, field: &Field, value: impl Display) {
        if self.as_text {
            self.fields.values.push((field.name(), text::bounded(value)));
        }
    }

    fn number(&mut self, field: &Field, value: impl Display, payload: Payload) {
        if self.payload == Some(field.name()) {
            self.fields.payload = Some(payload);
        }
        self.text(field, value);
    }
}

impl Visit for Reader<'_> {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.number(field, value, Payload::Unsigned(value));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.number(field, value, Payload::Signed(value));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.number(field, value, Payload::Float(value));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.text(field, value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.text(field, format_args!("{value:?}"));
    }
}

// Also when a `Debug` panics.
impl Drop for Reader<'_> {
    fn drop(&mut self) {
        READING.set(false);
    }
}
