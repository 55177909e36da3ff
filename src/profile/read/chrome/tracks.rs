//! The tracks of another profiler's trace, and which of them are a GPU's.
//!
//! A track's names can come after its slices, so slices of no known category are taken for the host's until the
//! whole trace has been read.

use std::num::NonZeroU64;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::profile::read::resolve::{LaunchIds, Unresolved};
use crate::profile::{Activity, ActivityKind, Entry, Thread, Track};

/// The stream that copies are put on if the trace names none.
const COPY_STREAM: u64 = 1 << 20;

/// The slices of one `pid` and `tid`.
pub(super) struct FileTrack {
    pub(super) pid: String,
    pub(super) tid: String,
    pub(super) name: Option<String>,
    /// Its id is the track's position until all names are known.
    pub(super) thread: Arc<Thread>,
    /// Set once the track has a slice that its category puts on a GPU.
    pub(super) stream: Option<Arc<Track>>,
    /// Whether it has operators or calls with ids for kernels to refer to.
    pub(super) has_launch_ids: bool,
    /// Whether its slices have a category that, in a process named for a device, makes them the GPU's work.
    pub(super) has_gpu_category: bool,
}

impl FileTrack {
    /// torch.profiler gives a kernel its device as `pid` and its stream as `tid`.
    pub(super) fn new_stream(&self, device: Option<u32>) -> Arc<Track> {
        let named = || self.name.as_deref().and_then(|name| number_after(name, "stream"));
        Arc::new(Track {
            stream_id: last_number(&self.tid).or_else(named).unwrap_or(0),
            device_index: device.or_else(|| last_number(&self.pid)).unwrap_or(0),
            device_name: String::new(),
            device_id: String::new(),
        })
    }

    fn is_named_stream(&self) -> bool {
        let name = self.name.as_deref().unwrap_or(&self.tid).to_ascii_lowercase();
        self.has_gpu_category || name.trim_start_matches("cuda").trim_start().starts_with("stream")
    }
}

/// A thread for each track. Threads of different processes can have the same id, and some have none.
pub(super) fn threads(tracks: &[FileTrack]) -> Vec<Arc<Thread>> {
    const FIRST_MADE_UP_ID: u64 = 1 << 30;
    let mut used = HashSet::default();
    let thread = |(track, made_up): (&FileTrack, u64)| {
        let id = track.tid.parse().ok().filter(|&id| id < FIRST_MADE_UP_ID && used.insert(id));
        Arc::new(Thread { id: id.unwrap_or(made_up), name: track.name.clone() })
    };
    tracks.iter().zip(FIRST_MADE_UP_ID..).map(thread).collect()
}

