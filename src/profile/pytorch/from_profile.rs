//! A profile as PyTorch's events. Each entry's self times stay as the profile has them.

use std::sync::Arc;

use foldhash::HashMap;

use super::{DeviceType, EventList, FunctionEvent, Kernel};
use crate::profile::measure::Tree;
use crate::profile::report::group::{MAX_FRAMES, frame};
use crate::profile::text::format::micros;
use crate::profile::{Entry, Measure, Profile, Site, Value};

/// An event for each entry, with the tree built, and times counted from the first entry.
///
/// The CUDA times are kernel times if the profile has kernels, each of which is also an event, as in PyTorch.
/// Otherwise they are GPU times, as from its legacy profiler. An event's stack is its innermost 64 spans. The fields
/// `shapes` and `flops`, and device memory, come along.
///
/// ```
/// use tracing_cuda::profile::pytorch::{EventList, KeyOptions};
///
/// let trace = br#"[{"ph": "X", "name": "mlp", "ts": 0, "dur": 9}, {"ph": "X", "name": "up", "ts": 1, "dur": 5}]"#;
/// let events = EventList::from(&tracing_cuda::Profile::read_all(&trace[..], "trace")?[0]);
/// assert_eq!(events.key_averages(KeyOptions::default())?[0].totals().self_cpu_time_total, 4.0);
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
impl From<&Profile> for EventList {
    fn from(profile: &Profile) -> Self {
        let (tree, entries) = (Tree::new(profile), &profile.entries);
        let first_work_ns = profile.activities.first().map(|activity| activity.start_ns);
        let first_ns =
            entries.first().map(|entry| entry.host_start_ns).into_iter().chain(first_work_ns).min();
        let time = |ns: u64| micros(ns - first_ns.unwrap_or(0));
        // After crossed exits a child outlives its parent, whose self time would come out negative.
        let parent = |index: usize| {
            tree.parent(index).filter(|&parent| entries[index].host_end_ns() <= entries[parent].host_end_ns())
        };

        let mut paths = SharedStacks::default();
        let mut events = Vec::with_capacity(entries.len() + profile.activities.len());
        for (index, entry) in entries.iter().enumerate() {
            let (name, stack) = paths.next(tree.parent(index), &entry.site);
            let (start, end) = (time(entry.host_start_ns), time(entry.host_end_ns()));
            let mut event = FunctionEvent::new(entry.id(), Arc::clone(&name), entry.thread.id, start, end)
                .with_trace_name(name)
                .with_input_shapes(shapes(entry).unwrap_or_default())
                .with_flops(
                    entry.field("flops").and_then(Value::as_f64).map_or(0, |flops| flops.max(0.0) as i64),
                );
            event.set_stack(Some(stack));
            events.push(event);
        }

        let is_legacy = profile.has(Measure::Gpu) && !profile.has(Measure::Kernel);
        let (mut gpu_ns, mut bytes) = (vec![0u64; entries.len()], vec![0i64; entries.len()]);
        for (index, entry) in entries.iter().enumerate().rev() {
            gpu_ns[index] = gpu_ns[index].saturating_add(entry.timed().map_or(0, |gpu| gpu.self_ns));
            bytes[index] = bytes[index].saturating_add(profile.memory_of(entry).unwrap_or(0));
            if let Some(parent) = parent(index) {
                gpu_ns[parent] = gpu_ns[parent].saturating_add(gpu_ns[index]);
                bytes[parent] = bytes[parent].saturating_add(bytes[index]);
            }
        }
        let complete = |(index, event): (usize, FunctionEvent)| {
            let mut event = event.with_legacy(is_legacy).with_cuda_memory_usage(bytes[index]);
            if is_legacy && gpu_ns[index] > 0 {
                let device = entries[index].timed().map_or(0, |gpu| gpu.track.device_index as i32);
                event.kernels.push(Kernel {
                    name: Arc::clone(&event.name),
                    device,
                    duration: micros(gpu_ns[index]),
                });
            }
            event
        };
        let mut events: Vec<_> = events.into_iter().enumerate().map(complete).collect();

        let mut id = entries.iter().map(Entry::id).max().unwrap_or(0);
        for (index, activity) in profile.work() {
            let (name, device, ran) =
                (&activity.name, activity.track.device_index as i32, activity.interval());
            if let Some(launcher) = tree.launcher(index) {
                let duration = micros(activity.duration_ns);
                events[launcher].kernels.push(Kernel { name: Arc::clone(name), device, duration });
            }
            id = id.wrapping_add(1);
            let event = FunctionEvent::new(
                id,
                Arc::clone(name),
                activity.track.stream_id,
                time(ran.start),
                time(ran.end),
            );
            events.push(
                event
                    .with_device_type(DeviceType::Cuda)
                    .with_device_index(device)
                    .with_input_shapes(Vec::new()),
            );
        }

        let has_flops = events.iter().any(|event| event.flops() > 0);
        let mut list = Self::new(events).profile_memory(profile.memory.is_some()).with_flops(has_flops);
        list.forest.grow(list.events.len());
        for index in 0..entries.len() {
            if let Some(parent) = parent(index) {
                list.forest.append(parent, index);
            }
        }
        list.has_tree = true;
        list
    }
}

fn shapes(entry: &Entry) -> Option<Vec<Vec<i64>>> {
    serde_json::from_str(&entry.field("shapes")?.to_string()).ok()
}

/// A name, and the frames from it outwards.
type NameAndStack = (Arc<str>, Arc<[Arc<str>]>);

/// Lets the entries of one call path share their name and stack.
#[derive(Default)]
struct SharedStacks<'a> {
    paths: Vec<NameAndStack>,
    known: HashMap<(Option<usize>, &'a Site), usize>,
    of_entry: Vec<usize>,
}

impl<'a> SharedStacks<'a> {
    /// The path of the next entry, given the position of its parent.
    fn next(&mut self, parent: Option<usize>, site: &'a Site) -> NameAndStack {
        let outer = parent.map(|parent| self.of_entry[parent]);
        let path = *self.known.entry((outer, site)).or_insert_with(|| {
            let outer = outer.into_iter().flat_map(|outer| {
                let (_, frames) = &self.paths[outer];
                frames.iter().cloned()
            });
            let frames = [frame(site)].into_iter().chain(outer).take(MAX_FRAMES).collect();
            self.paths.push((site.name.as_str().into(), frames));
            self.paths.len() - 1
        });
        self.of_entry.push(path);
        self.paths[path].clone()
    }
}
