//! Where samples go.

mod collector;
mod flight;
mod incident_log;

pub(crate) use collector::{Collector, CollectorId};
pub(crate) use flight::FlightRecorder;
pub(crate) use incident_log::IncidentLog;

pub(crate) use crate::model::{Batch, OTHER, Sample, Sink};
