//! What the report says of spans and devices.

use std::sync::Barrier;

use cudarc::driver::sys::{self, CUresult};
use tracing::info_span;
use tracing_cuda::HolderKind::*;
use tracing_cuda::{Stream, Untimed};

use crate::pool::*;
use crate::rig::*;

#[test]
fn weights_a_growing_cache_and_a_temporary_are_each_plain_to_see() {
    let rig = Rig::new();
    rig.pass_start_up();
    let _weights = info_span!("load").in_scope(|| allocate(&rig.stream, 500));
    let mut cache = Vec::new();
    for _ in 0..50 {
        let _step = info_span!("decode").entered();
        info_span!("attn").in_scope(|| cache.push(allocate(&rig.stream, 2)));
        info_span!("mlp").in_scope(|| drop(allocate(&rig.stream, 300)));
    }
    let report = rig.handle.memory();
    assert_eq!(span(&report, "load").self_kept_bytes, 500 * MIB);
    assert_eq!(span(&report, "decode/attn").self_kept_bytes, 100 * MIB, "{report}");
    let (decode, mlp) = (span(&report, "decode"), span(&report, "decode/mlp"));
    assert_eq!((decode.kept_bytes, decode.self_kept_bytes, decode.unsplit_bytes), (100 * MIB, 0, 0));
    assert_eq!((mlp.kept_bytes, mlp.temporary_bytes as i64), (0, 300 * MIB));
    assert_eq!(holders(&report), [(Span, "load", 500), (Span, "decode", 100)]);
    let device = &report.devices[0];
    assert_eq!(device.pool_peak_bytes as i64, 900 * MIB);
    assert!(
        device.holders[0].growth_bytes_per_second == 0.0 && device.holders[1].growth_bytes_per_second > 0.0
    );
    assert!(report.to_string().contains("100.0 MiB  decode/attn, growing by"), "{report}");
    assert_eq!(rig.sim.calls().of("cuMemPoolSetAttribute"), 0);
    println!("{report}");
}

#[test]
fn the_peak_of_each_span_is_exact_in_a_step_that_is_read_in_full() {
    let rig = Rig::new();
    rig.pass_start_up();
    info_span!("step").in_scope(|| {
        let _input = allocate(&rig.stream, 10);
        info_span!("large").in_scope(|| drop(allocate(&rig.stream, 200)));
        info_span!("small").in_scope(|| drop(info_span!("linear").in_scope(|| allocate(&rig.stream, 30))));
    });
    let report = rig.handle.memory();
    let peaks = ["step", "step/large", "step/small"].map(|path| span(&report, path).peak_bytes as i64 / MIB);
    assert_eq!(peaks, [210, 210, 40]);
    assert_eq!(report.devices[0].peak_path.as_deref(), Some("step/large"));
}

#[test]
fn a_cache_that_is_freed_between_requests_is_no_longer_held() {
    let rig = Rig::new();
    let _weights = info_span!("load").in_scope(|| allocate(&rig.stream, 100));
    let request =
        || (0..5).map(|_| info_span!("decode").in_scope(|| allocate(&rig.stream, 4))).collect::<Vec<_>>();
    (0..5).for_each(|_| drop(request()));
    let _running = request();
    let report = rig.handle.memory();
    assert_eq!(holders(&report), [(Span, "load", 100), (Span, "decode", 20)]);
    assert_eq!(span(&report, "decode").self_kept_bytes, 120 * MIB);
}

#[test]
fn unusual_growth_in_a_step_that_was_read_only_at_its_ends_is_not_guessed_at() {
    let rig = Rig::new();
    let mut kept = Vec::new();
    for step in 0..4 {
        let _step = info_span!("step").entered();
        info_span!("usual").in_scope(|| kept.push(allocate(&rig.stream, 1)));
        info_span!("rare").in_scope(|| kept.extend((step == 2).then(|| allocate(&rig.stream, 400))));
    }
    let report = rig.handle.memory();
    let step = span(&report, "step");
    assert_eq!(step.kept_bytes, 404 * MIB);
    assert!(span(&report, "step/usual").kept_bytes <= 4 * MIB, "{report}");
    // On a loaded machine, the third step may have been due for a full reading.
    assert!(step.unsplit_bytes + span(&report, "step/rare").kept_bytes >= 400 * MIB, "{report}");
}

