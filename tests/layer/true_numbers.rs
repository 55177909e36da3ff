//! A time is the right one, or there is none.

use std::sync::Barrier;
use std::time::{Duration, SystemTime};

use sim::{Gate, Sim, Workload};
use tracing::info_span;
use tracing_cuda::profile::Verdict;
use tracing_cuda::{Stream, Untimed};

use crate::nesting::assert_slices_nest;
use crate::rig::*;

#[test]
fn kernels_on_a_busy_stream_read_within_6_us_and_1_percent() {
    sim::on_each_gpu(|gpu| {
        let (layer, stream) = (Installed::new(tracing_cuda::builder()), gpu.stream());
        let _bound = Stream::from(&stream).bind();
        let times = [us(100), ms(1), ms(50)];
        let profile = layer.record(|| {
            gpu.spin(&stream, ms(500));
            times.iter().for_each(|&time| info_span!("kernel").in_scope(|| gpu.spin(&stream, time)));
        });
        assert_eq!(profile.entries().len(), 3);
        for (entry, time) in profile.entries().iter().zip(times) {
            assert!(entry.gpu_time().unwrap().abs_diff(time) <= us(6) + time / 100, "{entry:?}");
        }
    });
}

#[test]
fn a_kernel_is_charged_to_the_span_that_launched_it_and_not_the_one_that_waited() {
    let rig = Rig::new();
    let profile = rig.record(|| {
        let gate = rig.sim.gate(&rig.stream);
        info_span!("model").in_scope(|| rig.spin(ms(500)));
        let _readback = info_span!("readback").entered();
        gate.open();
        rig.gpu.readback(&rig.stream);
    });
    let (model, readback) = (only(&profile, "model"), only(&profile, "readback"));
    assert_time(model.gpu_time(), ms(500));
    assert!(model.host_time() < ms(250) && model.lag().unwrap() >= ms(499), "{model:?}");
    assert!(readback.host_time() >= ms(499) && readback.gpu_time().unwrap() < ms(250), "{readback:?}");
}

#[test]
fn an_idle_gap_is_stream_time_and_is_not_presented_as_work() {
    let rig = Rig::new();
    let profile = rig.record(|| {
        let _span = info_span!("sleepy").entered();
        rig.spin(us(10));
        std::thread::sleep(ms(20));
        rig.spin(us(10));
    });
    assert!(only(&profile, "sleepy").gpu_time().unwrap() >= ms(20));
    assert!(profile.to_string().contains("includes idle gaps"));
    assert_eq!(profile.verdicts().map(|(_, verdict)| verdict).collect::<Vec<_>>(), [Verdict::CannotTell]);
}

#[test]
fn an_entry_is_pending_while_its_kernel_runs_and_then_appears_once() {
    let rig = Rig::new();
    let recording = rig.handle.record();
    rig.gated(|| {
        info_span!("long").in_scope(|| rig.spin(ms(2)));
        let early = recording.snapshot();
        assert_eq!(only(&early, "long").untimed(), Some(Untimed::Pending));
        assert!(early.to_string().contains("Still pending: 1 entry"), "{early}");
        assert_eq!(rig.handle.status().pending(), 1);
        assert!(!rig.handle.flush(ms(20)));
    });
    assert_time(only(&recording.finish(), "long").gpu_time(), ms(2));
    assert_eq!(rig.flushed().samples.len(), 1);
    assert_eq!(rig.sim.my_calls().synchronising(), 0);
}

#[test]
fn every_kind_of_stream_gives_true_times() {
    let rig = Rig::new();
    let gpu = &rig.gpu;
    let own = gpu.stream();
    // SAFETY: `own` outlives the binding.
    let raw = unsafe { Stream::from_raw(own.cu_stream().cast()) };
    let kinds = [
        (Stream::legacy(), gpu.legacy()),
        (Stream::per_thread(), gpu.per_thread()),
        (gpu.legacy().into(), gpu.legacy()),
        (gpu.per_thread().into(), gpu.per_thread()),
        (raw, own.clone()),
    ];
    for (bound, stream) in kinds {
        let profile = rig.record(|| {
            let (_bound, _gate) = (bound.bind(), Gate::close(&stream));
            info_span!("work").in_scope(|| gpu.spin(&stream, ms(3)));
        });
        assert_time(only(&profile, "work").gpu_time(), ms(3));
    }
}

