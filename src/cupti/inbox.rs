//! Where CUPTI's callbacks leave what they saw. CUPTI belongs to the process, so there is one.
//!
//! Its lock is held only to move messages, and never across a call into CUPTI or the driver.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::record::Record;
use super::scope::{Scope, TracerId};
use crate::link::lock;

/// A quarter of a second of the fastest launching, for a worker that looks ten times a second.
const MAX_MESSAGES: usize = 256 * 1024;

/// What a driver call does, if it is one that is followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    /// Queues a kernel, copy or fill.
    Work,
    /// Queues any number of them, on streams of the driver's choosing.
    Graph,
    /// Allocates or frees.
    Memory,
    /// These two are only counted, and are never a [`Launch`].
    BeginCapture,
    EndCapture,
}

impl Call {
    pub(super) const ALL: [Self; 5] =
        [Self::Work, Self::Graph, Self::Memory, Self::BeginCapture, Self::EndCapture];

    /// Goes by name, so that the variants which each release adds are followed too.
    pub(super) fn named(name: &str) -> Option<Self> {
        let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        match () {
            () if is(&["cuLaunchHostFunc", "cuMemAllocHost", "cuMemFreeHost"]) => None,
            () if is(&["cuLaunch", "cuMemcpy", "cuMemset"]) => Some(Self::Work),
            () if is(&["cuGraphLaunch"]) => Some(Self::Graph),
            () if is(&["cuMemAlloc", "cuMemFree", "cuMemCreate", "cuMemRelease"]) => Some(Self::Memory),
            () if is(&["cuStreamBeginCapture"]) => Some(Self::BeginCapture),
            () if is(&["cuStreamEndCapture"]) => Some(Self::EndCapture),
            () => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Launch {
    pub(super) correlation: u32,
    pub(super) call: Call,
    pub(super) at_ns: u64,
    pub(super) scope: Option<Scope>,
}

/// A launch is noted before the driver sees it, so it always comes before its records.
#[derive(Debug)]
pub(super) enum Message {
    Launch(Launch),
    Record(Record),
}

struct Inbox {
    messages: Vec<Message>,
    dropped: u64,
    /// The address of each buffer that CUPTI has, and when it got it.
    lent: Vec<(usize, u64)>,
}

static INBOX: Mutex<Inbox> = Mutex::new(Inbox { messages: Vec::new(), dropped: 0, lent: Vec::new() });
static READER: AtomicU64 = AtomicU64::new(0);
static TURN: AtomicU64 = AtomicU64::new(0);

/// The layer that messages are kept for, if any.
#[inline]
pub(super) fn reader() -> Option<TracerId> {
    Some(READER.load(Relaxed)).filter(|&reader| reader != 0)
}

/// Changes whenever the reader does.
#[inline]
pub(super) fn turn() -> u64 {
    TURN.load(Relaxed)
}

/// Discards what is unread.
pub(super) fn set_reader(reader: Option<TracerId>) {
    let mut inbox = lock(&INBOX);
    READER.store(reader.unwrap_or(0), Relaxed);
    TURN.fetch_add(1, Relaxed);
    (inbox.messages, inbox.dropped) = (Vec::new(), 0);
}

/// A launch that finds no room is not counted here: its records will be, as of no known launch.
pub(super) fn post_launch(launch: Launch) {
    let mut inbox = lock(&INBOX);
    if inbox.messages.len() < MAX_MESSAGES {
        inbox.messages.push(Message::Launch(launch));
    }
}

pub(super) fn lend(buffer: usize, now: u64) {
    lock(&INBOX).lent.push((buffer, now));
}

/// Takes a buffer back with its records, and says whether it was one of ours.
pub(super) fn post_buffer(buffer: usize, records: Vec<Record>, dropped: u64) -> bool {
    let mut inbox = lock(&INBOX);
    let room = MAX_MESSAGES - inbox.messages.len();
    inbox.dropped += dropped + records.len().saturating_sub(room) as u64;
    inbox.messages.extend(records.into_iter().take(room).map(Message::Record));
    let position = inbox.lent.iter().position(|&(address, _)| address == buffer);
    position.map(|position| inbox.lent.swap_remove(position)).is_some()
}

/// Whether CUPTI still has a buffer that it got between these times.
pub(super) fn has_lent(between: std::ops::RangeInclusive<u64>) -> bool {
    lock(&INBOX).lent.iter().any(|(_, at_ns)| between.contains(at_ns))
}

/// Trades the empty `messages` for the unread ones, and gives the number of records that were dropped.
pub(super) fn take(tracer: TracerId, messages: &mut Vec<Message>) -> u64 {
    let mut inbox = lock(&INBOX);
    if reader() != Some(tracer) {
        return 0;
    }
    std::mem::swap(&mut inbox.messages, messages);
    std::mem::take(&mut inbox.dropped)
}
