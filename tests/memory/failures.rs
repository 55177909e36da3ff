//! What happens when the driver refuses one of the program's calls.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use sim::{Logged, Sim};
use tracing::field::Field;
use tracing::{Event, Subscriber, info_span};
use tracing_cuda::{HolderKind, IncidentKind, Stream};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use crate::pool::*;
use crate::rig::*;

/// Keeps the message of each event.
struct Messages(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber> Layer<S> for Messages {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            if field.name() == "message" {
                self.0.lock().unwrap().push(format!("{value:?}"));
            }
        });
    }
}

#[test]
fn a_failed_allocation_is_in_the_log_with_its_span_and_the_report_before_the_call_returns() {
    let sim = Sim::start();
    sim.set_memory_limit(1 << 30);
    let (stream, log) = (sim.gpu(0).stream(), Arc::<Mutex<Vec<String>>>::default());
    let (layer, handle) = tracing_cuda::builder().attributes(["model"]).prometheus().build();
    let _default = tracing_subscriber::registry().with(layer).with(Messages(Arc::clone(&log))).set_default();
    let _bound = Stream::from(&stream).bind();

    let _weights = info_span!("load").in_scope(|| allocate(&stream, 400));
    let mut cache = Vec::new();
    let logged = loop {
        let _step = info_span!("decode", model = "tiny", prompt = "private").entered();
        let _attn = info_span!("attn").entered();
        match try_allocate(&stream, 8) {
            Some(block) => cache.push(block),
            None => break log.lock().unwrap().clone(),
        }
    };
    let [message] = &logged[..] else { panic!("{logged:?}") };
    let cached = format!("{}.0 MiB  decode/attn, growing", 8 * cache.len());
    for part in [
        "in \"decode/attn\"",
        "model=\"tiny\"",
        "OUT_OF_MEMORY) from cuMemAllocAsync",
        "400.0 MiB  load",
        &cached,
    ] {
        assert!(message.contains(part), "no {part} in\n{message}");
    }
    assert!(!message.contains("private"), "{message}");
    assert!(handle.status().to_string().contains("allocation failed in \"decode/attn\""));
    assert!(handle.flush(PATIENCE));
    assert!(handle.prometheus_text().contains("gpu_layer_incidents_total{kind=\"out_of_memory\"} 1"));
    assert_eq!(log.lock().unwrap().len(), 1);
    println!("{message}");
}

#[test]
fn a_failure_in_the_middle_of_the_first_step_shows_what_that_step_has_allocated() {
    let rig = Rig::new();
    rig.sim.set_memory_limit(1 << 30);
    let _load = info_span!("load").entered();
    let weights: Vec<_> = std::iter::from_fn(|| try_allocate(&rig.stream, 64)).collect();
    let incident = rig.handle.status().last_incident().cloned().unwrap();
    assert_eq!(holders(incident.memory().unwrap()), [(HolderKind::Span, "load", 64 * weights.len() as i64)]);
}

#[test]
fn the_temporaries_of_the_failing_step_are_not_taken_for_the_cache() {
    let rig = Rig::new();
    let decode = info_span!("decode");
    let _cache = [4, 4, 4].map(|size| decode.in_scope(|| allocate(&rig.stream, size)));
    let _step = decode.enter();
    let _scores = allocate(&rig.stream, 70);
    assert!(try_allocate(&rig.stream, 1 << 20).is_none());
    let incident = rig.handle.status().last_incident().cloned().unwrap();
    let expected = [(HolderKind::RunningStep, "decode", 70), (HolderKind::Span, "decode", 12)];
    assert_eq!(holders(incident.memory().unwrap()), expected);
}

#[test]
fn a_program_that_retries_gets_one_incident_and_every_failure_is_counted() {
    let rig = Rig::new();
    let step = info_span!("step");
    (0..1000).for_each(|_| step.in_scope(|| assert!(try_allocate(&rig.stream, 1 << 20).is_none())));
    assert_eq!((rig.flushed().incidents.len(), rig.handle.memory().failed_allocations), (1, 1000));
    info_span!("elsewhere").in_scope(|| try_allocate(&rig.stream, 1 << 20));
    assert_eq!(rig.flushed().incidents[1].suspects().next().unwrap().path(), "elsewhere");
}

#[test]
fn other_errors_are_tied_to_their_span_and_unfinished_work_is_no_error() {
    let rig = Rig::new();
    rig.sim.set_logged(Logged::ErrorsAndNotReady);
    // SAFETY: the pointer is valid for writing, and the stream is alive.
    let fail = || unsafe {
        assert!(sys::cuStreamQuery(rig.stream.cu_stream()).result().is_err());
        assert!(sys::cuDeviceGet(&mut 0, 1000).result().is_err());
    };
    rig.gated(|| {
        info_span!("step").in_scope(|| (rig.spin(us(5)), info_span!("probe").in_scope(fail)));
        fail();
    });
    let seen = rig.flushed();
    let [incident] = &seen.incidents[..] else { panic!("{:?}", seen.incidents) };
    assert_eq!(incident.kind(), IncidentKind::DriverError);
    assert!(incident.to_string().contains("in \"step/probe\": Returning 101"), "{incident}");
}

#[test]
fn with_a_driver_that_logs_nothing_the_error_handler_gets_the_same_report() {
    let rig = Rig::new();
    rig.sim.set_logged(Logged::Nothing);
    let _weights = info_span!("load").in_scope(|| allocate(&rig.stream, 100));
    assert!(info_span!("decode").in_scope(|| try_allocate(&rig.stream, 1 << 20)).is_none());
    assert_eq!(holders(&rig.handle.memory()), [(HolderKind::Span, "load", 100)]);
    assert!(rig.flushed().incidents.is_empty());
}
