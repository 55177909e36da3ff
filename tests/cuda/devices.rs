use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sim::{CUresult, Sim};
use tracing_cuda::{Device, DeviceSpec, ErrorKind};

use crate::{assert_fails, on_fresh_thread};

#[test]
fn devices_are_listed_described_and_found_without_a_context() {
    let sim = Sim::start();
    let devices = Device::all().unwrap();
    assert_eq!(devices, [Device::new(0), Device::new(1)]);
    let properties = devices[1].properties().unwrap();
    assert_eq!(properties.name, "Simulated GPU");
    assert_eq!(properties.uuid, "GPU-51e0c0da-0123-4567-89ab-cdef00000001");
    assert_eq!((properties.compute_capability, properties.multiprocessor_count), ((9, 0), 132));
    assert_eq!(properties.total_memory, 80 << 30);

    assert_eq!(Device::current().unwrap(), devices[0]);
    assert_eq!("cuda".parse::<Device>().unwrap(), devices[0]);
    assert_eq!(DeviceSpec::default().or_current().unwrap().index().unwrap(), 0);
    assert_fails(Device::new(2).properties(), ErrorKind::InvalidInput, "no cuda:2: this process sees 2 GPUs");
    assert_fails(Device::new(u32::MAX).properties(), ErrorKind::InvalidInput, "there is no");
    assert_eq!((sim.counters().contexts_created, sim.counters().primary_retains), ([0, 0], [0, 0]));
}

#[test]
fn the_current_device_is_that_of_the_threads_context() {
    let sim = Sim::start();
    let _gpu = sim.gpu(1);
    assert_eq!(Device::current().unwrap(), Device::new(1));
    assert_eq!("cuda".parse::<Device>().unwrap(), Device::new(1));
    assert_eq!(on_fresh_thread(Device::current).unwrap(), Device::new(0));
}

#[test]
fn a_driver_with_no_device_lists_none_and_has_no_current_one() {
    let sim = Sim::start();
    let hidden = sim.fail("cuInit", CUresult::CUDA_ERROR_NO_DEVICE);
    assert_eq!(Device::all().unwrap(), []);
    assert_fails(Device::current(), ErrorKind::InvalidInput, "sees 0 GPUs");
    assert_fails(DeviceSpec::default().or_current(), ErrorKind::InvalidInput, "sees 0 GPUs");
    drop(hidden);
    let _broken = sim.fail("cuInit", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    assert_fails(Device::all(), ErrorKind::Driver(2), "cuInit failed with CUDA_ERROR_OUT_OF_MEMORY");
}

#[test]
fn badly_written_devices_are_refused_with_the_reason() {
    for index in ["", "-1", "-0", "+1", "01", "1 ", "1:2", "128", "200", "99999999999999999999", "١"] {
        let text = format!("cuda:{index}");
        assert_fails(text.parse::<Device>(), ErrorKind::InvalidInput, "from 0 to 127");
        assert_fails(text.parse::<DeviceSpec>(), ErrorKind::InvalidInput, &text);
    }
    for text in ["", "gpu", "CUDA:0", " cuda", "cuda0", "-1"] {
        assert_fails(text.parse::<Device>(), ErrorKind::InvalidInput, "cuda:1");
        assert_fails(text.parse::<DeviceSpec>(), ErrorKind::InvalidInput, "a type such as cuda");
    }
    assert_fails("cpu".parse::<Device>(), ErrorKind::InvalidInput, "a CUDA device");
    assert_eq!("xla:3".parse::<DeviceSpec>().unwrap().index().unwrap(), 3);
    assert!("\n".repeat(1 << 20).parse::<Device>().unwrap_err().to_string().len() < 4096);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_device_parses_from_its_text_or_its_index(index in 0..128u32) {
        let device = Device::new(index);
        prop_assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
        prop_assert_eq!(index.to_string().parse::<Device>().unwrap(), device);
        prop_assert_eq!(device.to_string().parse::<DeviceSpec>().unwrap(), DeviceSpec::from(device));
    }
}
