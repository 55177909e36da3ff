//! What profiles gain from kernels.

use std::time::Duration;

use cudarc::driver::{DevicePtr, sys};
use serde_json::Value;
use sim::{Subprocess, Workload};
use tracing::info_span;
use tracing_cuda::Stream;
use tracing_cuda::profile::{GroupBy, Measure};

use crate::rig::*;

#[test]
fn idle_share_tells_a_waiting_gpu_from_a_busy_one() {
    Rig::run(|rig| {
        let _bound = Stream::from(&rig.stream).bind();
        let profile = rig.record(|| {
            info_span!("waiting").in_scope(|| {
                rig.spin(10);
                std::thread::sleep(us(20_000));
            });
            let _gate = rig.sim.gate(&rig.stream);
            // A boundary that shared the last event would take in the gate.
            std::thread::sleep(us(100));
            info_span!("busy").in_scope(|| info_span!("busy").in_scope(|| rig.spin(5_000)));
        });
        let report = profile.report(GroupBy::Name);
        let idle = |name| report.row(name).unwrap().idle_share().unwrap();
        assert!(idle("waiting") > 0.99 && idle("busy") < 0.01, "{report}");
        assert_says(&profile, "Self kernel  Kernel total        Idle %");
        // The kernels' rows repeat the spans' time, and are not added to it.
        let gpu: Duration = profile.entries().iter().filter_map(|entry| entry.self_gpu_time()).sum();
        let total = profile.to_string().split_once("Self CUDA time total: ").unwrap().1.to_owned();
        let millis: f64 = total.split_once("ms").unwrap().0.parse().unwrap();
        assert!((millis - gpu.as_secs_f64() * 1e3).abs() < 0.01, "{profile}");
    });
}

#[test]
fn kernels_on_another_stream_than_the_bound_one_are_pointed_out() {
    Rig::run(|rig| {
        let (per_thread, legacy) = (rig.gpu.per_thread(), rig.gpu.legacy());
        let streams = [
            (
                Stream::from(&rig.stream),
                &rig.stream,
                &per_thread,
                "the per-thread stream: bind Stream::per_thread().",
            ),
            (Stream::per_thread(), &per_thread, &legacy, "the legacy stream: bind Stream::legacy()."),
            (
                Stream::legacy(),
                &legacy,
                &rig.stream,
                "which the program created: bind it with Stream::from(&stream).",
            ),
        ];
        for (bound, right, wrong, advice) in streams {
            let _bound = bound.bind();
            let profile = rig.record(|| {
                info_span!("right").in_scope(|| rig.gpu.spin(right, us(100)));
                info_span!("wrong").in_scope(|| [wrong, wrong, right].map(|to| rig.gpu.spin(to, us(100))));
            });
            assert_says(
                &profile,
                "another stream than the bound one, so GPU time can miss them: wrong (2 of 3).",
            );
            assert_says(&profile, advice);
            assert_says(cupti_status(&rig.handle), advice.trim_end_matches('.'));
            assert_eq!(own_time(&profile, "wrong"), us(300));
            let report = profile.report(GroupBy::Name);
            let has_idle_share = |name| report.row(name).unwrap().idle_share().is_some();
            assert_eq!((has_idle_share("right"), has_idle_share("wrong")), (true, false));
        }
        assert_says(cupti_status(&rig.handle), "6 of them on another stream than the bound one");
    });
}

#[test]
fn a_child_on_another_stream_does_not_put_its_parents_kernels_in_doubt() {
    Rig::run(|rig| {
        let (_bound, other) = (Stream::from(&rig.stream).bind(), rig.gpu.stream());
        let profile = rig.record(|| {
            let _parent = info_span!("parent").entered();
            let inner = Stream::from(&other).bind();
            info_span!("child").in_scope(|| rig.gpu.spin(&other, us(1)));
            drop(inner);
            rig.spin(1);
        });
        assert_eq!(profile.caveats(), [""; 0]);
    });
}

#[test]
fn the_default_stream_counts_as_bound() {
    Subprocess::new().run(|| {
        Rig::new(tracing_cuda::builder().default_stream(Stream::per_thread())).check(|rig| {
            assert_says(rig.record(|| info_span!("a").in_scope(|| rig.spin(1))), "can miss them: a (1 of 1)");
        });
    });
}

