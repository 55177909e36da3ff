//! The one visitor of the fields of spans and events.

use std::fmt;

use tracing::field::{Field, Visit};

use crate::model::{Value, text};

/// The values that `record` gives, in their order.
///
/// `Debug` can be slow, and a tensor's waits for the GPU. So a value that was recorded with `?` or `%` is formatted only
/// if `wants_formatted` accepts its field. That runs users' code, which may log, so no lock may be held.
pub(crate) fn read_fields(
    wants_formatted: &dyn Fn(&str) -> bool,
    record: impl FnOnce(&mut dyn Visit),
) -> Vec<(&'static str, Value)> {
    let mut values = Vec::new();
    visit_fields(record, &mut |name, field| {
        let value = match field {
            RecordedField::Bool(value) => Value::Bool(value),
            RecordedField::Signed(value) => Value::Int(value),
            RecordedField::Unsigned(value) if value <= i64::MAX as u64 => Value::Int(value as i64),
            RecordedField::Float(value) => Value::Float(value),
            RecordedField::Formatted(_) if !wants_formatted(name) => return,
            _ => Value::Text(text::bounded(field).into()),
        };
        values.push((name, value));
    });
    values
}

/// Gives `keep` the name and the value of each field that `record` gives.
pub(crate) fn visit_fields(
    record: impl FnOnce(&mut dyn Visit),
    keep: &mut impl FnMut(&'static str, RecordedField<'_>),
) {
    record(&mut FieldVisitor(keep));
}

/// A field's value as it was recorded. Nothing is copied or formatted until it is displayed.
#[derive(Clone, Copy)]
pub(crate) enum RecordedField<'a> {
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    /// A string, or an integer that needs more than 64 bits.
    Text(&'a dyn fmt::Display),
    /// Recorded with `?` or `%`, so displaying it runs the user's code.
    Formatted(&'a dyn fmt::Debug),
}

impl fmt::Display for RecordedField<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Signed(value) => write!(f, "{value}"),
            Self::Unsigned(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value}"),
            Self::Text(value) => write!(f, "{value}"),
            Self::Formatted(value) => write!(f, "{value:?}"),
        }
    }
}

struct FieldVisitor<F>(F);

impl<F: FnMut(&'static str, RecordedField<'_>)> Visit for FieldVisitor<F> {
    fn record_bool(&mut self, field: &Field, value: bool) {
        self.0(field.name(), RecordedField::Bool(value));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0(field.name(), RecordedField::Signed(value));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0(field.name(), RecordedField::Unsigned(value));
    }

    fn record_i128(&mut self, field: &Field, value: i128) {
        self.0(field.name(), value.try_into().map_or(RecordedField::Text(&value), RecordedField::Signed));
    }

    fn record_u128(&mut self, field: &Field, value: u128) {
        self.0(field.name(), value.try_into().map_or(RecordedField::Text(&value), RecordedField::Unsigned));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.0(field.name(), RecordedField::Float(value));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0(field.name(), RecordedField::Text(&value));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0(field.name(), RecordedField::Formatted(value));
    }
}
