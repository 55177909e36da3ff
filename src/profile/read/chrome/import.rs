//! Collects the events of another profiler's trace: torch.profiler's, or any with slices on threads.
//!
//! A slice that cannot be used is left out and counted, so that it costs none of the others.

use std::num::NonZeroU64;
use std::sync::Arc;

use foldhash::HashMap;

use super::category::Category;
use super::event::{FieldCache, Json, TraceEvent};
use super::split::split;
use super::tracks::{self, FileTrack};
use crate::model::text::bounded;
use crate::profile::read::resolve::{LaunchIds, Unresolved, split_torch_step};
use crate::profile::read::source::push;
use crate::profile::roles::{NUMBER_FIELD, TORCH_STEP};
use crate::profile::{Activity, ActivityKind, Entry, Fields, Profile, Site, Thread, Untimed, Value};

/// How far down a track's open slices an end event's name is looked for, so that reading stays linear.
const MAX_CROSSED: usize = 1024;

/// What all slices of one category and name share.
#[derive(Clone)]
enum SliceKind {
    Host(Category, Arc<Site>),
    Device(ActivityKind, Arc<str>),
}

/// A slice that has begun and not ended.
struct OpenSlice {
    name: Box<[u8]>,
    /// Its position among the entries, unless it is ignored.
    entry: Option<usize>,
}

#[derive(Default)]
pub(super) struct Importer {
    found: Unresolved,
    kinds: HashMap<Vec<u8>, SliceKind>,
    tracks: Vec<FileTrack>,
    /// For each track.
    open: Vec<Vec<OpenSlice>>,
    track_positions: HashMap<Vec<u8>, usize>,
    /// Scratch space for the keys of the two maps above.
    key: Vec<u8>,
    begun_names: foldhash::HashSet<Box<[u8]>>,
    fields: FieldCache,
    process_names: HashMap<String, String>,
    process_labels: HashMap<String, String>,
    pub(super) device_names: HashMap<u32, String>,
    unmatched_ends: u64,

    without_duration: u64,
}

impl Importer {
    pub(super) fn take(&mut self, event: &TraceEvent<'_>) -> Result<(), String> {
        match event.ph.unquoted() {
            b"X" => self.complete(event)?,
            b"B" | b"b" | b"S" => self.begin(event)?,
            b"E" | b"e" | b"F" => self.end(event)?,
            b"M" => self.metadata(event)?,

            _ => {}
        }
        Ok(())
    }

    pub(super) fn has_slices(&self) -> bool {
        !(self.found.entries.is_empty() && self.found.activities.is_empty())
    }

    /// Whether there are both kernels and the ids that they refer to, as in a whole trace of one process.
    pub(super) fn has_launches(&self) -> bool {
        !self.found.activities.is_empty() && self.tracks.iter().any(|track| track.has_launch_ids)
    }

    fn complete(&mut self, event: &TraceEvent<'_>) -> Result<(), String> {
        let kind = self.kind(event);
        if matches!(kind, SliceKind::Host(Category::Ignored, _)) {
            return Ok(());
        }
        let Some(duration_ns) = event.duration_ns_if_ended()? else {
            self.without_duration += 1;
            return Ok(());
        };
        let track = self.track(event);
        match kind {
            SliceKind::Host(category, site) => self.host_slice(event, category, site, track, duration_ns),
            SliceKind::Device(kind, name) => {
                let args = TorchArgs::of(event)?;
                let own = &mut self.tracks[track];
                let stream = own.stream.clone().unwrap_or_else(|| own.new_stream(args.device.count()));
                own.stream.get_or_insert_with(|| Arc::clone(&stream));
                let activity = Activity {
                    name,
                    kind,
                    entry: None,
                    track: stream,
                    start_ns: Unresolved::biased(event.start_ns()?),
                    duration_ns,
                    launch_ns: None,
                    in_graph: false,
                    bytes: args
                        .bytes
                        .count()
                        .filter(|_| matches!(kind, ActivityKind::Copy | ActivityKind::Fill)),
                };
                push(&mut self.found.activities, activity)?;
                push(&mut self.found.launches, LaunchIds { operator: args.operator, call: args.call, track })
            }
        }
    }

