//! A result beside a baseline, judged by the rule that profiles are.

use std::fmt;

use super::{Change, ExecutionStats, report};
use crate::profile::DiffRow;
use crate::profile::diff::median::MIN_SAMPLES;
use crate::profile::diff::samples::Samples;
use crate::profile::measure::Time;

/// How a result differs from a baseline. It prints as a line that starts with the verdict.
#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    change: Change,
    /// Iterations a second: the baseline's, then the result's.
    rates: [f64; 2],
    noise_percent: Option<f64>,
    caveats: Vec<String>,
}

impl ExecutionStats {
    /// Compares iterations per second. Both results need five [rounds](super::Options::until_steady) or more, or
    /// else their noise is unknown and the verdict is [`Change::TooNoisy`].
    ///
    /// A result is faster or slower if the median rounds differ by more than the noise of both together, and by
    /// more than 2%. Otherwise it is the same or, if that noise is over 10%, too noisy.
    pub fn compare(&self, baseline: &Self) -> Comparison {
        let row = DiffRow::new("", Some(&samples(baseline)), Some(&samples(self)));
        let noise = row.noise_ns().zip(row.before());
        let mut caveats = Vec::new();
        let mut differ = |what, [before, after]: [String; 2]| {
            if before != after && !before.is_empty() && !after.is_empty() {
                caveats.push(format!("The {what} differ: {before} in the baseline, {after} now."));
            }
        };
        let both = [baseline, self];
        differ("calling threads", both.map(|stats| stats.num_calling_threads().to_string()));
        differ("devices", both.map(report::devices));
        Comparison {
            change: if noise.is_some() { row.change() } else { Change::TooNoisy },
            rates: both.map(Self::iters_per_second),
            noise_percent: noise
                .map(|(noise_ns, before)| noise_ns as f64 * 100.0 / before.as_nanos().max(1) as f64),
            caveats,
        }
    }
}

/// Each round as the time for a million iterations, so that rounds of any length compare, to far below a nanosecond.
fn samples(result: &ExecutionStats) -> Samples {
    let scale = 1e6 / result.num_iters() as f64;
    let steps = result.figures.rounds_ns.iter().map(|&ns| Time::all_self((ns as f64 * scale) as u64));
    Samples { steps: steps.collect(), calls: Vec::new() }
}

impl Comparison {
    /// The verdict: [`Same`](Change::Same), [`Faster`](Change::Faster), [`Slower`](Change::Slower) or
    /// [`TooNoisy`](Change::TooNoisy).
    pub fn change(&self) -> Change {
        self.change
    }

    /// Iterations per second, over the baseline's.
    pub fn speedup(&self) -> f64 {
        self.rates[1] / self.rates[0]
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { change, rates: [before, after], .. } = self;
        let verdict =
            if *change == Change::TooNoisy { "too noisy to say".into() } else { change.to_string() };
        write!(
            f,
            "{verdict}: {after:.2} iterations per second against {before:.2} ({:.2}x), ",
            self.speedup()
        )?;
        match self.noise_percent {
            Some(noise) => write!(f, "with noise of {noise:.1}%")?,
            None => {
                write!(f, "but noise is known only after {MIN_SAMPLES} rounds: use Options::until_steady")?
            }
        }
        for caveat in &self.caveats {
            write!(f, "\n{caveat}")?;
        }
        Ok(())
    }
}
