//! Turns the rows of an export into a profile for each process.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use super::database::{Export, ExportError, StringIds, text};
use super::ranges::{self, FreeRange};
use crate::model::text::bounded;
use crate::model::{Entry, EntryId, Fields, Site, Thread, Track, Untimed, Value};
use crate::profile::activity::{Activity, ActivityKind};
use crate::profile::data::Profile;
use crate::profile::read::foreign;
use crate::profile::read::resolve::{LaunchIds, Unresolved, split_torch_step};
use crate::profile::read::source::push;
use crate::profile::roles::NUMBER_FIELD;

/// The values of `NVTX_EVENTS.eventType` that are read.
const PUSH_POP_RANGE: i64 = 59;
const START_END_RANGE: i64 = 60;
const DOMAIN_NAME: i64 = 75;
/// The `eventClass` of a row that repeats a call in order to carry its backtrace.
const BACKTRACE: i64 = 67;
/// A global id has the thread's id in its lowest 24 bits, and the process's id in the next 24.
const ID_BITS: u32 = 24;
const ID_MASK: i64 = (1 << ID_BITS) - 1;
/// Ranges that are set aside go on made-up threads, whose ids no real thread has.
const FIRST_LANE_ID: u64 = 1 << 30;

/// Gives at least one profile.
pub(crate) fn read(path: &Path) -> Result<Vec<Profile>, ExportError> {
    let damaged = |error| format!("this export of Nsight Systems is damaged: {error}");
    let export =
        Export::open(path).map_err(|error| format!("this SQLite database cannot be read: {error}"))?;
    if export.has_table("rocpd_") {
        return Err(foreign::describe_rocpd().into());
    }
    if !["StringIds", "NVTX_EVENTS", "CUPTI_ACTIVITY_"].iter().any(|table| export.has_table(table)) {
        return Err("this SQLite database is no export of Nsight Systems: it has none of its tables".into());
    }
    let profiles = ExportReader::new(&export).and_then(ExportReader::read).map_err(damaged)?;
    if profiles.is_empty() {
        return Err(
            "this export has no NVTX ranges and no CUDA work: record with `nsys profile --trace=cuda,nvtx`"
                .into(),
        );
    }
    Ok(profiles)
}

/// What has been read of one process.
#[derive(Default)]
struct ProcessRows {
    found: Unresolved,
    /// Until the entries are resolved, each has a stand-in for its thread, whose id is a position in this list.
    threads: Vec<Arc<Thread>>,
    stand_ins: HashMap<i64, Arc<Thread>>,
    tracks: HashMap<(u32, u64), Arc<Track>>,
    free_ranges: Vec<FreeRange>,
    open_ranges: u64,
    whole_graphs: u64,
    has_ranges: bool,
}

struct ExportReader<'a> {
    export: &'a Export,
    strings: StringIds<'a>,
    /// By the global id without the thread's part. The correlation ids start again in each process.
    processes: BTreeMap<i64, ProcessRows>,
}

impl<'a> ExportReader<'a> {
    fn new(export: &'a Export) -> Result<Self, ExportError> {
        Ok(Self { export, strings: StringIds::new(export)?, processes: BTreeMap::new() })
    }

    fn read(mut self) -> Result<Vec<Profile>, ExportError> {
        self.read_ranges()?;
        self.read_calls()?;
        self.read_work()?;
        self.export.for_each_row("ThreadNames", &["globalTid", "nameId"], |row| {
            let Some(id) = row.get::<_, Option<i64>>(0)? else { return Ok(()) };
            if let Some(process) = self.processes.get_mut(&(id >> ID_BITS))
                && let Some(stand_in) = process.stand_ins.get(&id)
            {
                let name = Some(bounded(self.strings.get(row.get(1)?)?));
                Arc::make_mut(&mut process.threads[stand_in.id as usize]).name = name;
            }
            Ok(())
        })?;
        let mut epoch_ns = 0;
        self.export.for_each_row("TARGET_INFO_SESSION_START_TIME", &["utcEpochNs?"], |row| {
            epoch_ns = row.get::<_, Option<i64>>(0)?.unwrap_or(0);
            Ok(())
        })?;
        // A launcher or a helper process may have made a few calls, and nothing else.
        self.processes.retain(|_, process| process.has_ranges || !process.found.activities.is_empty());
        Ok(self.processes.into_iter().map(|(id, process)| process.finish(id, epoch_ns)).collect())
    }

