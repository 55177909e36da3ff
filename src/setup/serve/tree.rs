//! `GET /tree` and `GET /debug/pprof/gpu`. Both read the sums that are always kept, and start no recording.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;

use super::http::{HttpRequest, Response};
use super::query::ProfileQuery;
use crate::export::NodeSums;
use crate::model::CallPath;
use crate::profile::Pprof;
use crate::profile::summed::{SummedNode, SummedPath, SummedTree};

/// Half of the server's places for clients, so that those who wait cannot keep others from `/metrics`.
const MAX_WAITING: usize = 16;

pub(super) struct TreeRoutes {
    sums: NodeSums,
    started: (SystemTime, Instant),
    waiting: AtomicUsize,
}

/// What was added to the sums in some period.
struct TreeGrowth {
    tree: SummedTree,
    start: SystemTime,
    duration: Duration,
}

impl TreeRoutes {
    pub(super) fn new(sums: NodeSums) -> Self {
        Self { sums, started: (SystemTime::now(), Instant::now()), waiting: 0.into() }
    }

    pub(super) fn json(&self, request: &HttpRequest<'_>) -> Result<Response<'static>, Response<'static>> {
        let tree = self.growth(request)?.tree;
        Ok(Response::ok("application/json", move |out| out.write_all(&serde_json::to_vec(&tree)?)))
    }

    pub(super) fn pprof(&self, request: &HttpRequest<'_>) -> Result<Response<'static>, Response<'static>> {
        let TreeGrowth { tree, start, duration } = self.growth(request)?;
        Ok(Response::ok("application/octet-stream", move |out| {
            Pprof { tree: &tree, time_name: "gpu", start, duration }.write_gzipped(out)
        }))
    }

    /// Over the request's `seconds`, or since the layer started if it has none.
    fn growth(&self, request: &HttpRequest<'_>) -> Result<TreeGrowth, Response<'static>> {
        let query = ProfileQuery::parse(&request.query, &["seconds"]).map_err(Response::bad_request)?;
        let Some(time) = query.time else {
            let (start, started_at) = self.started;
            return Ok(TreeGrowth { tree: self.read(), start, duration: started_at.elapsed() });
        };
        let growth = if self.waiting.fetch_add(1, Relaxed) < MAX_WAITING {
            self.wait(time, request)
        } else {
            let reason = format!("{MAX_WAITING} clients are already waiting for a profile: try again");
            Err(Response::refusal("503 Service Unavailable", reason))
        };
        self.waiting.fetch_sub(1, Relaxed);
        growth
    }

    fn wait(&self, time: Duration, request: &HttpRequest<'_>) -> Result<TreeGrowth, Response<'static>> {
        let (start, started_at, before) = (SystemTime::now(), Instant::now(), self.read());
        while let Some(left) = time.checked_sub(started_at.elapsed()) {
            if request.is_abandoned_within(left) {
                return Err(Response::bad_request("the client closed its side before the time was up"));
            }
        }
        Ok(TreeGrowth { duration: started_at.elapsed(), tree: self.read().since(&before), start })
    }

    fn read(&self) -> SummedTree {
        let (mut tree, mut places) = (SummedTree::new(), HashMap::default());
        for sum in self.sums.read() {
            let (node, path) = (&sum.node, sum.node.path());
            let fields = node.labels().map(|(name, value)| (name.to_owned(), value.to_string()));
            let device = path.device_id().map(|id| ("hw_id".to_owned(), id.to_owned()));
            tree.nodes.push(SummedNode {
                id: node.id(),
                path: place_of(path, &mut tree.paths, &mut places),
                labels: fields.chain(device).collect(),
                calls: sum.calls,
                // JSON has no infinity.
                work: if sum.work.is_finite() { sum.work } else { 0.0 },
                self_ns: sum.time.as_nanos() as u64,
                kernel_ns: sum.kernel_time.as_nanos() as u64,
            });
        }
        tree
    }
}

/// Lists a path and those around it, unless `places` already has them under their ids.
fn place_of(path: &CallPath, paths: &mut Vec<SummedPath>, places: &mut HashMap<usize, usize>) -> usize {
    let unlisted: Vec<_> = path.ancestors().take_while(|path| !places.contains_key(&path.id())).collect();
    for path in unlisted.into_iter().rev() {
        places.insert(path.id(), paths.len());
        paths.push(SummedPath {
            parent: path.parent().map(|parent| places[&parent.id()]),
            name: path.name().to_owned(),
            file: path.file().map(str::to_owned),
            line: path.line(),
        });
    }
    places[&path.id()]
}