#[test]
fn two_threads_on_their_own_streams_have_two_tracks_and_stay_concurrent() {
    let rig = Rig::new();
    let (gpu, both) = (&rig.gpu, Barrier::new(2));
    let profile = rig.record(|| {
        rig.on_threads(2, |_| {
            let (_bound, _gate) = (Stream::per_thread().bind(), Gate::close(&gpu.per_thread()));
            info_span!("work").in_scope(|| gpu.spin(&gpu.per_thread(), ms(400)));
            both.wait();
        });
    });
    let [first, second] = named(&profile, "work")[..] else { panic!("{profile}") };
    [first, second].iter().for_each(|entry| assert_time(entry.gpu_time(), ms(400)));
    assert_ne!(first.stream_id(), second.stream_id());
    let [a, b] = [first, second].map(|entry| entry.gpu_start().unwrap());
    assert!(a.max(b) < a.min(b) + ms(399), "one waited for the other");
}

#[test]
fn an_unbound_thread_has_no_gpu_time_and_is_told_what_to_do() {
    let sim = Sim::start();
    let (gpu, layer) = (sim.gpu(0), Installed::new(tracing_cuda::builder()));
    let profile = layer.record(|| info_span!("work").in_scope(|| gpu.spin(&gpu.legacy(), ms(1))));
    let entry = only(&profile, "work");
    assert_eq!((entry.gpu_time(), entry.untimed()), (None, Some(Untimed::Unbound)));
    assert!(entry.host_time() > Duration::ZERO);
    for text in [profile.to_string(), layer.handle.status().to_string()] {
        assert!(text.contains("No stream is bound") && text.contains(".bind()"), "{text}");
    }
    assert_eq!((sim.calls().of("cuEventRecord"), layer.flushed().calls), (0, 0));
}

#[test]
fn the_default_stream_serves_only_threads_that_have_a_context() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let layer = Installed::new(tracing_cuda::builder().default_stream(Stream::per_thread()));
    let profile = layer.record(|| {
        layer.on_threads(1, |_| info_span!("host").in_scope(|| ()));
        let _gate = sim.gate(&gpu.per_thread());
        info_span!("work").in_scope(|| gpu.spin(&gpu.per_thread(), ms(1)));
    });
    assert_eq!(only(&profile, "host").untimed(), Some(Untimed::Unbound));
    assert_time(only(&profile, "work").gpu_time(), ms(1));
}

#[test]
fn a_short_span_after_a_day_keeps_its_length_and_its_place() {
    let rig = Rig::new();
    let short = || rig.record_gated(|| info_span!("short").in_scope(|| rig.spin(us(20))));
    short();
    rig.sim.skip(Duration::from_secs(24 * 3600));
    // The host's clock did not skip, so let the layer tie the two together again.
    std::thread::sleep(ms(1100));
    let profile = short();
    let entry = only(&profile, "short");
    assert_time(entry.gpu_time(), us(20));
    assert!((entry.host_start()..SystemTime::now()).contains(&entry.gpu_start().unwrap()), "{entry:?}");
}

#[test]
fn self_time_leaves_out_children_on_the_same_stream_only() {
    let rig = Rig::new();
    let other = rig.gpu.stream();
    let profile = rig.record_gated(|| {
        let _a = info_span!("a").entered();
        info_span!("b").in_scope(|| rig.spin(ms(3)));
        rig.spin(ms(2));
        info_span!("c").in_scope(|| rig.spin(ms(5)));
        let (_bound, _gate) = (Stream::from(&other).bind(), rig.sim.gate(&other));
        info_span!("elsewhere").in_scope(|| rig.gpu.spin(&other, ms(7)));
    });
    for (name, total, own) in [("a", 10, 2), ("b", 3, 3), ("c", 5, 5), ("elsewhere", 7, 7)] {
        assert_time(only(&profile, name).gpu_time(), ms(total));
        assert_time(only(&profile, name).self_gpu_time(), ms(own));
    }
    assert_eq!(profile.to_string(), profile.to_string());
}

