//! Neither the layer nor its worker spoils a graph capture.

use sim::CaptureMode;
use tracing::info_span;
use tracing_cuda::{Stream, Untimed};

use crate::rig::*;

#[test]
fn a_capture_keeps_its_nodes_while_earlier_spans_are_pending() {
    for (mode, synchronize) in CaptureMode::ALL.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
        let rig = Rig::with(tracing_cuda::builder().synchronize(synchronize));
        let profile = rig.record(|| {
            info_span!("earlier").in_scope(|| rig.spin(ms(20)));
            let graph = rig.gpu.capture(&rig.stream, mode, || {
                (0..3).for_each(|_| info_span!("inner").in_scope(|| rig.spin(ms(1))));
                // The worker polls, reads the earlier span and sets its clock, all during the capture.
                assert_eq!(rig.flushed().samples.len(), 1);
            });
            let graph = graph.unwrap();
            assert_eq!(graph.nodes(), 3);
            (0..2).for_each(|_| info_span!("replay").in_scope(|| graph.replay()));
        });
        assert_eq!(rig.sim.counters().ruined_captures, 0, "{mode:?}");
        let reasons: Vec<_> = named(&profile, "inner").iter().map(|entry| entry.untimed()).collect();
        assert_eq!(reasons, [Some(Untimed::Capturing); 3]);
        assert_eq!(named(&profile, "replay").iter().filter(|e| e.gpu_time() >= Some(us(2990))).count(), 2);
        rig.assert_balanced(6);
    }
}

#[test]
fn spans_that_straddle_either_end_of_a_capture_are_untimed() {
    for mode in CaptureMode::ALL {
        let rig = Rig::new();
        let profile = rig.record(|| {
            let _around = info_span!("around").entered();
            info_span!("start").in_scope(|| rig.gpu.begin_capture(&rig.stream, mode));
            rig.spin(ms(1));
            let graph = info_span!("end").in_scope(|| rig.gpu.end_capture(&rig.stream));
            assert_eq!(graph.unwrap().nodes(), 1);
            rig.gated(|| info_span!("after").in_scope(|| rig.spin(ms(1))));
        });
        assert_eq!(only(&profile, "start").untimed(), Some(Untimed::Capturing));
        assert_eq!(only(&profile, "end").untimed(), Some(Untimed::Capturing));
        assert_time(only(&profile, "after").gpu_time(), ms(1));
        assert!(only(&profile, "around").gpu_time().is_some());
        rig.assert_balanced(4);
    }
}

#[test]
fn a_stream_may_be_first_seen_during_its_capture() {
    for mode in CaptureMode::ALL {
        let rig = Rig::new();
        let graph = rig.gpu.capture(&rig.stream, mode, || info_span!("inner").in_scope(|| rig.spin(ms(1))));
        assert_eq!((graph.unwrap().nodes(), rig.untimed(Untimed::Capturing)), (1, 1));
    }
}

#[test]
fn a_span_on_the_legacy_stream_spares_a_blocking_stream_that_is_capturing() {
    let rig = Rig::new();
    let (capturing, _bound) = (rig.gpu.per_thread(), Stream::legacy().bind());
    info_span!("before").in_scope(|| ());
    let graph = rig.gpu.capture(&capturing, CaptureMode::Global, || {
        info_span!("inner").in_scope(|| rig.gpu.spin(&capturing, ms(1)));
    });
    assert_eq!((graph.unwrap().nodes(), rig.untimed(Untimed::Capturing)), (1, 1));
}

#[test]
fn another_thread_goes_on_timing_during_a_global_capture() {
    let rig = Rig::new();
    let (gpu, other) = (&rig.gpu, rig.gpu.stream());
    let gate = rig.sim.gate(&other);
    let graph = gpu.capture(&rig.stream, CaptureMode::Global, || {
        rig.spin(ms(1));
        // Enough to make events, fill the stream's share of the queue and so ask the GPU how far it is.
        rig.on_threads(1, |_| {
            let _bound = Stream::from(&other).bind();
            (0..1000).for_each(|_| info_span!("other").in_scope(|| ()));
        });
        gate.open();
        assert!(rig.flushed().samples.len() >= 200);
    });
    assert_eq!(graph.unwrap().nodes(), 1);
    assert!(rig.untimed(Untimed::QueueFull) > 0);
}

