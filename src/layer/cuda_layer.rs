//! The `tracing` layer: it finds the thread's stack, and tries the counted path before the general one.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use tracing::dispatcher::{self, WeakDispatch};
use tracing::{Dispatch, Event, Metadata, Subscriber, span};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::costs::note_kept_fields;
use super::counted_path::Version;
use super::frames::is_any_span_open;
use super::span_fields::Registry;
use super::span_stack::SpanStack;

use crate::cuda::Binding;
use crate::model::Untimed;
use crate::nvtx::Annotator;
use crate::shared::{Observer, Shared, SiteId};

thread_local! {
    /// A stack for each layer that this thread has entered a span of.
    static STACKS: RefCell<Vec<SpanStack>> = const { RefCell::new(Vec::new()) };
}

/// The `tracing` layer. [`builder`](crate::builder) makes one.
pub struct CudaLayer {
    pub(crate) shared: Arc<Shared>,
    pub(crate) nvtx: Annotator,
    pub(crate) observers: Vec<Arc<dyn Observer>>,
    /// The subscriber that holds the layer.
    pub(crate) dispatch: Arc<OnceLock<WeakDispatch>>,
    /// The layer's `Handle`, which keeps the worker running, and which the benchmark finds through the subscriber.
    pub(crate) handle: Box<dyn Any + Send + Sync>,
}

/// `None` if the thread's locals are gone, or if a layer is already running further up this thread.
#[inline(always)]
fn with_stacks<T>(work: impl FnOnce(&mut Vec<SpanStack>) -> T) -> Option<T> {
    STACKS.try_with(|stacks| stacks.try_borrow_mut().ok().map(|mut stacks| work(&mut stacks))).ok()?
}

#[cold]
#[inline(never)]
fn move_to_front(stacks: &mut [SpanStack], index: usize) -> &mut SpanStack {
    stacks.swap(0, index);
    &mut stacks[0]
}

/// Tells the worker of the segments that this thread has counted since its last event, so that a flush includes them.
pub(crate) fn send_own_counts(shared: &Shared) {
    if !shared.origin.is_forked() {
        let is_own = |stack: &&mut SpanStack| std::ptr::eq(&**stack.layer(), shared);
        with_stacks(|stacks| stacks.iter_mut().find(is_own).map(SpanStack::send_counts));
    }
}

