//! CUPTI's id of the stream that each of this thread's entries is timed on, to tell when a kernel runs on another.
//!
//! A callback may not ask CUPTI for the id, so entries note it beforehand, whenever it changes.

use std::cell::RefCell;
use std::collections::VecDeque;

use crate::cuda::{Binding, Context};
use crate::model::EntryId;

/// An entry that outlives this many changes is no longer checked.
const MAX_CHANGES: usize = 64;

#[derive(Default)]
struct Changes {
    /// What the last id was asked for: the attachment's number, the binding and the context.
    asked: Option<(u64, Option<Binding>, Option<Context>)>,
    /// Each id, with the first entry that had it. A thread's entries have rising ids.
    ids: VecDeque<(EntryId, Option<u32>)>,
}

thread_local!(static CHANGES: RefCell<Changes> = RefCell::default());

/// Notes a timed entry. `ask` gives the id of the bound stream in the attachment with this number.
pub(super) fn note(entry: EntryId, attachment: u64, ask: impl FnOnce() -> Option<u32>) {
    let _ = CHANGES.try_with(|changes| {
        let asked = Some((attachment, Binding::current(), Context::current().ok()));
        if changes.borrow().asked == asked {
            return;
        }
        let id = ask();
        let mut changes = changes.borrow_mut();
        // There is no id while CUPTI is attaching, so the next entry asks again.
        changes.asked = asked.filter(|_| id.is_some());
        if changes.ids.back().is_none_or(|&(_, last)| last != id) {
            if changes.ids.len() == MAX_CHANGES {
                changes.ids.pop_front();
            }
            changes.ids.push_back((entry, id));
        }
    });
}

pub(super) fn of(entry: EntryId) -> Option<u32> {
    let find = |changes: &RefCell<Changes>| {
        changes.try_borrow().ok()?.ids.iter().rfind(|(first, _)| *first <= entry)?.1
    };
    CHANGES.try_with(find).ok()?
}
