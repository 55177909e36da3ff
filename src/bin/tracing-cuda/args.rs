//! The command line.

use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
use tracing_cuda::profile::{GroupBy, Measure, Order};

/// Reports on profiles saved by tracing-cuda, traces from torch.profiler, and other Chrome traces.
///
/// Files may be gzipped, and `-` is standard input. A URL such as
/// http://localhost:9400/profile?seconds=2 records a running process. The exit code is 0 on success, 1 when
/// `diff --fail-above` finds something slower, and 2 on an error.
#[derive(Parser)]
#[command(name = "tracing-cuda", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The most that a file may unpack to, such as 40G [default: 16G, and 200 times its packed size]
    #[arg(long, global = true, value_name = "SIZE", value_parser = size, help_heading = "Reading")]
    pub max_size: Option<u64>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Say on one screen why a run is slow, and what to try
    Summary(Summary),
    /// Print every span and kernel with its times
    Table(Table),
    /// Draw a flame graph
    Flame(Flame),
    /// Show what got slower
    Diff(Diff),
    /// Line up the ranks of a job, and name the straggler
    Merge(Merge),
    /// Watch the spans of a running process
    Top(crate::top::Top),
}

#[derive(Args)]
pub struct Summary {
    /// A profile or trace, or one for each rank of a job
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// How to write the summary
    #[arg(long, default_value = "text")]
    pub format: SummaryFormat,
    #[command(flatten)]
    pub choice: Choice,
}

#[derive(Args)]
pub struct Table {
    /// A profile or trace
    pub file: PathBuf,
    #[command(flatten)]
    pub grouping: Grouping,
    /// The order of the rows [default: self, or total in a tree]
    #[arg(long)]
    pub sort: Option<Sort>,
    /// The time to sort by [default: the first that the profile has of gpu, kernel and host]
    #[arg(long)]
    pub time: Option<Time>,
    /// The most rows [default: 100 as text, all as CSV or JSON]
    #[arg(long, short = 'n', value_name = "ROWS")]
    pub limit: Option<usize>,
    /// How to write the rows
    #[arg(long, default_value = "text")]
    pub format: Format,
    #[command(flatten)]
    pub choice: Choice,
}

#[derive(Args)]
pub struct Flame {
    /// A profile or trace
    pub file: PathBuf,
    /// The SVG file to write. Without it, folded stacks are printed
    #[arg(long, short, value_name = "SVG", value_parser = PathBufValueParser::new().try_map(picture))]
    pub output: Option<PathBuf>,
    /// What widths stand for [default: the first that the profile has of gpu, kernel and host]
    #[arg(long)]
    pub time: Option<Time>,
    #[command(flatten)]
    pub choice: Choice,
}

#[derive(Args)]
pub struct Diff {
    /// The baseline
    pub before: PathBuf,
    /// The profile to judge
    pub after: PathBuf,
    #[command(flatten)]
    pub grouping: Grouping,
    /// The time to compare [default: the best that both have]
    #[arg(long)]
    pub time: Option<Time>,
    /// Compare the time for a unit of work: `step`, the name of a span, or a numeric field such as `tokens`
    #[arg(long, value_name = "UNIT")]
    pub per: Option<String>,
    /// Exit with 1 if all the GPU's time, or a span or kernel beyond its noise, is slower by more than this
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    pub fail_above: Option<f64>,
    #[command(flatten)]
    pub choice: Choice,
}

#[derive(Args)]
pub struct Merge {
    /// A profile or trace for each rank
    #[arg(required = true)]
    pub files: Vec<PathBuf>,
    /// Write one timeline of all ranks, for Perfetto
    #[arg(long, short, value_name = "JSON", value_parser = PathBufValueParser::new().try_map(file))]
    pub output: Option<PathBuf>,
    /// Make the steps end together, if the machines' clocks disagree
    #[arg(long)]
    pub align: bool,
}

#[derive(Args)]
pub struct Grouping {
    /// What makes a row: name, path (a tree), instance, shapes, stack, stack=FRAMES or field=NAME
    #[arg(long, default_value = "name", value_parser = group_by, value_name = "GROUPING")]
    pub by: GroupBy,
}

#[derive(Args)]
pub struct Choice {
    /// Which profile of a merged file to use, counting from 0 in the order of rank
    #[arg(long, value_name = "N")]
    pub process: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Time {
    Host,
    Gpu,
    Kernel,
}

impl From<Time> for Measure {
    fn from(time: Time) -> Self {
        match time {
            Time::Host => Self::Host,
            Time::Gpu => Self::Gpu,
            Time::Kernel => Self::Kernel,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Sort {
    #[value(name = "self")]
    Own,
    Total,
    Mean,
    P99,
    Calls,
    FirstSeen,
}

impl Sort {
    pub fn order(self, measure: Measure) -> Order {
        match self {
            Self::Own => Order::SelfTime(measure),
            Self::Total => Order::TotalTime(measure),
            Self::Mean => Order::Mean(measure),
            Self::P99 => Order::P99(measure),
            Self::Calls => Order::Calls,
            Self::FirstSeen => Order::FirstSeen,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Csv,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SummaryFormat {
    Text,
    Json,
}

/// Bytes, or a number of K, M, G or T in powers of 1,024. `40GiB` and `40gb` are the same as `40G`.
fn size(text: &str) -> Result<u64, &'static str> {
    const HELP: &str = "use a number of bytes, or one with K, M, G or T, such as 40G";
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let unit = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(&unit);
    let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == unit).ok_or(HELP)?;
    let number = number.trim().parse().ok().filter(|&number: &f64| number > 0.0).ok_or(HELP)?;
    Ok((number * 1024f64.powi(power as i32)) as u64)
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
        ("field", Some(name)) if !name.is_empty() => GroupBy::Field(name.to_owned()),
        _ => return Err("use name, path, instance, shapes, stack, stack=FRAMES or field=NAME"),
    })
}

/// As an input `-` is a stream, so nobody who writes it wants a file of that name.
fn file(path: PathBuf) -> Result<PathBuf, &'static str> {
    if path.as_os_str() == "-" { Err("name a file; `-` is only for input") } else { Ok(path) }
}

fn picture(path: PathBuf) -> Result<PathBuf, &'static str> {
    let is = |other: &str| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(other));
    match ["png", "jpg", "jpeg", "pdf"].into_iter().any(is) {
        true => Err("a flame graph is written as SVG: end the name in .svg"),
        false => file(path),
    }
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').unwrap_or(text).parse().ok();
    percent
        .filter(|percent| (0.0..f64::INFINITY).contains(percent))
        .ok_or("use a number from 0 up, such as 5 or 2.5%")
}
