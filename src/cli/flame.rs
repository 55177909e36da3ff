//! `tracing-cuda flame`: a flame graph, a pprof profile or folded stacks, of a saved profile or a running process.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};

use super::console::{CliResult, print, warn_of_caveats};
use super::input::{self, ProcessChoice};
use super::options::{TimeArg, file, measure};
use super::remote;
use crate::profile::summed::{SummedNode, SummedPath, SummedTree};
use crate::profile::{GroupBy, Measure, Pprof, Profile, Reader, Site, draw_flame_graph, frame, write_whole};

const DEFAULT_SECONDS: u64 = 5;
const PPROF_ENDINGS: [&str; 5] = [".pb.gz", ".pprof.gz", ".pb", ".pprof", ".prof"];

#[derive(Args)]
pub(super) struct FlameArgs {
    /// A profile or trace, or where a process listens: PORT or HOST:PORT
    #[arg(value_name = "FILE|ADDRESS")]
    source: PathBuf,
    /// The file to write: pprof if it ends in .pb.gz or .pprof, and otherwise SVG. Without it, folded stacks are
    /// printed
    #[arg(long, short, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(picture))]
    output: Option<PathBuf>,
    /// What widths stand for [default: the first that the profile has of gpu, kernel and host]
    #[arg(long)]
    time: Option<TimeArg>,
    /// How long to watch a running process [default: 5]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=60))]
    seconds: Option<u64>,
    #[command(flatten)]
    choice: ProcessChoice,
}

fn picture(path: PathBuf) -> Result<PathBuf, &'static str> {
    let is = |other: &str| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(other));
    match ["png", "jpg", "jpeg", "pdf"].into_iter().any(is) {
        true => Err("a flame graph is written as SVG: end the name in .svg, or in .pb.gz for pprof"),
        false => file(path),
    }
}