impl CudaLayer {
    /// Only the first stack is tried for the counted path, so an idle one gives way.
    #[inline(always)]
    fn own<'a>(&self, stacks: &'a mut [SpanStack]) -> Option<&'a mut SpanStack> {
        let index = stacks.iter().position(|stack| Arc::ptr_eq(stack.layer(), &self.shared))?;
        if index > 0 && stacks[0].is_empty() {
            return Some(move_to_front(stacks, index));
        }
        stacks.get_mut(index)
    }

    /// Runs `work` on this thread's stack, if any span is open on the thread.
    #[inline(always)]
    fn with_open_spans(&self, work: impl FnOnce(&mut SpanStack)) {
        if is_any_span_open() && !self.shared.origin.is_forked() {
            with_stacks(|stacks| self.own(stacks).map(work));
        }
    }

    #[cold]
    #[inline(never)]
    fn first_entry<'a>(&self, stacks: &'a mut Vec<SpanStack>) -> Option<&'a mut SpanStack> {
        stacks.retain(|stack| !stack.layer().stopped.load(Relaxed));
        stacks.push(SpanStack::new(&self.shared, &self.observers)?);
        stacks.last_mut()
    }

    #[inline(always)]
    fn site(&self, id: &span::Id, metadata: impl FnOnce() -> Option<&'static Metadata<'static>>) -> SiteId {
        let sites = &self.shared.sites;
        sites
            .of_span(id)
            .unwrap_or_else(|| metadata().map_or(SiteId::HIDDEN, |metadata| sites.note_span(id, metadata)))
    }

    #[inline(always)]
    fn count_enter(&self, id: &span::Id, site: SiteId) -> bool {
        let version = Version::now(self.shared.epoch());
        with_stacks(|stacks| {
            stacks.first_mut().is_some_and(|stack| stack.count_enter(id.clone(), site, version))
        }) == Some(true)
    }

    #[inline(always)]
    fn count_exit(&self, id: &span::Id) -> bool {
        let version = Version::now(self.shared.epoch());
        with_stacks(|stacks| stacks.first_mut().is_some_and(|stack| stack.count_exit(id, version)))
            == Some(true)
    }

    /// Says whether the layer follows the entry.
    #[inline(never)]
    fn enter_general<S>(&self, id: &span::Id, ctx: &Context<'_, S>) -> bool
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        if !self.shared.is_on() {
            self.with_open_spans(|stack| stack.enter_ignored(id));
            return false;
        }
        let site = self.site(id, || ctx.metadata(id));
        if site == SiteId::HIDDEN && !self.observers.iter().any(|observer| observer.needs_hidden_spans()) {
            return false;
        }
        self.find_dispatch(id);
        let entered = with_stacks(|stacks| {
            let stack = match self.own(stacks) {
                Some(stack) => stack,
                None => self.first_entry(stacks).ok_or(Untimed::Backlog)?,
            };
            if site == SiteId::HIDDEN {
                stack.enter_ignored(id);
                return Ok(false);
            }

            stack.enter(id, site, ctx, &self.observers).map(|()| true)
        });
        match entered.unwrap_or(Err(Untimed::Reentrant)) {
            Ok(is_followed) => is_followed,
            Err(reason) if site != SiteId::HIDDEN => {
                self.shared.refuse(reason, Binding::current().map(|_| site));
                false
            }
            Err(_) => false,
        }
    }

    #[inline(never)]
    fn exit_general(&self, id: &span::Id, registry: &impl Registry) {
        self.with_open_spans(|stack| {
            if stack.begin_exit(id) {
                self.nvtx.on_exit(id);
                stack.exit(registry, &self.observers);
            }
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
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for CudaLayer {
    fn on_register_dispatch(&self, dispatch: &Dispatch) {
        self.dispatch.get_or_init(|| dispatch.downgrade());
    }

    #[inline]
    fn on_new_span(&self, attrs: &span::Attributes<'_>, id: &span::Id, ctx: Context<'_, S>) {
        let shared = &*self.shared;
        let site = if shared.origin.is_forked() {
            SiteId::HIDDEN
        } else {
            shared.sites.note_span(id, attrs.metadata())
        };
        if site != SiteId::HIDDEN
            && !attrs.fields().is_empty()
            && (!shared.recordings.keeping_now().is_empty() || shared.sites.allows_fields(site))
        {
            ctx.keep_fields(id, shared, |visitor| attrs.record(visitor));
            note_kept_fields();
        }
        self.nvtx.on_new_span(shared.is_on() && site != SiteId::HIDDEN, attrs, id, &ctx);
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, ctx: Context<'_, S>) {
        if !self.shared.origin.is_forked() && self.site(id, || ctx.metadata(id)) != SiteId::HIDDEN {
            ctx.keep_fields(id, &self.shared, |visitor| values.record(visitor));
            note_kept_fields();
            self.with_open_spans(|stack| stack.note_fields(id, &ctx));
        }
        self.nvtx.on_record(id, values, &ctx);
    }

    // A forked child may take the counted path, since that takes no lock.
    #[inline]
    fn on_enter(&self, id: &span::Id, ctx: Context<'_, S>) {
        let is_enabled = self.shared.enabled.load(Relaxed);
        if !is_enabled && !is_any_span_open() {
            return;
        }
        let is_counted =
            is_enabled && self.shared.sites.of_span(id).is_some_and(|site| self.count_enter(id, site));
        let is_followed = is_counted || self.enter_general(id, &ctx);
        // The range opens after the layer's own work and closes before it, so that it holds none of that.
        if self.nvtx.is_attached() && is_followed && !self.shared.origin.is_forked() {
            self.nvtx.on_enter(id, &ctx);
        }
    }

    #[inline]
    fn on_exit(&self, id: &span::Id, ctx: Context<'_, S>) {
        if !is_any_span_open() {
            return;
        }
        if !self.count_exit(id) {
            self.exit_general(id, &ctx);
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
