//! What the join collects for `gpu.span.kernel_time`: each kernel's time with its call path, and a window's steps.

use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;

use super::capture::CapturedSpan;
use super::launch::LaunchCall;
use super::spans::OpenSpans;
use super::steps::WindowPiece;
use crate::cupti::WorkRecord;
use crate::model::{Device, Identity, Site};
use crate::shared::{KernelPart, LaunchedWork, PathId};

/// The most records that wait for the worker. Only a window of several seconds can reach this.
const MAX_WORK: usize = 512 * 1024;

/// A parent path, and the address of a span's site.
type SiteInParent = (Option<PathId>, usize);

/// The work that was launched in some period.
pub(super) struct MetricRecords {
    pub(super) during_ns: RangeInclusive<u64>,
    pub(super) work: Vec<LaunchedWork>,
    /// The pieces that lie wholly in the period, each with whether anything was launched in it.
    pub(super) pieces: Vec<(WindowPiece, bool)>,
    /// Records were lost meanwhile, so ratios from the others would be too low.
    pub(super) lacks_records: bool,
    /// When each thread's spans last launched something.
    launched_at: HashMap<u64, u64>,
    has_kernel_names: bool,
    devices: HashMap<u32, Option<&'static Identity>>,
    spans: Arc<OpenSpans>,
    /// The paths of spans in graphs, each with its site, so that no other site can get its address.
    captured_paths: HashMap<SiteInParent, (Option<PathId>, Arc<Site>)>,
}

impl MetricRecords {
    pub(super) fn new(start_ns: u64, has_kernel_names: bool, spans: &Arc<OpenSpans>) -> Self {
        Self {
            during_ns: start_ns..=u64::MAX,
            work: Vec::new(),
            pieces: Vec::new(),
            lacks_records: false,
            launched_at: HashMap::default(),
            has_kernel_names,
            devices: HashMap::default(),
            spans: Arc::clone(spans),
            captured_paths: HashMap::default(),
        }
    }

    pub(super) fn note_launch(&mut self, launch: &LaunchCall) {
        if let Some(owner) = launch.owner {
            self.launched_at.insert(owner.thread, launch.at_ns);
        }
    }

    pub(super) fn add_piece(&mut self, piece: WindowPiece) {
        let (start_ns, end_ns) = (piece.during_ns.start, piece.during_ns.end);
        if self.during_ns.contains(&start_ns) && self.during_ns.contains(&end_ns) {
            let has_launch = self.launched_at.get(&piece.thread).is_some_and(|&at_ns| at_ns >= start_ns);
            self.pieces.push((piece, has_launch));
        }
    }

    /// Takes the work so far, for a metric that is always on.
    pub(super) fn take_work(&mut self) -> Vec<LaunchedWork> {
        self.launched_at.clear();
        std::mem::take(&mut self.work)
    }

    /// The call path of each span in a replayed graph, under the path that launched the graph.
    pub(super) fn paths_in_replay(
        &mut self,
        launch: &LaunchCall,
        spans: &[CapturedSpan],
    ) -> Vec<Option<PathId>> {
        let mut paths: Vec<Option<PathId>> = Vec::with_capacity(spans.len());
        for CapturedSpan { named, parent } in spans {
            let parent = parent.map_or(launch.owner.map(|owner| owner.path), |parent| paths[parent as usize]);
            let key = (parent, Arc::as_ptr(&named.site).addr());
            let find = || (self.spans.path_inside(parent, &named.site), Arc::clone(&named.site));
            paths.push(self.captured_paths.entry(key).or_insert_with(find).0);
        }
        paths
    }

    /// `captured` is the path of the span inside a replayed graph, if the work is not the launching span's own.
    pub(super) fn add(&mut self, work: &WorkRecord, launch: &LaunchCall, captured: Option<PathId>) {
        let launcher = launch.owner.map(|owner| owner.path);
        let Some(path) = captured.or(launcher) else { return };
        if !self.during_ns.contains(&launch.at_ns) {
            return;
        }
        let kernel = self.has_kernel_names.then(|| Arc::clone(&work.name));
        let device =
            *self.devices.entry(work.device).or_insert_with(|| Identity::of(Device::new(work.device)).ok());
        let part = KernelPart { path, device, kernel };
        let (thread, at_ns) = (launch.owner.map_or(0, |owner| owner.thread), launch.at_ns);
        let is_full = self.work.len() >= MAX_WORK;
        match self.work.last_mut() {
            Some(last) if (last.thread, last.at_ns, &last.part) == (thread, at_ns, &part) => {
                last.ns = last.ns.saturating_add(work.duration_ns);
            }
            _ if is_full => self.lacks_records = true,
            _ => self.work.push(LaunchedWork { thread, at_ns, launcher, part, ns: work.duration_ns }),
        }
    }
}
