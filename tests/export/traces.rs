//! GPU intervals in distributed traces.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cudarc::driver::CudaStream;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, Sampler, SdkTracerProvider, SpanData};
use sim::{Gpu, Sim};
use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Span, dispatcher, info_span, trace_span};
use tracing_cuda::{Budget, Builder, Handle, Stream, builder};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::{MS, PATIENCE};

/// A service whose traces take INFO spans, and whose GPU layer takes all.
struct Service {
    dispatch: Dispatch,
    handle: Handle,
    exporter: InMemorySpanExporter,
    stream: Arc<CudaStream>,
    gpu: Gpu,
    sim: Sim,
}

/// Ways to hold the layer that keep it from being told its subscriber.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Wrapper {
    None,
    Boxed,
    Shared,
    Reload,
}

impl Service {
    fn new(builder: Builder) -> Self {
        Self::sampling(builder, Sampler::AlwaysOn)
    }

    fn sampling(builder: Builder, sampler: Sampler) -> Self {
        Self::wrapped(builder, sampler, Wrapper::None)
    }

    fn wrapped(builder: Builder, sampler: Sampler, wrapper: Wrapper) -> Self {
        let (sim, exporter) = (Sim::start(), InMemorySpanExporter::default());
        let provider = |sampler| {
            SdkTracerProvider::builder().with_sampler(sampler).with_simple_exporter(exporter.clone()).build()
        };
        // Its own sampler keeps everything, so only the layer can respect the trace's decision.
        let tracer = provider(Sampler::AlwaysOn).tracer("gpu");
        let (layer, handle) = builder.budget(Budget::UNLIMITED).gpu_spans(tracer).build();
        let traces = tracing_opentelemetry::layer().with_tracer(provider(sampler).tracer("host"));
        let (traces, registry) = (traces.with_filter(LevelFilter::INFO), tracing_subscriber::registry());
        let (swappable, swapper) = tracing_subscriber::reload::Layer::new(None::<tracing_cuda::CudaLayer>);
        let mut layer = Some(layer);
        let subscriber =
            registry.with(swappable).with(layer.take_if(|_| wrapper != Wrapper::Reload)).with(traces);
        let dispatch = match wrapper {
            Wrapper::Boxed => Dispatch::new(Box::new(subscriber)),
            Wrapper::Shared => Dispatch::new(Arc::new(subscriber)),
            Wrapper::None | Wrapper::Reload => Dispatch::new(subscriber),
        };
        if layer.is_some() {
            // A reload asks the current subscriber anew which callsites it wants.
            dispatcher::with_default(&dispatch, || swapper.reload(layer).unwrap());
        }
        let gpu = sim.gpu(0);
        Self { dispatch, handle, exporter, stream: gpu.stream(), gpu, sim }
    }

    /// The GPU starts only once `work` has returned, and every span in it has closed.
    fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        let (_bound, _gate) = (Stream::from(&self.stream).bind(), self.sim.gate(&self.stream));
        dispatcher::with_default(&self.dispatch, work)
    }

    fn spin(&self, span: &Span, ms: u32) {
        span.in_scope(|| self.gpu.spin(&self.stream, ms * MS));
    }

    fn spans(&self) -> Vec<SpanData> {
        assert!(self.handle.flush(PATIENCE));
        let mut spans = self.exporter.get_finished_spans().unwrap();
        spans.sort_by_key(|span| span.start_time);
        spans
    }

    /// Each span as the names from its trace's root down to it.
    fn paths(&self) -> Vec<String> {
        let spans = self.spans();
        let parent = |child: &&SpanData| {
            let found = spans.iter().find(|span| span.span_context.span_id() == child.parent_span_id)?;
            assert_eq!(found.span_context.trace_id(), child.span_context.trace_id());
            Some(found)
        };
        let path = |span| {
            let mut names = Vec::from_iter(std::iter::successors(Some(span), parent).map(|span| &*span.name));
            names.reverse();
            names.join(" > ")
        };
        let mut paths: Vec<_> = spans.iter().map(path).collect();
        paths.sort();
        paths
    }
}

fn named<'a>(spans: &'a [SpanData], name: &str) -> &'a SpanData {
    spans.iter().find(|span| span.name == name).unwrap_or_else(|| panic!("no {name} in {spans:#?}"))
}

fn attribute(span: &SpanData, key: &str) -> Option<String> {
    span.attributes.iter().find(|it| it.key.as_str() == key).map(|it| it.value.to_string())
}

fn is_near(from: SystemTime, to: SystemTime, expected: Duration) -> bool {
    to.duration_since(from).is_ok_and(|time| time.abs_diff(expected) < MS / 100)
}

#[test]
fn gpu_spans_have_the_gpus_times_though_the_host_span_closed_first() {
    let service = Service::new(builder());
    let opened = service.run(|| {
        info_span!("request").in_scope(|| {
            service.spin(&trace_span!("attention"), 3);
            service.spin(&trace_span!("mlp"), 5);
        });
        std::thread::sleep(20 * MS);
        assert_eq!(service.exporter.get_finished_spans().unwrap().len(), 1);
        SystemTime::now()
    });
    let spans = service.spans();
    let [whole, attention, mlp] =
        ["request (GPU)", "attention (GPU)", "mlp (GPU)"].map(|it| named(&spans, it));
    assert!(whole.start_time + MS > opened && whole.end_time < SystemTime::now() + 10 * MS);
    assert!(is_near(whole.start_time, whole.end_time, 8 * MS));
    assert!(is_near(attention.start_time, attention.end_time, 3 * MS));
    assert!(
        is_near(whole.start_time, mlp.start_time, 3 * MS) && is_near(mlp.start_time, mlp.end_time, 5 * MS)
    );
    assert!(attribute(mlp, "hw.id").unwrap().starts_with("GPU-"));
}