    fn read_ranges(&mut self) -> Result<(), ExportError> {
        let columns =
            ["start", "end", "eventType", "globalTid", "endGlobalTid?", "domainId?", "text", "textId?"];
        // A range's site depends on its process, its domain and its name.
        let mut sites: HashMap<(i64, i64), HashMap<String, Arc<Site>>> = HashMap::default();
        let (mut domains, mut shapes) = (HashMap::default(), HashMap::<String, Fields>::default());
        self.export.for_each_row("NVTX_EVENTS", &columns, |row| {
            let kind = row.get(2)?;
            if !matches!(kind, PUSH_POP_RANGE | START_END_RANGE | DOMAIN_NAME) {
                return Ok(());
            }
            let thread = row.get::<_, Option<i64>>(3)?.unwrap_or(0);
            let domain = (thread >> ID_BITS, row.get::<_, Option<i64>>(5)?.unwrap_or(0));
            let registered = row.get::<_, Option<i64>>(7)?.map(|id| self.strings.get(id)).transpose()?;
            let own = text(row, 6)?;
            let text = own.as_deref().or(registered.as_deref()).unwrap_or_default();
            if kind == DOMAIN_NAME {
                domains.insert(domain, bounded(text));
                return Ok(());
            }
            let process = self.processes.entry(thread >> ID_BITS).or_default();
            process.has_ranges = true;
            let Some(end_ns) = row.get(1)? else {
                process.open_ranges += 1;
                return Ok(());
            };

            let (name, sizes) = ranges::name_and_shapes(text);
            let (name, number) = split_torch_step(name);
            let mut fields = sizes.map_or_else(Fields::default, |sizes| {
                let new = || with_field("shapes", Value::Text(bounded(sizes).into()));
                shapes.entry(sizes.to_owned()).or_insert_with(new).clone()
            });
            if let Some(number) = number {
                fields = with_field(NUMBER_FIELD, Value::Int(number));
            }
            let sites = sites.entry(domain).or_default();
            let site = sites.get(name).cloned().unwrap_or_else(|| {
                let target =
                    domains.get(&domain).map_or("nvtx".to_owned(), |domain| format!("nvtx:{domain}"));
                let site = Arc::new(Site { name: bounded(name), target, ..Site::default() });
                Arc::clone(sites.entry(name.to_owned()).or_insert(site))
            });
            if kind == START_END_RANGE {
                let ends_on_other_thread = row.get::<_, Option<i64>>(4)?.is_some_and(|other| other != thread);
                process
                    .free_ranges
                    .push(FreeRange { entry: process.found.entries.len(), ends_on_other_thread });
            }
            process.add_entry(site, fields, thread, row.get(0)?, end_ns).map(drop)
        })
    }

    fn read_calls(&mut self) -> Result<(), ExportError> {
        let columns = ["start", "end", "globalTid", "correlationId", "nameId", "eventClass?"];
        let mut sites: HashMap<i64, Arc<Site>> = HashMap::default();
        self.export.for_each_row("CUPTI_ACTIVITY_KIND_RUNTIME", &columns, |row| {
            if row.get::<_, Option<i64>>(5)? == Some(BACKTRACE) {
                return Ok(());
            }
            let (thread, name_id) = (row.get::<_, Option<i64>>(2)?.unwrap_or(0), row.get(4)?);
            let site = match sites.get(&name_id) {
                Some(site) => Arc::clone(site),
                None => {
                    let name = bounded(without_version(&self.strings.get(name_id)?));
                    let site = Site { name, target: "cuda_runtime".to_owned(), ..Site::default() };
                    Arc::clone(sites.entry(name_id).or_insert(Arc::new(site)))
                }
            };
            let process = self.processes.entry(thread >> ID_BITS).or_default();
            let id = process.add_entry(site, Fields::default(), thread, row.get(0)?, row.get(1)?)?;
            process.found.calls.extend(correlation(row.get(3)?).map(|call| (call, id)));
            Ok(())
        })
    }