#[test]
fn recursion_doubles_nothing() {
    let rig = Rig::new();
    let profile = rig.record_gated(|| {
        let span = info_span!("recursive");
        let entered: Vec<_> = (0..4).map(|_| (span.enter(), rig.spin(ms(1)))).collect();
        drop(entered);
    });
    assert_eq!(profile.entries().len(), 4);
    for (entry, total) in profile.entries().iter().zip([4, 3, 2, 1]) {
        assert_time(entry.gpu_time(), ms(total));
        assert_time(entry.self_gpu_time(), ms(1));
    }
}

#[test]
fn a_wait_for_another_stream_goes_to_the_span_that_made_it() {
    let rig = Rig::new();
    let other = rig.gpu.stream();
    let profile = rig.record(|| {
        let gate = rig.sim.gate(&other);
        rig.gpu.spin(&other, ms(20));
        let event = Stream::from(&other).record_event().unwrap();
        let (stream, waiting, next) = (Stream::current(), info_span!("waiting"), info_span!("next"));
        waiting.in_scope(|| stream.wait_event(&event).unwrap());
        next.in_scope(|| rig.spin(ms(1)));
        gate.open();
    });
    assert!(only(&profile, "waiting").gpu_time().unwrap() >= ms(20));
    assert_time(only(&profile, "next").gpu_time(), ms(1));
}

#[test]
fn a_replayed_model_gives_each_span_its_kernel_time_on_a_busy_stream() {
    let rig = Rig::new();
    let workload = Workload::bert();
    let spans: Vec<_> = workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect();
    let mut replay = workload.on(&rig.stream);
    let profile = rig.record(|| {
        rig.spin(ms(1000));
        replay.step(|site| spans[site].enter());
    });
    // The step also holds the readback, and so a gap.
    for totals in workload.totals().iter().filter(|totals| totals.name != "step") {
        let entries = named(&profile, totals.name);
        assert_eq!(entries.len() as u64, totals.entries);
        let own: Duration = entries.iter().map(|entry| entry.self_gpu_time().unwrap()).sum();
        assert!(own.abs_diff(totals.self_kernel_time) <= own / 1000 + us(1), "{own:?} for {totals:?}");
    }
}

#[test]
fn tiny_spans_on_drifting_clocks_nest_and_never_start_before_their_entry() {
    for drift in [-50.0, 50.0] {
        let rig = Rig::new();
        rig.sim.set_drift(drift);
        let streams = [rig.stream.clone(), rig.gpu.stream()];
        let profile = rig.record(|| {
            for round in 0..2500 {
                let stream = &streams[round % 2];
                let (_bound, _outer) = (Stream::from(stream).bind(), info_span!("outer").entered());
                info_span!("empty").in_scope(|| ());
                info_span!("middle")
                    .in_scope(|| info_span!("inner").in_scope(|| rig.gpu.spin(stream, us(1))));
            }
        });
        assert_eq!(profile.entries().len(), 10_000);
        for entry in profile.entries() {
            assert!(entry.gpu_time().is_some(), "{entry:?}");
            assert!(entry.gpu_start().is_none_or(|start| start >= entry.host_start()), "{entry:?}");
        }
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("trace.json");
        profile.export_chrome_trace(&file).unwrap();
        let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let events = trace["traceEvents"].as_array().unwrap();
        assert_eq!(events.iter().filter(|event| event["ph"] == "X").count(), 20_000);
        assert_slices_nest(events);
    }
}

/// Twenty steps of ten small spans, each with a kernel on `stream`.
fn small_steps(rig: &Rig, stream: &cudarc::driver::CudaStream, kernel: Duration) -> tracing_cuda::Profile {
    rig.sim.set_measured_costs(true);
    rig.record(|| {
        for _ in 0..20 {
            let _step = info_span!("step").entered();
            for _ in 0..10 {
                info_span!("op").in_scope(|| rig.gpu.spin(stream, kernel));
                let start = std::time::Instant::now();
                while start.elapsed() < us(40) {}
            }
        }
    })
}

