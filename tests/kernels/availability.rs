//! Finding libcupti, and stepping aside.

use std::path::{Path, PathBuf};

use sim::{CuptiStaging, Driver, Subprocess};
use tracing::info_span;
use tracing_cuda::Stream;
use tracing_cuda::cupti::Options;
use tracing_cuda::profile::Measure;

use crate::rig::*;

const VARIABLES: [&str; 7] = [
    "CUPTI_LIBRARY_PATH",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_ROOT",
    "CONDA_PREFIX",
    "VIRTUAL_ENV",
    "PYTHONPATH",
];

/// Checks that the footer and the status give the reason, and that events go on.
#[track_caller]
fn assert_steps_aside(rig: &Rig, options: Options, reason: &str) {
    let _bound = Stream::from(&rig.stream).bind();
    let profile = rig.record_with(options, || info_span!("a").in_scope(|| rig.spin(1)));
    assert!(profile.has(Measure::Gpu) && !profile.has(Measure::Kernel));
    assert_says(&profile, "No kernels were recorded, as CUPTI is not available: ");
    assert_says(&profile, reason);
    assert_says(cupti_status(&rig.handle), reason);
    assert!(!rig.sim.cupti().is_subscribed);
}

#[test]
fn it_steps_aside_with_the_reason_and_tries_again_the_next_time() {
    Rig::run(|rig| {
        let healthy = CuptiStaging::default();
        let stagings = [
            (
                CuptiStaging { version: 17, ..healthy },
                "its API version is 17, and only those of CUDA 12 and 13",
            ),
            (CuptiStaging { version: 140_000, ..healthy }, "its API version is 140000"),
            (
                CuptiStaging { is_taken: true, ..healthy },
                "another profiler in this process, such as PyTorch's",
            ),
            (
                CuptiStaging { enable_error: 35, ..healthy },
                "cuptiActivityEnable failed with CUPTI_ERROR_INSUFFICIENT_PRIVILEGES (35)",
            ),
        ];
        for (staging, reason) in stagings {
            rig.sim.stage_cupti(staging);
            assert_steps_aside(rig, simulated(), reason);
        }
        rig.sim.stage_cupti(healthy);
        assert_steps_aside(rig, Options::new().library("/no/libcupti.so"), "cannot use /no/libcupti.so: ");
        assert_steps_aside(rig, Options::new().library("libm.so.6"), "it lacks cuptiGetVersion");
        assert!(rig.record(|| rig.spin(1)).has(Measure::Kernel));
    });
}

#[test]
fn under_nsight_cupti_is_not_even_asked() {
    let tools = [
        ("NSYS_PROFILING_SESSION_ID", "Nsight Systems"),
        ("NV_NSIGHT_INJECTION_PORT_BASE", "Nsight Compute"),
        ("CUDA_INJECTION64_PATH", "an injected tool"),
    ];
    for (variable, tool) in tools {
        Subprocess::new().env(variable, "1").run(|| {
            let rig = Rig::new(tracing_cuda::builder().kernels(simulated()));
            assert_steps_aside(&rig, simulated(), &format!("it is left to {tool}"));
            assert_eq!(rig.sim.cupti().subscriptions, 0);
        });
    }
}

#[test]
fn without_a_driver_host_times_go_on() {
    Subprocess::new().driver(Driver::Missing).run(|| {
        let handle = install(tracing_cuda::builder().kernels(Options::new()));
        let recording = handle.record();
        info_span!("a").in_scope(|| ());
        assert_eq!(recording.finish().entries().len(), 1);
        assert_says(cupti_status(&handle), "not available: no CUDA driver");
    });
}

fn put(root: &Path, file: &str) -> PathBuf {
    let path = root.join(file);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    path
}

#[test]
fn the_library_is_found_in_a_toolkit_in_a_wheel_and_at_a_given_path() {
    let places = [
        ("CUPTI_LIBRARY_PATH", "libcupti.so.12"),
        ("LD_LIBRARY_PATH", "libcupti.so.13"),
        ("CUDA_HOME", "extras/CUPTI/lib64/libcupti.so.12"),
        ("CUDA_PATH", "lib64/libcupti.so.13"),
        ("CONDA_PREFIX", "lib/libcupti.so.12"),
        ("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/cuda_cupti/lib/libcupti.so.12"),
        ("PYTHONPATH", "nvidia/cu13/lib/libcupti.so.13"),
    ];
    for (variable, file) in places {
        let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::os::unix::fs::symlink(sim::library_path().unwrap(), put(root.path(), file)).unwrap();
        // The loader stops at these, and so misses any libcupti that the machine has.
        for name in ["decoys/libcupti.so.13", "decoys/libcupti.so.12", "decoys/libcupti.so"] {
            std::fs::write(put(root.path(), name), "").unwrap();
        }
        let process = Subprocess::new().env("LD_LIBRARY_PATH", root.path().join("decoys"));
        let process = VARIABLES.into_iter().fold(process, |process, other| process.env(other, ""));
        process.env(variable, root.path()).run(|| {
            Rig::new(tracing_cuda::builder()).check(|rig| {
                let profile = rig.record_with(Options::new(), || {
                    assert_says(cupti_status(&rig.handle), &format!("{file}, API version 130001)"));
                    rig.spin(1);
                });
                assert!(profile.has(Measure::Kernel));
            });
        });
    }
}

#[test]
fn a_library_that_was_refused_does_not_hide_the_one_that_works() {
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let useless = maps.split_whitespace().find(|word| word.contains("/libgcc_s")).unwrap();
    std::fs::copy(useless, root.path().join("libcupti.so.13")).unwrap();
    std::os::unix::fs::symlink(sim::library_path().unwrap(), root.path().join("libcupti.so.12")).unwrap();
    let process = VARIABLES.into_iter().fold(Subprocess::new(), |process, other| process.env(other, ""));
    process.env("LD_LIBRARY_PATH", root.path()).run(|| {
        Rig::new(tracing_cuda::builder()).check(|rig| {
            for _ in 0..2 {
                assert!(rig.record_with(Options::new(), || rig.spin(1)).has(Measure::Kernel));
                wait_until_off(rig);
            }
        });
    });
}

/// `.ci/cupti` runs this with each of NVIDIA's wheels on `PYTHONPATH`.
#[test]
#[ignore = "it needs one of NVIDIA's wheels"]
fn nvidias_library_is_found_and_steps_aside_without_a_driver() {
    Subprocess::new().driver(Driver::Missing).run(|| {
        let handle = install(tracing_cuda::builder());
        for _ in 0..2 {
            let profile = handle.record_kernels(Options::new().memory(true)).finish();
            assert_says(&profile, "no CUDA driver");
            assert_says(&profile, &format!("cannot use {}/nvidia/", std::env::var("PYTHONPATH").unwrap()));
        }
    });
}

/// `.ci/cupti` runs this too. NVIDIA's CUPTI 13.2 overflows its stack in any call if it cannot start.
#[test]
#[ignore = "it needs one of NVIDIA's wheels"]
fn nvidias_library_steps_aside_with_a_driver_that_is_too_old() {
    Rig::run(|rig| {
        rig.sim.stage_cupti(CuptiStaging { driver_version: 11_080, ..Default::default() });
        let major = std::env::var("CUPTI_MAJOR_VERSION").unwrap();
        assert_steps_aside(rig, Options::new(), &format!("it needs a driver for CUDA {major} or later"));
    });
}
