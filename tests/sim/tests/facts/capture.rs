use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::sys::CUstreamCaptureStatus::*;
use tracing_cuda_sim::CaptureMode::{self, *};

use super::*;
use CUresult::*;

const EXTERNAL: u32 = 1;

/// Whether a capture of one kernel survives `during`.
fn survives(
    gpu: &Gpu,
    stream: &std::sync::Arc<CudaStream>,
    mode: CaptureMode,
    during: impl FnOnce(),
) -> bool {
    let captured = gpu.capture(stream, mode, || {
        gpu.spin(stream, ms(1));
        during();
    });
    match captured {
        Ok(graph) => assert_eq!(graph.nodes(), 1),
        Err(error) => {
            assert_eq!(error.0, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
            return false;
        }
    }
    true
}

#[test]
fn captured_work_runs_at_each_replay_and_not_before() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        gpu.capture(&stream, Global, || gpu.spin(&stream, FOREVER)).unwrap();
        assert_eq!(cu!(cuStreamQuery(stream.cu_stream())), CUDA_SUCCESS);

        let graph = gpu.capture(&stream, Global, || gpu.spin(&stream, ms(2))).unwrap();
        let millis = busy_pair(gpu, &stream, || (0..2).for_each(|_| graph.replay()));
        assert!((4.0..4.2).contains(&millis), "{millis} ms");
    });
}

#[test]
fn a_capturing_stream_says_so_in_every_mode() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        for mode in CaptureMode::ALL {
            let during = || assert_eq!(stream.capture_status(), Ok(CU_STREAM_CAPTURE_STATUS_ACTIVE));
            assert!(survives(gpu, &stream, mode, during));
            assert_eq!(stream.capture_status(), Ok(CU_STREAM_CAPTURE_STATUS_NONE));
        }
    });
}

#[test]
fn a_plain_record_is_harmless_and_gives_a_useless_event() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        let (start, end) = pair(&stream, || ());
        assert!(survives(gpu, &stream, Global, || start.record(&stream).and(end.record(&stream)).unwrap()));
        assert_eq!(end.query(), Err(CUDA_ERROR_INVALID_VALUE));
        assert_eq!(end.millis_since(&start), Err(CUDA_ERROR_INVALID_VALUE));
    });
}

#[test]
fn querying_a_captured_event_from_any_thread_ruins_the_capture() {
    on_each_gpu(|gpu| {
        for other_thread in [false, true] {
            let stream = gpu.stream();
            assert!(!survives(gpu, &stream, ThreadLocal, || {
                let event = Event::recorded(&stream);
                let answer = if other_thread { elsewhere(|| event.query()) } else { event.query() };
                assert_eq!(answer, Err(CUDA_ERROR_CAPTURED_EVENT));
            }));
        }
    });
}

#[test]
fn in_global_mode_another_threads_query_ruins_the_capture() {
    on_each_gpu(|gpu| {
        let (_, unrelated) = pair(&gpu.stream(), || ());
        let query = || assert_eq!(unrelated.query(), Err(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
        assert!(!survives(gpu, &gpu.stream(), Global, || elsewhere(query)));
    });
}

#[test]
fn in_global_mode_another_thread_may_read_a_finished_pair() {
    on_each_gpu(|gpu| {
        let (start, end) = pair(&gpu.stream(), || ());
        let read = || assert!(end.millis_since(&start).is_ok());
        assert!(survives(gpu, &gpu.stream(), Global, || elsewhere(read)));
    });
}

#[test]
fn in_thread_local_mode_another_thread_may_query() {
    on_each_gpu(|gpu| {
        let (_, unrelated) = pair(&gpu.stream(), || ());
        assert!(survives(gpu, &gpu.stream(), ThreadLocal, || elsewhere(|| unrelated.query()).unwrap()));
    });
}

#[test]
fn in_global_mode_a_relaxed_thread_may_use_events_freely() {
    on_each_gpu(|gpu| {
        let own_stream = gpu.stream();
        let use_events = || {
            let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
            assert_eq!(cu!(cuThreadExchangeStreamCaptureMode(&mut mode)), CUDA_SUCCESS);
            let event = Event::recorded(&own_stream);
            assert_eq!([event.synchronize(), event.query(), event.destroy()], [Ok(()); 3]);
        };
        assert!(survives(gpu, &gpu.stream(), Global, || elsewhere(use_events)));
    });
}

#[test]
fn asking_the_legacy_stream_while_a_blocking_one_captures_fails_harmlessly() {
    on_each_gpu(|gpu| {
        let ask =
            || assert_eq!(gpu.legacy().capture_status().unwrap_err().0, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        assert!(survives(gpu, &gpu.per_thread(), Global, ask));
    });
}

#[test]
fn recording_on_the_legacy_stream_while_a_blocking_one_captures_ruins_it() {
    on_each_gpu(|gpu| {
        let event = Event::new().unwrap();
        let record = || assert_eq!(event.record(&gpu.legacy()), Err(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT));
        assert!(!survives(gpu, &gpu.per_thread(), Global, record));
    });
}

/// Not measured for this project: it comes from a note in NVIDIA's CCCL.
#[test]
fn asking_a_capturing_stream_for_its_id_ruins_the_capture() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        assert!(!survives(gpu, &stream, Global, || assert!(
            cu!(cuStreamGetId(stream.cu_stream(), _)).is_err()
        )));
    });
}

#[test]
fn external_records_become_nodes_that_each_replay_times_again() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        let (start, end) = (Event::new().unwrap(), Event::new().unwrap());
        let record = |event: &Event| cu!(cuEventRecordWithFlags(event.raw(), stream.cu_stream(), EXTERNAL));
        assert_eq!(record(&start), CUDA_ERROR_ILLEGAL_STATE);

        let captured = gpu.capture(&stream, Global, || {
            assert_eq!(record(&start), CUDA_SUCCESS);
            gpu.spin(&stream, ms(1));
            assert_eq!(record(&end), CUDA_SUCCESS);
        });
        let graph = captured.unwrap();
        assert_eq!(graph.nodes(), 3);
        assert_eq!(end.millis_since(&start), Err(CUDA_ERROR_INVALID_HANDLE));

        for _ in 0..2 {
            let (before, _) = pair(&stream, || graph.replay());
            assert!(start.millis_since(&before).unwrap() >= 0.0);
            assert!((1.0..1.05).contains(&end.millis_since(&start).unwrap()));
        }
    });
}
