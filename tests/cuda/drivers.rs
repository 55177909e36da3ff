//! Drivers that are missing, a stub, or old.

use sim::{Driver, Sim, Subprocess};
use tracing_cuda::{Device, DeviceSpec, ErrorKind, Event, Priority, Stream};

use crate::assert_fails;

fn every_call_says(cause: &str) {
    let (stream, shared) = (Stream::per_thread(), Event::options().interprocess(true).build());
    let results = [
        Device::all().map(drop),
        Device::current().map(drop),
        Device::new(0).properties().map(drop),
        "cuda".parse::<Device>().map(drop),
        DeviceSpec::default().or_current().map(drop),
        Stream::new(None, Priority::Low).map(drop),
        Stream::new(Some(Device::new(1)), Priority::High).map(drop),
        stream.device().map(drop),
        stream.priority().map(drop),
        stream.query().map(drop),
        stream.synchronize(),
        stream.wait_stream(&Stream::legacy()),
        shared.record(),
        shared.ipc_handle().map(drop),
        // SAFETY: it fails, so there is no event to use.
        unsafe { Event::from_ipc_handle(Device::new(0), [0; 64].into()) }.map(drop),
    ];
    for result in results {
        assert_fails(result, ErrorKind::NoDriver, &format!("no CUDA driver ({cause}"));
    }

    let _bound = stream.bind();
    assert_eq!(Stream::current(), stream);
    assert!(shared.query().unwrap());
    assert_eq!("cuda:1".parse::<Device>().unwrap(), Device::new(1));
    assert_eq!("cpu".parse::<DeviceSpec>().unwrap().or_current().unwrap().index_or_cpu().unwrap(), -1);
}

#[test]
fn with_no_driver_calls_say_so_and_binding_and_parsing_work() {
    Subprocess::new().driver(Driver::Missing).run(|| every_call_says("libcuda was not found"));
}

#[test]
fn the_toolkits_stub_counts_as_no_driver() {
    Subprocess::new().driver(Driver::Stub).run(|| every_call_says("libcuda is the toolkit's stub"));
}

#[test]
fn a_missing_symbol_disables_only_the_call_that_needs_it() {
    let lacking = &["cuStreamGetPriority", "cuEventElapsedTime_v2", "cuDeviceGetUuid_v2", "cuCtxGetId"];
    Subprocess::new().driver(Driver::Lacking(lacking)).run(|| {
        let sim = Sim::start();
        let _gpu = sim.gpu(0);
        let stream = Stream::new(None, Priority::High).unwrap();
        assert_fails(stream.priority(), ErrorKind::NoDriver, "lacks cuStreamGetPriority");
        assert_ne!(Stream::new(None, Priority::High).unwrap(), stream);
        assert_eq!(sim.counters().primary_retains, [2, 0]);

        let event = Event::options().timing(true).build();
        event.record_on(&stream).and_then(|()| event.synchronize()).unwrap();
        assert_eq!(event.elapsed_time(&event).unwrap(), 0.0);
        assert!(Device::new(0).properties().unwrap().uuid.starts_with("GPU-51e0c0da"));
    });
}

#[test]
fn before_the_driver_is_initialised_streams_refuse_and_the_first_device_is_current() {
    Subprocess::new().run(|| {
        let sim = Sim::start();
        assert_fails(Stream::legacy().query(), ErrorKind::Driver(3), "CUDA_ERROR_NOT_INITIALIZED");
        assert_fails(Event::new().record(), ErrorKind::Driver(201), "no current CUDA context");
        assert_eq!(Device::current().unwrap(), Device::new(0));
        assert_eq!(sim.counters().contexts_created, [0, 0]);
    });
}
