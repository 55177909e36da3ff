//! Tells the optional parts, kernel records and distributed traces, of boundaries that took the slow path.
//!
//! They keep no stack of their own, and cost the fast path nothing unless a graph may be under capture.
#![cfg_attr(not(feature = "cupti"), allow(unused_variables))]

use tracing::span;

use super::CudaLayer;
use super::stack::Stack;
use crate::shared::PathId;

impl CudaLayer {
    /// Whether every boundary has to take the slow path.
    #[inline(always)]
    pub(super) fn needs_every_boundary(&self) -> bool {
        #[cfg(feature = "cupti")]
        return crate::kernels::wants_every_boundary();
        #[cfg(not(feature = "cupti"))]
        false
    }

    /// Whether hidden spans need a place on the stack. One of them can be the span that is in a distributed trace.
    #[inline]
    pub(super) fn follows_hidden_spans(&self) -> bool {
        #[cfg(feature = "otel-spans")]
        return self.traces.is_some();
        #[cfg(not(feature = "otel-spans"))]
        false
    }

    /// Call once the entry is on the stack.
    #[inline]
    pub(super) fn tell_of_enter(&self, stack: &mut Stack) {
        let Some((frame, outer)) = stack.frames.split_last() else { return };
        #[cfg(feature = "cupti")]
        {
            // An entry that got an event has found its stream outside a capture.
            let may_capture = frame.start == 0
                && matches!(frame.scope.stream, Ok(_) | Err(crate::model::Untimed::Capturing));
            let is_outermost = outer.iter().rfind(|it| it.is_live()).is_none_or(|parent| parent.stays_open);
            let (open, boundaries) = (open_span(frame), stack.boundaries);
            let entered = crate::kernels::Entered { open, is_outermost, may_capture, boundaries };
            self.kernels.on_enter(&frame.span, entered);
        }
        #[cfg(feature = "otel-spans")]
        if let Some((traces, entry)) = self.traces.as_ref().zip(frame.id.filter(|_| frame.start > 0))
            && let Some(dispatch) = self.dispatch.get().and_then(|dispatch| dispatch.upgrade())
        {
            let open = stack.frames.iter_mut().map(|it| (&it.span, &mut it.in_trace));
            traces.on_timed_enter(entry, open, &dispatch);
        }
    }

    /// Call once the entry is off the stack.
    #[inline]
    pub(super) fn tell_of_exit(&self, span: &span::Id, path: PathId, stack: &mut Stack) {
        #[cfg(feature = "cupti")]
        {
            self.kernels.on_exit(span, path, stack.innermost().map(|depth| open_span(&stack.frames[depth])));
            if crate::kernels::is_capture_check_due(stack.boundaries) {
                stack.counted_until = stack.boundaries;
            }
        }
    }
}

#[cfg(feature = "cupti")]
fn open_span(frame: &super::stack::Frame) -> crate::kernels::OpenSpan {
    crate::kernels::OpenSpan { path: frame.path, entry: frame.id, is_timed: frame.start > 0 }
}
