//! Keeps a span's fields where its entries can find them.

use std::fmt;

use tracing::field::{Field, Visit};
use tracing_subscriber::registry::ExtensionsMut;

use crate::model::{Fields, Value};
use crate::settings::Settings;
use crate::shared::Shared;
use crate::text;

/// The fields that fill a profile's columns.
const CONVENTIONAL: [&str; 3] = ["shapes", "flops", "bytes"];

/// The work field's amount. A counter takes only finite amounts that are not negative.
#[inline]
pub(super) fn work(fields: &Fields, settings: &Settings) -> Option<f64> {
    let amount = match fields.get(settings.work_field.as_ref()?)? {
        // A number that was recorded with `%` or `?`.
        Value::Text(text) => text.parse().ok(),
        value => value.as_f64(),
    };
    amount.filter(|amount| amount.is_finite() && *amount >= 0.0)
}

pub(super) struct Visitor<'a> {
    shared: &'a Shared,
    values: Vec<(&'static str, Value)>,
}

impl<'a> Visitor<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        Self { shared, values: Vec::new() }
    }

    pub(super) fn store(self, mut extensions: ExtensionsMut<'_>) {
        if self.values.is_empty() {
            return;
        }
        // Earlier values, or another copy of the layer, may be there already.
        let mut fields = extensions.remove::<Fields>().unwrap_or_default();
        for (name, value) in self.values {
            fields.set(name.into(), value);
        }
        extensions.insert(fields);
    }

    /// `Debug` can be slow, and a tensor's waits for the GPU. So it runs only for a field that has a reader.
    fn wants_formatted(&self, name: &str) -> bool {
        let settings = &self.shared.settings;
        CONVENTIONAL.contains(&name)
            || settings.attributes.iter().chain(&settings.work_field).any(|listed| listed == name)
            || (self.shared.is_on()
                && (self.shared.is_recording() || self.shared.schedule.is_near_active_step()))
    }

    fn keep(&mut self, field: &Field, value: Value) {
        self.values.push((field.name(), value));
    }

    fn keep_text(&mut self, field: &Field, text: impl fmt::Display) {
        self.keep(field, Value::Text(text::bounded(text).into()));
    }

    fn keep_integer(&mut self, field: &Field, value: impl TryInto<i64> + fmt::Display + Copy) {
        match value.try_into() {
            Ok(value) => self.keep(field, Value::Int(value)),
            Err(_) => self.keep_text(field, value),
        }
    }
}

impl Visit for Visitor<'_> {
    fn record_bool(&mut self, field: &Field, value: bool) {
        self.keep(field, Value::Bool(value));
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
        self.keep(field, Value::Float(value));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.keep_text(field, value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if self.wants_formatted(field.name()) {
            self.keep_text(field, format_args!("{value:?}"));
        }
    }
}
