//! The `TRACING_CUDA_*` variables.

use std::path::PathBuf;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;

use super::guard::{Guard, warn};
use super::variables::{Variables, items, switch};
use crate::profile::Process;
use crate::{Budget, Builder, CudaLayer, RecordOptions, Result, Schedule, Stream};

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
enum Kernels {
    Off,
    Profile,
    Sampled,
    Always,
}

/// `None` leaves the builder's setting as it is.
pub(super) struct Overrides {
    enabled: Option<bool>,
    budget: Option<Budget>,
    default_stream: Option<Option<Stream>>,
    filter: Option<Targets>,
    attributes: Option<Vec<String>>,
    profile: Option<PathBuf>,
    schedule: Option<Schedule>,
    kernels: Option<Kernels>,
    #[cfg(feature = "serve")]
    listen: Option<std::net::SocketAddr>,
    #[cfg(feature = "serve")]
    exposes_profiles: Option<bool>,
}

impl Overrides {
    pub(super) fn parse(variables: &Variables) -> Result<Self> {
        // Not an error, since a rollback to an older version must still start.
        for name in variables.names().filter(|name| name.starts_with(PREFIX) && !ALL.contains(name)) {
            warn(format_args!("{name:?} is ignored: the variables are {}", ALL.join(", ")));
        }
        if cfg!(not(feature = "serve")) && variables.names().any(|name| name == LISTEN) {
            warn(format_args!("{LISTEN} is ignored: the program was built without the feature `serve`"));
        }
        let share = "a share above 0 and up to 100%, such as 1% or 0.01";
        let targets = "levels and targets with commas between them, such as info,candle_transformers=trace";
        let fields = "field names with commas between them, such as model,phase, or none";
        let file = "a file in a folder that exists, such as profile-%p.json";
        let steps = "numbers of steps as wait,warmup,active or wait,warmup,active,repeat, such as 100,2,5";
        let overrides = Self {
            enabled: variables.read_switch(ENABLED)?,
            budget: variables.read(BUDGET, share, |value| value.parse().ok())?,
            default_stream: variables.read(STREAM, "per-thread, legacy or none", parse_stream)?,
            filter: variables.read(FILTER, targets, parse_filter)?,
            attributes: variables.read(ATTRIBUTES, fields, parse_fields)?,
            profile: variables.read(PROFILE, file, parse_file)?,
            schedule: variables.read(SCHEDULE, steps, parse_schedule)?,
            kernels: variables.read(KERNELS, "off, profile, sampled or always", parse_kernels)?,
            #[cfg(feature = "serve")]
            listen: variables.read(LISTEN, super::serve::address::ALLOWED, |value| {
                super::serve::address::parse(value, Process::current().rank())
            })?,
            #[cfg(feature = "serve")]
            exposes_profiles: variables.read_switch(EXPOSE_PROFILES)?,
        };
        if overrides.profile.is_none() && overrides.schedule.is_some() {
            warn(format_args!("{SCHEDULE} is ignored: it needs {PROFILE}"));
        }
        match overrides.kernels {
            None | Some(Kernels::Off) => {}
            Some(_) if cfg!(not(feature = "cupti")) => {
                warn(format_args!("{KERNELS} is ignored: the program was built without the feature `cupti`"));
            }
            Some(Kernels::Profile) if overrides.profile.is_none() => {
                warn(format_args!("{KERNELS}=profile is ignored: it needs {PROFILE}"));
            }
            Some(_) => {}
        }
        Ok(overrides)
    }

    pub(super) fn build(self, mut builder: Builder) -> Result<(CudaLayer, Guard)> {
        if let Some(enabled) = self.enabled {
            builder = builder.enabled(enabled);
        }
        if let Some(budget) = self.budget {
            builder = builder.budget(budget);
        }
        if let Some(stream) = self.default_stream {
            builder.settings.default_stream = stream;
        }
        if let Some(filter) = self.filter {
            builder = builder.filter(filter);
        }
        if let Some(fields) = self.attributes {
            builder = builder.attributes(fields);
        }
        let mut recording = RecordOptions::new();
        if let Some(schedule) = self.schedule {
            recording = recording.schedule(schedule);
        }
        #[cfg(feature = "cupti")]
        if let Some(kernels) = self.kernels {
            let options = builder.settings.kernels.clone().unwrap_or_default();
            match kernels {
                Kernels::Off => builder.settings.kernels = None,
                Kernels::Profile => recording = recording.kernels(options),
                Kernels::Sampled | Kernels::Always => {
                    builder = builder.kernels(options.sampled(kernels == Kernels::Sampled))
                }
            }
        }
        #[cfg(feature = "serve")]
        if let Some(address) = self.listen {
            builder = builder.listen(address.to_string());
        }
        #[cfg(feature = "serve")]
        if let Some(expose) = self.exposes_profiles {
            builder = builder.expose_profiles(expose);
        }
        // `build` would only print the error of an address that cannot be used.
        #[cfg(feature = "serve")]
        let endpoints = std::mem::take(&mut builder.exports.serve);
        let (layer, handle) = builder.build();
        #[cfg(feature = "serve")]
        endpoints.start(&handle)?;
        let profile = match self.profile {
            Some(path) => Some((handle.record_with(recording)?, path)),
            None => None,
        };
        Ok((layer, Guard::new(handle, profile)))
    }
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

fn parse_kernels(value: &str) -> Option<Kernels> {
    match value.to_ascii_lowercase().as_str() {
        "profile" => Some(Kernels::Profile),
        "sampled" => Some(Kernels::Sampled),
        "always" => Some(Kernels::Always),
        _ => (switch(value) == Some(false)).then_some(Kernels::Off),
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
}

/// `Targets` parses these too, but takes stray spaces as part of a name, and `EnvFilter`'s `[span]` as a target.
/// Either would silently hide every span.
fn parse_filter(value: &str) -> Option<Targets> {
    let level = |text: &str| text.parse::<LevelFilter>().ok().filter(|_| !text.is_empty());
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