    fn read_work(&mut self) -> Result<(), ExportError> {
        // `deviceId` counts the devices that the process can see, which need not be all that the machine has.
        let (mut device_names, mut gpus) = (HashMap::default(), HashMap::default());
        self.export.for_each_row("TARGET_INFO_GPU", &["id", "name?"], |row| {
            device_names.insert(row.get::<_, i64>(0)?, bounded(text(row, 1)?.unwrap_or_default()));
            Ok(())
        })?;
        self.export.for_each_row("TARGET_INFO_CUDA_DEVICE", &["pid?", "cudaId?", "gpuId?"], |row| {
            let [pid, visible, gpu] = [0, 1, 2].map(|column| row.get::<_, i64>(column).ok());
            gpus.extend(pid.zip(visible).zip(gpu));
            Ok(())
        })?;

        let tables: [(&str, ActivityKind, &[&str]); 4] = [
            ("KERNEL", ActivityKind::Kernel, &["demangledName"]),
            ("MEMCPY", ActivityKind::Copy, &["bytes", "copyKind", "srcKind?", "dstKind?"]),
            ("MEMSET", ActivityKind::Fill, &["bytes"]),
            ("GRAPH_TRACE", ActivityKind::Kernel, &[]),
        ];
        let mut copy_names: HashMap<[Option<usize>; 3], Arc<str>> = HashMap::default();
        let (fill, replay): (Arc<str>, Arc<str>) = ("Memset (Device)".into(), "CUDA graph replay".into());
        for (table, kind, own_columns) in tables {
            let shared =
                ["start", "end", "deviceId", "streamId", "globalPid", "correlationId", "graphNodeId?"];
            let (is_graph, columns) = (own_columns.is_empty(), [&shared, own_columns].concat());
            self.export.for_each_row(&format!("CUPTI_ACTIVITY_KIND_{table}"), &columns, |row| {
                let optional = |column| row.get::<_, Option<i64>>(column);
                let name = match kind {
                    _ if is_graph => Arc::clone(&replay),
                    ActivityKind::Copy => {
                        let key =
                            [optional(8)?, optional(9)?, optional(10)?].map(|id| id.map(|id| id as usize));
                        Arc::clone(copy_names.entry(key).or_insert_with(|| copy_name(key).into()))
                    }
                    ActivityKind::Fill => Arc::clone(&fill),
                    _ => self.strings.get(row.get(7)?)?,
                };
                let id = optional(4)?.unwrap_or(0) >> ID_BITS;
                let process = self.processes.entry(id).or_default();
                let (device_index, stream_id) = (row.get::<_, u32>(2)?, row.get::<_, i64>(3)? as u64);
                let track = process.tracks.entry((device_index, stream_id)).or_insert_with(|| {
                    let visible = i64::from(device_index);
                    let gpu = gpus.get(&(id & ID_MASK, visible)).unwrap_or(&visible);
                    let device_name = device_names.get(gpu).cloned().unwrap_or_default();
                    Arc::new(Track { stream_id, device_index, device_name, device_id: String::new() })
                });
                let (start_ns, end_ns): (i64, i64) = (row.get(0)?, row.get(1)?);
                // A record that ends before it starts lacks a time. Zeros say so, and the checks then leave it out.
                let (start_ns, end_ns) = if end_ns < start_ns { (0, 0) } else { (start_ns, end_ns) };
                let activity = Activity {
                    name,
                    kind,
                    entry: None,
                    track: Arc::clone(track),
                    start_ns: Unresolved::biased(start_ns),
                    duration_ns: end_ns.abs_diff(start_ns),
                    bytes: if kind == ActivityKind::Kernel {
                        None
                    } else {
                        optional(7)?.map(|bytes| bytes as u64)
                    },
                    launch_ns: None,
                    in_graph: is_graph || optional(6)?.is_some_and(|node| node != 0),
                };
                process.whole_graphs += u64::from(is_graph);
                push(&mut process.found.activities, activity)?;
                Ok(push(
                    &mut process.found.launches,
                    LaunchIds { operator: None, call: correlation(optional(5)?), track: 0 },
                )?)
            })?;
        }
        Ok(())
    }
}

