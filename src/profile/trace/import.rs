//! Collects the events of another profiler's trace: torch.profiler's, or any with slices on threads.

use std::num::NonZeroU64;
use std::sync::Arc;

use foldhash::HashMap;

use super::event::{Event, FieldCache, Json};
use super::link::{Launch, Unlinked};
use crate::profile::{Activity, ActivityKind, Entry, Fields, Profile, Site, Thread, Track, Untimed, Value};
use crate::text::bounded;

/// What a slice is, by torch.profiler's categories, old and new.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Operator,
    ApiCall,
    /// The profiler's own work, which it puts on no thread.
    Overhead,
    Device(ActivityKind),
    /// PyTorch's own table leaves it out.
    Ignored,
    /// Not from torch.profiler.
    Other,
}

impl Role {
    fn of(category: &str, name: &str) -> Self {
        match category {
            "Trace" | "python_function" => Self::Ignored,
            "cpu_op" | "Operator" if crate::profile::pytorch::filter_name(name) => Self::Ignored,
            "cpu_op" | "Operator" | "user_annotation" => Self::Operator,
            "cuda_runtime" | "cuda_driver" | "Runtime" => Self::ApiCall,
            "overhead" => Self::Overhead,
            "kernel" | "Kernel" => Self::Device(ActivityKind::Kernel),
            "gpu_memcpy" | "Memcpy" => Self::Device(ActivityKind::Copy),
            "gpu_memset" | "Memset" => Self::Device(ActivityKind::Fill),
            "gpu_user_annotation" | "cuda_sync" => Self::Device(ActivityKind::Annotation),
            _ => Self::Other,
        }
    }
}

/// What all slices of one category and name share.
#[derive(Clone)]
enum Kind {
    Host(Role, Arc<Site>),
    Device(ActivityKind, Arc<str>),
}

/// What is needed of the arguments that torch.profiler writes.
struct TorchArgs<'a> {
    launch: Launch,
    shapes: Option<Json<'a>>,
    bytes: Option<u64>,
}

impl<'a> TorchArgs<'a> {
    fn of(event: &Event<'a>) -> Result<Self, String> {
        let [mut operator, mut call, mut shapes, mut bytes] = [Json::default(); 4];
        event.args.members("args", |key, value| match key {
            b"External id" | b"external id" => operator = value,
            b"correlation" => call = value,
            b"Input Dims" | b"Input dims" => shapes = value,
            b"bytes" => bytes = value,
            _ => {}
        })?;
        // An id of 0 means none.
        let id = |json: Json<'_>, key| json.whole(key).map(|id| NonZeroU64::new(id? as u64));
        let launch = Launch { operator: id(operator, "External id")?, call: id(call, "correlation")? };
        let bytes = bytes.whole("bytes").ok().flatten().and_then(|bytes| bytes.try_into().ok());
        Ok(Self { launch, shapes: shapes.present(), bytes })
    }
}

/// Slices of one `pid` and `tid`.
struct Lane {
    /// Its id is the lane's position until all names are known.
    thread: Arc<Thread>,
    tid: Option<u64>,
    name: Option<String>,
    track: Option<Arc<Track>>,
    /// The entries that have begun and not ended.
    open: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Importer {
    found: Unlinked,
    kinds: HashMap<Vec<u8>, Kind>,
    lanes: Vec<Lane>,
    lane_positions: HashMap<Vec<u8>, usize>,
    /// Scratch space for the keys of those two maps.
    key: Vec<u8>,
    fields: FieldCache,
    /// The process of the first host slice.
    pid: Option<String>,
    process_names: HashMap<String, String>,
    unmatched_ends: u64,
    asynchronous: u64,
    /// Events that have a phase, of whatever kind.
    pub(super) events: u64,
}

impl Importer {
    pub(super) fn take(&mut self, event: &Event<'_>) -> Result<(), String> {
        self.events += 1;
        match event.ph.unquoted() {
            b"X" => self.slice(event, Some(event.duration_ns()?))?,
            b"B" => self.slice(event, None)?,
            b"E" => self.end(event)?,
            b"M" => self.metadata(event)?,
            b"b" | b"S" => self.asynchronous += 1,
            _ => {}
        }
        Ok(())
    }