#[test]
fn growth_outside_spans_or_while_two_threads_have_steps_open_belongs_to_no_span() {
    let rig = Rig::new();
    let _early = allocate(&rig.stream, 7);
    let (barrier, kept, gpu) = (Barrier::new(2), std::sync::Mutex::new(Vec::new()), &rig.gpu);
    rig.on_threads(2, |_| {
        let stream = gpu.stream();
        let (_bound, _step) = (Stream::from(&stream).bind(), info_span!("step").entered());
        barrier.wait();
        kept.lock().unwrap().push(allocate(&stream, 16));
        barrier.wait();
    });
    let report = rig.handle.memory();
    assert_eq!(holders(&report), [(SeveralThreads, "", 32), (OutsideSpans, "", 7)]);
    assert_eq!(span(&report, "step").kept_bytes, 0);
}

#[test]
fn steps_too_short_to_read_one_by_one_keep_their_growth_and_few_are_read() {
    let rig = Rig::new();
    rig.sim.set_cost("cuMemPoolGetAttribute", us(200));
    let mut cache = Vec::new();
    for _ in 0..3000 {
        let _step = info_span!("decode").entered();
        info_span!("attn").in_scope(|| cache.push(allocate(&rig.stream, 1)));
    }
    let report = rig.handle.memory();
    assert_eq!(span(&report, "decode/attn").self_kept_bytes, 3000 * MIB, "{report}");
    assert!(rig.sim.my_calls().of("cuMemPoolGetAttribute") < 1500);
}

#[test]
fn the_device_is_divided_as_the_driver_has_it_and_plain_allocations_are_outside_the_pool() {
    let rig = Rig::new();
    // SAFETY: the pointer is valid for writing, and the session's end frees the memory.
    info_span!("load").in_scope(|| unsafe { sys::cuMemAlloc_v2(&mut 0, 64 << 20) }.result().unwrap());
    let text = rig.handle.memory().to_string();
    assert!(text.contains("burn") && text.contains("shows only as \"outside the pool\""), "{text}");

    let _pooled = allocate(&rig.stream, 40);
    let (report, truth) = (rig.handle.memory(), rig.sim.memory(0));
    let totals = report.devices[0].totals.unwrap();
    assert_eq!(
        [
            report.devices[0].pool_used_bytes,
            totals.pool_reserved_bytes,
            totals.outside_pool_bytes,
            totals.free_bytes
        ],
        [truth.pool_used, truth.pool_reserved, truth.outside_pools, truth.free]
    );
}

#[test]
fn a_capture_inside_a_step_is_neither_read_nor_ruined() {
    let rig = Rig::new();
    let _step = info_span!("step").entered();
    let before = rig.sim.my_calls().of("cuMemPoolGetAttribute");
    let graph = rig.gpu.capture(&rig.stream, sim::CaptureMode::Global, || {
        info_span!("layer").in_scope(|| rig.spin(us(5)));
        assert_eq!(rig.handle.memory().devices.len(), 1);
    });
    assert_eq!((graph.unwrap().nodes(), rig.sim.my_calls().of("cuMemPoolGetAttribute")), (1, before));
}

#[test]
fn a_call_that_fails_turns_memory_off_with_a_reason_and_leaves_the_times() {
    let rig = Rig::new();
    let _failing = rig.sim.fail("cuMemPoolGetAttribute", CUresult::CUDA_ERROR_NOT_SUPPORTED);
    (0..10).for_each(|_| info_span!("step").in_scope(|| rig.spin(us(5))));
    let seen = rig.flushed();
    assert_eq!((seen.samples.len(), seen.incidents.len(), rig.untimed(Untimed::DriverError)), (10, 0, 0));
    assert!(rig.sim.my_calls().of("cuMemPoolGetAttribute") <= 1);
    for text in [rig.handle.memory().to_string(), rig.handle.status().to_string()] {
        assert!(text.contains("not followed, because cuMemPoolGetAttribute failed"), "{text}");
    }
}

