//! The hot path: what runs on the program's own threads. Only the debug mode `synchronize` ever waits for the GPU.

mod counts;
mod enter;
mod exit;
mod fields;
mod followers;
mod outbox;
mod plain;
mod segments;
mod stack;
mod streams;
mod thread_stream;

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use tracing::dispatcher::{self, WeakDispatch};
use tracing::{Dispatch, Event, Metadata, Subscriber, span};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use self::stack::Stack;
use crate::cuda::Binding;
use crate::model::{Fields, Untimed};
use crate::nvtx::Annotator;
use crate::shared::{Shared, SiteId};

thread_local! {
    /// One for each layer that this thread has entered a span of.
    static STACKS: RefCell<Vec<Stack>> = const { RefCell::new(Vec::new()) };
    /// How many of them have a span open, so that a layer that is off can leave after one load.
    static OPEN_STACKS: Cell<usize> = const { Cell::new(0) };
}

/// The `tracing` layer. [`builder`](crate::builder) makes one.
pub struct CudaLayer {
    pub(crate) shared: Arc<Shared>,
    pub(crate) nvtx: Annotator,
    #[cfg(feature = "cupti")]
    pub(crate) kernels: Arc<crate::kernels::Kernels>,
    #[cfg(feature = "otel-spans")]
    pub(crate) traces: Option<crate::traces::Linker>,
    /// The subscriber that holds the layer.
    pub(crate) dispatch: Arc<OnceLock<WeakDispatch>>,
    /// The layer's `Handle`, which keeps the worker running, and which the benchmark finds through the subscriber.
    pub(crate) handle: Box<dyn Any + Send + Sync>,
}

/// What a [`Stack`] may ask the registry. It asks as little as it can, since each answer costs a lookup.
trait Spans {
    fn fields(&self, id: &span::Id) -> Fields;
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Spans for Context<'_, S> {
    fn fields(&self, id: &span::Id) -> Fields {
        self.span(id).and_then(|span| span.extensions().get::<Fields>().cloned()).unwrap_or_default()
    }
}

impl CudaLayer {
    /// `None` if the thread's locals are gone, or if the layer is already running further up this thread.
    #[inline(always)]
    fn with_stacks<T>(&self, work: impl FnOnce(&mut Vec<Stack>) -> T) -> Option<T> {
        STACKS.try_with(|stacks| stacks.try_borrow_mut().ok().map(|mut stacks| work(&mut stacks))).ok()?
    }

