//! Turns spans and events into NVTX ranges and marks.

use tracing::{Subscriber, span};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

/// What the layer sends to an NVTX tool.
#[derive(Clone, Debug, Default)]
pub struct Options {}

#[derive(Debug)]
pub(crate) struct Annotator {}

impl Annotator {
    pub(crate) fn new(options: Options) -> Self {
        Self {}
    }

    /// `on` is the run-time switch.
    pub(crate) fn on_new_span<S>(
        &self,
        on: bool,
        attrs: &span::Attributes<'_>,
        id: &span::Id,
        ctx: &Context<'_, S>,
    ) where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
    }
    pub(crate) fn on_record<S>(&self, id: &span::Id, values: &span::Record<'_>, ctx: &Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
    }
    pub(crate) fn on_enter<S>(&self, on: bool, id: &span::Id, ctx: &Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
    }
    pub(crate) fn on_exit(&self, id: &span::Id) {}
    pub(crate) fn on_event(&self, on: bool, event: &tracing::Event<'_>) {}
    pub(crate) fn on_close<S>(&self, id: &span::Id, ctx: &Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
    }

    /// Whether an NVTX tool is listening.
    pub(crate) fn is_attached(&self) -> bool {
        false
    }
}
