//! Reads the fields of a span or an event into [`Value`]s.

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
    let mut visitor = FieldVisitor { wants_formatted, values: Vec::new() };
    record(&mut visitor);
    visitor.values
}

struct FieldVisitor<'a> {
    wants_formatted: &'a dyn Fn(&str) -> bool,
    values: Vec<(&'static str, Value)>,
}

impl FieldVisitor<'_> {
    fn keep_text(&mut self, field: &Field, text: impl fmt::Display) {
        self.values.push((field.name(), Value::Text(text::bounded(text).into())));
    }

    fn keep_integer(&mut self, field: &Field, value: impl TryInto<i64> + fmt::Display + Copy) {
        match value.try_into() {
            Ok(value) => self.values.push((field.name(), Value::Int(value))),
            Err(_) => self.keep_text(field, value),
        }
    }
}

impl Visit for FieldVisitor<'_> {
    fn record_bool(&mut self, field: &Field, value: bool) {
        self.values.push((field.name(), Value::Bool(value)));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.keep_integer(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.keep_integer(field, value);
    }

    fn record_i128(&mut self, field: &Field, value: i128) {
        self.keep_integer(field, value);
    }

    fn record_u128(&mut self, field: &Field, value: u128) {
        self.keep_integer(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.values.push((field.name(), Value::Float(value)));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.keep_text(field, value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if (self.wants_formatted)(field.name()) {
            self.keep_text(field, format_args!("{value:?}"));
        }
    }
}
