//! Turns spans and events into NVTX ranges and marks.

use std::sync::atomic::{AtomicU64, Ordering};

use tracing::{Event, Subscriber, span};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

use super::fields::RangeFields;
use super::label::{Label, Started, Target};
use super::options::NvtxOptions;
use super::stack::{self, Owner};
use super::tool::{self, Text};

/// The layer's NVTX half. With no tool attached, each callback is one branch.
#[derive(Debug)]
pub(crate) struct Annotator(Option<Box<Attached>>);

impl Annotator {
    pub(crate) fn new(options: NvtxOptions) -> Self {
        static LAYERS: AtomicU64 = AtomicU64::new(0);
        Self(tool::is_attached().then(|| {
            let layer = LAYERS.fetch_add(1, Ordering::Relaxed);
            Box::new(Attached { layer, target: Target::new(&options), options })
        }))
    }

    /// `on` is the run-time switch.
    #[inline]
    pub(crate) fn on_new_span<S>(
        &self,
        on: bool,
        attrs: &span::Attributes<'_>,
        id: &span::Id,
        ctx: &Context<'_, S>,
    ) where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        if let Some(attached) = &self.0 {
            attached.new_span(on, attrs, id, ctx);
        }
    }

    #[inline]
    pub(crate) fn on_record<S>(&self, id: &span::Id, values: &span::Record<'_>, ctx: &Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        if let Some(attached) = &self.0 {
            attached.record(id, values, ctx);
        }
    }

    #[inline]
    pub(crate) fn on_enter<S>(&self, id: &span::Id, ctx: &Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        if let Some(attached) = &self.0 {
            attached.enter(id, ctx);
        }
    }

    #[inline]
    pub(crate) fn on_exit(&self, id: &span::Id) {
        if let Some(attached) = &self.0 {
            attached.exit(id);
        }
    }

    #[inline]
    pub(crate) fn on_event(&self, event: &Event<'_>) {
        if let Some(attached) = &self.0 {
            attached.event(event);
        }
    }

    #[inline]
    pub(crate) fn on_close<S>(&self, id: &span::Id, ctx: &Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        if let Some(attached) = &self.0 {
            attached.close(id, ctx);
        }
    }

    /// Whether an NVTX tool is listening.
    pub(crate) fn is_attached(&self) -> bool {
        self.0.is_some()
    }
}

/// A span's extension: one note for each layer that needs more than the span's name.
struct Notes(Vec<Note>);

struct Note {
    layer: u64,
    fields: RangeFields,
    label: Label,
    lifetime: Option<Started>,
}

#[derive(Debug)]
struct Attached {
    layer: u64,
    options: NvtxOptions,
    target: Target,
}

impl Attached {
    #[inline(never)]
    fn new_span<S>(&self, on: bool, attrs: &span::Attributes<'_>, id: &span::Id, ctx: &Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        let has_lifetime = on && (self.options.lifetimes)(attrs.metadata());
        // Fields are kept while the layer is off too: a stored span is entered long after it is made.
        let has_fields = self.reads_fields() && !attrs.fields().is_empty();
        if !has_lifetime && !has_fields {
            return;
        }
        let Some(span) = ctx.span(id) else { return };
        let fields = self.read_fields(|visitor| attrs.record(visitor));
        let label = self.label(span.name(), &fields);
        let lifetime = has_lifetime.then(|| stack::with(|_| label.start())).flatten();
        let note = Note { layer: self.layer, fields, label, lifetime };
        let mut extensions = span.extensions_mut();
        match extensions.get_mut::<Notes>() {
            Some(notes) => notes.0.push(note),
            None => extensions.insert(Notes(vec![note])),
        }
    }

    #[inline(never)]
    fn record<S>(&self, id: &span::Id, values: &span::Record<'_>, ctx: &Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        let Some(span) = self.reads_fields().then(|| ctx.span(id)).flatten() else { return };
        let newer = self.read_fields(|visitor| values.record(visitor));
        self.edit_note(&span, |note| {
            note.fields.update(newer);
            note.label = self.label(span.name(), &note.fields);
        });
    }

    #[inline(never)]
    fn enter<S>(&self, id: &span::Id, ctx: &Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        let Some(span) = ctx.span(id) else { return };
        let name = span.name();
        let label =
            self.noted_label(&span).unwrap_or_else(|| self.target.label(name, Text::name(name), None));
        stack::with(|stack| stack.open(self.owner(id), label));
    }

    #[inline(never)]
    fn exit(&self, id: &span::Id) {
        stack::with(|stack| stack.close(self.owner(id)));
    }

    #[inline(never)]
    fn event(&self, event: &Event<'_>) {
        if *event.metadata().level() > self.options.marks {
            return;
        }
        let Some(fields) = RangeFields::read(true, self.options.payload, |visitor| event.record(visitor))
        else {
            return;
        };
        let text =
            if fields.has_text() { Text::format(&fields) } else { Text::format(event.metadata().name()) };
        let label = self.target.label(event.metadata().level().as_str(), text, fields.payload);
        stack::with(|_| label.mark());
    }

    #[inline(never)]
    fn close<S>(&self, id: &span::Id, ctx: &Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        let Some(span) = ctx.span(id).filter(|span| (self.options.lifetimes)(span.metadata())) else {
            return;
        };
        if let Some(lifetime) = self.edit_note(&span, |note| note.lifetime.take()).flatten() {
            lifetime.end();
        }
    }

    fn owner(&self, id: &span::Id) -> Owner {
        Owner::Span { layer: self.layer, id: id.into_u64() }
    }

    fn reads_fields(&self) -> bool {
        self.options.fields || self.options.payload.is_some()
    }

    fn read_fields(&self, record: impl FnOnce(&mut dyn tracing::field::Visit)) -> RangeFields {
        RangeFields::read(self.options.fields, self.options.payload, record).unwrap_or_default()
    }

    fn label(&self, name: &'static str, fields: &RangeFields) -> Label {
        let text =
            if fields.has_text() { Text::format(format_args!("{name} {fields}")) } else { Text::name(name) };
        self.target.label(name, text, fields.payload)
    }

    fn noted_label<S: for<'a> LookupSpan<'a>>(&self, span: &SpanRef<'_, S>) -> Option<Label> {
        if !self.reads_fields() || span.fields().is_empty() {
            return None;
        }
        let extensions = span.extensions();
        let note = extensions.get::<Notes>()?.0.iter().find(|note| note.layer == self.layer)?;
        Some(note.label.clone())
    }

    fn edit_note<S, T>(&self, span: &SpanRef<'_, S>, edit: impl FnOnce(&mut Note) -> T) -> Option<T>
    where
        S: for<'a> LookupSpan<'a>,
    {
        let mut extensions = span.extensions_mut();
        extensions.get_mut::<Notes>()?.0.iter_mut().find(|note| note.layer == self.layer).map(edit)
    }
}
