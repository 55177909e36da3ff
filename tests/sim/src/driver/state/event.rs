//! What the driver keeps for each event.

use super::context::Owner;
use super::ipc::Shared;
use crate::driver::timeline::Moment;

#[derive(Clone)]
pub enum Record {
    None,
    At(Moment),
    /// In the capture with this id, which may be over.
    Captured(u64),
}

pub struct EventState {
    pub context: Owner,
    pub timed: bool,
    pub record: Record,
    pub shared: Option<Shared>,
}
