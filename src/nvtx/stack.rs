//! A copy of NVTX's own stack of ranges on each thread.
//!
//! NVTX can only pop the innermost range, while spans exit in any order. So every layer and every direct call
//! goes through this copy, which knows whose each range is.

use std::cell::RefCell;

use super::label::Label;
use super::tool::{self, Text};

/// The most ranges open on a thread.
pub(super) const MAX_DEPTH: usize = 1024;

thread_local! {
    static STACK: RefCell<Stack> = RefCell::new(Stack::new());
}

/// Runs `f` on this thread's stack, unless the thread has dropped it on its way out. `f` must run no user code.
#[inline]
pub(super) fn with<T>(f: impl FnOnce(&mut Stack) -> T) -> Option<T> {
    STACK.try_with(|stack| stack.try_borrow_mut().ok().map(|mut stack| f(&mut stack))).ok().flatten()
}

/// Who will close a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    /// An id is unique among the spans that are entered, which is all that the stack holds.
    Span {
        layer: u64,
        id: u64,
    },
    Guard(u64),
    RangePop,
}

struct PushedRange {
    owner: Owner,
    label: Label,
    closed: bool,
}

impl PushedRange {
    fn domain(&self) -> Option<u64> {
        self.label.domain()
    }

    /// Whether both are the same entry, seen by two layers that share a domain.
    fn is_twin_of(&self, other: &Self) -> bool {
        let (Owner::Span { layer: a, id: x }, Owner::Span { layer: b, id: y }) = (self.owner, other.owner)
        else {
            return false;
        };
        a != b && x == y && self.domain() == other.domain()
    }
}

pub(super) struct Stack {
    frames: Vec<PushedRange>,
    /// Open entries that came past [`MAX_DEPTH`].
    too_deep: usize,
    warned: bool,
    guards: u64,
}

impl Stack {
    fn new() -> Self {
        tool::name_this_thread();
        Self { frames: Vec::new(), too_deep: 0, warned: false, guards: 0 }
    }

    pub(super) fn new_guard(&mut self) -> Owner {
        self.guards += 1;
        Owner::Guard(self.guards)
    }

    /// Returns the range's position, or `None` if the stack is full.
    #[inline]
    pub(super) fn open(&mut self, owner: Owner, label: Label) -> Option<usize> {
        if self.frames.len() == MAX_DEPTH {
            self.refuse(owner);
            return None;
        }
        label.push();
        self.frames.push(PushedRange { owner, label, closed: false });
        Some(self.frames.len() - 1)
    }

    #[cold]
    fn refuse(&mut self, owner: Owner) {
        self.too_deep += usize::from(matches!(owner, Owner::Span { .. }));
        if !std::mem::replace(&mut self.warned, true) {
            let warning = format!("tracing-cuda: ranges nested over {MAX_DEPTH} deep are left out");
            Label::plain(Text::format(warning)).mark();
        }
    }

    /// Closes `owner`'s innermost range, and returns the position that it had.
    #[inline]
    pub(super) fn close(&mut self, owner: Owner) -> Option<usize> {
        if self.too_deep > 0 && matches!(owner, Owner::Span { .. }) {
            self.too_deep -= 1;
            return None;
        }
        let at = self.frames.iter().rposition(|frame| frame.owner == owner && !frame.closed)?;
        self.frames[at].closed = true;
        // Layers hear of an exit in the order in which they heard of the entry, so the last one pops for all.
        if !self.frames.get(at + 1).is_some_and(|next| next.is_twin_of(&self.frames[at])) {
            let first = self.frames[..at].iter().rposition(|frame| !frame.closed).map_or(0, |open| open + 1);
            self.remove(first, at + 1);
        }
        Some(at)
    }

    /// Pops `frames[first..end]`. Ranges inside them that are still open are popped first and pushed again.
    #[inline]
    fn remove(&mut self, first: usize, end: usize) {
        let domain = self.frames[first].domain();
        let labels_from = |from: usize| {
            let in_the_way = self.frames[from..].iter().filter(move |frame| frame.domain() == domain);
            in_the_way.map(|frame| &frame.label)
        };
        for label in labels_from(first).rev() {
            label.pop();
        }
        for label in labels_from(end) {
            label.push();
        }
        self.frames.drain(first..end);
    }

    /// How many ranges of the default domain are open below position `at`.
    pub(super) fn depth(&self, at: usize) -> usize {
        self.frames.iter().take(at).filter(|frame| frame.domain().is_none()).count()
    }
}
