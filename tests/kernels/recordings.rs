//! The recorded steps of real models.

use sim::{CuptiStaging, Workload};
use tracing_cuda::profile::{GroupBy, Measure};
use tracing_cuda::{Profile, Stream};

use crate::rig::*;

#[track_caller]
fn assert_totals(profile: &Profile, workload: &Workload, steps: u32) {
    let (by_name, by_path) = (profile.report(GroupBy::Name), profile.report(GroupBy::Path));
    for span in workload.totals() {
        let row = by_name.row(span.name).unwrap();
        let times = row.times(Measure::Kernel).unwrap();
        let launched_here = |path: &str| path.rsplit('/').nth(1) == Some(span.name);
        let kernels = by_path.rows().filter(|row| row.is_kernel() && launched_here(row.path()));
        assert_eq!(
            (row.calls(), kernels.map(|row| row.calls()).sum(), times.self_total(), times.total()),
            (
                span.entries * u64::from(steps),
                span.launches * u64::from(steps),
                span.self_kernel_time * steps,
                span.kernel_time * steps
            ),
            "{} of {}",
            span.name,
            workload.name()
        );
    }
    assert_says(profile, "(100.00%) tied to a span");
}

#[test]
fn each_span_gets_exactly_its_recorded_kernel_time() {
    Rig::run(|rig| {
        let _bound = Stream::per_thread().bind();
        for workload in Workload::all() {
            let mut on_gpu = workload.on(&rig.gpu.per_thread());
            let profile = rig.record(|| replay(&workload, &mut on_gpu, 3));
            assert_totals(&profile, &workload, 3);
            assert_eq!(profile.caveats(), [""; 0]);
        }
    });
}

#[test]
fn the_order_and_size_of_buffers_change_nothing_and_no_binding_is_needed() {
    Rig::run(|rig| {
        let workload = Workload::minilm();
        let mut on_gpu = workload.on(&rig.stream);
        for (seed, records_per_buffer) in (0..).zip([1, 2, 3, 7, 30, 200, 100_000].repeat(3)) {
            rig.sim.stage_cupti(CuptiStaging { seed, records_per_buffer, ..Default::default() });
            let profile =
                rig.record_with(simulated().memory(seed % 2 == 0), || replay(&workload, &mut on_gpu, 2));
            assert_totals(&profile, &workload, 2);
        }
        assert!(rig.sim.cupti().buffers_returned > 1000);
    });
}

/// The recording's own rows, summed by the name of the innermost span.
fn recorded_self_memory(span: &str) -> i64 {
    let (mut open, mut net) = (Vec::new(), 0);
    for line in include_str!("../data/recordings/llama.tsv").lines().skip(1) {
        let [_, op, name, _, bytes] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let bytes = if open.last() == Some(&span) { bytes.parse().unwrap() } else { 0 };
        match op {
            "enter" => open.push(name),
            "exit" => _ = open.pop(),
            "alloc" => net += bytes,
            "free" => net -= bytes,
            _ => {}
        }
    }
    net
}

#[test]
fn each_span_gets_exactly_its_recorded_memory() {
    Rig::run(|rig| {
        let workload = Workload::llama();
        let mut on_gpu = workload.on(&rig.stream);
        let profile = rig.record_with(simulated().memory(true), || replay(&workload, &mut on_gpu, 2));
        let report = profile.report(GroupBy::Name);
        for span in workload.totals() {
            let expected = 2 * recorded_self_memory(span.name);
            assert_eq!(report.row(span.name).unwrap().self_memory(), Some(expected), "{}", span.name);
        }
        assert!(recorded_self_memory("linear") > 0);
        assert_eq!(report.row("step").unwrap().memory(), Some(0));
    });
}

#[test]
fn kernels_are_demangled_and_transfers_named_as_in_pytorch() {
    Rig::run(|rig| {
        let workload = Workload::llama();
        let mut on_gpu = workload.on(&rig.stream);
        let profile = rig.record(|| replay(&workload, &mut on_gpu, 1));
        let report = profile.report(GroupBy::Name);
        let calls =
            |start: &str| report.rows().find(|row| row.name().starts_with(start)).map(|row| row.calls());
        assert_eq!(calls("void gemvNSP_kernel<float, float, float, float, 1, 32, 4, 1024, false"), Some(30));
        assert_eq!(calls("rmsnorm_bf16"), Some(61));
        assert_eq!(calls("Memcpy DtoH (Device -> Pageable)"), Some(1));
        assert_eq!(calls("Memcpy DtoD (Device -> Device)"), Some(60));
        assert_eq!(calls("_Z"), None);
    });
}
