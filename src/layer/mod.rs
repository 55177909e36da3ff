//! The hot path: what runs on the program's own threads. Nothing here waits, for the GPU or for the worker.

mod fields;
mod lane;
mod lanes;
mod outbox;
mod sampler;
mod sites;
mod stack;
mod tallies;
mod timer;

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use tracing::dispatcher::WeakDispatch;
use tracing::{Dispatch, Event, Metadata, Subscriber, span};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use self::sampler::Wallet;
use self::stack::Stack;
use self::timer::Timer;
use crate::link::{Entered, Shared};
use crate::nvtx::Annotator;
use crate::profile::{EntryId, Fields, Untimed};

thread_local! {
    /// One for each layer that this thread has entered a span of.
    static STACKS: RefCell<Vec<Stack>> = const { RefCell::new(Vec::new()) };
    /// The frames on all of them, so that a layer that is off can leave after one load.
    static FRAMES: Cell<usize> = const { Cell::new(0) };
}

/// The `tracing` layer. [`builder`](crate::builder) makes one.
pub struct CudaLayer {
    shared: Arc<Shared>,
    wallet: Arc<Wallet>,
    nvtx: Annotator,
    #[cfg(feature = "otel-spans")]
    pub(crate) traces: Option<crate::traces::Linker>,
    dispatch: Arc<OnceLock<WeakDispatch>>,
    /// The layer's `Handle`, which the benchmark finds through the subscriber.
    pub(crate) keeps_worker: Box<dyn Any + Send + Sync>,
}

/// What a [`Timer`] may ask about a span. It asks as little as it can, since each answer costs a lookup.
trait Spans {
    fn metadata(&self, id: &span::Id) -> Option<&'static Metadata<'static>>;
    fn fields(&self, id: &span::Id) -> Fields;
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Spans for Context<'_, S> {
    #[inline]
    fn metadata(&self, id: &span::Id) -> Option<&'static Metadata<'static>> {
        Context::metadata(self, id)
    }

    fn fields(&self, id: &span::Id) -> Fields {
        self.span(id).and_then(|span| span.extensions().get::<Fields>().cloned()).unwrap_or_default()
    }
}

impl CudaLayer {
    pub(crate) fn new(
        shared: Arc<Shared>,
        nvtx: Annotator,
        dispatch: Arc<OnceLock<WeakDispatch>>,
        keeps_worker: Box<dyn Any + Send + Sync>,
    ) -> Self {
        let wallet = Arc::new(Wallet::new(shared.settings.budget));
        Self {
            shared,
            wallet,
            nvtx,
            #[cfg(feature = "otel-spans")]
            traces: None,
            dispatch,
            keeps_worker,
        }
    }

    /// `None` if the thread's locals are gone, or if the layer is already running further up this thread.
    #[inline]
    fn with_stacks<T>(&self, work: impl FnOnce(&mut Vec<Stack>) -> T) -> Option<T> {
        STACKS.try_with(|stacks| stacks.try_borrow_mut().ok().map(|mut stacks| work(&mut stacks))).ok()?
    }

