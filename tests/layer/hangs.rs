//! The layer names the span that hung or crashed the GPU, once.

use std::sync::{Arc, Mutex, mpsc};

use sim::{CUresult, Sim};
use tracing::info_span;
use tracing_cuda::{Budget, Incident, IncidentKind, Stream, Untimed};
use tracing_subscriber::prelude::*;

use crate::rig::*;

fn first_incident(rig: &Rig) -> Incident {
    eventually(|| !rig.seen().incidents.is_empty());
    rig.seen().incidents[0].clone()
}

fn suspects(incident: &Incident) -> Vec<&str> {
    incident.suspects().map(|suspect| suspect.path()).collect()
}

/// A step whose second span hangs until the gate that it returns is dropped.
fn hanging_step(rig: &Rig) -> sim::Gate {
    let _step = info_span!("step").entered();
    info_span!("fine").in_scope(|| rig.spin(us(10)));
    let gate = info_span!("guilty").in_scope(|| {
        let gate = rig.sim.gate(&rig.stream);
        rig.spin(us(10));
        gate
    });
    info_span!("queued").in_scope(|| rig.spin(us(10)));
    gate
}

#[test]
fn a_stall_is_reported_once_with_the_running_span_first() {
    let rig = Rig::with(tracing_cuda::builder().stall_timeout(ms(100)));
    let gate = hanging_step(&rig);
    let incident = first_incident(&rig);
    assert_eq!(incident.kind(), IncidentKind::Stall);
    assert_eq!(suspects(&incident), ["step/guilty", "step", "step/queued"]);
    assert_eq!(incident.streams()[0].last_finished().unwrap().path(), "step/fine");
    assert!(incident.suspects().next().unwrap().age() >= ms(100));
    std::thread::sleep(ms(400));
    assert_eq!(rig.seen().incidents.len(), 1);

    gate.open();
    assert_eq!(rig.flushed().samples.len(), 4);
    let _gate = hanging_step(&rig);
    eventually(|| rig.seen().incidents.len() == 2);
}

#[test]
fn a_long_queue_that_moves_is_no_stall() {
    let rig = Rig::with(tracing_cuda::builder().stall_timeout(ms(300)));
    (0..100).for_each(|_| info_span!("work").in_scope(|| rig.spin(ms(10))));
    assert!(rig.flushed().incidents.is_empty());
}

#[test]
fn a_thread_that_blocks_inside_a_step_that_sampling_skipped_is_still_named() {
    let builder = tracing_cuda::builder().budget(Budget::new(1e-9).unwrap());
    let rig = Rig::with(builder.stall_timeout(ms(500)));
    let step = info_span!("step");
    while rig.untimed(Untimed::SampledOut) == 0 {
        (0..100).for_each(|_| step.in_scope(|| ()));
    }
    let _step = step.enter();
    let incident = first_incident(&rig);
    assert_eq!(suspects(&incident), ["step"]);
    assert!(incident.to_string().contains("or the thread waits for something else"), "{incident}");
}

#[test]
fn a_span_that_stays_entered_around_an_idle_loop_is_no_stall() {
    let rig = Rig::with(tracing_cuda::builder().stall_timeout(ms(1500)));
    let _serving = info_span!("serve").entered();
    info_span!("warm_up").in_scope(|| rig.spin(us(10)));
    std::thread::sleep(ms(1200));
    info_span!("batch").in_scope(|| rig.spin(us(10)));
    std::thread::sleep(ms(2000));
    assert!(rig.flushed().incidents.is_empty());
}

#[test]
fn the_status_answers_from_host_state_while_every_driver_call_blocks() {
    let rig = Rig::new();
    let _gate = hanging_step(&rig);
    eventually(|| rig.handle.status().timed() == 1);
    let _blocked = rig.sim.block_calls();
    eventually(|| rig.sim.blocked_calls() == 1);
    let status = rig.handle.status();
    let in_flight = status.streams()[0].in_flight().iter().map(|entry| (entry.path(), entry.has_started()));
    assert_eq!(in_flight.take(2).collect::<Vec<_>>(), [("step/guilty", true), ("step", true)]);
    assert!(status.to_string().contains("running   \"step/guilty\""), "{status}");
    assert!(rig.handle.record().finish().entries().is_empty());
    eventually(|| rig.handle.status().to_string().contains("The worker has been in a driver call"));
}

#[test]
fn an_entry_is_in_flight_from_its_enter() {
    let rig = Rig::new();
    let _open = info_span!("open").entered();
    let status = rig.handle.status();
    assert_eq!((status.open(), status.streams()[0].in_flight()[0].path()), (1, "open"));
}

