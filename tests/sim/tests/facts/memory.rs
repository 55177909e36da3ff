use super::*;
use CUresult::*;

#[test]
fn bytes_survive_copies_and_fills() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        let mut copy = stream.clone_dtod(&stream.clone_htod(&[1u32, 2, 3, 4]).unwrap()).unwrap();
        stream.memset_zeros(&mut copy.slice_mut(1..3)).unwrap();
        assert_eq!(stream.clone_dtoh(&copy).unwrap(), [1, 0, 0, 4]);
    });
}

#[test]
fn a_copy_to_pageable_memory_waits_for_the_stream() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        gpu.spin(&stream, ms(50));
        let after_kernel = Event::recorded(&stream);
        gpu.readback(&stream);
        assert_eq!(after_kernel.query(), Ok(()));
    });
}

#[test]
fn a_copy_to_pinned_memory_does_not_wait() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        let (host, device) = (cu!(cuMemHostAlloc(_, 4, 0)).unwrap(), cu!(cuMemAlloc_v2(_, 4)).unwrap());
        gpu.spin(&stream, FOREVER);
        assert_eq!(cu!(cuMemcpyDtoHAsync_v2(host, device, 4, stream.cu_stream())), CUDA_SUCCESS);
        assert_eq!(cu!(cuStreamQuery(stream.cu_stream())), CUDA_ERROR_NOT_READY);
    });
}
