use super::*;
use CUresult::*;

#[test]
fn contexts_do_not_mix() {
    on_each_gpu(|gpu| {
        let other = Gpu::with_own_context(0);
        let ((ours, _), (theirs, _)) = (pair(&gpu.stream(), || ()), pair(&other.stream(), || ()));
        assert_eq!(theirs.millis_since(&ours), Err(CUDA_ERROR_INVALID_HANDLE));
        assert_eq!(ours.record(&other.stream()), Err(CUDA_ERROR_INVALID_HANDLE));
    });
}

#[test]
fn a_thread_with_no_context_can_use_events_and_created_streams() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        let (start, end) = pair(&stream, || ());
        elsewhere(|| {
            assert_eq!(end.query(), Ok(()));
            assert!(end.millis_since(&start).is_ok());
            assert_eq!(end.record(&stream), Ok(()));
            assert!(cu!(cuStreamIsCapturing(stream.cu_stream(), _)).is_ok());
            assert_eq!(cu!(cuCtxGetCurrent(_)), Ok(std::ptr::null_mut()));
        });
    });
}

#[test]
fn a_thread_with_no_context_cannot_create_events_or_use_default_streams() {
    on_each_gpu(|gpu| {
        let event = Event::new().unwrap();
        elsewhere(|| {
            assert_eq!(Event::new().err(), Some(CUDA_ERROR_INVALID_CONTEXT));
            for stream in [gpu.legacy(), gpu.per_thread()] {
                assert_eq!(event.record(&stream), Err(CUDA_ERROR_INVALID_CONTEXT));
                assert_eq!(cu!(cuStreamIsCapturing(stream.cu_stream(), _)), Err(CUDA_ERROR_INVALID_CONTEXT));
            }
        });
    });
}

#[test]
fn a_pop_restores_the_context_from_before_the_push() {
    on_each_gpu(|gpu| {
        let (stream, other) = (gpu.stream(), Gpu::with_own_context(0));
        let context = cu!(cuStreamGetCtx(stream.cu_stream(), _)).unwrap();
        assert_eq!(cu!(cuCtxPushCurrent_v2(context)), CUDA_SUCCESS);
        assert_eq!(cu!(cuCtxPopCurrent_v2(_)), Ok(gpu.context().cu_ctx()));
        assert_eq!(cu!(cuCtxGetCurrent(_)), Ok(other.context().cu_ctx()));
    });
}

#[test]
fn an_event_of_a_destroyed_context_says_so() {
    on_each_gpu(|_| {
        let other = Gpu::with_own_context(0);
        let event = Event::recorded(&other.legacy());
        drop(other);
        assert_eq!(event.query(), Err(CUDA_ERROR_CONTEXT_IS_DESTROYED));
        std::mem::forget(event);
    });
}

#[test]
fn after_a_device_assert_every_event_call_gives_it() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        let (start, end) = pair(&stream, || ());
        gpu.fail_assert(&stream);
        assert_eq!(cu!(cuStreamSynchronize(stream.cu_stream())), CUDA_ERROR_ASSERT);

        let calls =
            [end.query(), end.millis_since(&start).map(drop), end.record(&stream), Event::new().map(drop)];
        assert_eq!(calls, [Err(CUDA_ERROR_ASSERT); 4]);
        assert_eq!(end.destroy(), Err(CUDA_ERROR_ASSERT));
        assert_eq!(cu!(cuCtxSynchronize()), CUDA_ERROR_ASSERT, "the program still sees it");
    });
}

#[test]
fn a_fault_does_not_show_before_its_kernel_runs() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        gpu.spin(&stream, ms(20));
        let before = Event::recorded(&stream);
        let began = std::time::Instant::now();
        gpu.spin(&stream, ms(20));
        gpu.trap(&stream);
        assert_eq!(cu!(cuStreamSynchronize(stream.cu_stream())), CUDA_ERROR_LAUNCH_FAILED);
        assert!(began.elapsed() >= ms(19));
        assert_eq!(before.query(), Err(CUDA_ERROR_LAUNCH_FAILED));
    });
}
