//! The arguments of `doctor`, and the order of its work.

use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::check::{CheckName, CheckOutcome, LoadResult};
use super::report::{CheckLine, DoctorReport};
use super::survey::Survey;
use super::{child, loads};
use crate::cli::console::{CHECK_FAILED, CliResult, print};
use crate::model::Device;

#[derive(Args)]
pub(in crate::cli) struct DoctorArgs {
    /// The checks to run [default: all]
    #[arg(value_name = "CHECK")]
    checks: Vec<CheckName>,
    /// The index of the GPU to check
    #[arg(long, default_value_t = 0, value_name = "INDEX")]
    device: u32,
    /// How to write the results. The JSON is for a bug report, and has no host name, user name or folder
    #[arg(long, default_value = "text")]
    format: DoctorFormat,
    /// How long one check may take before it counts as hung
    #[arg(long, default_value_t = 60, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    timeout: u64,
    /// Makes this process the child that runs one check.
    #[arg(long, hide = true)]
    child: Option<CheckName>,
}

#[derive(Clone, Copy, ValueEnum)]
enum DoctorFormat {
    Text,
    Json,
}

pub(in crate::cli) fn run(args: DoctorArgs) -> CliResult<ExitCode> {
    match args.child {
        Some(CheckName::Events) => answer(Survey::take(Device::new(args.device))),
        Some(check) => answer(loads::run(check, Device::new(args.device))),
        None => {
            let report = args.examine()?;
            let has_failed = report.count(CheckOutcome::Failed) > 0;
            match args.format {
                DoctorFormat::Text => print(|out| report.write_text(out))?,
                DoctorFormat::Json => print(|out| report.write_json(out))?,
            }
            Ok(if has_failed { ExitCode::from(CHECK_FAILED) } else { ExitCode::SUCCESS })
        }
    }
}

/// Gives the parent process a child's result.
fn answer(result: crate::Result<impl Serialize>) -> CliResult<ExitCode> {
    let json = serde_json::to_string(&result.map_err(|error| error.to_string()))?;
    print(|out| writeln!(out, "\n{json}"))?;
    Ok(ExitCode::SUCCESS)
}

impl DoctorArgs {
    fn examine(&self) -> CliResult<DoctorReport> {
        let is_wanted = |check: &CheckName| self.checks.is_empty() || self.checks.contains(check);
        let all = CheckName::value_variants().iter().copied();
        let loads: Vec<_> = all.filter(|check| *check != CheckName::Events && is_wanted(check)).collect();
        let bar = ProgressBar::new(loads.len() as u64 + 1)
            .with_style(ProgressStyle::with_template("{msg:10} {wide_bar} {pos}/{len}, {elapsed}")?)
            .with_finish(ProgressFinish::AndClear);

        let survey: Survey =
            self.ask(CheckName::Events, &bar).map_err(|error| format!("cannot check the GPU: {error}"))?;
        let (outcome, result) = survey.events.judge();
        let mut checks = vec![CheckLine { name: CheckName::Events, outcome, result }];
        let is_gpu_busy = survey.events.is_gpu_busy();
        for name in loads {
            bar.inc(1);
            let mut line = self.check(name, is_gpu_busy, &bar);
            // The host may have been busy for only a moment.
            if line.outcome == CheckOutcome::Unsure && !is_gpu_busy {
                line = self.check(name, is_gpu_busy, &bar);
            }
            checks.push(line);
        }
        Ok(DoctorReport::new(survey, checks))
    }

    fn check(&self, name: CheckName, is_gpu_busy: bool, bar: &ProgressBar) -> CheckLine {
        match self.ask::<LoadResult>(name, bar) {
            Ok(result) => CheckLine { name, outcome: result.outcome(is_gpu_busy), result },
            Err(error) => {
                let result = LoadResult { notes: vec![error], ..LoadResult::default() };
                CheckLine { name, outcome: CheckOutcome::Failed, result }
            }
        }
    }

    fn ask<T: DeserializeOwned>(&self, check: CheckName, bar: &ProgressBar) -> Result<T, String> {
        bar.set_message(check.to_string());
        let arguments = ["doctor".into(), format!("--device={}", self.device), format!("--child={check}")];
        child::ask(&arguments, Duration::from_secs(self.timeout), || bar.tick())
    }
}
