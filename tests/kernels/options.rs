//! Kernels with a schedule, from code and from the environment.

use sim::{Sim, Subprocess};
use tracing::info_span;
use tracing_cuda::{Profile, RecordOptions, Schedule};
use tracing_subscriber::prelude::*;

use crate::rig::*;

#[test]
fn a_schedule_with_kernels_has_its_steps_and_lets_go_of_cupti_when_it_is_over() {
    Rig::run(|rig| {
        let options = RecordOptions::new().schedule(Schedule::new(1, 1, 2)).kernels(simulated());
        let recording = rig.handle.record_with(options.clone()).unwrap();
        assert_says(rig.handle.record_with(options).unwrap_err(), "another scheduled recording");
        for micros in [1, 2, 4, 8, 16] {
            info_span!("step").in_scope(|| rig.spin(micros));
        }
        wait_until_off(rig);
        assert!(!rig.sim.cupti().is_in_driver);
        let profile = recording.finish();
        assert_eq!(own_time(&profile, "step"), us(12));
        assert_says(&profile, "2 of 2 (100.00%)");
    });
}

#[test]
fn the_environment_asks_for_the_same() {
    Subprocess::new().env("CUPTI_LIBRARY_PATH", sim::library_path().unwrap()).run(|| {
        let (sim, folder) = (Sim::start(), tempfile::tempdir().unwrap());
        let (gpu, path) = (sim.gpu(0), folder.path().join("profile.json"));
        let variables = [
            ("TRACING_CUDA_PROFILE", path.to_str().unwrap()),
            ("TRACING_CUDA_SCHEDULE", "1, 0, 1, 2"),
            ("TRACING_CUDA_KERNELS", "Profile"),
        ];
        let (layer, guard) = tracing_cuda::builder().build_from_vars(variables).unwrap();
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer)).unwrap();
        for micros in [1, 2, 4, 8, 16, 32] {
            info_span!("step").in_scope(|| gpu.spin(&gpu.legacy(), us(micros)));
        }
        guard.finish(PATIENCE).unwrap();
        assert_eq!(own_time(&Profile::load(path).unwrap(), "step"), us(10));
    });
}

#[test]
fn a_value_that_makes_no_sense_is_refused_by_name() {
    let schedules =
        ["5", "1,2", "1,1,0", "1,1,-1", "1,,1,1", "1,1,1,1,1"].map(|it| ("TRACING_CUDA_SCHEDULE", it));
    for (name, value) in schedules.into_iter().chain([("TRACING_CUDA_KERNELS", "yes")]) {
        let error = tracing_cuda::builder().build_from_vars([(name, value)]).unwrap_err();
        assert_says(error, &format!("{name}={value:?} is not allowed: use "));
    }
}