#[test]
fn a_bind_to_the_wrong_stream_gets_no_verdict_and_says_to_check_the_bind() {
    let rig = Rig::new();
    let profile = small_steps(&rig, &rig.gpu.stream(), us(500));
    assert!(profile.verdicts().all(|(_, verdict)| verdict == Verdict::CannotTell), "{profile}");
    assert!(rig.flushed().samples.iter().all(|sample| sample.verdict() != Some(Verdict::HostBound)));
    for text in [profile.to_string(), rig.handle.status().to_string()] {
        assert!(text.contains("Nothing seems to run on the bound stream: check the bind"), "{text}");
    }
}

#[test]
fn small_kernels_on_the_bound_stream_are_host_bound_and_large_ones_gpu_bound() {
    for (kernel, expected) in [(us(10), Verdict::HostBound), (us(2000), Verdict::GpuBound)] {
        let rig = Rig::new();
        let profile = small_steps(&rig, &rig.stream, kernel);
        let live = rig.flushed().samples.iter().filter_map(|sample| sample.verdict()).collect();
        for mut verdicts in [profile.verdicts().map(|(_, verdict)| verdict).collect::<Vec<_>>(), live] {
            // A step in which the host lost its core shows nothing.
            verdicts.retain(|verdict| *verdict != Verdict::CannotTell);
            verdicts.dedup();
            assert_eq!(verdicts, [expected], "{profile}");
        }
        assert_eq!(rig.handle.status().problems(), [""; 0]);
    }
}

#[test]
#[cfg_attr(
    debug_assertions,
    ignore = "on a slow host, a debug build records each event after the small kernels have ended"
)]
fn minilm_and_llama_are_host_bound_and_bert_is_gpu_bound() {
    use Verdict::{CannotTell, GpuBound, HostBound};
    for (workload, right) in Workload::all().into_iter().zip([HostBound, HostBound, GpuBound]) {
        let rig = Rig::new();
        rig.sim.set_measured_costs(true);
        let mut replay = workload.on(&rig.stream);
        let spans: Vec<_> = workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect();
        // A step in which a busy machine took the core away says little, so only the others count.
        let mut told = Vec::new();
        eventually(|| {
            let recording = rig.handle.record();
            (0..10).for_each(|_| replay.step(|site| spans[site].enter()));
            let profile = recording.finish();
            told.extend(
                profile.verdicts().map(|(_, verdict)| verdict).filter(|&verdict| verdict != CannotTell),
            );
            told.len() >= 10
        });
        assert!(told.iter().all(|&verdict| verdict == right), "{}: {told:?}", workload.name());
    }
}

#[test]
fn events_that_read_negative_give_no_time_and_a_reason() {
    let rig = Rig::new();
    let _reversed = rig.sim.reverse_times();
    let profile = rig.record(|| info_span!("work").in_scope(|| rig.spin(ms(1))));
    assert_eq!(only(&profile, "work").untimed(), Some(Untimed::NegativeTime));
    assert!(rig.flushed().samples.is_empty() && profile.to_string().contains("negative time"), "{profile}");
}

#[test]
fn time_spent_blocked_in_a_record_is_not_taken_for_the_cost_of_events() {
    let rig = Rig::new();
    rig.sim.set_queue_depth(4);
    rig.record(|| (0..200).for_each(|_| info_span!("work").in_scope(|| rig.spin(ms(2)))));
    let status = rig.handle.status();
    assert!(rig.sim.counters().full_queue_blocks > 100);
    assert!(status.overhead() < us(50) * status.events() as u32, "{status}");
}

#[test]
fn a_mig_instance_has_the_id_that_nvidia_smi_lists() {
    sim::Subprocess::new().run(|| {
        let rig = Rig::new();
        rig.sim.set_mig();
        let profile = rig.record(|| info_span!("work").in_scope(|| ()));
        assert_eq!(only(&profile, "work").device_id(), Some("MIG-ae1f3f25-fedc-ba98-7654-3210ffffffff"));
    });
}
