//! The `TRACING_CUDA_*` variables.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc;

use proptest::prelude::*;
use sim::{Sim, Subprocess};
use tracing::{info_span, trace_span};
use tracing_cuda::setup::Guard;
use tracing_cuda::{Batch, CudaLayer, ErrorKind, Profile, Stream, builder};

use crate::{MS, PATIENCE, eventually, under};

/// The session keeps the process from finding another driver first.
fn with(_: &Sim, name: &str, value: &str) -> (CudaLayer, Guard) {
    builder().build_from_vars([(format!("TRACING_CUDA_{name}"), value)]).unwrap()
}

fn first_gpu_time_in_ms(profile: &Profile) -> f64 {
    (profile.entries()[0].gpu_time().unwrap().as_secs_f64() * 1e5).round() / 100.0
}

#[test]
fn the_usual_spellings_switch_the_layer() {
    let sim = Sim::start();
    for value in ["1", "true", " TRUE ", "On", "yes", "Y", "enabled", "", "  "] {
        assert!(with(&sim, "ENABLED", value).1.status().is_enabled(), "{value:?}");
    }
    for value in ["0", "False", "\toff\n", "NO", "n", "Disabled"] {
        assert!(!with(&sim, "ENABLED", value).1.status().is_enabled(), "{value:?}");
    }
}

#[test]
fn a_variable_that_is_set_overrides_the_builder() {
    let _sim = Sim::start();
    let is_on = |set: &[(&str, &str)]| {
        builder().enabled(false).build_from_vars(set.iter().copied()).unwrap().1.status().is_enabled()
    };
    assert!(!is_on(&[("TRACING_CUDA_ENABLED", ""), ("ENABLED", "1")]));
    assert!(is_on(&[("tracing_cuda_enabled", "1")]));
    assert!(is_on(&[("TRACING_CUDA_ENABLED", "1"), ("tracing_cuda_enabled", "0")]));
}

#[test]
fn a_budget_is_a_percentage_or_a_share() {
    let sim = Sim::start();
    for (value, mode) in [(" 2.5 % ", "budget of 2.5%"), ("0.025", "budget of 2.5%"), ("100%", "every entry")]
    {
        let status = with(&sim, "BUDGET", value).1.status().to_string();
        assert!(status.contains(mode), "{value:?}: {status}");
    }
}

#[test]
fn the_default_stream_times_threads_that_bound_none() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    for (value, stream) in
        [("Per-Thread", gpu.per_thread()), ("per_thread", gpu.per_thread()), (" LEGACY", gpu.legacy())]
    {
        let (layer, guard) = with(&sim, "STREAM", value);
        let recording = guard.record();
        let gate = sim.gate(&stream);
        under(layer, || info_span!("step").in_scope(|| gpu.spin(&stream, 3 * MS)));
        gate.open();
        assert_eq!(first_gpu_time_in_ms(&recording.finish()), 3.0, "{value:?}");
    }

    let with_default = builder().default_stream(Stream::legacy());
    let (layer, guard) = with_default.build_from_vars([("TRACING_CUDA_STREAM", "none")]).unwrap();
    under(layer, || info_span!("step").in_scope(|| ()));
    assert_eq!((guard.status().entered(), guard.status().events()), (1, 0));
}

#[test]
fn the_filter_picks_spans_by_target_and_level() {
    let sim = Sim::start();
    let cases: [(_, &[_]); 4] = [
        (" INFO , model = Trace ,", &["request", "attention"]),
        ("info", &["request"]),
        ("model", &["attention"]),
        ("trace,model::layers=off", &["request", "poll"]),
    ];
    for (value, seen) in cases {
        let (layer, guard) = with(&sim, "FILTER", value);
        let recording = guard.record();
        under(layer, || {
            info_span!("request").in_scope(|| ());
            trace_span!("poll").in_scope(|| ());
            trace_span!(target: "model::layers", "attention").in_scope(|| ());
        });
        let profile = recording.finish();
        assert_eq!(Vec::from_iter(profile.entries().iter().map(|entry| entry.name())), seen, "{value:?}");
    }
}

