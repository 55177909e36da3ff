//! What held a step or a run up.
//!
//! With kernel records, `device` sorts each device's time into work and gaps, and `rule` is the one rule that judges
//! any stretch of it. Without them, `events` applies the rule of the live metrics. `diagnosis` chooses between the two
//! for a step and for a whole run, and every report takes its verdict from there.

mod device;
mod diagnosis;
mod events;
mod rule;

pub(super) use device::{DeviceTime, GapCause};
pub(super) use diagnosis::{Diagnosis, step_verdicts};
pub(super) use rule::Bound;
