//! Reads each `TRACING_CUDA_*` variable. One that is not set gives `None`, and leaves the builder's setting as it is.

use std::path::PathBuf;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;

use super::variables::{Variables, items, switch};
use super::warning::warn;
use crate::profile::Process;
use crate::{Budget, Result, Schedule, Stream};

const PREFIX: &str = "TRACING_CUDA_";
const ENABLED: &str = "TRACING_CUDA_ENABLED";
const BUDGET: &str = "TRACING_CUDA_BUDGET";
const STREAM: &str = "TRACING_CUDA_STREAM";
const FILTER: &str = "TRACING_CUDA_FILTER";
const ATTRIBUTES: &str = "TRACING_CUDA_ATTRIBUTES";
const PROFILE: &str = "TRACING_CUDA_PROFILE";
const SCHEDULE: &str = "TRACING_CUDA_SCHEDULE";
const KERNELS: &str = "TRACING_CUDA_KERNELS";
const LISTEN: &str = "TRACING_CUDA_LISTEN";
const EXPOSE_PROFILES: &str = "TRACING_CUDA_EXPOSE_PROFILES";
const ALL: &[&str] =
    &[ENABLED, BUDGET, STREAM, FILTER, ATTRIBUTES, PROFILE, SCHEDULE, KERNELS, LISTEN, EXPOSE_PROFILES];

/// What CUPTI is used for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum KernelMode {
    Off,
    Profile,
    Sampled,
    Always,
}

/// Warns of each variable that is set and has no effect. That is no error, since a rollback to an older version must
/// still start.
pub(crate) fn warn_of_unused(variables: &Variables) -> Result<()> {
    let is_set = |wanted: &str| variables.names().any(|name| name == wanted);
    for name in variables.names().filter(|name| name.starts_with(PREFIX) && !ALL.contains(name)) {
        warn(format_args!("{name:?} is ignored: the variables are {}", ALL.join(", ")));
    }
    if cfg!(not(feature = "serve")) && is_set(LISTEN) {
        warn(format_args!("{LISTEN} is ignored: the program was built without the feature `serve`"));
    }
    if schedule(variables)?.is_some() && !is_set(PROFILE) {
        warn(format_args!("{SCHEDULE} is ignored: it needs {PROFILE}"));
    }
    match kernels(variables)? {
        None | Some(KernelMode::Off) => {}
        Some(_) if cfg!(not(feature = "cupti")) => {
            warn(format_args!("{KERNELS} is ignored: the program was built without the feature `cupti`"));
        }
        Some(KernelMode::Profile) if !is_set(PROFILE) => {
            warn(format_args!("{KERNELS}=profile is ignored: it needs {PROFILE}"));
        }
        Some(_) => {}
    }
    Ok(())
}

pub(crate) fn enabled(variables: &Variables) -> Result<Option<bool>> {
    variables.read_switch(ENABLED)
}

pub(crate) fn budget(variables: &Variables) -> Result<Option<Budget>> {
    variables.read(BUDGET, "a share above 0 and up to 100%, such as 1% or 0.01", |value| value.parse().ok())
}

pub(crate) fn default_stream(variables: &Variables) -> Result<Option<Option<Stream>>> {
    variables.read(STREAM, "per-thread, legacy or none", parse_stream)
}

pub(crate) fn filter(variables: &Variables) -> Result<Option<Targets>> {
    let allowed = "levels and targets with commas between them, such as info,candle_transformers=trace";
    variables.read(FILTER, allowed, parse_filter)
}

pub(crate) fn attributes(variables: &Variables) -> Result<Option<Vec<String>>> {
    variables.read(
        ATTRIBUTES,
        "field names with commas between them, such as model,phase, or none",
        parse_fields,
    )
}

pub(crate) fn profile(variables: &Variables) -> Result<Option<PathBuf>> {
    variables.read(PROFILE, "a file in a folder that exists, such as profile-%p.json", parse_file)
}

pub(crate) fn schedule(variables: &Variables) -> Result<Option<Schedule>> {
    let allowed = "numbers of steps as wait,warmup,active or wait,warmup,active,repeat, such as 100,2,5";
    variables.read(SCHEDULE, allowed, parse_schedule)
}

pub(crate) fn kernels(variables: &Variables) -> Result<Option<KernelMode>> {
    variables.read(KERNELS, "off, profile, sampled or always", parse_kernels)
}

#[cfg(feature = "serve")]
pub(crate) fn listen(variables: &Variables) -> Result<Option<std::net::SocketAddr>> {
    use super::serve::address;
    variables.read(LISTEN, address::ALLOWED, |value| address::parse(value, Process::current().rank()))
}

#[cfg(feature = "serve")]
pub(crate) fn expose_profiles(variables: &Variables) -> Result<Option<bool>> {
    variables.read_switch(EXPOSE_PROFILES)
}

fn parse_stream(value: &str) -> Option<Option<Stream>> {
    match value.to_ascii_lowercase().replace(['-', '_', ' '], "").as_str() {
        "perthread" => Some(Some(Stream::per_thread())),
        "legacy" => Some(Some(Stream::legacy())),
        "none" => Some(None),
        _ => None,
    }
}

fn parse_schedule(value: &str) -> Option<Schedule> {
    let numbers: Vec<u32> =
        value.split(',').map(|number| number.trim().parse().ok()).collect::<Option<_>>()?;
    match numbers[..] {
        [wait, warmup, active] if active > 0 => Some(Schedule::new(wait, warmup, active)),
        [wait, warmup, active, repeat] if active > 0 => {
            Some(Schedule::new(wait, warmup, active).repeat(repeat))
        }
        _ => None,
    }
}

fn parse_kernels(value: &str) -> Option<KernelMode> {
    match value.to_ascii_lowercase().as_str() {
        "profile" => Some(KernelMode::Profile),
        "sampled" => Some(KernelMode::Sampled),
        "always" => Some(KernelMode::Always),
        _ if switch(value) == Some(false) => Some(KernelMode::Off),
        _ => None,
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
}

/// `Targets` parses these too, but takes stray spaces as part of a name, and `EnvFilter`'s `[span]` as a target.
/// Either would silently hide every span.
fn parse_filter(value: &str) -> Option<Targets> {
    let level = |text: &str| if text.is_empty() { None } else { text.parse::<LevelFilter>().ok() };
    items(value).next()?;
    items(value).try_fold(Targets::new(), |targets, item| {
        if let Some(level) = level(item) {
            return Some(targets.with_default(level));
        }
        let (target, wanted) = item.split_once('=').unwrap_or((item, "trace"));
        let target = Some(target.trim()).filter(|target| is_name(target))?;
        Some(targets.with_target(target, level(wanted.trim())?))
    })
}

fn parse_fields(value: &str) -> Option<Vec<String>> {
    if value.eq_ignore_ascii_case("none") {
        return Some(Vec::new());
    }
    items(value).map(|field| is_name(field).then(|| field.to_owned())).collect()
}

/// A mistake here would otherwise show only when the run is over.
fn parse_file(value: &str) -> Option<PathBuf> {
    // The program may change its working folder later.
    let folder = std::env::current_dir().unwrap_or_default();
    let file = folder.join(Process::current().expand_path(value));
    let is_usable = !value.ends_with(std::path::is_separator) && !file.is_dir() && file.parent()?.is_dir();
    // Saving expands the path again.
    is_usable.then(|| file.to_str().map_or_else(|| file.clone(), |file| file.replace('%', "%%").into()))
}
