//! What the driver keeps for each context.

use crate::driver::codes::Stop;
use crate::driver::table::Handle;
use crate::driver::timeline::Moment;

/// One life of a context. The handle of a destroyed context comes back; its id does not.
#[derive(Clone, Copy, PartialEq)]
pub struct Owner {
    pub handle: Handle,
    pub id: u64,
}

#[derive(Default)]
pub struct Context {
    /// `None` once destroyed.
    pub id: Option<u64>,
    pub device: usize,
    pub primary: bool,
    pub retains: u64,
    pub legacy_stream: Handle,
    /// When all work queued so far ends, and all that the legacy stream waits for.
    pub all_work: Moment,
    pub blocking_work: Moment,
    /// Sticky errors, each with the moment from which it shows.
    pub faults: Vec<(Moment, Stop)>,
}

impl Context {
    pub fn references(&self) -> u64 {
        self.id.map_or(0, |_| self.retains)
    }
}
