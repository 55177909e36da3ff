//! Living with `tracing`: stored spans, crossed exits, async code, filters and other layers.

use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use sim::{Sim, Subprocess};
use tracing::level_filters::LevelFilter;
use tracing::{Instrument, Span, Subscriber, info_span, span, trace_span};
use tracing_cuda::{Batch, Budget, Stream, Untimed, Value};
use tracing_subscriber::filter::{EnvFilter, Targets};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, layer, registry};

use crate::rig::*;

#[test]
fn stored_spans_give_one_sample_for_each_entry_from_any_thread() {
    let rig = Rig::with(tracing_cuda::builder().budget(Budget::UNLIMITED));
    let (gpu, model, linear) = (&rig.gpu, trace_span!("model"), trace_span!("linear"));
    let handle = &rig.handle;
    rig.on_threads(2, |_| {
        let _bound = Stream::from(gpu.stream()).bind();
        for _ in 0..10 {
            (0..1000).for_each(|_| model.in_scope(|| linear.in_scope(|| ())));
            assert!(handle.flush(PATIENCE));
        }
    });
    let seen = rig.flushed();
    assert_eq!((seen.samples.len(), seen.calls), (40_000, 40_000));
}

#[test]
fn paths_follow_the_nesting_at_run_time_and_not_the_registrys_parents() {
    let rig = Rig::new();
    let linear = info_span!("load").in_scope(|| trace_span!("linear"));
    let profile = rig.record(|| info_span!("forward").in_scope(|| linear.in_scope(|| ())));
    assert_eq!(paths(&profile), ["forward", "forward/linear"]);
}

#[test]
fn a_span_that_takes_over_a_closed_ones_id_has_its_own_name() {
    let rig = Rig::new();
    let old = info_span!("old");
    let id = old.id();
    old.in_scope(|| ());
    drop(old);
    let new = std::iter::repeat_with(|| info_span!("new")).take(1 << 20).find(|span| span.id() == id);
    let new = new.expect("the registry reuses ids");
    assert_eq!(paths(&rig.record(|| new.in_scope(|| ()))), ["new"]);
}

#[test]
fn crossed_exits_give_each_entry_its_own_time() {
    let rig = Rig::new();
    let profile = rig.record_gated(|| {
        let a = info_span!("a").entered();
        rig.spin(ms(1));
        let b = info_span!("b").entered();
        rig.spin(ms(2));
        drop(a);
        rig.spin(ms(4));
        drop(b);
        info_span!("later").in_scope(|| ());
    });
    assert_time(only(&profile, "a").gpu_time(), ms(3));
    assert_time(only(&profile, "a").self_gpu_time(), ms(1));
    assert_time(only(&profile, "b").gpu_time(), ms(6));
    assert_eq!(paths(&profile), ["a", "a/b", "later"]);
}

#[test]
fn unwinding_exits_every_span() {
    let rig = Rig::new();
    let profile = rig.record_gated(|| {
        let unwound = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let _a = info_span!("a").entered();
            let _b = info_span!("b").entered();
            let _c = info_span!("c").entered();
            rig.spin(ms(1));
            std::panic::resume_unwind(Box::new(()));
        }));
        assert!(unwound.is_err());
        info_span!("later").in_scope(|| ());
    });
    assert_eq!(paths(&profile), ["a", "a/b", "a/b/c", "later"]);
    profile.entries()[..3].iter().for_each(|entry| assert_time(entry.gpu_time(), ms(1)));
}

