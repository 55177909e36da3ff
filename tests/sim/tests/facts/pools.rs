//! Memory pools and the memory of graphs. These facts follow `cuda.h`, and none has yet been seen on a GPU.

use std::ffi::c_void;

use cudarc::driver::sys::CUgraphMem_attribute::{self, *};
use cudarc::driver::sys::CUmemPool_attribute::{self, *};
use cudarc::driver::sys::{CUdeviceptr, CUmemPoolProps, CUmemoryPool};
use tracing_cuda_sim::CaptureMode;

use super::*;
use CUresult::*;

const MIB: u64 = 1 << 20;

fn pool() -> CUmemoryPool {
    cu!(cuDeviceGetMemPool(_, 0)).unwrap()
}

fn read(pool: CUmemoryPool, attribute: CUmemPool_attribute) -> u64 {
    out(|value: *mut u64| cu!(cuMemPoolGetAttribute(pool, attribute, value.cast()))).unwrap()
}

fn write(attribute: CUmemPool_attribute, mut value: u64) -> CUresult {
    let pool = pool();
    cu!(cuMemPoolSetAttribute(pool, attribute, (&raw mut value).cast::<c_void>()))
}

fn used() -> u64 {
    read(pool(), CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
}

fn reserved() -> u64 {
    read(pool(), CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
}

fn of_graphs(attribute: CUgraphMem_attribute) -> u64 {
    out(|value: *mut u64| cu!(cuDeviceGetGraphMemAttribute(0, attribute, value.cast()))).unwrap()
}

/// The device's free and total bytes.
fn free_and_total() -> Result<(u64, u64), CUresult> {
    let mut total = 0;
    let free = cu!(cuMemGetInfo_v2(_, &mut total))?;
    Ok((free as u64, total as u64))
}

fn free_bytes() -> u64 {
    free_and_total().unwrap().0
}

fn allocate(stream: &CudaStream, bytes: u64) -> CUdeviceptr {
    cu!(cuMemAllocAsync(_, bytes as usize, stream.cu_stream())).unwrap()
}

fn free(stream: &CudaStream, address: CUdeviceptr) {
    assert_eq!(cu!(cuMemFreeAsync(address, stream.cu_stream())), CUDA_SUCCESS);
}

#[test]
fn used_bytes_follow_the_calls_without_waiting_for_the_stream() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        gpu.spin(&stream, FOREVER);
        assert_eq!(used(), 0);
        let first = allocate(&stream, 3 * MIB);
        allocate(&stream, 4_096);
        assert_eq!(used(), 3 * MIB + 4_096);
        free(&stream, first);
        assert_eq!(used(), 4_096);
        free_bytes();
        of_graphs(CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT);
        assert_eq!(cu!(cuStreamQuery(stream.cu_stream())), CUDA_ERROR_NOT_READY);
    });
}

#[test]
fn all_streams_threads_and_contexts_of_a_device_share_one_pool() {
    on_each_gpu(|gpu| {
        allocate(&gpu.stream(), MIB);
        elsewhere(|| allocate(&Gpu::with_own_context(0).stream(), 2 * MIB));
        // The second context is destroyed by now, and its allocation is not.
        assert_eq!(used(), 3 * MIB);
    });
}

#[test]
fn a_pool_is_read_with_no_current_context_but_free_memory_is_not() {
    on_each_gpu(|gpu| {
        allocate(&gpu.stream(), MIB);
        elsewhere(|| {
            assert_eq!(used(), MIB);
            assert_eq!(of_graphs(CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT), 0);
            assert_eq!(free_and_total(), Err(CUDA_ERROR_INVALID_CONTEXT));
        });
    });
}

#[test]
fn reading_a_pool_creates_no_context() {
    on_each_driver(|| {
        assert_eq!(cu!(cuInit(0)), CUDA_SUCCESS);
        assert_eq!(used(), 0);
        let (mut flags, mut is_active) = (0, 1);
        assert_eq!(cu!(cuDevicePrimaryCtxGetState(0, &mut flags, &mut is_active)), CUDA_SUCCESS);
        assert_eq!(is_active, 0);
    });
}

#[test]
fn the_high_mark_stays_until_it_is_reset_to_zero() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        free(&stream, allocate(&stream, 8 * MIB));
        allocate(&stream, MIB);
        assert_eq!(read(pool(), CU_MEMPOOL_ATTR_USED_MEM_HIGH), 8 * MIB);
        assert_eq!(write(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 1), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(write(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0), CUDA_SUCCESS);
        allocate(&stream, MIB);
        assert_eq!(read(pool(), CU_MEMPOOL_ATTR_USED_MEM_HIGH), 2 * MIB);
    });
}

#[test]
fn freed_memory_stays_reserved_until_a_synchronize() {
    on_each_gpu(|gpu| {
        let (stream, free_before) = (gpu.stream(), free_bytes());
        free(&stream, allocate(&stream, 100 * MIB));
        assert!(reserved() >= 100 * MIB);
        assert!(free_bytes() <= free_before - reserved());
        stream.synchronize().unwrap();
        assert_eq!(reserved(), 0);
        assert!(read(pool(), CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) >= 100 * MIB);
    });
}