impl ProcessRows {
    fn add_thread(&mut self, thread: Thread) -> Arc<Thread> {
        self.threads.push(Arc::new(thread));
        Arc::new(Thread { id: self.threads.len() as u64 - 1, name: None })
    }

    fn add_entry(
        &mut self,
        site: Arc<Site>,
        fields: Fields,
        thread: i64,
        start_ns: i64,
        end_ns: i64,
    ) -> Result<EntryId, ExportError> {
        if !self.stand_ins.contains_key(&thread) {
            let stand_in = self.add_thread(Thread { id: (thread & ID_MASK) as u64, name: None });
            self.stand_ins.insert(thread, stand_in);
        }
        let id = EntryId::MIN.saturating_add(self.found.entries.len() as u64);
        let entry = Entry {
            id,
            parent: None,
            is_step: false,
            site,
            thread: Arc::clone(&self.stand_ins[&thread]),
            fields,
            host_start_ns: Unresolved::biased(start_ns),
            host_ns: end_ns.max(start_ns).abs_diff(start_ns),
            gpu: Err(Untimed::Imported),
        };
        push(&mut self.found.entries, entry)?;
        Ok(id)
    }

    fn finish(mut self, id: i64, epoch_ns: i64) -> Profile {
        self.found.rebase(epoch_ns);
        let mut lanes = Vec::new();
        for (entry, lane) in ranges::set_aside(&self.found.entries, &self.free_ranges) {
            if lane == lanes.len() {
                let name = Some("overlapping ranges".to_owned());
                lanes.push(self.add_thread(Thread { id: FIRST_LANE_ID + lane as u64, name }));
            }
            self.found.entries[entry].thread = Arc::clone(&lanes[lane]);
        }
        self.found.ranges_hold_work = true;
        let mut profile = self.found.resolve(&self.threads);
        ranges::fold_counters(&mut profile);
        profile.process.pid = Some((id & ID_MASK) as u32);
        profile.coverage.open = self.open_ranges;
        if self.whole_graphs > 0 {
            profile.add_note(format!(
                "Graph replays that count as one kernel each, gaps included: {}. Record with `nsys profile \
                 --cuda-graph-trace=node` to see their kernels.",
                self.whole_graphs
            ));
        }
        profile
    }
}

fn with_field(name: &'static str, value: Value) -> Fields {
    let mut fields = Fields::default();
    fields.set(name.into(), value);
    fields.shrink();
    fields
}

fn correlation(id: Option<i64>) -> Option<NonZeroU64> {
    NonZeroU64::new(id? as u64)
}

/// `cudaLaunchKernel` for `cudaLaunchKernel_v7000`. The driver's own suffixes, such as `_v2`, stay.
fn without_version(name: &str) -> &str {
    match name.rsplit_once("_v") {
        Some((call, version)) if version.len() > 3 && version.bytes().all(|byte| byte.is_ascii_digit()) => {
            call
        }
        _ => name,
    }
}

/// A copy's name as torch.profiler and this crate's own recordings spell it: `Memcpy HtoD (Pageable -> Device)`.
fn copy_name([direction, from, to]: [Option<usize>; 3]) -> String {
    const DIRECTIONS: [&str; 14] = [
        "Unknown",
        "HtoD",
        "DtoH",
        "HtoA",
        "AtoH",
        "AtoA",
        "AtoD",
        "DtoA",
        "DtoD",
        "HtoH",
        "PtoP",
        "Unified HtoD",
        "Unified DtoH",
        "Unified DtoD",
    ];
    const MEMORY: [&str; 7] =
        ["Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static"];
    let label = |labels: &[&'static str], id: Option<usize>| {
        id.and_then(|id| labels.get(id).copied()).unwrap_or("Unknown")
    };
    format!("Memcpy {} ({} -> {})", label(&DIRECTIONS, direction), label(&MEMORY, from), label(&MEMORY, to))
}
