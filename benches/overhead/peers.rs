//! The subscribers that are compared.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cudarc::driver::CudaStream;
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use sim::Event;
use tracing::{Dispatch, Subscriber, dispatcher, span};
use tracing_cuda::{Builder, Handle};
use tracing_subscriber::layer::{Context, Identity};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, registry};

pub struct Peer {
    pub name: &'static str,
    dispatch: Dispatch,
    handle: Option<Handle>,
    _keep: Box<dyn Send + Sync>,
}

impl Peer {
    fn new(name: &'static str, subscriber: impl Into<Dispatch>) -> Self {
        Self { name, dispatch: subscriber.into(), handle: None, _keep: Box::new(()) }
    }

    pub fn none() -> Self {
        Self::new("no subscriber", Dispatch::none())
    }

    /// A registry with no layer at all never frees its spans, so this has one that does nothing.
    pub fn bare() -> Self {
        Self::new("bare registry", registry().with(Identity::new()))
    }

    /// The layer, with OpenTelemetry's SDK behind it.
    pub fn ours(name: &'static str, builder: Builder) -> Self {
        let provider =
            SdkMeterProvider::builder().with_periodic_exporter(InMemoryMetricExporter::default()).build();
        let (layer, handle) = builder.meter(provider.meter("bench")).build();
        Self { handle: Some(handle), _keep: Box::new(provider), ..Self::new(name, registry().with(layer)) }
    }

    /// Host times only, written to nowhere.
    pub fn chrome() -> Self {
        let (layer, guard) = tracing_chrome::ChromeLayerBuilder::new().writer(std::io::sink()).build();
        Self {
            _keep: Box::new(std::sync::Mutex::new(guard)),
            ..Self::new("tracing-chrome", registry().with(layer))
        }
    }

    /// Two events for each entry, which nobody reads.
    pub fn pooled_pairs(stream: &Arc<CudaStream>) -> Self {
        Self::new("pooled pairs, never read", registry().with(Pairs::new(stream, false)))
    }

    /// The usual hand-written timer.
    pub fn synchronizing(stream: &Arc<CudaStream>) -> Self {
        Self::new("a pair and a synchronize", registry().with(Pairs::new(stream, true)))
    }

    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        dispatcher::with_default(&self.dispatch, work)
    }

    pub fn handle(&self) -> Option<&Handle> {
        self.handle.as_ref()
    }

    pub fn flush(&self) {
        assert!(self.handle.iter().all(|handle| handle.flush(Duration::from_secs(60))));
    }
}

struct Pairs {
    stream: Arc<CudaStream>,
    events: Vec<Event>,
    next: AtomicUsize,
    synchronize: bool,
}

impl Pairs {
    fn new(stream: &Arc<CudaStream>, synchronize: bool) -> Self {
        let events = (0..4096).map(|_| Event::new().expect("cuEventCreate")).collect();
        Self { stream: Arc::clone(stream), events, next: 0.into(), synchronize }
    }

    fn record(&self) -> &Event {
        let index = self.next.load(Relaxed);
        self.next.store((index + 1) % self.events.len(), Relaxed);
        self.events[index].record(&self.stream).expect("cuEventRecord");
        &self.events[index]
    }
}

impl<S: Subscriber> Layer<S> for Pairs {
    fn on_enter(&self, _: &span::Id, _: Context<'_, S>) {
        self.record();
    }

    fn on_exit(&self, _: &span::Id, _: Context<'_, S>) {
        let end = self.record();
        if self.synchronize {
            end.synchronize().expect("cuEventSynchronize");
        }
    }
}