#[test]
fn copies_and_fills_have_their_bytes_and_bandwidth() {
    Rig::run(|rig| {
        let (context, stream) = (rig.gpu.context().cu_ctx(), &rig.stream);
        let profile = rig.record(|| {
            let _span = info_span!("upload").entered();
            let (from, to) =
                (stream.clone_htod(&[0u8; 1 << 20]).unwrap(), stream.alloc_zeros::<u8>(4096).unwrap());
            let (from, to) = (from.device_ptr(stream).0, to.device_ptr(stream).0);
            // SAFETY: both allocations have this many bytes.
            unsafe { sys::cuMemcpyPeerAsync(to, context, from, context, 512, stream.cu_stream()) }
                .result()
                .unwrap();
        });
        let report = profile.report(GroupBy::Path);
        let names = ["Memcpy HtoD (Pageable -> Device)", "Memset (Device)", "Memcpy PtoP (Device -> Device)"];
        for (name, bytes) in names.into_iter().zip([1_048_576.0, 4096.0, 512.0]) {
            let row = report.row(&format!("upload/{name}")).unwrap();
            let seconds = row.times(Measure::Kernel).unwrap().total().as_secs_f64();
            assert_eq!(row.bytes(), Some(bytes));
            assert!((row.bytes_per_second().unwrap() * seconds - bytes).abs() < 0.01);
        }
        assert_says(&report, "Bytes/s");
    });
}

#[test]
fn memory_columns_appear_only_on_request() {
    Rig::run(|rig| {
        let work = || {
            let early = rig.stream.alloc_zeros::<u8>(512).unwrap();
            let _outer = info_span!("outer").entered();
            let kept = info_span!("inner").in_scope(|| rig.stream.alloc_zeros::<u8>(3072).unwrap());
            std::mem::forget(kept);
            drop(early);
        };
        let profile = rig.record_with(simulated().memory(true), work);
        let report = profile.report(GroupBy::Name);
        let memory = |name| report.row(name).map(|row| (row.memory(), row.self_memory())).unwrap();
        assert_eq!([memory("outer"), memory("inner")], [(Some(2560), Some(-512)), (Some(3072), Some(3072))]);
        assert_says(&profile, "CUDA Mem  Self CUDA Mem");
        assert_says(&profile, "2.50 Kb        -512 b");
        assert_says(&profile, "outside these spans: 512 b.");
        eventually(|| !rig.sim.cupti().follows_memory);

        let profile = rig.record(work);
        assert_eq!(profile.report(GroupBy::Name).row("outer").unwrap().memory(), None);
        assert!(!profile.to_string().contains("CUDA Mem"));
    });
}

#[test]
fn the_timeline_has_each_kernel_under_its_span_with_an_arrow() {
    Rig::run(|rig| {
        let _bound = Stream::from(&rig.stream).bind();
        let profile = rig.record(|| {
            let _gate = rig.sim.gate(&rig.stream);
            info_span!("a").in_scope(|| rig.spin(50_000));
            info_span!("b").in_scope(|| rig.spin(50_000));
        });
        let (events, _) = saved(&profile);
        let of = |category| events.iter().filter(move |event| event["cat"] == category);
        let track = |event: &Value| {
            let name =
                events.iter().find(|other| other["name"] == "thread_name" && other["tid"] == event["tid"]);
            name.unwrap()["args"]["name"].as_str().unwrap().to_owned()
        };
        assert_eq!(of("kernel").count(), 2);
        for ((kernel, gpu), host) in of("kernel").zip(of("gpu")).zip(of("host")) {
            assert_eq!(track(kernel), track(gpu).replace(" spans", " kernels"));
            assert!((kernel["ts"].as_f64().unwrap() - gpu["ts"].as_f64().unwrap()).abs() < 20_000.0);
            let is_at =
                |arrow: &Value, slice: &Value| arrow["tid"] == slice["tid"] && arrow["ts"] == slice["ts"];
            let head = of("flow").find(|arrow| is_at(arrow, kernel)).unwrap();
            let tail =
                of("flow").find(|tail| tail["id"] == head["id"] && tail["tid"] == host["tid"]).unwrap();
            let [launched, start, length] =
                [&tail["ts"], &host["ts"], &host["dur"]].map(|it| it.as_f64().unwrap());
            assert!((start..=start + length).contains(&launched));
        }
    });
}

#[test]
fn a_saved_profile_loses_nothing_and_kernels_are_the_flame_graphs_leaves() {
    Rig::run(|rig| {
        let (workload, _bound) = (Workload::llama(), Stream::from(&rig.stream).bind());
        let mut on_gpu = workload.on(&rig.stream);
        let profile = rig.record_with(simulated().memory(true), || replay(&workload, &mut on_gpu, 1));
        assert!(saved(&profile).1 == profile);

        let mut folded = Vec::new();
        profile.write_folded_stacks(&mut folded, Measure::Kernel).unwrap();
        let folded = String::from_utf8(folded).unwrap();
        let weights = folded.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
        assert_eq!(Duration::from_nanos(weights.sum()), workload.kernel_time());
        assert_says(folded, "step;block;attn;attn-rot;rope_bf16 80862\n");
    });
}
