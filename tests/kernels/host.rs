//! What the host did meanwhile: its waits, and whether it kept the GPU busy.

use cudarc::driver::result;
use tracing::info_span;
use tracing_cuda::Stream;
use tracing_cuda::profile::{GroupBy, Measure, Verdict};

use crate::rig::*;

#[test]
fn a_call_that_blocks_is_reported_with_its_span_and_its_wait() {
    Rig::run(|rig| {
        // SAFETY: the memory is never read, and is freed once.
        let memory = unsafe { result::malloc_sync(64) }.unwrap();
        let profile = rig.record(|| {
            rig.spin(200_000);
            info_span!("sync").in_scope(|| rig.stream.synchronize().unwrap());
            rig.spin(200_000);
            info_span!("copy").in_scope(|| rig.gpu.readback(&rig.stream));
            rig.spin(200_000);
            // SAFETY: as above.
            info_span!("free").in_scope(|| unsafe { result::free_sync(memory) }.unwrap());
            info_span!("launch").in_scope(|| rig.spin(1));
        });
        let text = saved(&profile).1.to_string();
        for (span, call) in
            [("sync", "cuStreamSynchronize"), ("copy", "cuMemcpyDtoHAsync"), ("free", "cuMemFree")]
        {
            let (_, rest) = text.split_once(&format!("The host waited in {span}: ")).expect(&text);
            let (millis, rest) = rest.split_once("ms in 1 call of ").expect(&text);
            let entry = profile.entries().iter().find(|entry| entry.name() == span).unwrap();
            let (waited, in_span) = (millis.parse::<f64>().unwrap(), entry.host_time().as_secs_f64() * 1e3);
            assert!(rest.starts_with(call) && waited > in_span / 2.0 && waited < in_span + 0.01, "{text}");
        }
        assert!(!text.contains("waited in launch"));
    });
}

#[test]
fn busy_time_is_the_union_of_kernels_on_two_streams() {
    Rig::run(|rig| {
        let other = rig.gpu.stream();
        let profile = rig.record(|| {
            let _span = info_span!("a").entered();
            let gate = rig.sim.gate(&rig.stream);
            other.join(&rig.stream).unwrap();
            info_span!("b").in_scope(|| rig.spin(300));
            info_span!("c").in_scope(|| [100, 400].map(|micros| rig.gpu.spin(&other, us(micros))));
            gate.open();
        });
        let report = profile.report(GroupBy::Name);
        let times =
            |name| report.row(name).map(|row| (row.times(Measure::Kernel).unwrap().total(), row.busy_time()));
        assert_eq!(
            [times("a"), times("b")],
            [Some((us(800), Some(us(500)))), Some((us(300), Some(us(300))))]
        );
        assert_says(&profile, "at least one was running for 500.000us");
    });
}

#[test]
fn kernel_records_give_a_verdict_where_events_cannot() {
    Rig::run(|rig| {
        for is_bound in [true, false] {
            let _bound = is_bound.then(|| Stream::from(&rig.stream).bind());
            let profile = rig.record(|| {
                info_span!("slow_host").in_scope(|| {
                    rig.spin(10);
                    std::thread::sleep(us(5_000));
                });
                info_span!("slow_gpu").in_scope(|| {
                    rig.spin(300_000);
                    rig.gpu.readback(&rig.stream);
                });
            });
            let verdicts: Vec<_> = profile.verdicts().map(|(_, verdict)| verdict).collect();
            assert_eq!(verdicts, [Verdict::HostBound, Verdict::GpuBound], "{profile}");
        }
    });
}

#[test]
fn a_snapshot_does_not_take_kernels_that_cupti_still_holds_for_idle_time() {
    Rig::run(|rig| {
        let (recording, other) = (rig.handle.record_kernels(simulated()), rig.gpu.stream());
        let _gate = rig.sim.gate(&other);
        let run = |micros| {
            rig.spin(micros);
            rig.stream.synchronize().unwrap();
            assert!(rig.handle.flush(PATIENCE));
        };
        info_span!("step").in_scope(|| {
            run(1);
            // Every buffer now has an unfinished kernel.
            (0..50).for_each(|_| rig.gpu.spin(&other, us(1)));
            run(100_000);
        });
        assert!(rig.handle.flush(PATIENCE));
        let snapshot = recording.snapshot();
        assert_eq!(own_time(&snapshot, "step"), us(1));
        assert!(snapshot.verdicts().all(|(_, verdict)| verdict != Verdict::HostBound), "{snapshot}");
    });
}