#[test]
fn listed_fields_split_the_counts() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    let (sender, counts) = mpsc::channel();
    let counting = builder().sink(move |batch: &Batch| {
        for calls in batch.calls() {
            sender.send(vec![calls.field("phase").unwrap().to_string(); calls.count() as usize]).unwrap();
        }
    });
    let (layer, guard) = counting.build_from_vars([("TRACING_CUDA_ATTRIBUTES", "model , phase,")]).unwrap();
    let _bound = Stream::from(&stream).bind();
    under(layer, || ["a", "b", "b"].map(|phase| info_span!("step", phase).in_scope(|| ())));
    guard.finish(PATIENCE).unwrap();
    let mut phases: Vec<_> = counts.try_iter().flatten().collect();
    phases.sort();
    assert_eq!(phases, ["a", "b", "b"]);
}

#[test]
fn a_bad_value_is_named_with_its_variable_and_what_is_allowed() {
    let cases: [(_, &[_], _); 6] = [
        ("ENABLED", &["maybe", "2"], "true, on, yes or 1"),
        ("BUDGET", &["0", "5", "101%", "-1%", "NaN", "1%%"], "1% or 0.01"),
        ("STREAM", &["default", "0x1"], "per-thread, legacy or none"),
        ("FILTER", &["a=loud", "a=", "=info", "[span]=info", "a b", ","], "info,candle"),
        ("ATTRIBUTES", &["model phase", "a=b"], "model,phase"),
        ("PROFILE", &["/no/such/folder/p.json", "tests", "new/"], "a folder that exists"),
    ];
    for (name, values, allowed) in cases {
        for value in values {
            let name = format!("TRACING_CUDA_{name}");
            let error = builder().build_from_vars([(&name, value)]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            let text = error.to_string();
            assert!(text.starts_with(&format!("{name}={value:?}")) && text.contains(allowed), "{text}");
        }
    }
    let error =
        builder().build_from_vars([("TRACING_CUDA_FILTER", OsStr::from_bytes(b"a\xff"))]).unwrap_err();
    assert!(error.to_string().starts_with("TRACING_CUDA_FILTER=\"a\u{fffd}\""), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(5), ..Default::default() })]

    #[test]
    fn any_value_is_taken_or_refused_on_one_line(
        name in "TRACING_CUDA_(ENABLED|BUDGET|STREAM|FILTER|ATTRIBUTES)",
        value in "(?s)([a-z0-9 ,=%.]|.){0,12}",
    ) {
        if let Err(error) = builder().build_from_vars([(&name, value)]) {
            prop_assert!(error.to_string().starts_with(&name) && !error.to_string().contains('\n'));
        }
    }
}

#[test]
fn the_environment_is_read_only_on_request() {
    let child = Subprocess::new().env("TRACING_CUDA_ENABLED", "off").env("TRACING_CUDA_BUDGTE", "1%");
    let Some(outcome) = child.output(|| {
        assert!(builder().build().1.status().is_enabled());
        assert!(!builder().build_from_env().unwrap().1.status().is_enabled());
    }) else {
        return;
    };
    assert!(outcome.status.success(), "{outcome:?}");
    assert_eq!(outcome.stderr.matches("\"TRACING_CUDA_BUDGTE\" is ignored").count(), 1, "{outcome:?}");
}

#[test]
fn the_profile_is_written_when_the_guard_is_dropped() {
    let sim = Sim::start();
    let (gpu, folder) = (sim.gpu(0), tempfile::tempdir().unwrap());
    let stream = gpu.stream();
    let (layer, guard) = with(&sim, "PROFILE", &format!("{}/%%p-%p.json", folder.path().display()));
    let _bound = Stream::from(&stream).bind();
    let gate = sim.gate(&stream);
    under(layer, || info_span!("step").in_scope(|| gpu.spin(&stream, 20 * MS)));
    gate.open();
    drop(guard);
    let profile = Profile::load(folder.path().join(format!("%p-{}.json", std::process::id()))).unwrap();
    assert_eq!(first_gpu_time_in_ms(&profile), 20.0);
}

