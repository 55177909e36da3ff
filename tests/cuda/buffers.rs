use cudarc::driver::{CudaSlice, DevicePtr, DeviceSlice};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sim::{CUresult, Sim};
use tracing_cuda::ErrorKind;
use tracing_cuda::buffers::*;

use crate::assert_fails;

fn read<B: Dense>(buffer: &B) -> Vec<B::Element> {
    let Memory::Device(view) = buffer.memory() else { panic!("it is on the host") };
    view.stream().clone_dtoh(&view).unwrap()
}

#[test]
fn host_buffers_go_up_in_one_copy_and_come_back_as_views_with_their_shapes() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    let parts = [(vec![1, 2, 3, 4, 5, 6], vec![2, 3]), (vec![], vec![4, 0]), (vec![7], vec![])];
    let tensors = parts.clone().map(|(data, shape)| Shaped::new(data, shape).unwrap());

    let flat = flatten_dense(&stream, &tensors).unwrap();
    let views = unflatten_dense(&flat, &tensors).unwrap();
    assert_eq!((sim.counters().copies, sim.my_calls().synchronising()), (1, 0));
    assert_eq!(read(&flat), [1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(views.iter().map(|view| (read(view), view.shape())).collect::<Vec<_>>(), parts);
}

#[test]
fn buffers_from_the_host_and_both_devices_flatten_together() {
    let sim = Sim::start();
    let (here, there) = (sim.gpu(0).stream(), sim.gpu(1).stream());
    let (near, far) = (here.clone_htod(&[1u8, 2]).unwrap(), there.clone_htod(&[3u8]).unwrap());
    let parts: [&dyn Dense<Element = u8>; 4] = [&near, &vec![9], &far, &near.slice(1..)];
    let flat = flatten_dense(&here, parts).unwrap();
    assert_eq!((read(&flat), flat.as_view().stream().context().ordinal()), (vec![1, 2, 9, 3, 2], 0));
}

#[test]
fn a_lone_buffer_is_copied_only_if_it_is_somewhere_else() {
    let sim = Sim::start();
    let (gpu, there) = (sim.gpu(0), sim.gpu(1).stream());
    let (here, sibling) = (gpu.stream(), gpu.stream());
    let matrix = Shaped::new(here.clone_htod(&[1.5f32, 2.5]).unwrap(), [2, 1]).unwrap();
    let address = matrix.data().device_ptr(&here).0;

    assert_eq!(flatten_dense(&here, [&matrix]).unwrap().as_view().device_ptr(&here).0, address);
    assert_eq!(to_device(&sibling, &matrix).unwrap().data().as_view().device_ptr(&here).0, address);
    assert_eq!(sim.counters().copies, 1);

    let moved = to_device(&there, &matrix).unwrap();
    assert_eq!((read(&moved), moved.shape()), (vec![1.5, 2.5], vec![2, 1]));
    assert!(matches!(moved.into_data(), OnDevice::Owned(slice) if slice.ordinal() == 1));
}

#[test]
fn a_copy_from_pinned_memory_does_not_wait_for_a_busy_stream() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    // SAFETY: it is written whole before it is read.
    let mut pinned = unsafe { stream.context().alloc_pinned::<u32>(2) }.unwrap();
    pinned.as_mut_slice().unwrap().copy_from_slice(&[4, 5]);

    let gate = sim.gate(&stream);
    let (moved, doubled) =
        (to_device(&stream, &pinned).unwrap(), flatten_dense(&stream, [&pinned; 2]).unwrap());
    gate.open();
    assert_eq!((read(&moved), read(&doubled)), (vec![4, 5], vec![4, 5, 4, 5]));
}

