//! What the driver keeps for each stream.

use std::collections::VecDeque;

use super::context::Owner;
use crate::driver::timeline::Moment;

pub const NON_BLOCKING_FLAG: u32 = 1;

/// The legacy stream and the blocking streams of a context wait for each other.
#[derive(Clone, Copy, PartialEq)]
pub enum Ordering {
    Legacy,
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub id: u64,
    pub context: Owner,
    pub ordering: Ordering,
    pub priority: i32,
    /// Made by `cuStreamCreate`, and not by the driver.
    pub created: bool,
    /// The id of the capture that it is part of.
    pub capture: Option<u64>,
    pub last_was_event: bool,
    /// When its last command ends.
    pub tail: Moment,
    /// The end of each unfinished command, and whether that is a timed event.
    pub queue: VecDeque<(Moment, bool)>,
    pub queued_events: u64,
}

impl Stream {
    /// When its last command ends.
    pub fn end(&self) -> u64 {
        self.tail.time()
    }

    pub fn flags(&self) -> u32 {
        if self.ordering == Ordering::NonBlocking { NON_BLOCKING_FLAG } else { 0 }
    }
}
