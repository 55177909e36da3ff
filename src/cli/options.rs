//! The options that several commands take.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::console::CliResult;
use crate::profile::{GroupBy, Measure, Profile};

#[derive(Args)]
pub(super) struct Grouping {
    /// What makes a row: name, path (a tree), instance, shapes, stack, stack=FRAMES or field=NAME[,NAME...]
    #[arg(long, default_value = "name", value_parser = group_by, value_name = "GROUPING")]
    pub(super) by: GroupBy,
}

fn group_by(text: &str) -> Result<GroupBy, &'static str> {
    Ok(match text.split_once('=').map_or((text, None), |(kind, value)| (kind, Some(value))) {
        ("name", None) => GroupBy::Name,
        ("path", None) => GroupBy::Path,
        ("instance", None) => GroupBy::Instance,
        ("shapes", None) => GroupBy::Shapes,
        ("stack", None) => GroupBy::Stack(5),
        ("stack", Some(frames)) => {
            GroupBy::Stack(frames.parse().map_err(|_| "FRAMES has to be a whole number")?)
        }
        ("field", Some(names)) if names.split(',').all(|name| !name.is_empty()) => {
            GroupBy::Fields(names.split(',').map(str::to_owned).collect())
        }
        _ => return Err("use name, path, instance, shapes, stack, stack=FRAMES or field=NAME[,NAME...]"),
    })
}

/// A misspelt field would otherwise group by name, and say nothing.
pub(super) fn require_field(profiles: &[&Profile], by: &GroupBy) -> CliResult<()> {
    let entries = || profiles.iter().flat_map(|profile| profile.entries());
    match by.fields().iter().find(|name| entries().all(|entry| entry.field(name).is_none())) {
        Some(name) => Err(format!("no span has the field {name:?}").into()),
        None => Ok(()),
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum TimeArg {
    Host,
    Gpu,
    Kernel,
}

impl From<TimeArg> for Measure {
    fn from(time: TimeArg) -> Self {
        match time {
            TimeArg::Host => Self::Host,
            TimeArg::Gpu => Self::Gpu,
            TimeArg::Kernel => Self::Kernel,
        }
    }
}

pub(super) fn measure(profile: &Profile, asked: Option<TimeArg>) -> CliResult<Measure> {
    match asked.map(Measure::from) {
        Some(measure) if !profile.has(measure) => Err(format!("the profile has no {measure}").into()),
        asked => Ok(asked.unwrap_or_else(|| profile.main_measure())),
    }
}

/// As an input `-` is a stream, so nobody who writes it wants a file of that name.
pub(super) fn file(path: PathBuf) -> Result<PathBuf, &'static str> {
    if path.as_os_str() == "-" { Err("name a file; `-` is only for input") } else { Ok(path) }
}