#[test]
fn a_release_threshold_keeps_memory_reserved_until_the_pool_is_trimmed() {
    on_each_gpu(|gpu| {
        let (stream, pool) = (gpu.stream(), pool());
        assert_eq!(write(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX), CUDA_SUCCESS);
        free(&stream, allocate(&stream, 100 * MIB));
        stream.synchronize().unwrap();
        assert!(reserved() >= 100 * MIB);
        assert_eq!(cu!(cuMemPoolTrimTo(pool, 0)), CUDA_SUCCESS);
        assert_eq!(reserved(), 0);
    });
}

#[test]
fn a_plain_allocation_shows_only_in_the_free_memory() {
    on_each_gpu(|_| {
        let free_before = free_bytes();
        cu!(cuMemAlloc_v2(_, 64 << 20)).unwrap();
        assert_eq!((used(), reserved()), (0, 0));
        assert!(free_bytes() <= free_before - 64 * MIB);
    });
}

#[test]
fn an_allocation_that_does_not_fit_fails_at_once_and_does_no_lasting_harm() {
    on_each_gpu(|gpu| {
        let (stream, too_much) = (gpu.stream(), free_and_total().unwrap().1 as usize + 1);
        assert_eq!(cu!(cuMemAllocAsync(_, too_much, stream.cu_stream())), Err(CUDA_ERROR_OUT_OF_MEMORY));
        assert_eq!(cu!(cuMemAlloc_v2(_, too_much)), Err(CUDA_ERROR_OUT_OF_MEMORY));
        allocate(&stream, MIB);
        assert_eq!(used(), MIB);
    });
}

#[test]
fn a_program_can_replace_the_current_pool_with_its_own() {
    on_each_gpu(|gpu| {
        let (stream, default) = (gpu.stream(), cu!(cuDeviceGetDefaultMemPool(_, 0)).unwrap());
        assert_eq!(pool(), default);
        // Pinned memory with no handle to share, on device 0. The members' names differ among versions of cudarc.
        let mut properties = [0u64; size_of::<CUmemPoolProps>() / 8];
        properties[..2].fill(1);
        let own = cu!(cuMemPoolCreate(_, properties.as_ptr().cast())).unwrap();
        cu!(cuMemAllocFromPoolAsync(_, 1 << 20, own, stream.cu_stream())).unwrap();
        assert_eq!(cu!(cuDeviceSetMemPool(0, own)), CUDA_SUCCESS);
        allocate(&stream, MIB);
        assert_eq!((pool(), used()), (own, 2 * MIB));
        assert_eq!(read(default, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 0);

        assert_eq!(cu!(cuMemPoolDestroy(own)), CUDA_SUCCESS);
        assert_eq!(pool(), default);
        assert_eq!(cu!(cuMemPoolDestroy(default)), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn a_graph_takes_memory_of_its_own_from_its_first_replay_until_it_is_trimmed() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        let graph = gpu.capture(&stream, CaptureMode::Global, || {
            let address = allocate(&stream, 100 * MIB);
            assert_eq!(cu!(cuMemsetD8Async(address, 1, 16, stream.cu_stream())), CUDA_SUCCESS);
            free(&stream, address);
        });
        let graph = graph.unwrap();
        assert_eq!(of_graphs(CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT), 0);

        let free_before = free_bytes();
        (0..3).for_each(|_| graph.replay());
        stream.synchronize().unwrap();
        let held = of_graphs(CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT);
        assert!((100 * MIB..200 * MIB).contains(&held), "{held} bytes");
        assert!((100 * MIB..=held).contains(&of_graphs(CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT)));
        assert!(free_bytes() <= free_before - held);
        assert_eq!(read(pool(), CU_MEMPOOL_ATTR_USED_MEM_HIGH), 0);

        drop(graph);
        assert_eq!(cu!(cuDeviceGraphMemTrim(0)), CUDA_SUCCESS);
        assert_eq!(of_graphs(CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT), 0);
        assert_eq!(of_graphs(CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH), held);
    });
}

#[test]
fn reading_memory_in_relaxed_mode_does_not_ruin_a_capture() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        let read_all = || {
            gpu.context().bind_to_thread().unwrap();
            let mut mode = cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            assert_eq!(cu!(cuThreadExchangeStreamCaptureMode(&mut mode)), CUDA_SUCCESS);
            assert_eq!((used(), of_graphs(CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT)), (0, 0));
            free_bytes();
            assert_eq!(cu!(cuThreadExchangeStreamCaptureMode(&mut mode)), CUDA_SUCCESS);
        };
        let captured = gpu.capture(&stream, CaptureMode::Global, || {
            gpu.spin(&stream, ms(1));
            read_all();
            elsewhere(read_all);
        });
        assert_eq!(captured.unwrap().nodes(), 1);
    });
}
