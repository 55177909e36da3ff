//! The overhead budget, as users give it.

use std::str::FromStr;

use crate::error::{Error, Result};

/// A ceiling on the share of wall-clock time that timing may cost, summed over all threads.
///
/// The default is 1%.
///
/// ```
/// let budget: tracing_cuda::Budget = "0.5%".parse()?;
/// assert_eq!(budget.share(), 0.005);
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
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