    pub(super) fn has_slices(&self) -> bool {
        !(self.found.entries.is_empty() && self.found.activities.is_empty())
    }

    fn slice(&mut self, event: &Event<'_>, duration_ns: Option<u64>) -> Result<(), String> {
        let (lane, start_ns) = (self.lane(event), Unlinked::biased(event.start_ns()?));
        match (self.kind(event), duration_ns) {
            (Kind::Host(Role::Ignored, _), Some(_)) => {}
            (Kind::Host(role, site), _) => self.host_slice(event, role, site, lane, start_ns, duration_ns)?,
            // A begin event is no kernel of torch.profiler's, whatever its category.
            (Kind::Device(_, name), None) => {
                let site = Arc::new(Site { name: name.to_string(), ..Site::default() });
                self.host_slice(event, Role::Other, site, lane, start_ns, None)?;
            }
            (Kind::Device(kind, name), Some(duration_ns)) => {
                let args = TorchArgs::of(event)?;
                let track = Arc::clone(self.lanes[lane].track.get_or_insert_with(|| track(event)));
                self.found.activities.push(Activity {
                    name,
                    kind,
                    entry: None,
                    track,
                    start_ns,
                    duration_ns,
                    launch_ns: None,
                    in_graph: false,
                    bytes: args.bytes.filter(|_| matches!(kind, ActivityKind::Copy | ActivityKind::Fill)),
                });
                self.found.launches.push(args.launch);
            }
        }
        Ok(())
    }

    fn host_slice(
        &mut self,
        event: &Event<'_>,
        role: Role,
        site: Arc<Site>,
        lane: usize,
        host_start_ns: u64,
        duration_ns: Option<u64>,
    ) -> Result<(), String> {
        let position = self.found.entries.len();
        let id = NonZeroU64::MIN.saturating_add(position as u64);
        let mut fields = Fields::default();
        match role {
            Role::Operator => {
                let args = TorchArgs::of(event)?;
                self.found.operators.extend(args.launch.operator.map(|operator| (operator, id)));
                if let Some(shapes) = args.shapes {
                    fields = self.fields.get(shapes, || Ok(shapes_field(shapes)))?;
                }
            }
            Role::ApiCall => {
                let args = TorchArgs::of(event)?;
                self.found.calls.extend(args.launch.call.map(|call| (call, id)));
            }
            Role::Overhead => _ = self.found.overhead.insert(id),
            _ => fields = event.fields(&mut self.fields)?,
        }
        if role != Role::Overhead {
            self.pid.get_or_insert_with(|| event.pid.text().into_owned());
        }
        self.lanes[lane].open.extend(duration_ns.is_none().then_some(position));
        self.found.entries.push(Entry {
            id,
            parent: None,
            is_step: false,
            site,
            thread: Arc::clone(&self.lanes[lane].thread),
            fields,
            host_start_ns,
            host_ns: duration_ns.unwrap_or(Unlinked::NEVER_ENDED),
            gpu: Err(Untimed::Imported),
        });
        Ok(())
    }

    fn end(&mut self, event: &Event<'_>) -> Result<(), String> {
        let lane = self.lane(event);
        let Some(begun) = self.lanes[lane].open.pop() else {
            self.unmatched_ends += 1;
            return Ok(());
        };
        let entry = &mut self.found.entries[begun];
        let duration_ns = Unlinked::biased(event.start_ns()?).checked_sub(entry.host_start_ns);
        entry.host_ns = duration_ns.ok_or("the event ends a slice before its beginning")?;
        for (name, value) in event.fields(&mut self.fields)?.iter() {
            if entry.fields.get(name) != Some(value) {
                entry.fields.set(name.to_owned().into(), value.clone());
            }
        }
        Ok(())
    }

