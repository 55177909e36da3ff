//! The options in the URL of a profile. One that is misspelt or out of range is refused, never ignored.

use std::time::Duration;

use crate::setup::variables::switch;
use crate::{Handle, RecordOptions, Recording, Result, Schedule, text};

const DEFAULT_TIME: Duration = Duration::from_secs(1);
const MAX_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum ProfileFormat {
    /// A saved profile.
    #[default]
    Trace,
    Table,
    Summary,
}

#[derive(Default)]
pub(super) struct ProfileQuery {
    pub(super) format: ProfileFormat,
    pub(super) time: Option<Duration>,
    steps: Option<u32>,
    /// Starting CUPTI can slow the program for the rest of its run, so the client has to ask for kernels.
    has_kernels: bool,
    /// CUPTI's exact account of allocations, which needs its kernel records too.
    has_exact_memory: bool,
}

/// Reads the options of a route whose only one is `format=text` or `format=json`.
pub(super) fn wants_json(query: &str) -> Result<bool, String> {
    form_urlencoded::parse(query.as_bytes()).try_fold(false, |_, (name, value)| match (&*name, &*value) {
        ("format", "text" | "json") => Ok(value == "json"),
        _ => Err(format!(
            "{:?} is not allowed: use format=text or format=json",
            text::bounded(format_args!("{name}={value}"))
        )),
    })
}

impl ProfileQuery {
    /// `names` are the options that the route takes.
    pub(super) fn parse(query: &str, names: &[&str]) -> Result<Self, String> {
        let mut parsed = Self::default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let refuse = |allowed: &str| {
                format!("{:?} is not allowed: use {allowed}", text::bounded(format_args!("{name}={value}")))
            };
            match names.iter().copied().find(|known| *known == name) {
                Some("seconds") => {
                    let time = value.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
                    let time = time.filter(|time| !time.is_zero() && *time <= MAX_TIME);
                    let allowed = format!("a number above 0 and up to {}", MAX_TIME.as_secs());
                    parsed.time = Some(time.ok_or_else(|| refuse(&allowed))?);
                }
                Some("steps") => {
                    let steps = value.parse().ok().filter(|&steps| steps > 0);
                    parsed.steps = Some(steps.ok_or_else(|| refuse("a whole number above 0"))?);
                }
                Some(option @ ("kernels" | "memory")) => {
                    let is_on = switch(&value).ok_or_else(|| refuse("true or false"))?;
                    *(if option == "kernels" {
                        &mut parsed.has_kernels
                    } else {
                        &mut parsed.has_exact_memory
                    }) = is_on;
                    if is_on && cfg!(not(feature = "cupti")) {
                        return Err(refuse("a program built with the feature cupti"));
                    }
                }
                Some("format") => {
                    parsed.format = match &*value {
                        "trace" => ProfileFormat::Trace,
                        "table" => ProfileFormat::Table,
                        "summary" => ProfileFormat::Summary,
                        _ => return Err(refuse("trace, summary or table")),
                    }
                }
                _ => return Err(refuse(&names.join(", "))),
            }
        }
        Ok(parsed)
    }

    pub(super) fn longest_time(&self) -> Duration {
        self.time.unwrap_or(if self.steps.is_some() { MAX_TIME } else { DEFAULT_TIME })
    }

    pub(super) fn start(&self, handle: &Handle) -> Result<Recording> {
        let mut options = RecordOptions::new();
        options.is_served = true;
        if let Some(steps) = self.steps {
            options = options.schedule(Schedule::new(0, 0, steps));
        }
        #[cfg(feature = "cupti")]
        if self.has_kernels || self.has_exact_memory {
            let kernels = handle.shared().settings.kernels.clone().unwrap_or_default();
            options = options.kernels(if self.has_exact_memory { kernels.memory(true) } else { kernels });
        }
        handle.record_with(options)
    }
}