fn is_pprof(path: &Path) -> bool {
    let name = path.to_string_lossy().to_ascii_lowercase();
    PPROF_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

pub(super) fn run(reader: Reader, args: FlameArgs) -> CliResult<ExitCode> {
    match args.source.to_str() {
        Some(address) if remote::is_address(address) && !args.source.exists() => of_process(address, &args)?,
        _ if args.seconds.is_some() => return Err("--seconds is for an address: PORT or HOST:PORT".into()),
        _ => of_profile(&input::one(reader, &args.source, &args.choice)?, &args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn of_profile(profile: &Profile, args: &FlameArgs) -> CliResult<()> {
    let measure = measure(profile, args.time)?;
    warn_of_caveats(profile);
    let Some(output) = &args.output else { return print(|out| profile.write_folded_stacks(out, measure)) };
    let path = profile.process().expand_path(output);
    input::protect([args.source.as_path()], &path)?;
    if !is_pprof(&path) {
        return Ok(profile.export_flame_graph(output, measure)?);
    }
    let entries = || profile.entries().iter();
    let start_ns = entries().map(|entry| entry.host_start_ns).min().unwrap_or(0);
    let end_ns = entries().map(|entry| entry.host_start_ns.saturating_add(entry.host_ns)).max().unwrap_or(0);
    let start = SystemTime::UNIX_EPOCH + Duration::from_nanos(start_ns);
    let (tree, duration) = (tree_of(profile, measure), Duration::from_nanos(end_ns - start_ns));
    save_pprof(&Pprof { tree: &tree, time_name: time_name(measure), start, duration }, &path)
}

/// The profile's call tree, with `measure` as its time. GPU time has kernel time beside it.
fn tree_of(profile: &Profile, measure: Measure) -> SummedTree {
    // The report merges spans by name, so a name that is written in two places gets neither.
    let mut sites: HashMap<&str, Option<&Site>> = HashMap::new();
    for entry in profile.entries() {
        sites.entry(entry.name()).or_insert(Some(&entry.site)).take_if(|site| **site != *entry.site);
    }
    let (mut tree, mut around) = (SummedTree::new(), Vec::new());
    for (index, row) in profile.report(GroupBy::Path).rows().enumerate() {
        // A span's own kernel time is in the rows of its kernels, which lie under it.
        let self_ns = |measure| match row.times(measure) {
            Some(times) if row.is_kernel() == (measure == Measure::Kernel) => {
                times.self_total().as_nanos() as u64
            }
            _ => 0,
        };
        let site = sites.get(row.name()).copied().flatten();
        around.truncate(row.depth());
        tree.paths.push(SummedPath {
            parent: around.last().copied(),
            name: row.name().to_owned(),
            file: site.and_then(|site| site.file.clone()),
            line: site.and_then(|site| site.line),
        });
        around.push(index);
        let kernel_ns = if measure == Measure::Gpu { self_ns(Measure::Kernel) } else { 0 };
        tree.nodes.push(SummedNode {
            path: index,
            self_ns: self_ns(measure),
            kernel_ns,
            ..SummedNode::default()
        });
    }
    tree
}

/// Draws the growth of the sums that the process always keeps, so it starts no recording.
fn of_process(address: &str, args: &FlameArgs) -> CliResult<()> {
    if matches!(args.time, Some(TimeArg::Host)) {
        return Err(
            format!("only a recording has host time: use {}", remote::url(address, "/profile")?).into()
        );
    }
    let (start, seconds) = (SystemTime::now(), args.seconds.unwrap_or(DEFAULT_SECONDS));
    let mut tree = remote::tree(address, Some(seconds))?;
    let has_gpu_time = tree.nodes.iter().any(|node| node.self_ns > 0);
    let has_kernel_time = tree.nodes.iter().any(|node| node.kernel_ns > 0);
    let first = if has_kernel_time && !has_gpu_time { Measure::Kernel } else { Measure::Gpu };
    let measure = args.time.map_or(first, Measure::from);
    if measure == Measure::Kernel {
        tree.nodes.iter_mut().for_each(|node| node.self_ns = std::mem::take(&mut node.kernel_ns));
    }
    if tree.nodes.iter().all(|node| node.self_ns == 0) {
        return Err(
            format!("no span got {measure} in {seconds} s: `tracing-cuda top {address}` says why").into()
        );
    }
    match &args.output {
        None => print(|out| out.write_all(folded_stacks(&tree).as_bytes())),
        Some(path) if is_pprof(path) => {
            let duration = Duration::from_secs(seconds);
            save_pprof(&Pprof { tree: &tree, time_name: time_name(measure), start, duration }, path)
        }
        Some(path) => {
            let subject = format!("{address}, over {seconds} s");
            Ok(draw_flame_graph(&folded_stacks(&tree), measure, &subject, &[], path)?)
        }
    }
}

fn folded_stacks(tree: &SummedTree) -> String {
    let frames: Vec<_> = tree.paths.iter().map(|path| frame(&path.name)).collect();
    let (stack_of, mut times) = (tree.stacks(), BTreeMap::<Vec<&str>, u64>::new());
    for node in tree.nodes.iter().filter(|node| node.self_ns > 0) {
        let time =
            times.entry(stack_of(node.path).into_iter().map(|path| &*frames[path]).collect()).or_default();
        *time = time.saturating_add(node.self_ns);
    }
    times.iter().map(|(stack, ns)| format!("{} {ns}\n", stack.join(";"))).collect()
}

fn time_name(measure: Measure) -> &'static str {
    match measure {
        Measure::Gpu => "gpu",
        Measure::Kernel => "kernel",
        Measure::Host => "host",
    }
}

/// A pprof file is gzipped whatever its name, and `write_whole` does that only for a name that ends in `.gz`.
fn save_pprof(pprof: &Pprof<'_>, path: &Path) -> CliResult<()> {
    let is_gzipped = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
    Ok(write_whole(
        path,
        |out| if is_gzipped { out.write_all(&pprof.encode()) } else { pprof.write_gzipped(out) },
    )?)
}
