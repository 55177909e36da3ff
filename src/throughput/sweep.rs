//! One benchmark at several thread counts.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use super::options::MAX_THREADS;
use super::{ExecutionStats, Latency, Options};
use crate::clock;
use crate::error::{Error, Result};
use crate::profile::text::escape::Printable;
use crate::profile::text::format::{MISSING, format_ns, scaled};
use crate::profile::text::grid::Grid;

/// A result for each number of calling threads. It prints as a table.
#[derive(Clone, Debug, PartialEq)]
pub struct Sweep(pub(super) Vec<ExecutionStats>);

/// The options of each run, all checked before the first starts.
pub(super) fn plan(counts: impl IntoIterator<Item = usize>, options: &Options) -> Result<Vec<Options>> {
    let counts = counts.into_iter().take(MAX_THREADS + 1);
    let runs: Vec<_> = counts.map(|threads| options.clone().num_calling_threads(threads)).collect();
    if !(1..=MAX_THREADS).contains(&runs.len()) {
        return Err(Error::invalid_input(format!("a sweep needs from 1 to {MAX_THREADS} thread counts")));
    }
    if options.profile_path.is_some() {
        let advice = "use Options::profile, and export each run's";
        return Err(Error::invalid_input(format!("a sweep cannot write its profiles to one path: {advice}")));
    }
    for run in &runs {
        run.check()?;
    }
    Ok(runs)
}

impl Sweep {
    /// The results, in the order of the counts. There is at least one.
    pub fn runs(&self) -> &[ExecutionStats] {
        &self.0
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = &self.0[0];
        let time = |latency: Option<Latency>, pick: fn(&Latency) -> Duration| {
            latency.map(|latency| format_ns(clock::nanos(pick(&latency))))
        };
        let work = format!("{}/s", Printable(first.figures.work_unit.as_deref().unwrap_or_default()));
        let titles = [
            "Threads",
            "Iterations/s",
            "Speed-up",
            "Noise",
            &work,
            "Host p50",
            "Host p99",
            "GPU p50",
            "GPU p99",
        ];
        let cells = |run: &ExecutionStats| {
            [
                Some(run.num_calling_threads().to_string()),
                Some(format!("{:.2}", run.iters_per_second())),
                Some(format!("{:.2}x", run.iters_per_second() / first.iters_per_second())),
                run.noise_percent().map(|noise| format!("{noise:.2}%")),
                run.work_per_second().map(scaled),
                time(run.host_latency(), Latency::p50),
                time(run.host_latency(), Latency::p99),
                time(run.gpu_latency(), Latency::p50),
                time(run.gpu_latency(), Latency::p99),
            ]
        };
        let rows: Vec<_> = self.0.iter().map(cells).collect();
        let shown = || (0..titles.len()).filter(|&column| rows.iter().any(|row| row[column].is_some()));
        let text = |cell: &Option<String>| cell.as_deref().unwrap_or(MISSING).to_owned();
        let texts: Vec<_> =
            rows.iter().map(|row| shown().map(|column| text(&row[column])).collect()).collect();
        Grid::write_fitted(f, &shown().map(|column| titles[column]).collect::<Vec<_>>(), &texts)?;

        if self.0.iter().any(|run| run.gpu_latency().is_some()) {
            writeln!(f, "GPU latency is time on the stream, idle gaps included.")?;
        }
        let notes: BTreeSet<_> = self.0.iter().flat_map(|run| &run.figures.notes).collect();
        for note in notes {
            writeln!(f, "{note}")?;
        }
        Ok(())
    }
}
