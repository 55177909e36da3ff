//! The calls of `torch.cuda.nvtx`.

use std::fmt::Display;
use std::marker::PhantomData;

use super::label::Label;
use super::stack::{self, MAX_DEPTH, Owner};
use super::tool::{self, Text};
use crate::{Error, Result};

/// Opens a range on this thread, until [`range_pop`].
///
/// Returns its zero-based depth among the ranges that this crate has open in the default domain, or `None` if no
/// tool is attached (where PyTorch returns -2).
///
/// # Errors
/// If 1,024 ranges are already open on this thread, or the thread is ending. No range is opened then.
pub fn range_push(message: impl Display) -> Result<Option<usize>> {
    if !tool::is_attached() {
        return Ok(None);
    }
    let label = Label::plain(Text::format(message));
    let depth = stack::with(|stack| stack.open(Owner::RangePop, label).map(|at| stack.depth(at)));
    let full = || Error::invalid_input(format!("{MAX_DEPTH} NVTX ranges are already open on this thread"));
    depth.ok_or_else(thread_is_ending)?.ok_or_else(full).map(Some)
}

/// Closes the innermost range that [`range_push`] opened on this thread, and never that of a span or a [`Range`].
///
/// Returns its depth, or `None` if no tool is attached.
///
/// # Errors
/// If a tool is attached and there is no such range, or the thread is ending.
pub fn range_pop() -> Result<Option<usize>> {
    if !tool::is_attached() {
        return Ok(None);
    }
    let depth = stack::with(|stack| stack.close(Owner::RangePop).map(|at| stack.depth(at)));
    let empty = || Error::invalid_input("range_pop has no matching range_push on this thread");
    depth.ok_or_else(thread_is_ending)?.ok_or_else(empty).map(Some)
}

fn thread_is_ending() -> Error {
    Error::invalid_input("this thread is ending, and its NVTX ranges are gone")
}

/// Notes an instant.
pub fn mark(message: impl Display) {
    if tool::is_attached() {
        let label = Label::plain(Text::format(message));
        stack::with(|_| label.mark());
    }
}

/// Opens a range on this thread until the guard is dropped. [`range!`](crate::nvtx::range!) takes format
/// arguments.
pub fn range(message: impl Display) -> Range {
    let open = || {
        let label = Label::plain(Text::format(message));
        stack::with(|stack| {
            let owner = stack.new_guard();
            stack.open(owner, label).map(|at| (owner, stack.depth(at)))
        })?
    };
    Range { open: tool::is_attached().then(open).flatten(), _this_thread: PhantomData }
}

/// Opens a range named by format arguments, and returns its [`Range`](crate::nvtx::Range).
///
/// ```
/// let layer = 3;
/// let _range = tracing_cuda::nvtx::range!("layer {layer} of {}", 12);
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! __nvtx_range {
    ($($format:tt)+) => {
        $crate::nvtx::range(::core::format_args!($($format)+))
    };
}

/// Closes its range when dropped. It stays on its thread:
///
/// ```compile_fail
/// let range = tracing_cuda::nvtx::range("load");
/// std::thread::spawn(move || drop(range));
/// ```
#[derive(Debug)]
#[must_use = "the range closes when this is dropped"]
pub struct Range {
    open: Option<(Owner, usize)>,
    _this_thread: PhantomData<*const ()>,
}

impl Range {
    /// The depth that [`range_push`] would have returned, or `None` if no range was opened.
    pub fn depth(&self) -> Option<usize> {
        self.open.map(|(_, depth)| depth)
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        if let Some((owner, _)) = self.open {
            stack::with(|stack| stack.close(owner));
        }
    }
}
