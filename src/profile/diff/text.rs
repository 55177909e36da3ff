//! A comparison as a table: the spans, the kernels that changed, and the totals.

use std::fmt;

use super::{Change, Diff, DiffRow};
use crate::profile::Measure;
use crate::profile::text::escape::Printable;
use crate::profile::text::format::count;
use crate::profile::text::grid::Grid;
use crate::profile::text::short::{distinct, plain_kernel};
use crate::profile::text::table::shortened;

const KERNEL_WIDTH: usize = 60;

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = self.unit.as_deref().unwrap_or("step");
        let span = |row: &DiffRow| row.cells(shortened(&Printable(row.name()).to_string()), unit);
        let mut lines: Vec<_> = self.rows.iter().filter(|row| !row.is_kernel()).map(span).collect();

        let (changed, others): (Vec<_>, Vec<_>) =
            self.rows.iter().filter(|row| row.is_kernel()).partition(|row| row.change() <= Change::Removed);
        let names = distinct(changed.iter().map(|row| plain_kernel(row.name())), KERNEL_WIDTH);
        lines.extend(changed.iter().zip(names).map(|(row, name)| row.cells(format!("kernel {name}"), unit)));
        lines.extend(self.totals.iter().map(span));
        let titles =
            ["Name", "Verdict", "Before", "After", "Per", "Change %", "Change", "Noise", "Self change"];
        Grid::write_fitted(f, &titles, &lines)?;

        match self.measures {
            [before, after] if before != after => writeln!(
                f,
                "Medians of {before} before and {after} after, which differ: GPU time includes idle gaps."
            )?,
            [Measure::Gpu, _] => writeln!(f, "Medians of GPU time, which includes idle gaps.")?,
            [measure, _] => writeln!(f, "Medians of {measure}.")?,
        }
        if !others.is_empty() {
            let same = others.iter().filter(|row| row.change() == Change::Same).count();
            let parts = [(same, "no change"), (others.len() - same, "too few or too noisy times")];
            let parts = parts.into_iter().filter(|&(kernels, _)| kernels > 0);
            let parts: Vec<_> = parts
                .map(|(kernels, why)| format!("{} with {why}", count(kernels as u64, "kernel")))
                .collect();
            writeln!(f, "Not listed: {}.", parts.join(", and "))?;
        }
        for caveat in &self.caveats {
            writeln!(f, "{caveat}")?;
        }
        Ok(())
    }
}
