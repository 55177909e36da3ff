//! Where samples go.

mod collector;
#[cfg(feature = "metrics")]
mod facade;
mod flight;
mod incident_log;
#[cfg(any(feature = "opentelemetry", feature = "metrics"))]
mod instruments;
#[cfg(any(feature = "opentelemetry", feature = "metrics"))]
mod meters;
#[cfg(feature = "opentelemetry")]
mod otel;
#[cfg(any(feature = "opentelemetry", feature = "metrics"))]
mod series;

pub(crate) use collector::{Collector, CollectorId};
#[cfg(feature = "metrics")]
pub(crate) use facade::Facade;
pub(crate) use flight::FlightRecorder;
pub(crate) use incident_log::IncidentLog;
#[cfg(feature = "metrics")]
pub use instruments::duration_buckets;
#[cfg(any(feature = "opentelemetry", feature = "metrics"))]
pub(crate) use meters::{Backend, Meters};
#[cfg(feature = "opentelemetry")]
pub(crate) use otel::Otel;
#[cfg(feature = "otel-spans")]
pub(crate) use otel::attribute;

pub(crate) use crate::model::{Batch, KernelTime, OTHER, Sample, Sink};
