//! The checks, what each one measures, and how that is judged.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// How far a reading may be from the truth, as a share of the truth.
pub(super) const TOLERANCE: f64 = 0.05;

const REPORT_IT: &str =
    "If it fails on an idle GPU too, put `tracing-cuda doctor --format json` in a bug report.";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum CheckName {
    /// The driver's events, with no layer. This check always runs
    Events,
    /// Default mode, on long steps that are all alike
    Steady,
    /// Default mode, on kernels whose lengths change from step to step
    Varying,
    /// Default mode, while the GPU waits for the host
    HostBound,
    /// A recording of every span
    Recording,
    /// A recording of kernels, which needs libcupti
    Kernels,
    /// Spans inside a CUDA graph, which needs libcupti
    Graph,
    /// The memory that spans keep, and that they use for a moment
    Memory,
}

impl CheckName {
    /// What a user should do if this check fails.
    pub(super) fn advice(self) -> String {
        let advice = match self {
            Self::Events => {
                "Trust no GPU time on this machine, from any tool that uses events. Try another driver."
            }
            Self::Steady | Self::Varying | Self::HostBound => {
                "Do not rely on the times in `top` and the metrics. If `recording` passed, use recordings."
            }
            Self::Recording => {
                "Do not rely on the GPU times in recordings. If `kernels` passed, use kernel times."
            }
            Self::Kernels => "Do not record kernels. Try another libcupti, by setting CUPTI_LIBRARY_PATH.",
            Self::Memory => "Do not rely on the memory report. The times are not affected.",
            Self::Graph => {
                "Do not record kernels in a program that replays graphs. Try another libcupti, by setting \
                 CUPTI_LIBRARY_PATH."
            }
        };
        format!("{advice} {REPORT_IT}")
    }
}

impl fmt::Display for CheckName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.pad(value.get_name()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ComparedUnit {
    Nanoseconds,
    Bytes,
}

/// A figure that the load knows, beside what was read for it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct TruthAndReading {
    pub(super) of: String,
    pub(super) unit: ComparedUnit,
    pub(super) truth: u64,
    pub(super) reading: u64,
}

impl TruthAndReading {
    pub(super) fn times(of: &str, truth: Duration, reading: Duration) -> Self {
        let [truth, reading] = [truth, reading].map(|time| time.as_nanos() as u64);
        Self { of: of.into(), unit: ComparedUnit::Nanoseconds, truth, reading }
    }

    pub(super) fn bytes(of: &str, truth: usize, reading: u64) -> Self {
        Self { of: of.into(), unit: ComparedUnit::Bytes, truth: truth as u64, reading }
    }

    /// The signed error, as a share of the truth.
    pub(super) fn error(&self) -> f64 {
        self.reading as f64 / self.truth as f64 - 1.0
    }
}

/// What a child process found when it ran one load.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct LoadResult {
    /// There are none if the load could not run here, and `notes` then says why.
    pub(super) figures: Vec<TruthAndReading>,
    /// What measuring cost, as a share of the load's time.
    pub(super) overhead: Option<f64>,
    /// What the times add up to when nothing else runs. It is `None` for figures that other work cannot change.
    pub(super) planned_ns: Option<u64>,
    /// The launching thread was kept from running for so long that the load was not the one that was planned.
    pub(super) was_host_late: bool,
    pub(super) notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum CheckOutcome {
    Passed,
    Failed,
    /// The check needs something that is optional and missing.
    Skipped,
    /// The reading was off, but so was the load, because the host or the GPU was busy with other work.
    Unsure,
}

impl LoadResult {
    /// The figure that is furthest from its truth.
    pub(super) fn worst(&self) -> Option<&TruthAndReading> {
        self.figures.iter().max_by(|one, other| one.error().abs().total_cmp(&other.error().abs()))
    }

    pub(super) fn outcome(&self, is_gpu_busy: bool) -> CheckOutcome {
        // Other work on the host or the GPU can add time to the load and upset its split, but cannot take time away.
        let total = self.figures.iter().map(|figure| figure.reading).sum::<u64>() as f64;
        let is_long_enough =
            self.planned_ns.is_some_and(|planned| total >= planned as f64 * (1.0 - TOLERANCE));
        match self.worst() {
            None => CheckOutcome::Skipped,
            Some(worst) if worst.error().abs() <= TOLERANCE => CheckOutcome::Passed,
            Some(_) if is_long_enough && (self.was_host_late || is_gpu_busy) => CheckOutcome::Unsure,
            Some(_) => CheckOutcome::Failed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result(readings_ms: &[u64], was_host_late: bool) -> LoadResult {
        let figure =
            |&ms| TruthAndReading::times("span", Duration::from_millis(100), Duration::from_millis(ms));
        LoadResult {
            figures: readings_ms.iter().map(figure).collect(),
            planned_ns: Some(200_000_000),
            was_host_late,
            ..Default::default()
        }
    }

    #[test]
    fn the_worst_figure_decides_and_only_other_work_excuses_it() {
        assert_eq!(result(&[104, 96], true).outcome(true), CheckOutcome::Passed);
        assert_eq!(result(&[100, 94], false).outcome(false), CheckOutcome::Failed);
        assert_eq!(result(&[100, 150], true).outcome(false), CheckOutcome::Unsure);
        assert_eq!(result(&[100, 150], false).outcome(true), CheckOutcome::Unsure);
        assert_eq!(result(&[100, 50], true).outcome(true), CheckOutcome::Failed);
        assert_eq!(result(&[], false).outcome(false), CheckOutcome::Skipped);
    }
}