#[test]
fn a_hung_gpu_holds_the_guard_only_until_its_deadline() {
    let sim = Sim::start();
    let (stream, folder) = (sim.gpu(0).stream(), tempfile::tempdir().unwrap());
    let file = folder.path().join("hung.json");
    let (layer, guard) = with(&sim, "PROFILE", file.to_str().unwrap());
    let (_bound, _gate) = (Stream::from(&stream).bind(), sim.gate(&stream));
    under(layer, || info_span!("step").in_scope(|| ()));
    let error = guard.finish(50 * MS).unwrap_err();
    assert!(error.kind() == ErrorKind::TimedOut && error.to_string().contains("1 pending"), "{error}");
    assert_eq!(Profile::load(file).unwrap().entries()[0].untimed(), Some(tracing_cuda::Untimed::Pending));
}

#[test]
fn a_profile_that_cannot_be_written_is_an_error() {
    let (sim, folder) = (Sim::start(), tempfile::tempdir().unwrap());
    let (_layer, guard) = with(&sim, "PROFILE", folder.path().join("p.json").to_str().unwrap());
    folder.close().unwrap();
    let error = guard.finish(PATIENCE).unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("p.json"), "{error}");
}

#[test]
fn a_job_that_is_killed_leaves_a_profile_of_its_run() {
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("killed.json.gz");
        let child = Subprocess::new().env("TRACING_CUDA_PROFILE", &file).env("SIGNAL", signal.to_string());
        let outcome = child.output(|| {
            let sim = Sim::start();
            let (layer, _guard) = builder().build_from_env().unwrap();
            let file = std::env::var_os("TRACING_CUDA_PROFILE").unwrap();
            let timed =
                |profile: Profile| profile.entries().iter().filter(|it| it.gpu_time().is_some()).count();
            under(layer, || {
                for round in 1..=2 {
                    crate::decode(&sim, 10);
                    eventually(|| Profile::load(&file).is_ok_and(|profile| timed(profile) == 10 * round));
                }
                // SAFETY: the call only ends this process, which runs this test alone.
                unsafe { libc::raise(std::env::var("SIGNAL").unwrap().parse().unwrap()) };
            });
        });
        let Some(outcome) = outcome else { continue };
        assert_eq!(outcome.status.signal(), Some(signal), "{outcome:?}");
        let profile = Profile::load(file).unwrap();
        assert_eq!((profile.entries().len(), first_gpu_time_in_ms(&profile)), (20, 2.0));
        assert!(profile.to_string().contains("still running"), "{profile}");
    }
}

#[test]
fn a_schedule_is_saved_as_soon_as_it_has_its_steps() {
    let (sim, folder) = (Sim::start(), tempfile::tempdir().unwrap());
    let file = folder.path().join("steps.json");
    let variables = [("TRACING_CUDA_PROFILE", file.to_str().unwrap()), ("TRACING_CUDA_SCHEDULE", "2,1,3")];
    let (layer, guard) = builder().build_from_vars(variables).unwrap();
    under(layer, || crate::decode(&sim, 8));
    eventually(|| Profile::load(&file).is_ok_and(|profile| !profile.to_string().contains("still running")));
    let profile = Profile::load(&file).unwrap();
    assert_eq!((profile.entries().len(), first_gpu_time_in_ms(&profile)), (3, 2.0));

    drop(
        guard
            .record_with(tracing_cuda::RecordOptions::new().schedule(tracing_cuda::Schedule::new(0, 0, 1)))
            .unwrap(),
    );
    guard.finish(PATIENCE).unwrap();
    assert_eq!(Profile::load(&file).unwrap().entries().len(), 3);
}

#[test]
fn a_pipe_gets_one_whole_profile() {
    let (sim, folder) = (Sim::start(), tempfile::tempdir().unwrap());
    let pipe = folder.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let (layer, guard) = with(&sim, "PROFILE", pipe.to_str().unwrap());
    let reader = std::thread::spawn(move || std::fs::read_to_string(pipe).unwrap());
    under(layer, || {
        info_span!("early").in_scope(|| ());
        std::thread::sleep(700 * MS);
        assert!(!reader.is_finished());
        info_span!("late").in_scope(|| ());
    });
    guard.finish(PATIENCE).unwrap();
    let text = reader.join().unwrap();
    assert!(text.contains("early") && text.contains("late"), "{text}");
}