    #[inline]
    fn own<'a>(&self, stacks: &'a mut [Stack]) -> Option<&'a mut Stack> {
        stacks.iter_mut().find(|stack| Arc::ptr_eq(stack.shared(), &self.shared))
    }

    #[cold]
    fn first_entry<'a>(&self, stacks: &'a mut Vec<Stack>) -> Option<&'a mut Stack> {
        stacks.retain(|stack| !stack.shared().stopped.load(Relaxed));
        stacks.push(Stack::new(Timer::new(&self.shared, &self.wallet)?));
        stacks.last_mut()
    }

    fn enter(&self, id: &span::Id, spans: &impl Spans) {
        let entered = self.with_stacks(|stacks| match self.own(stacks) {
            Some(stack) => stack.enter(id, spans),
            None => self.first_entry(stacks).ok_or(Untimed::Backlog)?.enter(id, spans),
        });
        match entered.unwrap_or(Err(Untimed::Reentrant)) {
            Ok((entry, is_timed)) => self.tell_followers(id, spans, entry, is_timed),
            Err(reason) => self.shared.refuse(reason),
        }
    }

    #[inline]
    #[cfg_attr(not(any(feature = "cupti", feature = "otel-spans")), allow(unused_variables))]
    fn tell_followers(&self, span: &span::Id, spans: &impl Spans, id: Option<EntryId>, is_timed: bool) {
        let entered = || Some(Entered { metadata: spans.metadata(span)?, id, is_timed });
        #[cfg(feature = "cupti")]
        if let Some(entered) = entered() {
            self.shared.cupti.on_enter(span, &entered);
        }
        #[cfg(feature = "otel-spans")]
        if let Some((traces, entered)) = self.traces.as_ref().and_then(|traces| Some((traces, entered()?))) {
            traces.on_enter(span, &entered, || self.dispatch.get()?.upgrade());
        }
    }

    #[inline]
    fn shows(&self, metadata: impl FnOnce() -> Option<&'static Metadata<'static>>) -> bool {
        self.shared.settings.filter.as_ref().is_none_or(|filter| {
            metadata().is_some_and(|metadata| filter.would_enable(metadata.target(), metadata.level()))
        })
    }

    fn keep_fields<S>(&self, id: &span::Id, ctx: &Context<'_, S>, record: impl FnOnce(&mut fields::Capture))
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        // Values are formatted before the span is locked, since a `Debug` may log.
        let mut capture = fields::Capture::new(&self.shared);
        record(&mut capture);
        if let Some(span) = ctx.span(id) {
            capture.store(span.extensions_mut());
        }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for CudaLayer {
    fn on_register_dispatch(&self, dispatch: &Dispatch) {
        self.dispatch.get_or_init(|| dispatch.downgrade());
    }

    fn on_new_span(&self, attrs: &span::Attributes<'_>, id: &span::Id, ctx: Context<'_, S>) {
        sites::note_new_span(id);
        let is_shown = self.shows(|| Some(attrs.metadata()));
        if is_shown && !attrs.is_empty() {
            self.keep_fields(id, &ctx, |capture| attrs.record(capture));
        }
        self.nvtx.on_new_span(self.shared.is_on() && is_shown, attrs, id, &ctx);
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, ctx: Context<'_, S>) {
        if self.shows(|| ctx.metadata(id)) {
            self.keep_fields(id, &ctx, |capture| values.record(capture));
        }
        self.nvtx.on_record(id, values, &ctx);
    }

    #[inline]
    fn on_enter(&self, id: &span::Id, ctx: Context<'_, S>) {
        let on = self.shared.is_on();
        if (on || FRAMES.get() > 0) && !self.shows(|| ctx.metadata(id)) {
            #[cfg(feature = "otel-spans")]
            self.traces.iter().for_each(|traces| traces.on_hidden(id));
            return;
        }
        self.nvtx.on_enter(on, id, &ctx);
        if on {
            self.enter(id, &ctx);
        } else if FRAMES.get() > 0 && !self.shared.origin.is_forked() {
            self.with_stacks(|stacks| self.own(stacks).map(|stack| stack.enter_while_off(id)));
        }
    }

    #[inline]
    fn on_exit(&self, id: &span::Id, ctx: Context<'_, S>) {
        if FRAMES.get() > 0 && !self.shared.origin.is_forked() {
            self.with_stacks(|stacks| self.own(stacks).map(|stack| stack.exit(id, &ctx)));
        }
        #[cfg(feature = "cupti")]
        self.shared.cupti.on_exit(id);
        #[cfg(feature = "otel-spans")]
        self.traces.iter().for_each(|traces| traces.on_exit(id));
        self.nvtx.on_exit(id);
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        self.nvtx.on_event(self.shared.is_on() && self.shows(|| Some(event.metadata())), event);
    }

    fn on_close(&self, id: span::Id, ctx: Context<'_, S>) {
        self.nvtx.on_close(&id, &ctx);
    }
}

impl fmt::Debug for CudaLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaLayer").field("settings", &self.shared.settings).finish_non_exhaustive()
    }
}
