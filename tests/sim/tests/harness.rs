//! Subprocesses, and the drivers that they can be given.

use std::time::Duration;

use cudarc::driver::sys;
use libloading::Library;
use tracing_cuda_sim::{CUresult, Driver, Sim, Subprocess};

fn libcuda(name: &str) -> Result<Library, libloading::Error> {
    // SAFETY: it is one of the harness's own libraries.
    unsafe { Library::new(name) }
}

#[test]
fn each_closure_runs_in_a_process_of_its_own_and_reports_how_it_ended() {
    Subprocess::new().env("WORD", "first").run(|| assert_eq!(std::env::var("WORD").unwrap(), "first"));
    let outcome = Subprocess::new().output(|| {
        println!("out");
        eprintln!("error");
        std::process::exit(7);
    });
    let Some(outcome) = outcome else { return };
    assert_eq!((outcome.status.code(), &*outcome.stdout, &*outcome.stderr), (Some(7), "out\n", "error\n"));
}

#[test]
#[should_panic = "failed in the grandchild"]
fn a_failure_in_a_nested_subprocess_fails_the_test() {
    // `should_panic` applies in the children too, so they must not end by a plain panic.
    let fail = |message: &str| {
        eprintln!("{message}");
        std::process::exit(1)
    };
    Subprocess::new().run(|| {
        Subprocess::new().run(|| ());
        let outcome = Subprocess::new().output(|| fail("failed in the grandchild"));
        fail(&outcome.unwrap().stderr);
    });
}

#[test]
fn a_missing_driver_does_not_load() {
    Subprocess::new().driver(Driver::Missing).run(|| {
        assert!(libcuda("libcuda.so").is_err() && libcuda("libcuda.so.1").is_err());
    });
}

#[test]
fn a_stub_driver_says_so_to_every_call() {
    Subprocess::new().driver(Driver::Stub).run(|| {
        // SAFETY: neither call takes a pointer.
        let answers = unsafe { [sys::cuInit(0), sys::cuCtxSynchronize()] };
        assert_eq!(answers, [CUresult::CUDA_ERROR_STUB_LIBRARY; 2]);
    });
}

#[test]
fn an_old_driver_lacks_only_the_named_symbol() {
    Subprocess::new().driver(Driver::Lacking(&["cuEventElapsedTime_v2"])).run(|| {
        let sim = Sim::start();
        let library = libcuda("libcuda.so").unwrap();
        // SAFETY: the symbols are not used.
        let has = |name: &str| unsafe { library.get::<*const ()>(name) }.is_ok();
        assert!(has("cuEventElapsedTime") && !has("cuEventElapsedTime_v2"));
        let gpu = sim.gpu(0);
        gpu.spin(&gpu.stream(), Duration::ZERO);
        assert_eq!(sim.counters().kernels, 1);
    });
}