#[test]
fn a_capture_that_another_thread_begins_just_before_a_record_survives() {
    let rig = Rig::new();
    let (layer, stream) = (&rig.layer, &rig.stream);
    let blocked = rig.sim.block_other_threads_at("cuEventRecord");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            layer.on_threads(1, |_| {
                let _bound = Stream::from(stream).bind();
                info_span!("raced").in_scope(|| ());
            });
        });
        eventually(|| rig.sim.blocked_calls() == 1);
        rig.gpu.begin_capture(stream, CaptureMode::ThreadLocal);
        drop(blocked);
    });
    rig.spin(ms(1));
    drop(rig.flushed());
    assert_eq!(rig.gpu.end_capture(stream).unwrap().nodes(), 1);
    assert_eq!(rig.untimed(Untimed::Capturing), 1);
}

#[test]
fn a_stream_that_is_bound_again_is_not_asked_for_its_id_which_would_ruin_a_new_capture() {
    let rig = Rig::new();
    let streams = [Stream::from(&rig.stream), Stream::from(rig.gpu.stream()), Stream::legacy()];
    for stream in streams.iter().cycle().take(30) {
        let _bound = stream.bind();
        info_span!("work").in_scope(|| ());
    }
    assert_eq!((rig.flushed().samples.len(), rig.sim.my_calls().of("cuStreamGetId")), (30, 3));
}

#[test]
fn a_new_thread_does_not_ask_for_the_id_of_a_stream_that_is_known() {
    let rig = Rig::new();
    let streams = [Stream::from(&rig.stream), Stream::new(None, tracing_cuda::Priority::Low).unwrap()];
    info_span!("work").in_scope(|| ());
    rig.on_threads(2, |index| {
        let _bound = streams[index].bind();
        info_span!("work").in_scope(|| ());
    });
    assert_eq!((rig.flushed().samples.len(), rig.sim.calls_on("launcher").of("cuStreamGetId")), (3, 0));
}

#[test]
fn the_legacy_stream_looks_for_a_capture_again_after_making_its_event() {
    let rig = Rig::new();
    let (layer, legacy, capturing) = (&rig.layer, rig.gpu.legacy(), rig.gpu.per_thread());
    let blocked = rig.sim.block_other_threads_at("cuEventCreate");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            layer.on_threads(1, |_| {
                let _bound = Stream::from(&legacy).bind();
                info_span!("raced").in_scope(|| ());
            });
        });
        eventually(|| rig.sim.blocked_calls() == 1);
        rig.gpu.begin_capture(&capturing, CaptureMode::ThreadLocal);
        drop(blocked);
    });
    rig.gpu.spin(&capturing, ms(1));
    assert_eq!(rig.gpu.end_capture(&capturing).unwrap().nodes(), 1);
}

#[test]
fn the_legacy_stream_gets_no_events_between_captures_that_follow_each_other() {
    let rig = Rig::new();
    let (capturing, _bound) = (rig.gpu.per_thread(), Stream::legacy().bind());
    let span = info_span!("work");
    span.in_scope(|| ());
    let (records, start) = (rig.sim.my_calls().of("cuEventRecord"), std::time::Instant::now());
    rig.gpu.capture(&capturing, CaptureMode::Global, || span.in_scope(|| ())).unwrap();
    span.in_scope(|| ());
    assert!(rig.sim.my_calls().of("cuEventRecord") == records || start.elapsed() > ms(100));
    eventually(|| {
        span.in_scope(|| ());
        rig.sim.my_calls().of("cuEventRecord") > records
    });
}
