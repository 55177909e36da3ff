//! Makes the spans, parents first: a span gets its id only when it starts, and children finish before parents.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use opentelemetry::global::BoxedTracer;
use opentelemetry::trace::{Span, SpanBuilder, TraceContextExt};
use opentelemetry::{Context, KeyValue};

use super::planned::{MAX_WAITING, PlannedSpan};
use crate::export::attribute;
use crate::model::{Batch, Entry, EntryId, Sink};
use crate::shared::Shared;

/// A parent can stay open for ever, or lose its time to a fault. Its children then go under the host's span.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Emitter {
    tracer: BoxedTracer,
    new: Receiver<Arc<PlannedSpan>>,
    /// Those without a time yet, each with its turn.
    untimed: HashMap<EntryId, (u64, Arc<PlannedSpan>)>,
    turns: u64,
    /// Those that wait for a parent. On one thread, ids rise in order of entry.
    timed: BTreeMap<EntryId, (Arc<PlannedSpan>, Entry, Instant)>,
    shared: Arc<Shared>,
}

impl Emitter {
    pub(super) fn new(tracer: BoxedTracer, new: Receiver<Arc<PlannedSpan>>, shared: Arc<Shared>) -> Self {
        Self { tracer, new, untimed: HashMap::default(), turns: 0, timed: BTreeMap::new(), shared }
    }

    /// Forgets the oldest. They are mostly entries that failed, of which no sample will come.
    fn make_room(&mut self) {
        let before = self.untimed.len();
        if before > 2 * MAX_WAITING {
            self.untimed.retain(|_, (turn, _)| self.turns - *turn < MAX_WAITING as u64);
            self.shared.omitted_gpu_spans.fetch_add((before - self.untimed.len()) as u64, Relaxed);
        }
    }

    fn emit(&self, node: &PlannedSpan, entry: &Entry) {
        let Some((start, time)) = entry.gpu_start().zip(entry.gpu_time()) else {
            // The GPU's clock could not be tied to the host's, so the span would be in the wrong place.
            self.shared.omitted_gpu_spans.fetch_add(1, Relaxed);
            node.emitted.get_or_init(|| node.host.clone());
            return;
        };
        let parent = node.parent.as_ref().and_then(|parent| parent.emitted.get()).unwrap_or(&node.host);
        let mut span = SpanBuilder::from_name(format!("{} (GPU)", entry.name()))
            .with_start_time(start)
            .with_attributes(self.attributes(node, entry))
            .start_with_context(&self.tracer, &Context::new().with_remote_span_context(parent.clone()));
        node.emitted.get_or_init(|| span.span_context().clone());
        span.end_with_timestamp(start + time);
    }

    fn attributes(&self, node: &PlannedSpan, entry: &Entry) -> Vec<KeyValue> {
        let seconds = |key, time: Option<Duration>| Some(KeyValue::new(key, time?.as_secs_f64()));
        let omitted = Some(node.omitted.load(Relaxed)).filter(|&count| count > 0);
        let own = [
            entry.device_id().map(|id| KeyValue::new("hw.id", id.to_owned())),
            entry.stream_id().map(|id| KeyValue::new("gpu.stream.id", id as i64)),
            seconds("gpu.self_time", entry.self_gpu_time()),
            seconds("gpu.host_time", Some(entry.host_time())),
            seconds("gpu.lag", entry.lag()),
            omitted.map(|count| KeyValue::new("gpu.omitted_spans", i64::from(count))),
        ];
        // Other fields may be ones that a filter keeps out of the traces on purpose.
        let settings = &self.shared.settings;
        let is_listed = |name| settings.attributes.iter().chain(&settings.work_field).any(|it| it == name);
        let fields = entry.fields().filter(|(name, _)| is_listed(*name));
        own.into_iter().flatten().chain(fields.map(|(name, value)| attribute(name, value))).collect()
    }
}

impl Sink for Emitter {
    fn consume(&mut self, batch: &Batch) {
        // A node is sent before its entry exits, so it is here before its sample.
        for node in self.new.try_iter().take(MAX_WAITING) {
            self.turns += 1;
            self.untimed.insert(node.entry, (self.turns, node));
        }
        let now = Instant::now();
        for entry in batch.samples().iter().map(|sample| sample.entry()) {
            if let Some((_, node)) = self.untimed.remove(&entry.id) {
                self.timed.insert(entry.id, (node, entry.clone(), now));
            }
        }
        self.make_room();

        let mut timed = std::mem::take(&mut self.timed);
        let is_full = timed.len() > MAX_WAITING;
        timed.retain(|_, (node, entry, since)| {
            let has_parent = node.parent.as_ref().is_none_or(|parent| parent.emitted.get().is_some());
            let is_due = has_parent || is_full || now - *since > PATIENCE;
            if is_due {
                self.emit(node, entry);
            }
            !is_due
        });
        self.timed = timed;
    }
}
