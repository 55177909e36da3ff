use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use CUresult::*;

fn id(stream: &CudaStream) -> u64 {
    stream.context().bind_to_thread().unwrap();
    cu!(cuStreamGetId(stream.cu_stream(), _)).unwrap()
}

#[test]
fn a_pair_misses_a_kernel_on_another_stream() {
    on_each_gpu(|gpu| {
        let kernels = gpu.stream();
        for events in [gpu.stream(), gpu.legacy()] {
            let millis = busy_pair(gpu, &events, || gpu.spin(&kernels, FOREVER));
            assert!(millis < 0.1, "{millis} ms");
        }
    });
}

#[test]
fn a_pair_on_the_legacy_stream_times_a_kernel_on_the_per_thread_one() {
    on_each_gpu(|gpu| {
        let millis = busy_pair(gpu, &gpu.legacy(), || gpu.spin(&gpu.per_thread(), ms(5)));
        assert!((5.0..5.1).contains(&millis), "{millis} ms");
    });
}

#[test]
fn per_thread_streams_do_not_wait_for_each_other() {
    on_each_gpu(|gpu| {
        gpu.spin(&gpu.per_thread(), FOREVER);
        let pending = Event::recorded(&gpu.per_thread());
        elsewhere(|| Event::recorded(&gpu.per_thread()).synchronize()).unwrap();
        assert_eq!(pending.query(), Err(CUDA_ERROR_NOT_READY));
    });
}

#[test]
fn a_stream_waits_for_an_event_on_another() {
    on_each_gpu(|gpu| {
        let (first, second) = (gpu.stream(), gpu.stream());
        gpu.spin(&first, FOREVER);
        assert_eq!(cu!(cuStreamQuery(second.cu_stream())), CUDA_SUCCESS);
        second.join(&first).unwrap();
        assert_eq!(Event::recorded(&second).query(), Err(CUDA_ERROR_NOT_READY));
    });
}

#[test]
fn stream_handles_come_back_and_ids_do_not() {
    on_each_gpu(|gpu| {
        let identity = |stream: std::sync::Arc<CudaStream>| (stream.cu_stream(), id(&stream));
        let (first, second) = (identity(gpu.stream()), identity(gpu.stream()));
        assert_eq!(first.0, second.0);
        assert_ne!(first.1, second.1);
    });
}

#[test]
fn each_per_thread_stream_has_its_own_id() {
    on_each_gpu(|gpu| {
        let stream = gpu.per_thread();
        assert_eq!(id(&stream), id(&stream));
        assert_ne!(id(&stream), elsewhere(|| id(&stream)));
    });
}

#[test]
fn a_priority_out_of_range_is_clamped() {
    on_each_gpu(|gpu| {
        let (least, greatest) = cudarc::driver::result::stream::get_priority_range().unwrap();
        for (asked, given) in [(-100, greatest), (100, least)] {
            let stream = gpu.context().new_stream_with_priority(asked).unwrap();
            assert_eq!(cu!(cuStreamGetPriority(stream.cu_stream(), _)), Ok(given));
        }
    });
}

#[test]
fn about_a_thousand_records_fill_the_queue_and_block_the_host() {
    static QUEUED: AtomicUsize = AtomicUsize::new(0);
    on_each_gpu(|gpu| {
        let (stream, event) = (gpu.stream(), Event::new().unwrap());
        gpu.spin(&stream, FOREVER);
        std::thread::spawn(move || {
            while event.record(&stream).is_ok() {
                QUEUED.fetch_add(1, Relaxed);
            }
        });
        while QUEUED.load(Relaxed) < 1_000 {
            std::thread::sleep(ms(1));
        }
        std::thread::sleep(ms(100));
        assert!(QUEUED.load(Relaxed) < 1_050, "{QUEUED:?} records were queued");
    });
}
