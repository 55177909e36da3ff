//! Where CUPTI's callbacks leave what they saw, with the span that was open.
//!
//! Its lock is held only to move messages, and never across a call into CUPTI or the driver.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use super::launch::{LaunchCall, LaunchOwner, OwnerEntry, SlowCall};
use super::spans::OpenSpans;
use super::steps::WindowPiece;
use crate::clock::{self, MICROSECOND};
use crate::cuda::process::thread_id;
use crate::cupti::{ActivityRecord, CallKind, CuptiListener, DriverCall, Options};
use crate::model::lock;
use crate::model::{EntryId, Thread};

/// A quarter of a second of the fastest launching, for a worker that looks ten times a second.
const MAX_MESSAGES: usize = 256 * 1024;
/// A call that does not block takes up to a few microseconds, and somewhat more under CUPTI.
const SHORTEST_WAIT: u64 = 20 * MICROSECOND;

thread_local! {
    /// The correlation id and the start of the driver call that this thread is in.
    static CALL: Cell<(u32, u64)> = const { Cell::new((0, 0)) };
    /// What this thread last stored in `Inbox::latest_entry`.
    static OWN_LATEST_ENTRY: Cell<u64> = const { Cell::new(0) };
    static THREAD: Arc<Thread> = Arc::new(Thread { id: thread_id(), name: thread_name() });
}

/// The system's name, which threads that Rust did not start have too.
fn thread_name() -> Option<String> {
    Some(std::fs::read_to_string("/proc/thread-self/comm").ok()?.trim_end().to_owned())
}

/// A launch is noted before the driver sees it, so it always comes before its records.
#[derive(Debug)]
pub(super) enum InboxMessage {
    Attached { clock_offset: i64 },
    Launch(LaunchCall),
    SlowCall(SlowCall),
    Piece(WindowPiece),
    Record(ActivityRecord),
}

/// What found no room, in CUPTI or here.
#[derive(Default)]
pub(super) struct DroppedMessages {
    pub(super) records: u64,
    /// Launches are not counted: their records will be, as of no known launch.
    pub(super) has_launches: bool,
}

#[derive(Default)]
struct UnreadMessages {
    messages: Vec<InboxMessage>,
    dropped: DroppedMessages,
}

pub(super) struct CallbackInbox {
    spans: Arc<OpenSpans>,
    unread: Mutex<UnreadMessages>,
    /// How many uses of CUPTI there are, and how many of them want the work of helper threads.
    uses: AtomicU32,
    uses_of_helpers: AtomicU32,
    /// How many uses state that each span waits for the work of helper threads.
    uses_of_waiting_spans: AtomicU32,
    /// The id for [`LaunchCall::latest_entry`], or zero.
    latest_entry: AtomicU64,
    /// How often CUPTI has been attached.
    pub(super) attachments: AtomicU64,
}

impl CallbackInbox {
    pub(super) fn new(spans: Arc<OpenSpans>) -> Self {
        let (unread, uses, uses_of_helpers, uses_of_waiting_spans, latest_entry, attachments) =
            Default::default();
        Self { spans, unread, uses, uses_of_helpers, uses_of_waiting_spans, latest_entry, attachments }
    }

    /// Launches are noted from now until the matching [`Self::remove_use`].
    pub(super) fn add_use(&self, options: &Options) {
        self.uses_of_helpers.fetch_add(options.helper_threads.into(), Relaxed);
        self.uses_of_waiting_spans.fetch_add(options.spans_wait.into(), Relaxed);
        self.uses.fetch_add(1, Relaxed);
    }

    pub(super) fn remove_use(&self, options: &Options) {
        self.uses.fetch_sub(1, Relaxed);
        self.uses_of_helpers.fetch_sub(options.helper_threads.into(), Relaxed);
        self.uses_of_waiting_spans.fetch_sub(options.spans_wait.into(), Relaxed);
    }

    #[inline]
    pub(super) fn is_in_use(&self) -> bool {
        self.uses.load(Relaxed) > 0
    }

