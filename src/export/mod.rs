//! Turns batches into metrics, for OpenTelemetry, a Prometheus page and the `metrics` crate.
//!
//! This module uses only what `Batch` makes public, so a user's sink can do all that it does. The tests compile it
//! outside the crate to keep that true.

mod backend;
mod delivery;
#[cfg(feature = "metrics")]
mod facade;
mod gauges;
mod instruments;
mod memory;
mod meters;
#[cfg(feature = "opentelemetry")]
mod otel;
mod prometheus;
mod series;
#[cfg(feature = "serve")]
mod sums;

pub(crate) use self::backend::Backend;
pub(crate) use self::delivery::Delivery;
#[cfg(feature = "metrics")]
pub(crate) use self::facade::Facade;
pub use self::instruments::duration_buckets;
pub(crate) use self::meters::Meters;
#[cfg(feature = "opentelemetry")]
pub(crate) use self::otel::Otel;
#[cfg(feature = "otel-spans")]
pub(crate) use self::otel::attribute;
pub(crate) use self::prometheus::Page;
#[cfg(feature = "cli")]
pub(crate) use self::series::prometheus_label;
pub(crate) use self::series::usable_attributes;
#[cfg(feature = "serve")]
pub(crate) use self::sums::NodeSums;
