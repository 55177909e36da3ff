//! All of a result, as text.

use std::fmt;

use super::{ExecutionStats, Latency};
use crate::clock;
use crate::profile::text::escape::Printable;
use crate::profile::text::format::{format_ns, scaled};
use crate::profile::text::grid::Grid;

impl ExecutionStats {
    /// PyTorch's text, then work per second, the noise, the latency quantiles, and the table of spans if there is one.
    pub fn report(&self) -> impl fmt::Display {
        StatsText(self)
    }
}

struct StatsText<'a>(&'a ExecutionStats);

impl fmt::Display for StatsText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(stats) = self;
        writeln!(f, "{stats}")?;
        if let Some((rate, unit)) = stats.work_per_second().map(scaled).zip(stats.figures.work_unit.as_ref())
        {
            writeln!(f, "Work per second: {rate} {}", Printable(unit))?;
        }
        match (stats.noise_percent(), stats.rounds()) {
            (Some(noise), rounds) => writeln!(f, "Noise: {noise:.2}%, for the median of {rounds} rounds")?,
            (None, 1) => writeln!(f, "Noise: unknown after 1 round")?,
            (None, rounds) => writeln!(f, "Noise: unknown after {rounds} rounds")?,
        }

        let sides = [("Host", stats.host_latency()), ("GPU", stats.gpu_latency())];
        let rows: Vec<_> =
            sides.into_iter().filter_map(|(side, latency)| Some(row(side, latency?))).collect();
        if !rows.is_empty() {
            Grid::write_fitted(
                f,
                &["Latency", "Calls timed", "Mean", "Min", "p50", "p90", "p99", "Max"],
                &rows,
            )?;
        }
        if stats.gpu_latency().is_some() {
            writeln!(f, "GPU latency is time on the stream, idle gaps included, on {}.", devices(stats))?;
        }
        for note in &stats.figures.notes {
            writeln!(f, "{}", Printable(note))?;
        }
        stats.profile().map_or(Ok(()), |profile| write!(f, "\n{profile}"))
    }
}

fn row(side: &str, latency: Latency) -> Vec<String> {
    let times = [latency.mean(), latency.min(), latency.p50(), latency.p90(), latency.p99(), latency.max()];
    [side.to_owned(), latency.count().to_string()]
        .into_iter()
        .chain(times.map(clock::nanos).map(format_ns))
        .collect()
}

pub(super) fn devices(stats: &ExecutionStats) -> String {
    let names: Vec<_> = stats.figures.devices.iter().map(|name| Printable(name).to_string()).collect();
    names.join(" and ")
}