    fn host_slice(
        &mut self,
        event: &TraceEvent<'_>,
        category: Category,
        site: Arc<Site>,
        track: usize,
        host_ns: u64,
    ) -> Result<(), String> {
        let id = NonZeroU64::MIN.saturating_add(self.found.entries.len() as u64);
        let mut fields = Fields::default();
        match category {
            Category::Operator => {
                let args = TorchArgs::of(event)?;
                self.tracks[track].has_launch_ids |= args.operator.is_some();
                self.found.operators.extend(args.operator.map(|operator| (operator, id)));
                if let Some(shapes) = args.shapes.present() {
                    fields = self.fields.get(shapes.0, || Ok(shapes_field(shapes)))?;
                }
            }
            Category::ApiCall => {
                let call = TorchArgs::of(event)?.call;
                self.tracks[track].has_launch_ids |= call.is_some();
                self.found.calls.extend(call.map(|call| (call, id)));
            }
            Category::Overhead => {}
            _ => {
                // Tools that convert Nsight's reports give the GPU's work these categories.
                self.tracks[track].has_gpu_category |=
                    matches!(&*site.target, "cuda" | "cuda_memcpy" | "cuda_memset");
                fields = event.fields(&mut self.fields)?;
            }
        }
        if site.name == TORCH_STEP
            && let (_, Some(number)) = split_torch_step(&event.name.text())
        {
            fields.set(NUMBER_FIELD.into(), Value::Int(number));
        }
        let entry = Entry {
            id,
            parent: None,
            is_step: false,
            site,
            thread: Arc::clone(&self.tracks[track].thread),
            fields,
            host_start_ns: Unresolved::biased(event.start_ns()?),
            host_ns,
            gpu: Err(Untimed::Imported),
        };
        push(&mut self.found.entries, entry)
    }

    fn begin(&mut self, event: &TraceEvent<'_>) -> Result<(), String> {
        let (track, name) = (self.track(event), event.name.unquoted());
        let (category, site) = match self.kind(event) {
            SliceKind::Host(category, site) => (category, site),
            // A begin event is no kernel of torch.profiler's, whatever its category.
            SliceKind::Device(_, name) => {
                (Category::Other, Arc::new(Site { name: bounded(name), ..Site::default() }))
            }
        };
        let entry = (category != Category::Ignored).then_some(self.found.entries.len());
        if entry.is_some() {
            self.host_slice(event, category, site, track, Unresolved::NEVER_ENDED)?;
        }
        if !self.begun_names.contains(name) {
            self.begun_names.insert(name.into());
        }
        push(&mut self.open[track], OpenSlice { name: name.into(), entry })
    }

    /// An end belongs to the innermost open slice of its name. One whose name no beginning has, or that has no
    /// name, ends the innermost slice, as the format lays down.
    fn end(&mut self, event: &TraceEvent<'_>) -> Result<(), String> {
        let (track, name) = (self.track(event), event.name.unquoted());
        let open = &mut self.open[track];
        let is_named = !name.is_empty() && self.begun_names.contains(name);
        let depth = open.iter().rev().take(MAX_CROSSED).position(|slice| !is_named || *slice.name == *name);
        let Some(depth) = depth else {
            self.unmatched_ends += 1;
            return Ok(());
        };
        let Some(begun) = open.remove(open.len() - 1 - depth).entry else { return Ok(()) };
        let entry = &mut self.found.entries[begun];
        let duration_ns = Unresolved::biased(event.start_ns()?).checked_sub(entry.host_start_ns);
        entry.host_ns = duration_ns.ok_or("the event ends a slice before its beginning")?;
        for (name, value) in event.fields(&mut self.fields)?.iter() {
            if entry.fields.get(name) != Some(value) {
                entry.fields.set(name.to_owned().into(), value.clone());
            }
        }
        Ok(())
    }

