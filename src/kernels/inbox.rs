//! Where CUPTI's callbacks leave what they saw, with the span that was open.
//!
//! Its lock is held only to move messages, and never across a call into CUPTI or the driver.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use super::spans::Spans;
use super::timed_on;
use crate::clock::{self, MICROSECOND};
use crate::cuda::process::thread_id;
use crate::cupti::{Call, CallKind, Listener, Record};
use crate::model::lock;
use crate::model::{EntryId, Thread};
use crate::shared::PathId;

/// A quarter of a second of the fastest launching, for a worker that looks ten times a second.
const MAX_MESSAGES: usize = 256 * 1024;
/// A call that does not block takes up to a few microseconds, and somewhat more under CUPTI.
const SHORTEST_WAIT: u64 = 20 * MICROSECOND;

thread_local! {
    /// The correlation id and the start of the driver call that this thread is in.
    static CALL: Cell<(u32, u64)> = const { Cell::new((0, 0)) };
    static THREAD: Arc<Thread> = Arc::new(Thread { id: thread_id(), name: thread_name() });
}

/// The system's name, which threads that Rust did not start have too.
fn thread_name() -> Option<String> {
    Some(std::fs::read_to_string("/proc/thread-self/comm").ok()?.trim_end().to_owned())
}

/// The span that a launch belongs to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Owner {
    pub(super) path: PathId,
    pub(super) entry: OwnerEntry,
    /// CUPTI's id of the stream that the entry is timed on.
    pub(super) timed_on: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum OwnerEntry {
    /// It is neither timed nor recorded.
    Counted,
    Known(EntryId),
    /// The innermost one on the thread with this id, for which a helper thread launched.
    OnThread(u64),
}

#[derive(Clone, Debug)]
pub(super) struct Launch {
    pub(super) correlation: u32,
    pub(super) kind: CallKind,
    pub(super) at_ns: u64,
    pub(super) owner: Option<Owner>,
    /// Set for a graph, and where there is no owner.
    pub(super) thread: Option<Arc<Thread>>,
}

/// A call that took long enough to have blocked.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlowCall {
    pub(super) call: Call,
    pub(super) correlation: u32,
    pub(super) entry: EntryId,
    pub(super) start_ns: u64,
    pub(super) duration_ns: u64,
}

/// A launch is noted before the driver sees it, so it always comes before its records.
#[derive(Debug)]
pub(super) enum Message {
    Attached { clock_offset: i64 },
    Launch(Launch),
    SlowCall(SlowCall),
    Record(Record),
}

/// What found no room, in CUPTI or here.
#[derive(Default)]
pub(super) struct Dropped {
    pub(super) records: u64,
    /// Launches are not counted: their records will be, as of no known launch.
    pub(super) has_launches: bool,
}

#[derive(Default)]
struct Unread {
    messages: Vec<Message>,
    dropped: Dropped,
}

pub(super) struct Inbox {
    spans: Arc<Spans>,
    unread: Mutex<Unread>,
    /// How many uses of CUPTI there are, and how many of them want the work of helper threads.
    pub(super) uses: AtomicU32,
    pub(super) uses_of_helpers: AtomicU32,
    /// How often CUPTI has been attached.
    pub(super) attachments: AtomicU64,
}

impl Inbox {
    pub(super) fn new(spans: Arc<Spans>) -> Self {
        let (unread, uses, uses_of_helpers, attachments) = Default::default();
        Self { spans, unread, uses, uses_of_helpers, attachments }
    }

    #[inline]
    pub(super) fn is_in_use(&self) -> bool {
        self.uses.load(Relaxed) > 0
    }

    /// Trades the empty `messages` for the unread ones.
    pub(super) fn take(&self, messages: &mut Vec<Message>) -> Dropped {
        let mut unread = lock(&self.unread);
        std::mem::swap(&mut unread.messages, messages);
        std::mem::take(&mut unread.dropped)
    }

    fn post(&self, message: Message) {
        let mut unread = lock(&self.unread);
        if unread.messages.len() < MAX_MESSAGES {
            unread.messages.push(message);
        } else if matches!(message, Message::Launch(_)) {
            unread.dropped.has_launches = true;
        }
    }

    fn owner(&self) -> Option<Owner> {
        if let Some(open) = self.spans.innermost() {
            let entry = open.entry.map_or(OwnerEntry::Counted, OwnerEntry::Known);
            return Some(Owner {
                path: open.path,
                entry,
                timed_on: open.entry.filter(|_| open.is_timed).and_then(timed_on::of),
            });
        }
        let (thread, path) = (self.uses_of_helpers.load(Relaxed) > 0).then(|| self.spans.only_open())??;
        Some(Owner { path, entry: OwnerEntry::OnThread(thread), timed_on: None })
    }
}

impl Listener for Inbox {
    fn on_attach(&self, clock_offset: i64) {
        self.attachments.fetch_add(1, Relaxed);
        lock(&self.unread).messages.push(Message::Attached { clock_offset });
    }

    fn on_call(&self, Call { kind, .. }: Call, correlation: u32) {
        if !self.is_in_use() {
            return;
        }
        let at_ns = clock::now();
        CALL.set((correlation, at_ns));
        if kind != CallKind::Synchronize {
            let owner = self.owner();
            let has_thread = owner.is_none() || kind == CallKind::Graph;
            let thread = has_thread.then(|| THREAD.try_with(Arc::clone).ok()).flatten();
            self.post(Message::Launch(Launch { correlation, kind, at_ns, owner, thread }));
        }
    }

    fn on_return(&self, call: Call, correlation: u32) {
        let (begun, start_ns) = CALL.replace((0, 0));
        if begun != correlation
            || !matches!(call.kind, CallKind::Copy | CallKind::Free | CallKind::Synchronize)
        {
            return;
        }
        let duration_ns = clock::now().saturating_sub(start_ns);
        if duration_ns >= SHORTEST_WAIT
            && let Some(entry) = self.spans.innermost().and_then(|open| open.entry)
        {
            self.post(Message::SlowCall(SlowCall { call, correlation, entry, start_ns, duration_ns }));
        }
    }

    fn on_records(&self, records: Vec<Record>, dropped: u64) {
        let mut unread = lock(&self.unread);
        let room = MAX_MESSAGES.saturating_sub(unread.messages.len());
        unread.dropped.records += dropped + records.len().saturating_sub(room) as u64;
        unread.messages.extend(records.into_iter().take(room).map(Message::Record));
    }
}
