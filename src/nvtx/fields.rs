//! The fields of spans and events, as text and payloads.

use std::cell::Cell;
use std::fmt::{self, Display};

use tracing::field::Visit;

use super::tool::Payload;
use crate::field_visitor::{RecordedField, visit_fields};
use crate::text;

thread_local! {
    static READING: Cell<bool> = const { Cell::new(false) };
}

/// The values that were asked for, in the order in which they came.
#[derive(Debug, Default)]
pub(super) struct RangeFields {
    values: Vec<(&'static str, String)>,
    pub(super) payload: Option<Payload>,
}

impl RangeFields {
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
        let (_reading, mut fields) = (ReadingGuard, Self::default());
        visit_fields(record, &mut |name, value| {
            if payload == Some(name) {
                fields.payload = payload_of(value).or(fields.payload);
            }
            if as_text {
                fields.values.push((name, text::bounded(value)));
            }
        });
        Some(fields)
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
impl Display for RangeFields {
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

fn payload_of(value: RecordedField<'_>) -> Option<Payload> {
    match value {
        RecordedField::Unsigned(value) => Some(Payload::Unsigned(value)),
        RecordedField::Signed(value) => Some(Payload::Signed(value)),
        RecordedField::Float(value) => Some(Payload::Float(value)),
        _ => None,
    }
}

/// Clears [`READING`] when it is dropped, also if a `Debug` panics.
struct ReadingGuard;

impl Drop for ReadingGuard {
    fn drop(&mut self) {
        READING.set(false);
    }
}