    fn metadata(&mut self, event: &TraceEvent<'_>) -> Result<(), String> {
        let fields = event.fields(&mut self.fields)?;
        let text = |key| fields.get(key).map(Value::to_string);
        let of_process = |key| text(key).map(|text| (event.pid.id().text().into_owned(), text));
        match event.name.unquoted() {
            b"process_name" => self.process_names.extend(of_process("name")),
            b"process_labels" => self.process_labels.extend(of_process("labels")),
            b"thread_name" => {
                let track = self.track(event);
                self.tracks[track].name = text("name");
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

    /// Async slices are on no thread. Those that share an id nest, so each id is a track.
    fn track(&mut self, event: &TraceEvent<'_>) -> usize {
        let is_async = matches!(event.ph.unquoted(), b"b" | b"e" | b"S" | b"F");
        let id = if is_async { event.id } else { event.tid.id() };
        self.set_key(event.pid.id().unquoted(), id.unquoted());
        self.key.push(u8::from(is_async));
        if let Some(&position) = self.track_positions.get(&self.key) {
            return position;
        }
        let (position, pid) = (self.tracks.len(), event.pid.id().text().into_owned());
        let tid = bounded(format_args!("{}{}", if is_async { "async " } else { "" }, id.text()));
        let name = (id.present().is_some() && tid.parse::<u64>().is_err()).then(|| tid.clone());
        let thread = Arc::new(Thread { id: position as u64, name: None });
        self.tracks.push(FileTrack {
            pid,
            tid,
            name,
            thread,
            stream: None,
            has_launch_ids: false,
            has_gpu_category: false,
        });
        self.open.push(Vec::new());
        self.track_positions.insert(self.key.clone(), position);
        position
    }

    fn kind(&mut self, event: &TraceEvent<'_>) -> SliceKind {
        // Each step has a number in its name, and all belong in one row.
        let is_step = event.name.unquoted().starts_with(b"ProfilerStep#");
        self.set_key(event.cat.0, if is_step { TORCH_STEP.as_bytes() } else { event.name.0 });
        self.kinds.get(&self.key).cloned().unwrap_or_else(|| {
            let name = if is_step { TORCH_STEP.into() } else { event.name.text() };
            let kind = match Category::of(&event.cat.text(), &name) {
                // Kernels' names can differ only after their first kilobyte.
                Category::Device(kind) => SliceKind::Device(kind, name.into()),
                category => {
                    let site =
                        Site { name: bounded(name), target: bounded(event.cat.text()), ..Site::default() };
                    SliceKind::Host(category, Arc::new(site))
                }
            };
            self.kinds.insert(self.key.clone(), kind.clone());
            kind
        })
    }

    /// A profile for each process. `base_ns` is the Unix time from which the trace's timestamps count.
    pub(super) fn finish(mut self, base_ns: i64) -> Vec<Profile> {
        let listed = self.found.entries.len();
        self.found.entries.retain(|entry| entry.host_ns != Unresolved::NEVER_ENDED);
        let open = (listed - self.found.entries.len()) as u64;
        tracks::move_gpu_slices(&mut self.found, &self.tracks, &[&self.process_names, &self.process_labels]);
        tracks::name_devices(&mut self.found, &self.device_names);
        self.found.rebase(base_ns);
        let left_out = [
            (self.unmatched_ends, "End events without a beginning"),
            (self.without_duration, "Slices that never ended (with no duration, or a negative one)"),
        ];
        let notes = left_out.iter().filter(|(count, _)| *count > 0);
        let notes = notes.map(|(count, what)| format!("{what} are left out: {count}."));

        let threads = tracks::threads(&self.tracks);
        let mut profiles = Vec::new();
        for part in split(self.found, &self.tracks) {
            let first = part.found.entries.iter().find(|entry| entry.target() != "overhead");
            let pid = first.map(|entry| &self.tracks[entry.thread.id as usize].pid);
            let mut profile = part.found.resolve(&threads);
            profile.process.program = pid.and_then(|pid| self.process_names.get(pid).cloned());
            profile.process.pid = pid.and_then(|pid| tracks::last_number(pid));
            profile.process.rank = part.rank;
            profile.coverage.open = open;
            profile.coverage.notes.splice(..0, notes.clone().chain(part.note));
            profiles.push(profile);
        }
        profiles
    }
}

/// What is needed of the arguments that torch.profiler writes.
struct TorchArgs<'a> {
    operator: Option<NonZeroU64>,
    call: Option<NonZeroU64>,
    shapes: Json<'a>,
    bytes: Json<'a>,
    device: Json<'a>,
}

impl<'a> TorchArgs<'a> {
    fn of(event: &TraceEvent<'a>) -> Result<Self, String> {
        let [mut operator, mut call, mut shapes, mut bytes, mut device] = [Json::default(); 5];
        event.args.members("args", |key, value| match key {
            b"External id" | b"external id" => operator = value,
            b"correlation" | b"correlationId" => call = value,
            b"Input Dims" | b"Input dims" => shapes = value,
            b"bytes" => bytes = value,
            b"device" => device = value,
            _ => {}
        })?;
        // An id of 0 means none.
        let id = |json: Json<'_>, key| json.whole(key).map(|id| NonZeroU64::new(id? as u64));
        Ok(Self {
            operator: id(operator, "External id")?,
            call: id(call, "correlation")?,
            shapes,
            bytes,
            device,
        })
    }
}

/// Spelled as Python does, however the file is laid out.
fn shapes_field(shapes: Json<'_>) -> Fields {
    let compact: String = shapes.text().split_whitespace().collect();
    let mut fields = Fields::default();
    fields.set("shapes".into(), Value::Text(bounded(compact.replace(',', ", ")).into()));
    fields.shrink();
    fields
}