    /// The first stack is the only one that is tried for counting, so an idle one gives way.
    #[inline(always)]
    fn own<'a>(&self, stacks: &'a mut [Stack]) -> Option<&'a mut Stack> {
        let index = stacks.iter().position(|stack| Arc::ptr_eq(&stack.shared, &self.shared))?;
        if index > 0 && stacks[0].frames.is_empty() {
            stacks.swap(0, index);
            return stacks.first_mut();
        }
        stacks.get_mut(index)
    }

    /// Runs `work` on this thread's stack, if any span is open on the thread.
    #[inline(always)]
    fn with_open_spans<T>(&self, work: impl FnOnce(&mut Stack) -> T) -> Option<T> {
        (OPEN_STACKS.get() > 0 && !self.shared.origin.is_forked()).then_some(())?;
        self.with_stacks(|stacks| self.own(stacks).map(work))?
    }

    #[cold]
    fn first_entry<'a>(&self, stacks: &'a mut Vec<Stack>) -> Option<&'a mut Stack> {
        stacks.retain(|stack| !stack.shared.stopped.load(Relaxed));
        let stack = Stack::new(&self.shared)?;
        #[cfg(feature = "cupti")]
        self.kernels.add_thread(&stack.thread);
        stacks.push(stack);
        stacks.last_mut()
    }

    #[inline(always)]
    fn site(&self, id: &span::Id, metadata: impl FnOnce() -> Option<&'static Metadata<'static>>) -> SiteId {
        self.shared.sites.of_span(id).unwrap_or_else(|| self.look_up(id, metadata))
    }

    #[cold]
    fn look_up(
        &self,
        id: &span::Id,
        metadata: impl FnOnce() -> Option<&'static Metadata<'static>>,
    ) -> SiteId {
        metadata().map_or(SiteId::HIDDEN, |metadata| self.shared.sites.note_span(id, metadata))
    }

    /// Tries a counting path on the thread's first stack, and says whether it took the boundary. It does so only if that
    /// stack has seen this layer's epoch, and so is this layer's.
    #[inline(always)]
    fn count(&self, path: impl FnOnce(&mut Stack) -> bool) -> bool {
        let epoch = self.shared.epoch();
        let count =
            |stacks: &mut Vec<Stack>| stacks.first_mut().is_some_and(|it| it.epoch == epoch && path(it));
        !self.needs_every_boundary() && self.with_stacks(count) == Some(true)
    }

    #[inline(never)]
    fn enter_timed_or_slow<S>(&self, id: &span::Id, ctx: Context<'_, S>)
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        if !self.shared.is_on() {
            self.with_open_spans(|stack| stack.enter_ignored(id));
            return;
        }
        let site = self.site(id, || ctx.metadata(id));
        if site == SiteId::HIDDEN && !self.follows_hidden_spans() {
            return;
        }
        self.find_dispatch(id);
        let entered = self.with_stacks(|stacks| {
            let stack = match self.own(stacks) {
                Some(stack) => stack,
                None => self.first_entry(stacks).ok_or(Untimed::Backlog)?,
            };
            if site == SiteId::HIDDEN {
                stack.enter_ignored(id);
                return Ok(false);
            }
            stack.has_room().then_some(()).ok_or(Untimed::TooDeep)?;
            if self.needs_every_boundary() || !stack.enter_timed(id, site) {
                stack.enter(id, site, &ctx);
            }
            self.tell_of_enter(stack);
            Ok(true)
        });
        match entered.unwrap_or(Err(Untimed::Reentrant)) {
            // The range opens after the layer's own work and closes before it, so that it holds none of that.
            Ok(true) => self.nvtx.on_enter(id, &ctx),
            Err(reason) if site != SiteId::HIDDEN => {
                self.shared.refuse(reason, Binding::current().map(|_| site))
            }
            _ => {}
        }
    }

    #[inline(never)]
    fn exit_timed_or_slow(&self, id: &span::Id, spans: impl Spans) {
        self.with_open_spans(|stack| {
            let Some(depth) = stack.exiting(id) else { return };
            self.nvtx.on_exit(id);
            let path = stack.frames[depth].path;
            if self.needs_every_boundary() || !stack.exit_timed(id, &spans) {
                stack.exit(depth, &spans);
            }
            self.tell_of_exit(id, path, stack);
        });
    }

    /// A subscriber in a `Box` or an `Arc` does not pass `on_register_dispatch` on, and a layer that `reload` swaps in
    /// has missed it. The thread's subscriber is ours if it is the one that is entering this span.
    #[inline]
    fn find_dispatch(&self, entering: &span::Id) {
        if self.dispatch.get().is_none() {
            dispatcher::get_default(|dispatch| {
                if dispatch.current_span().id() == Some(entering) {
                    self.dispatch.get_or_init(|| dispatch.downgrade());
                }
            });
        }
    }

    fn keep_fields<S>(&self, id: &span::Id, ctx: &Context<'_, S>, record: impl FnOnce(&mut fields::Visitor))
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        // Values are formatted before the span is locked, since a `Debug` may log.
        let mut visitor = fields::Visitor::new(&self.shared);
        record(&mut visitor);
        if let Some(span) = ctx.span(id) {
            visitor.store(span.extensions_mut());
        }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for CudaLayer {
    fn on_register_dispatch(&self, dispatch: &Dispatch) {
        self.dispatch.get_or_init(|| dispatch.downgrade());
    }

    fn on_new_span(&self, attrs: &span::Attributes<'_>, id: &span::Id, ctx: Context<'_, S>) {
        let is_shown = !self.shared.origin.is_forked()
            && self.shared.sites.note_span(id, attrs.metadata()) != SiteId::HIDDEN;
        if is_shown && !attrs.is_empty() {
            self.keep_fields(id, &ctx, |visitor| attrs.record(visitor));
        }
        self.nvtx.on_new_span(self.shared.is_on() && is_shown, attrs, id, &ctx);
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, ctx: Context<'_, S>) {
        if !self.shared.origin.is_forked() && self.site(id, || ctx.metadata(id)) != SiteId::HIDDEN {
            self.keep_fields(id, &ctx, |visitor| values.record(visitor));
            self.with_open_spans(|stack| stack.note_fields(id, &ctx));
        }
        self.nvtx.on_record(id, values, &ctx);
    }

    // These two are kept small enough to be inlined, with every call last. A forked child may count: that takes no lock.
    #[inline]
    fn on_enter(&self, id: &span::Id, ctx: Context<'_, S>) {
        let is_enabled = self.shared.enabled.load(Relaxed);
        if !is_enabled && OPEN_STACKS.get() == 0 {
            return;
        }
        let count = |site| self.count(|stack| stack.enter_counted(id, site));
        if !is_enabled || !self.shared.sites.of_span(id).is_some_and(count) {
            self.enter_timed_or_slow(id, ctx);
        } else if self.nvtx.is_attached() && !self.shared.origin.is_forked() {
            self.nvtx.on_enter(id, &ctx);
        }
    }

    #[inline]
    fn on_exit(&self, id: &span::Id, ctx: Context<'_, S>) {
        if OPEN_STACKS.get() == 0 {
            return;
        }
        if !self.count(|stack| stack.exit_counted(id)) {
            self.exit_timed_or_slow(id, ctx);
        } else if self.nvtx.is_attached() && !self.shared.origin.is_forked() {
            self.nvtx.on_exit(id);
        }
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if self.nvtx.is_attached() && self.shared.is_on() && self.shared.sites.shows(event.metadata()) {
            self.nvtx.on_event(event);
        }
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
