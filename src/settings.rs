//! What the builder fixes for the life of a layer.

use std::time::Duration;

use tracing_subscriber::filter::Targets;

use crate::budget::Budget;
use crate::cuda::Stream;
use crate::model::{Fields, Value};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) budget: Budget,
    pub(crate) default_stream: Option<Stream>,
    pub(crate) filter: Option<Targets>,
    #[cfg(feature = "cupti")]
    pub(crate) kernels: Option<crate::cupti::Options>,
    pub(crate) steps: Vec<String>,
    pub(crate) attributes: Vec<String>,
    pub(crate) work_field: Option<String>,
    pub(crate) share_events: bool,
    pub(crate) synchronize: bool,
    pub(crate) stall_timeout: Duration,
    pub(crate) recording_limit: usize,
    /// How many of the last steps, and of the slowest, the flight recorder keeps.
    pub(crate) flight_recorder: Option<(usize, usize)>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            budget: Budget::default(),
            default_stream: None,
            filter: None,
            #[cfg(feature = "cupti")]
            kernels: None,
            steps: Vec::new(),
            attributes: Vec::new(),
            work_field: None,
            share_events: true,
            synchronize: false,
            stall_timeout: Duration::from_secs(30),
            recording_limit: 128 << 20,
            flight_recorder: None,
        }
    }
}

impl Settings {
    pub(crate) fn samples(&self) -> bool {
        self.budget != Budget::UNLIMITED && !self.synchronize
    }

    /// Whether the builder names this field, as an attribute or as the work field.
    pub(crate) fn is_listed(&self, field: &str) -> bool {
        self.attributes.iter().chain(&self.work_field).any(|listed| listed == field)
    }

    /// The fields that may be kept for good or served over HTTP. Other text may be a user's prompt.
    pub(crate) fn public_fields(&self, fields: &Fields) -> Fields {
        fields.filtered(|name, value| !matches!(value, Value::Text(_)) || self.is_listed(name))
    }

    /// The amount in the work field. A counter takes only finite amounts that are not negative.
    pub(crate) fn work(&self, fields: &Fields) -> Option<f64> {
        let amount = match fields.get(self.work_field.as_ref()?)? {
            // A number that was recorded with `%` or `?` is text.
            Value::Text(text) => text.parse().ok(),
            value => value.as_f64(),
        };
        amount.filter(|amount| amount.is_finite() && *amount >= 0.0)
    }
}