#[test]
fn tasks_that_hand_their_span_to_a_gpu_thread_get_one_sample_each() {
    let rig = Rig::new();
    let requests = Mutex::new(Vec::new());
    let profile = rig.record(|| {
        rig.on_threads(2, |_| {
            let task = || {
                let mut yields = 0..10;
                let pause =
                    std::future::poll_fn(move |_| yields.next().map_or(Poll::Ready(()), |_| Poll::Pending));
                let task = async { (pause.await, requests.lock().unwrap().push(Span::current())).0 };
                Box::pin(task.instrument(info_span!("request")))
            };
            let mut tasks: Vec<_> = (0..50).map(|_| task()).collect();
            while !tasks.is_empty() {
                tasks.retain_mut(|task| {
                    task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
                });
            }
        });
        rig.gated(|| requests.lock().unwrap().iter().for_each(|span| span.in_scope(|| rig.spin(us(100)))));
    });
    assert_eq!(rig.flushed().samples.len(), 100);
    rig.seen().samples.iter().for_each(|sample| assert_time(sample.entry().gpu_time(), us(100)));
    assert!(profile.entries().len() >= 1200 && profile.entries().iter().all(|e| e.parent_id().is_none()));
    assert_eq!(rig.sim.calls_on("launcher").total(), 0);
}

/// Another layer, which notes what it sees.
#[derive(Clone, Default)]
struct Witness(Arc<Mutex<Vec<&'static str>>>);

impl<S: Subscriber + for<'a> registry::LookupSpan<'a>> Layer<S> for Witness {
    fn on_enter(&self, id: &span::Id, ctx: layer::Context<'_, S>) {
        self.0.lock().unwrap().push(ctx.metadata(id).unwrap().name());
    }
}

fn model() {
    let inner = || info_span!("inner", size = 1).in_scope(|| ());
    info_span!("outer").in_scope(|| trace_span!("hidden", size = 2).in_scope(inner));
}

#[test]
fn filters_on_either_layer_leave_the_other_alone() {
    let sim = Sim::start();
    let (_gpu, _bound) = (sim.gpu(0), Stream::legacy().bind());
    let (all, some) = (["outer", "hidden", "inner"].as_slice(), ["outer", "inner"].as_slice());
    let (trace, info) = (LevelFilter::TRACE, LevelFilter::INFO);
    for (ours, built_in, theirs) in [(trace, trace, info), (info, trace, trace), (trace, info, trace)] {
        let (layer, handle) = tracing_cuda::builder().filter(Targets::new().with_default(built_in)).build();
        let witness = Witness::default();
        let subscriber = registry().with(witness.clone().with_filter(theirs)).with(layer.with_filter(ours));
        let (_subscriber, recording) = (subscriber.set_default(), handle.record());
        model();
        let (we_see, they_see) = if theirs == info { (all, some) } else { (some, all) };
        assert_eq!(paths(&recording.finish()).last(), Some(&we_see.join("/")));
        assert_eq!(*witness.0.lock().unwrap(), they_see);
    }
}

#[test]
fn the_layer_works_boxed_in_a_vec_in_an_option_and_twice() {
    let sim = Sim::start();
    let (_gpu, _bound) = (sim.gpu(0), Stream::legacy().bind());
    let [(a, first), (b, second), (c, third)] = [(); 3].map(|()| tracing_cuda::builder().build());
    let _subscriber = registry().with(vec![a.boxed(), b.boxed()]).with(Some(c)).set_default();
    let recordings = [first, second, third].map(|handle| handle.record());
    model();
    for profile in recordings.map(|recording| recording.finish()) {
        assert_eq!(paths(&profile), ["outer", "outer/hidden", "outer/hidden/inner"]);
        assert!(profile.entries().iter().all(|entry| entry.gpu_time().is_some()));
        assert_eq!(only(&profile, "hidden").field("size"), Some(&Value::Int(2)));
    }
}

#[test]
fn an_empty_report_names_the_usual_causes() {
    Subprocess::new().run(|| {
        let too_early = info_span!("model");
        let (layer, handle) = tracing_cuda::builder().build();
        registry().with(EnvFilter::new("info")).with(layer).init();
        let recording = handle.record();
        too_early.in_scope(|| trace_span!("linear").in_scope(|| ()));
        let text = recording.finish().to_string();
        for cause in ["EnvFilter(\"info\")", "before the model is built", "The filter now stops at info"] {
            assert!(text.contains(cause), "{text}");
        }
    });
}

#[test]
fn a_field_or_a_sink_may_log_and_open_spans() {
    struct Chatty;
    impl fmt::Debug for Chatty {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            info_span!("formatting", n = 1).in_scope(|| tracing::info!("formatting"));
            f.write_str("chatty")
        }
    }
    Subprocess::new().run(|| {
        let sim = Sim::start();
        let (_gpu, _bound) = (sim.gpu(0), Stream::legacy().bind());
        let sink = |_: &Batch| info_span!("sink").in_scope(|| tracing::info!("consuming"));
        let (layer, handle) = tracing_cuda::builder().sink(sink).build();
        registry().with(layer).init();
        let recording = handle.record();
        let span = info_span!("work", early = ?Chatty, late = tracing::field::Empty);
        span.in_scope(|| _ = span.record("late", tracing::field::debug(Chatty)));
        let profile = recording.finish();
        let fields: Vec<_> =
            only(&profile, "work").fields().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(fields, ["early=chatty", "late=chatty"]);
        assert!(handle.flush(PATIENCE));
    });
}