#[test]
fn a_stored_span_goes_under_the_request_that_entered_it() {
    let service = Service::new(builder());
    service.run(|| {
        let stored = info_span!("load").in_scope(|| trace_span!("layer"));
        info_span!("first").in_scope(|| service.spin(&stored, 1));
        service.spin(&stored, 1);
        info_span!("second").in_scope(|| info_span!("forward").in_scope(|| service.spin(&stored, 1)));
    });
    let expected = [
        "first",
        "first > first (GPU)",
        "first > first (GPU) > layer (GPU)",
        "load",
        "load > load (GPU)",
        "second",
        "second > forward",
        "second > forward > forward (GPU)",
        "second > forward > forward (GPU) > layer (GPU)",
        "second > second (GPU)",
    ];
    assert_eq!(service.paths(), expected);
}

#[test]
fn a_request_that_the_layer_does_not_time_is_still_the_parent() {
    let hiding = builder().filter(Targets::new().with_target("model", LevelFilter::TRACE));
    for builder in [hiding, self::builder()] {
        let service = Service::new(builder);
        dispatcher::with_default(&service.dispatch, || {
            let _unbound = info_span!("request").entered();
            service.run(|| service.spin(&trace_span!(target: "model", "layer"), 1));
        });
        assert_eq!(service.paths(), ["request", "request > layer (GPU)"]);
    }
}

#[test]
fn a_trace_that_is_not_sampled_gets_no_spans() {
    let service =
        Service::sampling(builder(), Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(0.5))));
    service.run(|| {
        for _ in 0..64 {
            info_span!("request").in_scope(|| service.spin(&trace_span!("layer"), 0));
        }
    });
    let paths = service.paths();
    let sampled = paths.iter().filter(|path| *path == "request").count();
    assert!((1..64).contains(&sampled) && paths.len() == 3 * sampled, "{paths:?}");
    assert_eq!(service.handle.status().timed(), 128);
}

#[test]
fn spans_below_the_depth_limit_are_counted_on_their_ancestor() {
    let service = Service::new(builder().gpu_span_limits(2, 100));
    service.run(|| {
        let _open = (info_span!("request").entered(), trace_span!("block").entered());
        trace_span!("attention").in_scope(|| service.spin(&trace_span!("softmax"), 1));
    });
    assert_eq!(
        service.paths(),
        ["request", "request > request (GPU)", "request > request (GPU) > block (GPU)"]
    );
    assert_eq!(attribute(named(&service.spans(), "block (GPU)"), "gpu.omitted_spans").unwrap(), "2");
    assert!(service.handle.status().to_string().contains("Traces: 2 GPU spans omitted"));
}

#[test]
fn the_count_limit_holds_for_each_trace_across_entries() {
    let service = Service::new(builder().gpu_span_limits(3, 5));
    service.run(|| {
        let requests = [info_span!("a"), info_span!("b")];
        for request in requests.iter().cycle().take(20) {
            request.in_scope(|| service.spin(&trace_span!("token"), 0));
        }
    });
    let paths = service.paths();
    assert_eq!(
        ["a > ", "b > "].map(|root| paths.iter().filter(|path| path.starts_with(root)).count()),
        [5, 5]
    );
    assert!(service.handle.status().to_string().contains("Traces: 30 GPU spans omitted"));
}

#[test]
fn a_child_on_another_stream_may_finish_after_its_parent() {
    let service = Service::new(builder());
    let side = service.gpu.stream();
    let gate = service.sim.gate(&side);
    service.run(|| {
        let (_request, _bound) = (info_span!("request").entered(), Stream::from(&side).bind());
        trace_span!("copy").in_scope(|| service.gpu.spin(&side, MS));
    });
    while service.handle.status().timed() == 0 {
        std::thread::sleep(MS);
    }
    gate.open();
    assert_eq!(service.paths()[2], "request > request (GPU) > copy (GPU)");
}

#[test]
fn a_child_of_a_span_that_stays_open_goes_under_the_host_span_in_the_end() {
    let service = Service::new(builder());
    let _bound = Stream::from(&service.stream).bind();
    dispatcher::with_default(&service.dispatch, || {
        let _open = info_span!("session").entered();
        service.spin(&trace_span!("layer"), 1);
        let start = std::time::Instant::now();
        while service.spans().is_empty() && start.elapsed() < PATIENCE {
            std::thread::sleep(100 * MS);
        }
    });
    assert_eq!(service.paths(), ["session", "session > layer (GPU)", "session > session (GPU)"]);
}

#[test]
fn only_listed_fields_reach_the_trace() {
    let service = Service::new(builder().attributes(["phase"]).work_field("tokens"));
    service.run(|| {
        let _request = info_span!("request").entered();
        service.spin(&trace_span!("layer", phase = "prefill", tokens = 7, prompt = "private"), 1);
    });
    let spans = service.spans();
    let fields = ["phase", "tokens", "prompt"].map(|key| attribute(named(&spans, "layer (GPU)"), key));
    assert_eq!(fields, [Some("prefill".into()), Some("7".into()), None]);
}

#[test]
fn a_boxed_or_shared_subscriber_and_a_layer_that_is_swapped_in_get_gpu_spans() {
    for wrapper in [Wrapper::Boxed, Wrapper::Shared, Wrapper::Reload] {
        let service = Service::wrapped(builder(), Sampler::AlwaysOn, wrapper);
        service.run(|| service.spin(&info_span!("request"), 1));
        assert!(service.spans().iter().any(|span| span.name == "request (GPU)"), "{wrapper:?}");
    }
}