    fn metadata(&mut self, event: &Event<'_>) -> Result<(), String> {
        let name = event.fields(&mut self.fields)?.get("name").map(Value::to_string);
        match (event.name.unquoted(), name) {
            (b"process_name", Some(name)) => {
                _ = self.process_names.insert(event.pid.text().into_owned(), name)
            }
            (b"thread_name", name) => {
                let lane = self.lane(event);
                self.lanes[lane].name = name;
            }
            _ => {}
        }
        Ok(())
    }

    fn set_key(&mut self, first: &[u8], second: &[u8]) {
        self.key.clear();
        self.key.extend(first.len().to_ne_bytes());
        self.key.extend_from_slice(first);
        self.key.extend_from_slice(second);
    }

    fn lane(&mut self, event: &Event<'_>) -> usize {
        self.set_key(event.pid.unquoted(), event.tid.unquoted());
        self.lane_positions.get(&self.key).copied().unwrap_or_else(|| {
            let (position, tid) = (self.lanes.len(), event.tid.text().parse().ok());
            let thread = Arc::new(Thread { id: position as u64, name: None });
            let name = event.tid.present().filter(|_| tid.is_none()).map(|name| bounded(name.text()));
            self.lanes.push(Lane { thread, tid, name, track: None, open: Vec::new() });
            self.lane_positions.insert(self.key.clone(), position);
            position
        })
    }

    fn kind(&mut self, event: &Event<'_>) -> Kind {
        // Each step has a number in its name, and all belong in one row.
        let is_step = event.name.unquoted().starts_with(b"ProfilerStep#");
        self.set_key(event.cat.0, if is_step { b"ProfilerStep*" } else { event.name.0 });
        self.kinds.get(&self.key).cloned().unwrap_or_else(|| {
            let name = if is_step { "ProfilerStep*".into() } else { event.name.text() };
            let kind = match Role::of(&event.cat.text(), &name) {
                // Kernels' names can differ only after their first kilobyte.
                Role::Device(kind) => Kind::Device(kind, name.into()),
                role => {
                    let site =
                        Site { name: bounded(name), target: bounded(event.cat.text()), ..Site::default() };
                    Kind::Host(role, Arc::new(site))
                }
            };
            self.kinds.insert(self.key.clone(), kind.clone());
            kind
        })
    }

    /// `base_ns` is the Unix time from which the trace's timestamps count.
    pub(super) fn finish(mut self, base_ns: i64) -> Profile {
        // Threads of different processes can have the same id, and some have none.
        let mut used = foldhash::HashSet::default();
        let threads: Vec<_> = (self.lanes.into_iter().zip(0..))
            .map(|(lane, position)| {
                let id =
                    lane.tid.filter(|&tid| tid < 1 << 30 && used.insert(tid)).unwrap_or((1 << 30) + position);
                Arc::new(Thread { id, name: lane.name })
            })
            .collect();
        let mut profile = self.found.link(&threads, base_ns);
        profile.process.program = self.pid.as_ref().and_then(|pid| self.process_names.remove(pid));
        profile.process.pid = self.pid.and_then(|pid| pid.parse().ok());
        let left_out =
            [(self.unmatched_ends, "End events without a beginning"), (self.asynchronous, "Async slices")];
        let notes = left_out.into_iter().filter(|&(count, _)| count > 0);
        profile.coverage.notes.extend(notes.map(|(count, what)| format!("{what} are left out: {count}.")));
        profile
    }
}

/// torch.profiler gives a kernel its device as `pid` and its stream as `tid`.
fn track(event: &Event<'_>) -> Arc<Track> {
    Arc::new(Track {
        stream_id: event.tid.text().trim_start_matches("stream ").parse().unwrap_or(0),
        device_index: event.pid.text().parse().unwrap_or(0),
        device_name: String::new(),
        device_id: String::new(),
    })
}

/// Spelled as Python does, however the file is laid out.
fn shapes_field(shapes: Json<'_>) -> Fields {
    let compact: String = shapes.text().split_whitespace().collect();
    let mut fields = Fields::default();
    fields.set("shapes".into(), Value::Text(bounded(compact.replace(',', ", ")).into()));
    fields.shrink();
    fields
}