#[test]
fn what_is_held_always_adds_up_to_what_is_in_use() {
    let rig = Rig::new();
    let spans = [info_span!("a"), info_span!("b"), info_span!("c")];
    let (mut random, mut kept, mut open) = (fastrand::Rng::with_seed(21), Vec::new(), Vec::new());
    for turn in 0..3000 {
        match random.u8(..5) {
            0 if open.len() < 4 => open.push(spans[random.usize(..3)].enter()),
            1 | 2 if !open.is_empty() => drop(open.remove(random.usize(..open.len()))),
            3 => kept.push(allocate(&rig.stream, random.i64(1..9))),
            4 if !kept.is_empty() => drop(kept.swap_remove(random.usize(..kept.len()))),
            _ => {}
        }
        if turn % 100 == 99 {
            let device = &rig.handle.memory().devices[0];
            assert_eq!(device.holders.iter().map(|holder| holder.bytes).sum::<u64>(), device.pool_used_bytes);
        }
    }
    assert_eq!(rig.handle.memory().devices[0].pool_used_bytes, rig.sim.memory(0).pool_used);
}

#[test]
fn the_metrics_have_the_device_and_its_spans() {
    let rig = Rig::with(tracing_cuda::builder().prometheus());
    let _weights = info_span!("load").in_scope(|| allocate(&rig.stream, 64));
    drop(rig.flushed());
    let page = rig.handle.prometheus_text();
    let value = |name: &str, label: &str| {
        let line = page.lines().find(|line| line.starts_with(name) && line.contains(label));
        line.and_then(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).map(|bytes| bytes as u64)
    };
    let truth = rig.sim.memory(0);
    assert_eq!(value("hw_gpu_memory_limit_bytes", "GPU-"), Some(truth.total), "{page}");
    assert_eq!(value("hw_gpu_memory_usage_bytes", "GPU-"), Some(truth.total - truth.free));
    assert_eq!(value("gpu_memory_bytes", "pool_used"), Some(64 << 20));
    for name in ["held", "kept", "peak"] {
        assert_eq!(value(&format!("gpu_span_memory_{name}_bytes"), "load"), Some(64 << 20), "{page}");
    }
}

#[cfg(all(feature = "serve", feature = "cli"))]
#[test]
fn the_command_prints_a_running_programs_report_as_text_or_json() {
    let rig = Rig::with(tracing_cuda::builder().listen("127.0.0.1:0"));
    let _weights = info_span!("load").in_scope(|| allocate(&rig.stream, 64));
    let address = rig.handle.listen_address().unwrap().to_string();
    let run = |arguments: &[&str]| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tracing-cuda"));
        let output = command.arg("memory").args(arguments).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert!(run(&[&address]).contains("64.0 MiB  load"));
    let json: serde_json::Value = serde_json::from_str(&run(&[&address, "--format", "json"])).unwrap();
    assert_eq!((&json["version"], &json["spans"][0]["path"]), (&1.into(), &"load".into()));
    assert_eq!(json["spans"][0]["self_kept_bytes"], 64 * MIB);
    assert!(run(&[&format!("{address}/memory?top=3")]).contains("\"top=3\" is not allowed"));
}

#[test]
fn steps_in_a_loop_span_are_still_split_after_many_changes_between_steps() {
    let rig = Rig::with(tracing_cuda::builder().steps(["decode"]));
    let (_loop, mut cache) = (info_span!("serve").entered(), Vec::new());
    let mut grow = || {
        let _step = info_span!("decode").entered();
        info_span!("attn").in_scope(|| cache.push(allocate(&rig.stream, 5)));
    };
    // A recording has every step read, so the frees between the steps add up quickly.
    rig.record(|| {
        (0..17_000).for_each(|_| drop(info_span!("decode").in_scope(|| allocate(&rig.stream, 1))));
        grow();
    });
    (0..19).for_each(|_| grow());
    let report = rig.handle.memory();
    assert_eq!(span(&report, "serve/decode/attn").self_kept_bytes, 100 * MIB, "{report}");
}
