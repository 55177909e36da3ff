//! Keeps a span's fields in the registry, where its entries can find them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tracing::field::Visit;
use tracing::{Subscriber, span};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use crate::field_visitor::read_fields;
use crate::model::Fields;
use crate::shared::Shared;

/// The fields that fill a profile's columns.
const CONVENTIONAL: [&str; 3] = ["shapes", "flops", "bytes"];

/// A span's extension. All layers of a subscriber share it.
#[derive(Default)]
struct SpanFields {
    fields: Fields,
    /// A bit for each layer that has counted the present value of its work field.
    work_counted_by: AtomicU64,
}

/// What the layer asks the registry. It asks as little as it can, since each answer costs a lookup.
pub(super) trait Registry {
    fn fields(&self, id: &span::Id) -> Fields;

    /// The span's fields, and its work if that has not been counted. A future is entered once for each poll, and its
    /// work must count once.
    fn fields_and_new_work(&self, id: &span::Id, shared: &Shared) -> (Fields, Option<f64>);

    fn keep_fields(&self, id: &span::Id, shared: &Shared, record: impl FnOnce(&mut dyn Visit));
}

fn layer_bit(shared: &Shared) -> u64 {
    1 << (shared.number() % 64)
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Registry for Context<'_, S> {
    fn fields(&self, id: &span::Id) -> Fields {
        let Some(span) = self.span(id) else { return Fields::default() };
        span.extensions().get::<SpanFields>().map(|kept| kept.fields.clone()).unwrap_or_default()
    }

    fn fields_and_new_work(&self, id: &span::Id, shared: &Shared) -> (Fields, Option<f64>) {
        let Some(span) = self.span(id) else { return Default::default() };
        let extensions = span.extensions();
        let Some(kept) = extensions.get::<SpanFields>() else { return Default::default() };
        let is_counted = kept.work_counted_by.fetch_or(layer_bit(shared), Relaxed) & layer_bit(shared) != 0;
        (kept.fields.clone(), if is_counted { None } else { shared.settings.work(&kept.fields) })
    }

    fn keep_fields(&self, id: &span::Id, shared: &Shared, record: impl FnOnce(&mut dyn Visit)) {
        let wants_formatted = |name: &str| {
            CONVENTIONAL.contains(&name)
                || shared.settings.is_listed(name)
                || (shared.is_on() && shared.recordings.keeps_text_now())
        };
        // Values are formatted before the span is locked, since a `Debug` may log.
        let values = read_fields(&wants_formatted, record);
        if values.is_empty() {
            return;
        }
        let Some(span) = self.span(id) else { return };
        let mut extensions = span.extensions_mut();
        if extensions.get_mut::<SpanFields>().is_none() {
            extensions.insert(SpanFields::default());
        }
        let Some(kept) = extensions.get_mut::<SpanFields>() else { return };
        for (name, value) in values {
            if shared.settings.work_field.as_deref() == Some(name) {
                *kept.work_counted_by.get_mut() &= !layer_bit(shared);
            }
            kept.fields.set(name.into(), value);
        }
    }
}
