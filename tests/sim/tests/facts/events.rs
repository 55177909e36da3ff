use super::*;
use CUresult::*;

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

#[test]
fn an_event_never_recorded_is_complete_and_has_no_time() {
    on_each_gpu(|_| {
        let (start, end) = (Event::new().unwrap(), Event::new().unwrap());
        assert_eq!(end.query(), Ok(()));
        assert_eq!(end.millis_since(&start), Err(CUDA_ERROR_INVALID_HANDLE));
    });
}

#[test]
fn a_pending_event_is_not_ready() {
    on_each_gpu(|gpu| {
        let start = Event::recorded(&gpu.legacy());
        gpu.spin(&gpu.legacy(), FOREVER);
        let end = Event::recorded(&gpu.legacy());
        assert_eq!(end.query(), Err(CUDA_ERROR_NOT_READY));
        assert_eq!(end.millis_since(&start), Err(CUDA_ERROR_NOT_READY));
    });
}

#[test]
fn an_event_without_timing_has_no_time() {
    on_each_gpu(|gpu| {
        let start = Event::recorded(&gpu.legacy());
        let end = Event::with_flags(DISABLE_TIMING).unwrap();
        end.record(&gpu.legacy()).and_then(|()| end.synchronize()).unwrap();
        assert_eq!(end.millis_since(&start), Err(CUDA_ERROR_INVALID_HANDLE));
    });
}

#[test]
fn an_interprocess_event_must_be_without_timing() {
    on_each_gpu(|_| {
        assert_eq!(Event::with_flags(INTERPROCESS).err(), Some(CUDA_ERROR_INVALID_VALUE));
        let event = Event::with_flags(INTERPROCESS | DISABLE_TIMING).unwrap();
        assert!(cu!(cuIpcGetEventHandle(_, event.raw())).is_ok());
    });
}

#[test]
fn a_reversed_pair_reads_negative() {
    on_each_gpu(|gpu| {
        let (start, end) = pair(&gpu.legacy(), || gpu.spin(&gpu.legacy(), ms(1)));
        assert!(start.millis_since(&end).unwrap() < -0.9);
    });
}

#[test]
fn a_pair_may_be_on_two_streams_of_a_context() {
    on_each_gpu(|gpu| {
        let (first, second) = (gpu.stream(), gpu.stream());
        let start = Event::recorded(&first);
        start.synchronize().unwrap();
        let (_, end) = pair(&second, || gpu.spin(&second, ms(1)));
        assert!(end.millis_since(&start).unwrap() > 0.9);
    });
}

#[test]
fn a_pair_around_a_host_sleep_reads_the_sleep() {
    on_each_gpu(|gpu| {
        let began = std::time::Instant::now();
        let (start, end) = pair(&gpu.stream(), || std::thread::sleep(ms(5)));
        assert!((4.9..=began.elapsed().as_secs_f32() * 1e3).contains(&end.millis_since(&start).unwrap()));
    });
}

#[test]
fn a_pair_on_a_busy_stream_reads_a_few_microseconds_more_than_its_kernel() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        for micros in [100, 1_000, 50_000] {
            let read = busy_pair(gpu, &stream, || gpu.spin(&stream, Duration::from_micros(micros)));
            let excess = read * 1e3 - micros as f32;
            assert!((2.0..6.0).contains(&excess), "{excess} us over {micros} us");
        }
    });
}

#[test]
fn an_empty_pair_reads_over_a_microsecond() {
    on_each_gpu(|gpu| {
        let micros = busy_pair(gpu, &gpu.stream(), || ()) * 1e3;
        assert!((1.0..2.5).contains(&micros), "{micros} us");
    });
}

#[test]
fn a_pair_outlives_its_thread() {
    on_each_gpu(|gpu| {
        let stream = gpu.per_thread();
        let (start, end) = elsewhere(|| {
            let start = Event::recorded(&stream);
            gpu.spin(&stream, ms(20));
            (start, Event::recorded(&stream))
        });
        end.synchronize().unwrap();
        assert!(end.millis_since(&start).unwrap() > 19.9);
    });
}

#[test]
fn a_pair_outlives_its_stream() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        let start = Event::recorded(&stream);
        gpu.spin(&stream, ms(20));
        let end = Event::recorded(&stream);
        drop(stream);
        end.synchronize().unwrap();
        assert!(end.millis_since(&start).unwrap() > 19.9);
    });
}