    /// Trades the empty `messages` for the unread ones.
    pub(super) fn take(&self, messages: &mut Vec<InboxMessage>) -> DroppedMessages {
        let mut unread = lock(&self.unread);
        std::mem::swap(&mut unread.messages, messages);
        let dropped = std::mem::take(&mut unread.dropped);
        drop(unread);
        // Finding the outermost path takes a lock, which CUPTI's callbacks should not wait for.
        for message in messages {
            if let InboxMessage::Launch(LaunchCall { owner: Some(owner), .. }) = message
                && matches!(owner.entry, OwnerEntry::OutermostOn(_))
            {
                owner.path = self.spans.outermost(owner.path);
            }
        }
        dropped
    }

    /// Notes that this thread has entered a span. An entry that is only counted has no id, and withdraws only this
    /// thread's own last entry, so that a server's other threads do not hide a recorded step.
    pub(super) fn note_latest_entry(&self, entry: Option<EntryId>) {
        let id = entry.map_or(0, EntryId::get);
        let own_last = OWN_LATEST_ENTRY.replace(id);
        if id != 0 {
            self.latest_entry.store(id, Relaxed);
        } else if own_last != 0 {
            let _ = self.latest_entry.compare_exchange(own_last, 0, Relaxed, Relaxed);
        }
    }

    pub(super) fn post(&self, message: InboxMessage) {
        let mut unread = lock(&self.unread);
        if unread.messages.len() < MAX_MESSAGES {
            unread.messages.push(message);
        } else if matches!(message, InboxMessage::Launch(_) | InboxMessage::Piece(_)) {
            unread.dropped.has_launches = true;
        }
    }

    /// The span that a helper thread launches for. Its path is the innermost one until [`Self::take`] corrects that.
    fn span_of_other_thread(&self) -> Option<LaunchOwner> {
        if self.uses_of_helpers.load(Relaxed) == 0 {
            return None;
        }
        let (thread, path) = self.spans.only_open()?;
        let entry = if self.uses_of_waiting_spans.load(Relaxed) > 0 {
            OwnerEntry::InnermostOn(thread)
        } else {
            OwnerEntry::OutermostOn(thread)
        };
        Some(LaunchOwner { path, thread, entry, timed_on: None })
    }
}

impl CuptiListener for CallbackInbox {
    fn on_attach(&self, clock_offset: i64) {
        self.attachments.fetch_add(1, Relaxed);
        lock(&self.unread).messages.push(InboxMessage::Attached { clock_offset });
    }

    fn on_call(&self, DriverCall { kind, .. }: DriverCall, correlation: u32) {
        if !self.is_in_use() {
            return;
        }
        let at_ns = clock::now();
        CALL.set((correlation, at_ns));
        if kind != CallKind::Synchronize {
            let (owner, latest_entry) = match self.spans.innermost() {
                Some(owner) => (Some(owner), None),
                None => (self.span_of_other_thread(), EntryId::new(self.latest_entry.load(Relaxed))),
            };
            let has_thread = owner.is_none() || kind == CallKind::Graph;
            let thread = if has_thread { THREAD.try_with(Arc::clone).ok() } else { None };
            self.post(InboxMessage::Launch(LaunchCall {
                correlation,
                kind,
                at_ns,
                owner,
                thread,
                latest_entry,
            }));
        }
    }

    fn on_return(&self, call: DriverCall, correlation: u32) {
        let (begun, start_ns) = CALL.replace((0, 0));
        if begun != correlation
            || !matches!(call.kind, CallKind::Copy | CallKind::Free | CallKind::Synchronize)
        {
            return;
        }
        let duration_ns = clock::now().saturating_sub(start_ns);
        if duration_ns >= SHORTEST_WAIT
            && let Some(LaunchOwner { entry: OwnerEntry::Known(entry), .. }) = self.spans.innermost()
        {
            self.post(InboxMessage::SlowCall(SlowCall { call, correlation, entry, start_ns, duration_ns }));
        }
    }

    fn on_records(&self, records: Vec<ActivityRecord>, dropped: u64) {
        let mut unread = lock(&self.unread);
        let room = MAX_MESSAGES.saturating_sub(unread.messages.len());
        unread.dropped.records += dropped + records.len().saturating_sub(room) as u64;
        unread.messages.extend(records.into_iter().take(room).map(InboxMessage::Record));
    }
}
