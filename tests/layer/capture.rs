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