pub(super) fn last_number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.rsplit(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The number after a lower-case `word`, as in `GPU:0`, `GPU 0` or `Stream #14(Compute)`.
fn number_after<T: std::str::FromStr>(text: &str, word: &str) -> Option<T> {
    let text = text.to_ascii_lowercase();
    let rest = text.split_once(word)?.1.trim_start_matches([' ', ':', '#', '_']);
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The device that a process stands for: JAX's and TensorFlow's `/device:GPU:0`, Kineto's `GPU 0`, or the
/// `CUDA functions` of PyTorch's first profiler. Chrome's `GPU Process` runs on the host.
fn device(process: &str) -> Option<u32> {
    match process {
        "CUDA functions" => Some(0),
        // TensorFlow's timeline has the host's side of each operation under `/job:`.
        _ if process.starts_with("/job:") => None,
        _ => number_after(process, "gpu").filter(|_| {
            process.contains("/device:") || process.trim_start_matches('/').to_lowercase().starts_with("gpu")
        }),
    }
}

/// The same for a name such as `cuda:1`, `Device 0` or `NVIDIA H100`, which is a GPU's only if it has streams.
fn device_with_streams(process: &str) -> Option<u32> {
    let name = process.to_ascii_lowercase();
    let word = ["cuda", "device", "nvidia"].into_iter().find(|word| name.starts_with(word))?;
    Some(number_after(&name, word).unwrap_or(0))
}

/// Turns the host slices on a GPU's tracks into its work. `names` has the name or label of each `pid`.
pub(super) fn move_gpu_slices(
    found: &mut Unresolved,
    tracks: &[FileTrack],
    names: &[&HashMap<String, String>],
) {
    let names_of = |track: &'_ FileTrack| -> Vec<String> {
        names.iter().filter_map(|names| names.get(&track.pid)).chain([&track.pid]).cloned().collect()
    };
    let with_streams: HashSet<_> = (tracks.iter())
        .filter(|track| track.stream.is_some() || track.is_named_stream())
        .map(|track| &track.pid)
        .collect();
    let has_launches: HashSet<_> =
        tracks.iter().filter(|track| track.has_launch_ids).map(|track| &track.pid).collect();
    // rocprof has all copies in a process of their own, beside those of the GPUs.
    let first_gpu = names.iter().flat_map(|names| names.values()).filter_map(|name| device(name)).min();
    let has_copies: Vec<_> =
        tracks.iter().map(|track| names_of(track).iter().any(|name| name == "COPY")).collect();
    // Tracks beside the streams, such as `XLA Ops` or `stream:all`, show the same work again.
    let streams: Vec<_> = (tracks.iter().zip(&has_copies))
        .map(|(track, &has_copies)| {
            if has_copies {
                let stream =
                    Track { stream_id: COPY_STREAM, ..Track::clone(&track.new_stream(Some(first_gpu?))) };
                return Some((Arc::new(stream), true));
            }
            let names = names_of(track);
            let index = names.iter().find_map(|name| {
                device(name)
                    .or_else(|| device_with_streams(name).filter(|_| with_streams.contains(&track.pid)))
            })?;
            let is_work = track.stream.is_none()
                && (track.is_named_stream() || !with_streams.contains(&track.pid))
                && !names.iter().any(|name| name.contains("stream:all"));
            (!has_launches.contains(&track.pid)).then(|| (track.new_stream(Some(index)), is_work))
        })
        .collect();
    if streams.iter().all(Option::is_none) {
        return;
    }

    let on_gpu = |entry: &mut Entry| streams[entry.thread.id as usize].is_some();
    let mut slices: Vec<_> = found.entries.extract_if(.., on_gpu).collect();
    if slices.is_empty() {
        return;
    }
    found.calls.extend(found.entries.iter().filter_map(|entry| Some((correlation(entry)?, entry.id))));
    slices.sort_by_key(|slice| (slice.thread.id, slice.host_start_ns, std::cmp::Reverse(slice.host_ns)));
    let mut names: HashMap<&str, Arc<str>> = HashMap::default();
    for (index, slice) in slices.iter().enumerate() {
        let track = slice.thread.id as usize;
        let Some((stream, is_work)) = &streams[track] else { continue };
        let holds_next = slices.get(index + 1).is_some_and(|next| {
            next.thread.id == slice.thread.id && next.host_ns > 0 && next.host_end_ns() <= slice.host_end_ns()
        });
        found.activities.push(Activity {
            name: Arc::clone(names.entry(slice.name()).or_insert_with(|| slice.name().into())),
            kind: if has_copies[track] {
                ActivityKind::Copy
            } else if *is_work && !holds_next {
                kind(slice.name())
            } else {
                ActivityKind::Annotation
            },
            entry: None,
            track: Arc::clone(stream),
            start_ns: slice.host_start_ns,
            duration_ns: slice.host_ns,
            bytes: None,
            launch_ns: None,
            in_graph: false,
        });
        found.launches.push(LaunchIds { operator: None, call: correlation(slice), track });
    }
}

pub(super) fn name_devices(found: &mut Unresolved, names: &HashMap<u32, String>) {
    let mut named = HashMap::default();
    for Activity { track, .. } in &mut found.activities {
        if let Some(name) = names.get(&track.device_index) {
            let new = || Arc::new(Track { device_name: name.clone(), ..Track::clone(track) });
            *track = Arc::clone(named.entry(track.key()).or_insert_with(new));
        }
    }
}

/// What ties a kernel to its launch in the traces of JAX and TensorFlow, and in those converted from Nsight.
fn correlation(slice: &Entry) -> Option<NonZeroU64> {
    slice.field("correlation_id").or(slice.field("correlationId"))?.to_string().parse().ok()
}

fn kind(name: &str) -> ActivityKind {
    match name.trim_start_matches("[CUDA ").get(..6).map(str::to_ascii_lowercase).as_deref() {
        Some("memcpy") => ActivityKind::Copy,
        Some("memset") => ActivityKind::Fill,
        _ => ActivityKind::Kernel,
    }
}
