//! What the builder fixes for the life of a layer.

use std::str::FromStr;
use std::time::Duration;

use tracing_subscriber::filter::Targets;

use crate::{Error, Result, Stream};

/// A ceiling on the share of wall-clock time that timing may cost, summed over all threads.
///
/// It parses from `1%` or `0.01`. The default is 1%.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget(f64);

impl Budget {
    /// Time every entry, whatever that costs.
    pub const UNLIMITED: Self = Self(1.0);

    /// A share above 0 and up to 1, which is [`UNLIMITED`](Self::UNLIMITED).
    pub fn new(share: f64) -> Result<Self> {
        if share > 0.0 && share <= 1.0 { Ok(Self(share)) } else { Err(Self::refuse(share)) }
    }

    /// The ceiling, from 0 to 1.
    pub fn share(self) -> f64 {
        self.0
    }

    fn refuse(value: impl std::fmt::Debug) -> Error {
        let allowed = "a share above 0 and up to 100%, such as 1% or 0.01";
        Error::invalid_input(format!("{value:?} is not an overhead budget: use {allowed}"))
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self(0.01)
    }
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
        let share = number.trim().parse::<f64>().map_err(|_| Self::refuse(text))? / whole;
        Self::new(share).map_err(|_| Self::refuse(text))
    }
}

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
}
