//! CUPTI's id of the stream that each of this thread's entries is timed on, to tell when a kernel runs on another.
//!
//! A callback may not ask CUPTI for the id, so entries note it beforehand, whenever it changes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;

use crate::cuda::{Binding, Context};
use crate::model::EntryId;

/// An entry that outlives this many changes is no longer checked.
const MAX_CHANGES: usize = 64;

/// CUPTI's ids of the stream that an entry is timed on, and of its thread's two default streams.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct StreamIds {
    pub(super) bound: u32,
    pub(super) per_thread: Option<u32>,
    pub(super) legacy: Option<u32>,
}

/// A stream that kernels ran on. It prints with the way to bind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LaunchStream {
    PerThread,
    Legacy,
    /// With CUPTI's id, which is the one that Nsight Systems shows.
    Created(u32),
}

impl StreamIds {
    /// Which stream has this id, unless it is the bound one.
    pub(super) fn other_than_bound(self, id: u32) -> Option<LaunchStream> {
        if id == self.bound {
            None
        } else if Some(id) == self.per_thread {
            Some(LaunchStream::PerThread)
        } else if Some(id) == self.legacy {
            Some(LaunchStream::Legacy)
        } else {
            Some(LaunchStream::Created(id))
        }
    }
}

impl fmt::Display for LaunchStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PerThread => f.write_str("the per-thread stream: bind Stream::per_thread()"),
            Self::Legacy => f.write_str("the legacy stream: bind Stream::legacy()"),
            Self::Created(id) => {
                write!(f, "stream {id}, which the program created: bind it with Stream::from(&stream)")
            }
        }
    }
}

#[derive(Default)]
struct StreamChanges {
    /// What the last id was asked for: the attachment's number, the binding and the context.
    asked: Option<(u64, Option<Binding>, Option<Context>)>,
    /// Each id, with the first entry that had it. A thread's entries have rising ids.
    ids: VecDeque<(EntryId, Option<StreamIds>)>,
}

thread_local!(static CHANGES: RefCell<StreamChanges> = RefCell::default());

/// Notes a timed entry. `ask` gives the streams' ids in the attachment with this number.
pub(super) fn note(entry: EntryId, attachment: u64, ask: impl FnOnce() -> Option<StreamIds>) {
    let _ = CHANGES.try_with(|changes| {
        let asked = Some((attachment, Binding::current(), Context::current().ok()));
        if changes.borrow().asked == asked {
            return;
        }
        let id = ask();
        let mut changes = changes.borrow_mut();
        // There is no id while CUPTI is attaching, so the next entry asks again.
        changes.asked = if id.is_some() { asked } else { None };
        if changes.ids.back().is_none_or(|&(_, last)| last != id) {
            if changes.ids.len() == MAX_CHANGES {
                changes.ids.pop_front();
            }
            changes.ids.push_back((entry, id));
        }
    });
}

pub(super) fn of(entry: EntryId) -> Option<StreamIds> {
    let find = |changes: &RefCell<StreamChanges>| {
        changes.try_borrow().ok()?.ids.iter().rfind(|(first, _)| *first <= entry)?.1
    };
    CHANGES.try_with(find).ok()?
}