#[test]
fn a_fault_is_reported_once_and_the_dead_context_is_left_alone() {
    let rig = Rig::new();
    rig.gated(|| {
        let _step = info_span!("step").entered();
        info_span!("guilty").in_scope(|| rig.gpu.fail_assert(&rig.stream));
    });
    let incident = first_incident(&rig);
    assert_eq!(incident.kind(), IncidentKind::Fault);
    assert!(incident.to_string().contains("CUDA_ERROR_ASSERT"), "{incident}");
    assert!(suspects(&incident).contains(&"step/guilty"), "{incident}");

    let calls = rig.sim.counters().calls_on_dead_contexts;
    for _ in 0..1000 {
        let _bound = Stream::from(&rig.stream).bind();
        info_span!("later").in_scope(|| ());
    }
    assert_eq!(rig.flushed().incidents.len(), 1);
    assert_eq!(rig.sim.counters().calls_on_dead_contexts, calls);
    assert_eq!(rig.untimed(Untimed::ContextLost), 1002);
    assert_eq!(rig.stream.synchronize().unwrap_err().0, CUresult::CUDA_ERROR_ASSERT);
}

#[test]
fn a_fault_on_one_device_leaves_the_other_timed() {
    let rig = Rig::new();
    info_span!("guilty").in_scope(|| rig.gpu.trap(&rig.stream));
    first_incident(&rig);
    let gpu = rig.sim.gpu(1);
    let stream = gpu.stream();
    let profile = rig.record(|| {
        let (_bound, _gate) = (Stream::from(&stream).bind(), rig.sim.gate(&stream));
        info_span!("work").in_scope(|| gpu.spin(&stream, ms(1)));
    });
    assert_time(only(&profile, "work").gpu_time(), ms(1));
}

#[test]
fn a_fault_in_a_step_that_sampling_skipped_is_still_reported() {
    let rig = Rig::with(tracing_cuda::builder().budget(Budget::new(1e-9).unwrap()));
    let step = info_span!("step");
    while rig.untimed(Untimed::SampledOut) == 0 {
        (0..100).for_each(|_| step.in_scope(|| ()));
    }
    drop(rig.flushed());
    step.in_scope(|| rig.gpu.fail_assert(&rig.stream));
    let incident = first_incident(&rig);
    assert_eq!((incident.kind(), suspects(&incident)), (IncidentKind::Fault, vec!["step"]));
}

#[test]
fn the_debug_mode_names_the_one_guilty_span() {
    let rig = Rig::with(tracing_cuda::builder().synchronize(true));
    info_span!("step").in_scope(|| {
        (0..20).for_each(|_| info_span!("fine").in_scope(|| rig.spin(us(100))));
        info_span!("guilty").in_scope(|| (rig.spin(ms(1)), rig.gpu.fail_assert(&rig.stream)));
        info_span!("later").in_scope(|| ());
    });
    assert_eq!(suspects(&first_incident(&rig)), ["step/guilty", "step"]);
}

#[test]
fn an_incident_reaches_the_callback_and_the_log() {
    struct Log(Arc<Mutex<Vec<u8>>>);
    impl std::io::Write for Log {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let sim = Sim::start();
    let (gpu, _bound) = (sim.gpu(0), Stream::legacy().bind());
    let (log, (send, kinds)) = (Arc::<Mutex<Vec<u8>>>::default(), mpsc::channel());
    let (layer, _) = tracing_cuda::builder().on_incident(move |i| send.send(i.kind()).unwrap()).build();
    let for_writer = Arc::clone(&log);
    let logger = tracing_subscriber::fmt::layer().with_writer(move || Log(Arc::clone(&for_writer)));
    let _subscriber = tracing_subscriber::registry().with(layer).with(logger).set_default();

    info_span!("guilty").in_scope(|| gpu.trap(&gpu.legacy()));
    assert_eq!(kinds.recv_timeout(PATIENCE), Ok(IncidentKind::Fault));
    let log = String::from_utf8(log.lock().unwrap().clone()).unwrap();
    assert_eq!(log.matches("ERROR\u{1b}").count() + log.matches(" ERROR ").count(), 1, "{log}");
    assert!(log.contains("CUDA_ERROR_LAUNCH_FAILED") && log.contains("\"guilty\""), "{log}");
}

/// Runs `block` three spans deep on a named thread, after many steps in which those spans were only counted.
fn hang_three_spans_deep(
    rig: &Rig,
    outermost: impl Fn() -> Option<tracing::span::EnteredSpan> + Sync,
) -> Incident {
    let (gpu, handle, gates) = (&rig.gpu, &rig.handle, Mutex::new(None));
    let step = |stream: &Arc<_>, tokens: u32, hangs: bool| {
        let _step = info_span!("decode", tokens, secret = 1).entered();
        for layer in 0..50 {
            let (_block, _attn) =
                (info_span!("block").entered(), info_span!("attn", layer = layer % 2).entered());
            if hangs && layer == 31 {
                *gates.lock().unwrap() = Some(sim::Gate::close(stream));
                gpu.readback(stream);
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually(|| handle.status().last_incident().is_some());
            gates.lock().unwrap().take();
        });
        rig.on_threads(1, |_| {
            let stream = gpu.per_thread();
            let (_bound, _outermost, start) =
                (Stream::from(&stream).bind(), outermost(), std::time::Instant::now());
            while start.elapsed() < ms(1200) {
                step(&stream, 1, false);
            }
            step(&stream, 7, true);
        });
    });
    first_incident(rig)
}

