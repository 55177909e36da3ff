//! `tracing-cuda doctor`: runs kernels of known length through the layer, on the user's own GPU.
//!
//! The command's own process never calls the driver. It starts itself again for the `survey` and for each of the
//! `loads`, so that a crash or a hang is a finding like any other.

mod check;
mod child;
mod command;
mod loads;
mod queue;
mod report;
mod survey;

pub(super) use command::{DoctorArgs, run};
