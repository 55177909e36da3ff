//! Running one test on the simulated driver, and on a real GPU if there is one.

use std::io::Write;
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

use crate::{Gpu, Sim, Subprocess, library_path, real_gpu_present};

const NO_GPU: i32 = 77;

/// Runs `fact` on each driver, in a process of its own, before any context exists.
pub fn on_each_driver(fact: impl Fn()) {
    // Processes that share a GPU take turns on it, which would spoil their times.
    static GPU: Mutex<()> = Mutex::new(());
    static ANNOUNCE: Once = Once::new();

    let simulated = library_path().is_some();
    if simulated {
        Subprocess::new().run(|| {
            let sim = Sim::start();
            sim.set_measured_costs(true);
            fact();
        });
    }
    let probe = Subprocess::new().output(|| std::process::exit(if real_gpu_present() { 0 } else { NO_GPU }));
    let real = probe.as_ref().is_none_or(|probe| probe.status.code() != Some(NO_GPU));
    if real {
        // In a child, which needs no turn, there is no probe.
        let _turn = probe.is_some().then(|| GPU.lock().unwrap_or_else(PoisonError::into_inner));
        Subprocess::new().run(&fact);
    }
    assert!(simulated || real, "there is no GPU, and libtracing_cuda_sim.so is not beside this program");
    // Not `eprintln`, which the test runner would hide.
    ANNOUNCE
        .call_once(|| drop(writeln!(std::io::stderr(), "simulated driver: {simulated}, real GPU: {real}")));
}

/// Runs `fact` with device 0 of each driver.
pub fn on_each_gpu(fact: impl Fn(&Gpu)) {
    on_each_driver(|| {
        // Never dropped, since releasing a real context waits for its kernels.
        let gpu = Box::leak(Box::new(Gpu::open(0)));
        // A real driver loads a kernel at its first launch, which waits for the GPU.
        gpu.spin(&gpu.legacy(), Duration::ZERO);
        gpu.readback(&gpu.legacy());
        fact(gpu);
    });
}