#[test]
fn a_hang_long_after_start_up_names_the_span_its_listed_fields_and_its_thread() {
    for (is_in_long_step, path) in [(false, "decode/block/attn"), (true, "epoch/decode/block/attn")] {
        let builder = tracing_cuda::builder().attributes(["layer"]).work_field("tokens");
        let rig = Rig::with(builder.stall_timeout(ms(800)));
        let incident = hang_three_spans_deep(&rig, || is_in_long_step.then(|| info_span!("epoch").entered()));
        let (text, innermost) = (incident.to_string(), incident.suspects().next().unwrap());
        assert_eq!(innermost.path(), path, "{text}");
        assert_eq!(innermost.fields().collect::<Vec<_>>(), [("layer", &tracing_cuda::Value::Int(1))]);
        assert!(text.contains(&format!("\"launcher-0\" is in \"{path}\" layer=1")), "{text}");
        assert!(text.contains("decode\" tokens=7") && !text.contains("secret"), "{text}");
    }
}

#[test]
fn a_long_step_that_makes_progress_is_no_stall_and_the_flight_recorder_keeps_it_whole() {
    let rig = Rig::with(tracing_cuda::builder().stall_timeout(ms(700)).flight_recorder(4, 0));
    rig.pass_start_up();
    info_span!("epoch").in_scope(|| {
        // The batches are long enough for a debug build to time each within the budget.
        for _ in 0..200 {
            info_span!("batch").in_scope(|| rig.spin(ms(25)));
            rig.gpu.readback(&rig.stream);
        }
    });
    assert!(rig.flushed().incidents.is_empty());
    let profile = rig.handle.flight_record();
    let (epoch, batches) = (only(&profile, "epoch"), named(&profile, "batch"));
    assert!(epoch.is_step() && epoch.gpu_time() >= Some(ms(5000)) && batches.len() > 150, "{profile}");
    assert!(batches.iter().all(|batch| !batch.is_step() && batch.parent_id() == Some(epoch.id())));
}

#[test]
fn a_sink_that_blocks_makes_up_no_stall() {
    let mut is_first = true;
    let slow = move |_: &tracing_cuda::Batch| {
        std::thread::sleep(ms(if std::mem::take(&mut is_first) { 1500 } else { 0 }))
    };
    let rig = Rig::with(tracing_cuda::builder().stall_timeout(ms(700)).sink(slow));
    let _step = info_span!("step").entered();
    for _ in 0..200 {
        info_span!("work").in_scope(|| rig.spin(ms(10)));
        rig.gpu.readback(&rig.stream);
    }
    assert!(rig.flushed().incidents.is_empty());
}

#[test]
fn a_loop_span_with_no_requests_is_no_stall_unless_its_stream_is_stuck() {
    for is_stuck in [false, true] {
        let rig = Rig::with(tracing_cuda::builder().stall_timeout(ms(200)));
        let _serving = info_span!("serve").entered();
        let _gate = is_stuck.then(|| rig.sim.gate(&rig.stream));
        if is_stuck {
            assert_eq!(suspects(&first_incident(&rig)), ["serve"]);
        } else {
            std::thread::sleep(ms(1000));
            assert!(rig.flushed().incidents.is_empty());
        }
    }
}

#[test]
fn a_loop_span_on_a_per_thread_stream_is_a_stall_only_if_the_stream_is_stuck() {
    for is_stuck in [false, true] {
        let rig = Rig::with(tracing_cuda::builder().stall_timeout(ms(200)));
        let _bound = Stream::per_thread().bind();
        let _serving = info_span!("serve").entered();
        let _gate = is_stuck.then(|| rig.sim.gate(&rig.gpu.per_thread()));
        if is_stuck {
            assert_eq!(suspects(&first_incident(&rig)), ["serve"]);
        } else {
            std::thread::sleep(ms(1000));
            assert!(rig.flushed().incidents.is_empty());
        }
    }
}