#[test]
fn sparse_buffers_flatten_as_indices_and_values() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    let sparse = |indices: Vec<i64>, values: Vec<f32>| {
        Sparse::new(Shaped::new(indices, [2, values.len()]).unwrap(), values, [8, 8])
    };
    let tensors =
        [sparse(vec![0, 1, 2, 3], vec![0.5, 1.5]), sparse(vec![], vec![]), sparse(vec![7, 7], vec![2.5])];
    assert_eq!((tensors[0].size_in_bytes(), tensors[0].kind().to_string()), (40, "cpu sparse f32".into()));

    let bucket = &take_buckets(&tensors, usize::MAX)[0];
    let flat = flatten_sparse(&stream, bucket).unwrap();
    assert_eq!((read(&flat.0), read(&flat.1)), (vec![0, 1, 2, 3, 7, 7], vec![0.5, 1.5, 2.5]));
    let views = unflatten_sparse(&flat, &tensors).unwrap();
    assert_eq!(views.len(), 3);
    for (view, tensor) in views.iter().zip(&tensors) {
        assert_eq!((&read(view.indices()), &read(view.values())), (tensor.indices().data(), tensor.values()));
        assert_eq!((view.indices().shape(), view.shape()), (tensor.indices().shape(), vec![8, 8]));
    }
}

#[test]
fn buckets_part_the_host_from_the_gpus_but_not_one_gpu_from_another() {
    let sim = Sim::start();
    let [first, second] = [0, 1].map(|device| sim.gpu(device).stream().alloc_zeros::<f32>(1).unwrap());
    let buffers: [&dyn Buffer; 4] = [&first, &vec![0f32], &second, &vec![0i32]];
    let buckets = take_buckets(buffers, 1024);
    let described: Vec<_> =
        buckets.iter().map(|bucket| format!("{} {}", bucket.len(), bucket[0].kind())).collect();
    assert_eq!(described, ["2 cuda f32", "1 cpu f32", "1 cpu i32"]);
}

#[test]
fn what_cannot_be_done_is_an_error_that_says_why() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    let flat = stream.clone_htod(&[1u8, 2, 3]).unwrap();
    let invalid = ErrorKind::InvalidInput;
    assert_fails(flatten_dense(&stream, &[] as &[CudaSlice<u8>]), invalid, "no buffers");
    assert_eq!(read(&unflatten_dense(&flat, [vec![0u8; 2]]).unwrap()[0]), [1, 2]);
    assert_fails(
        unflatten_dense(&flat, [vec![0u8; 2], vec![0; 2]]),
        invalid,
        "has 3 elements, and 4 are needed",
    );
    assert_fails(unflatten_dense(&vec![1u8], [vec![1u8]]), invalid, "on a GPU");
    assert_fails(Shaped::new(vec![1u8; 5], [2, 3]), invalid, "5 elements cannot have the shape [2, 3]");
    assert_fails(Shaped::new(Vec::<u8>::new(), [1 << 32, 1 << 32]), invalid, "cannot have the shape");
    assert_fails(reorder_as([&flat], [&flat, &flat]), invalid, "no cuda u8 buffer is left for position 1");
    let _full = sim.fail("cuMemAllocAsync", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    assert_fails(to_device(&stream, &[1u8][..]), ErrorKind::Driver(2), "cuda:0: CUDA_ERROR_OUT_OF_MEMORY");
}

#[test]
fn accumulate_is_lazy() {
    assert_eq!(accumulate(1.., |a, b| a * b).take(5).collect::<Vec<u64>>(), [1, 2, 6, 24, 120]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn buckets_keep_to_their_limit_and_every_buffer_comes_back(
        buffers in vec(vec(any::<u16>(), 0..12), 0..20),
        limit in 0..64usize,
    ) {
        let sim = Sim::start();
        let stream = sim.gpu(0).stream();
        let mut seen = Vec::new();
        for bucket in take_buckets(&buffers, limit) {
            let filled = bucket.iter().filter(|buffer| !buffer.is_empty()).count();
            let flat = flatten_dense(&stream, &bucket).unwrap();
            prop_assert!(flat.size_in_bytes() <= limit || filled == 1);
            seen.extend(unflatten_dense(&flat, &bucket).unwrap().iter().map(read));
        }
        prop_assert_eq!(seen, buffers);
    }
}
