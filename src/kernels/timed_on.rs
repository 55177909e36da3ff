//! CUPTI's id of the stream that each of this thread's entries is timed on, to tell when a kernel runs on another.
//!
//! A callback may not ask CUPTI for the id, so entries note it beforehand, whenever it changes.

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

/// What stream ids depend on: the number of CUPTI's attachment, the thread's binding and its context.
pub(super) type StreamQuestion = (u64, Option<Binding>, Option<Context>);

/// One thread's stream ids.
#[derive(Default)]
pub(super) struct StreamChanges {
    /// What the last ids were asked for.
    asked: Option<StreamQuestion>,
    /// Each answer, with the first entry that had it. A thread's entries have rising ids.
    ids: VecDeque<(EntryId, Option<StreamIds>)>,
}

impl StreamChanges {
    pub(super) fn has_answered(&self, question: &StreamQuestion) -> bool {
        self.asked.as_ref() == Some(question)
    }

    pub(super) fn note(&mut self, entry: EntryId, question: StreamQuestion, ids: Option<StreamIds>) {
        // There are no ids while CUPTI is attaching, so the next entry asks again.
        self.asked = if ids.is_some() { Some(question) } else { None };
        if self.ids.back().is_none_or(|&(_, last)| last != ids) {
            if self.ids.len() == MAX_CHANGES {
                self.ids.pop_front();
            }
            self.ids.push_back((entry, ids));
        }
    }

    pub(super) fn of(&self, entry: EntryId) -> Option<StreamIds> {
        self.ids.iter().rfind(|(first, _)| *first <= entry)?.1
    }
}