#[test]
fn a_debug_field_that_nobody_reads_is_not_formatted() {
    struct Costly<'a>(&'a AtomicU32);
    impl fmt::Debug for Costly<'_> {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(f, "{}", self.0.fetch_add(1, Relaxed))
        }
    }
    let (_rig, formatted) = (Rig::with(tracing_cuda::builder().attributes(["listed"])), AtomicU32::new(0));
    info_span!("work", tensor = ?Costly(&formatted), listed = ?Costly(&formatted)).in_scope(|| ());
    assert_eq!(formatted.load(Relaxed), 1);

    let waiting = Installed::new(tracing_cuda::builder());
    let _recording = waiting
        .handle
        .record_with(tracing_cuda::RecordOptions::new().schedule(tracing_cuda::Schedule::new(5, 0, 1)))
        .unwrap();
    info_span!("waits", tensor = ?Costly(&formatted)).in_scope(|| ());

    let hiding =
        Installed::new(tracing_cuda::builder().filter(Targets::new().with_default(LevelFilter::INFO)));
    hiding.record(|| trace_span!("hidden", tensor = ?Costly(&formatted)).in_scope(|| ()));
    hiding.handle.set_enabled(false);
    hiding.record(|| info_span!("off", tensor = ?Costly(&formatted)).in_scope(|| ()));
    assert_eq!(formatted.into_inner(), 1);
}

#[test]
fn a_span_may_be_entered_while_its_thread_is_ending() {
    struct Late(Span);
    impl Drop for Late {
        fn drop(&mut self) {
            let _bound = Stream::legacy().bind();
            self.0.in_scope(|| ());
        }
    }
    thread_local! {
        static BEFORE: RefCell<Option<Late>> = const { RefCell::new(None) };
        static AFTER: RefCell<Option<Late>> = const { RefCell::new(None) };
    }
    Subprocess::new().run(|| {
        let sim = Sim::start();
        let gpu = sim.gpu(0);
        let (layer, handle) = tracing_cuda::builder().build();
        registry().with(layer).init();
        let span = info_span!("late");
        // Locals are destroyed last first. The registry's own must outlive these, and this makes them first.
        let hidden = info_span!("hidden");
        let for_thread = (gpu.clone(), handle.clone());
        let thread = std::thread::spawn(move || {
            let (gpu, handle) = for_thread;
            handle.set_enabled(false);
            hidden.in_scope(|| ());
            handle.set_enabled(true);
            BEFORE.set(Some(Late(span.clone())));
            gpu.context().bind_to_thread().unwrap();
            let _bound = Stream::legacy().bind();
            span.in_scope(|| ());
            AFTER.set(Some(Late(span)));
        });
        thread.join().unwrap();
        assert!(handle.flush(PATIENCE));
        let status = handle.status();
        assert_eq!(
            (status.timed(), status.untimed().collect()),
            (2, vec![(Untimed::Reentrant, 1)]),
            "{status}"
        );
    });
}
