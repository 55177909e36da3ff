//! What `doctor` prints.

use std::io::{self, Write};

use serde::Serialize;

use super::check::{CheckName, CheckOutcome, ComparedUnit, LoadResult, TOLERANCE};
use super::survey::Survey;
use crate::profile::text::format::{MISSING, format_ns};

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub(super) struct CheckLine {
    pub(super) name: CheckName,
    pub(super) outcome: CheckOutcome,
    #[serde(flatten)]
    pub(super) result: LoadResult,
}

#[derive(Serialize)]
pub(super) struct DoctorReport {
    version: u32,
    crate_version: &'static str,
    #[serde(flatten)]
    survey: Survey,
    is_gpu_busy: bool,
    checks: Vec<CheckLine>,
}

impl DoctorReport {
    pub(super) fn new(survey: Survey, checks: Vec<CheckLine>) -> Self {
        let is_gpu_busy = survey.events.is_gpu_busy();
        Self {
            version: FORMAT_VERSION,
            crate_version: env!("CARGO_PKG_VERSION"),
            survey,
            is_gpu_busy,
            checks,
        }
    }

    pub(super) fn count(&self, outcome: CheckOutcome) -> usize {
        self.checks.iter().filter(|check| check.outcome == outcome).count()
    }

    /// This is meant for a public bug report, so it leaves out folders, whose names often hold the user's.
    pub(super) fn write_json(mut self, out: &mut dyn Write) -> io::Result<()> {
        let home = std::env::var("HOME").unwrap_or_default();
        for note in self.checks.iter_mut().flat_map(|check| &mut check.result.notes) {
            *note = note.lines().map(|line| without_folders(line, &home)).collect::<Vec<_>>().join("\n");
        }
        serde_json::to_writer_pretty(&mut *out, &self)?;
        writeln!(out)
    }

    pub(super) fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_survey(out)?;
        writeln!(out)?;
        let mut row = |[name, outcome, of, truth, reading, error, overhead]: [&str; 7]| {
            writeln!(out, "{name:12}{outcome:9}{of:14}{truth:>11}{reading:>11}{error:>9}{overhead:>10}")
        };
        row(["Check", "Result", "Furthest off", "Truth", "Reading", "Error", "Overhead"])?;
        for check in &self.checks {
            row(check.cells().each_ref().map(String::as_str))?;
        }
        writeln!(out)?;
        for check in &self.checks {
            for remark in check.remarks(self.is_gpu_busy) {
                writeln!(out, "{}: {remark}", check.name)?;
            }
        }
        let [passed, failed, unsure, skipped] =
            [CheckOutcome::Passed, CheckOutcome::Failed, CheckOutcome::Unsure, CheckOutcome::Skipped]
                .map(|outcome| self.count(outcome));
        let limit = 100.0 * TOLERANCE;
        writeln!(
            out,
            "{passed} passed, {failed} failed, {unsure} unsure, {skipped} skipped. A reading may be {limit}% off."
        )
    }

    fn write_survey(&self, out: &mut dyn Write) -> io::Result<()> {
        let survey = &self.survey;
        writeln!(out, "tracing-cuda {}, on a driver for CUDA {}", self.crate_version, survey.cuda_version)?;
        for (index, device) in (0..).zip(&survey.devices) {
            let (name, capability, memory) =
                (&device.name, &device.compute_capability, bytes(device.memory_bytes));
            let mark = if index == survey.tested_device { " (checked)" } else { "" };
            writeln!(out, "cuda:{index}: {name}, compute capability {capability}, {memory}{mark}")?;
        }
        write!(out, "Recording an event costs the host {}", format_ns(survey.event_ns))?;
        match survey.pool_read_ns {
            Some(ns) => writeln!(out, ", and reading the memory pool {}.", format_ns(ns))?,
            None => writeln!(out, ". The memory pool cannot be read.")?,
        }
        if self.is_gpu_busy {
            writeln!(out, "The GPU is busy with other work, which makes times longer.")?;
        }
        Ok(())
    }
}

impl CheckLine {
    fn cells(&self) -> [String; 7] {
        let outcome = match self.outcome {
            CheckOutcome::Passed => "passed",
            CheckOutcome::Failed => "FAILED",
            CheckOutcome::Skipped => "skipped",
            CheckOutcome::Unsure => "unsure",
        };
        let [of, truth, reading, error] =
            self.result.worst().map_or([MISSING; 4].map(String::from), |worst| {
                let show = if worst.unit == ComparedUnit::Bytes { bytes } else { format_ns };
                [
                    worst.of.clone(),
                    show(worst.truth),
                    show(worst.reading),
                    format!("{:+.1}%", 100.0 * worst.error()),
                ]
            });
        let overhead = self.result.overhead.map_or(MISSING.into(), |share| format!("{:.2}%", 100.0 * share));
        [self.name.to_string(), outcome.into(), of, truth, reading, error, overhead]
    }

    fn remarks(&self, is_gpu_busy: bool) -> Vec<String> {
        let mut remarks = self.result.notes.clone();
        match self.outcome {
            CheckOutcome::Failed => remarks.push(self.name.advice()),
            CheckOutcome::Unsure => {
                let busy = if is_gpu_busy { "GPU" } else { "host" };
                remarks.push(format!(
                    "The {busy} was too busy to run the load as planned. Try again when it is idle."
                ));
            }
            CheckOutcome::Passed | CheckOutcome::Skipped => {}
        }
        remarks
    }
}

fn bytes(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// Cuts from the start of the line's first path to its last slash, since the name of a folder may hold spaces.
fn without_folders(line: &str, home: &str) -> String {
    let line = if home.len() > 1 { line.replace(home, "~") } else { line.to_owned() };
    let Some((first, last)) = line.find('/').zip(line.rfind('/')) else { return line };
    let start = line[..first].rfind([' ', '(']).map_or(0, |before| before + 1);
    format!("{}{}", &line[..start], &line[last + 1..])
}

#[cfg(test)]
mod tests {
    use super::without_folders;

    #[test]
    fn no_folder_is_left_in_a_note() {
        for (note, left) in [
            ("on (/data/a user/libcupti.so.13, API version 1)", "on (libcupti.so.13, API version 1)"),
            ("cannot use user/x.so: user/x.so: no such file", "cannot use x.so: no such file"),
            ("cannot use /home/user: it is a folder", "cannot use ~: it is a folder"),
        ] {
            assert_eq!(without_folders(note, "/home/user"), left);
        }
    }
}
