//! What real profilers write, beyond the format.

use serde_json::{Value, json};
use tracing_cuda::Profile;
use tracing_cuda::profile::{GroupBy, Measure};

use crate::read;

/// A row's self time in microseconds.
fn own(profile: &Profile, name: &str, measure: Measure) -> u128 {
    let report = profile.report(GroupBy::Name);
    let row = report.row(name).unwrap_or_else(|| panic!("no {name} in\n{profile}"));
    row.times(measure).map_or(0, |times| times.self_total().as_micros())
}

fn all(text: &str) -> Vec<Profile> {
    Profile::read_all(text.as_bytes(), "t.json").unwrap()
}

/// An operator, its launch call and its kernel. `ids` are the operator's, and the call's external and own.
fn launch(name: &str, pids: [Value; 2], at: u64, time: u64, ids: [u64; 3]) -> [Value; 3] {
    let ([host, gpu], args) = (pids, json!({ "External id": ids[1], "correlation": ids[2] }));
    let slice = |category, name: &str, pid: &Value, ts, dur, args: &Value| json!({ "ph": "X", "cat": category, "name": name, "pid": pid, "tid": 1, "ts": ts, "dur": dur, "args": args });
    [
        slice("cpu_op", name, &host, at, 20, &json!({ "External id": ids[0] })),
        slice("cuda_runtime", "cudaLaunchKernel", &host, at + 5, 5, &args),
        slice("kernel", &format!("{name}_kernel"), &gpu, at + 500, time, &args),
    ]
}

fn text(launches: &[[Value; 3]]) -> String {
    json!({ "traceEvents": launches.concat() }).to_string()
}

#[test]
fn a_kernel_belongs_to_the_operator_around_its_launch_when_external_ids_are_correlations() {
    let pids = || [json!(9), json!(0)];
    let mut launches = [
        launch("mm", pids(), 0, 900, [1, 2, 2]),
        launch("relu", pids(), 100, 40, [2, 1, 1]),
        launch("old", pids(), 200, 7, [3, 3, 3]),
    ];
    // The call is missing, and the id would name an operator by chance.
    launches[2][1]["args"] = json!({});
    let profile = read(text(&launches)).unwrap();
    assert_eq!(["mm", "relu", "old"].map(|name| own(&profile, name, Measure::Kernel)), [900, 40, 0]);
}

#[test]
fn ranks_in_one_file_keep_their_own_kernels() {
    let both = |pids: [[Value; 2]; 2]| {
        let [first, second] = pids;
        [launch("mm", first, 0, 500, [1, 1, 9]), launch("embedding", second, 100, 30, [1, 1, 9])]
    };
    let labelled =
        |pid: fn(u32, u32) -> String| text(&both([0, 1].map(|rank| [83, 0].map(|id| pid(rank, id).into()))));
    let document =
        |(rank, events)| json!({ "distributedInfo": { "rank": rank }, "traceEvents": events }).to_string();
    let same_pids = both([0, 1].map(|_| [json!(83), json!(0)]));
    for file in [
        labelled(|rank, id| format!("[TP0{rank}] {id}")),
        labelled(|rank, id| format!("{id}_rank{rank}")),
        (0..).zip(same_pids).map(document).collect(),
    ] {
        let [first, second] = &all(&file)[..] else { panic!("{file}") };
        assert_eq!((own(first, "mm", Measure::Kernel), own(second, "embedding", Measure::Kernel)), (500, 30));
        assert_eq!((first.process().rank(), second.process().rank()), (Some(0), Some(1)));
    }

    let unlabelled = all(&text(&both([[json!(83), json!(0)], [json!(84), json!(1)]])));
    assert!(!unlabelled[0].has(Measure::Kernel) && unlabelled[0].caveats()[0].contains("same launch ids"));
    assert_eq!(unlabelled.iter().filter(|profile| profile.has(Measure::Kernel)).count(), 2);
}

#[test]
fn documents_one_after_another_are_one_trace() {
    let kernel = |name| json!([{ "ph": "X", "cat": "kernel", "name": name, "ts": 0, "dur": 5, "tid": name }]);
    let file = format!(
        "{}\n\n{:#}{}",
        json!({ "traceEvents": kernel("a") }),
        json!({ "traceEvents": kernel("b") }),
        kernel("c")
    );
    let [profile] = &all(&file)[..] else { panic!() };
    assert_eq!(["a", "b", "c"].map(|name| own(profile, name, Measure::Kernel)), [5; 3]);
}

#[test]
fn a_gpus_tracks_are_known_by_their_names_and_its_work_counts_once() {
    let profile = read(
        r#"[{"ph":"X","pid":7,"tid":5,"ts":0,"dur":60,"name":"jit(f)","args":{"correlation_id":"4"}},
        {"ph":"X","pid":1.0,"tid":14.0,"ts":50,"dur":700,"name":"gemm_fusion","args":{"correlation_id":"4"}},
        {"ph":"B","pid":1,"tid":15,"ts":800,"name":"MemcpyD2H"}, {"ph":"E","pid":1,"tid":15,"ts":810},
        {"ph":"X","pid":1,"tid":99,"ts":40,"dur":800,"name":"jit_f(1)"},
        {"ph":"X","pid":8,"tid":1,"ts":0,"dur":33,"name":"Swap"},
        {"ph":"M","pid":8,"name":"process_name","args":{"name":"GPU Process"}},
        {"ph":"M","pid":1,"name":"process_name","args":{"name":"/device:GPU:3"}},
        {"ph":"M","pid":1,"tid":14,"name":"thread_name","args":{"name":"Stream #14(Compute)"}},
        {"ph":"M","pid":1,"tid":15,"name":"thread_name","args":{"name":"Stream #15(MemcpyD2H)"}},
        {"ph":"M","pid":1,"tid":99,"name":"thread_name","args":{"name":"XLA Modules"}}]"#,
    )
    .unwrap();
    assert_eq!((own(&profile, "jit(f)", Measure::Kernel), own(&profile, "Swap", Measure::Host)), (700, 33));
    assert_eq!(profile.summary().busy_time().unwrap().as_micros(), 710);
    assert!(profile.summary().to_string().contains("GPU 3"));
}

#[test]
fn a_process_named_for_a_device_is_a_gpu_only_if_it_has_streams() {
    let busy = |process: &str, track: &str| {
        let profile = read(format!(
            r#"[{{"ph":"X","pid":1,"tid":7,"ts":50,"dur":700,"name":"gemm"}},
            {{"ph":"M","pid":1,"name":"process_name","args":{{"name":"{process}"}}}},
            {{"ph":"M","pid":1,"tid":7,"name":"thread_name","args":{{"name":"{track}"}}}}]"#
        ));
        profile.unwrap().summary().busy_time().map(|time| time.as_micros())
    };
    for process in ["cuda:1", "Device 0", "CUDA HW (A100)", "NVIDIA H100"] {
        assert_eq!([busy(process, "Stream 7"), busy(process, "CUDA stream 7")], [Some(700); 2], "{process}");
        assert_eq!(busy(process, "main"), None, "{process}");
    }
    assert_eq!(busy("server", "stream reader"), None);
}

#[test]
fn names_and_arguments_that_are_not_escaped_cost_no_event() {
    let names = [
        r#"say "hi""#,
        r#"5" disk"#,
        r#""a", "b""#,
        r#"{"name": "x", "n": {"m": "y"}, "o": 1}"#,
        r"C:\dir\",
        "\"",
    ];
    let arguments = [
        r#""x": ,"#,
        r#""x": [1, , 2], "y": default_pg,"#,
        r#""x": "a "b" c", "y": ["d"e", "f"],"#,
        r#""x": my group, "y": -nan(ind),"#,
    ];
    for (name, argument) in names.into_iter().zip(arguments.into_iter().cycle()) {
        for (space, category) in [("", "cpu_op"), ("\n  ", "other")] {
            let profile = read(format!(
                r#"[{{"ph":"X","cat":"{category}","name":"{name}",{space}"ts":0,"dur":9,
                "args":{{{argument} "External id":4, "z": }}{space}}},
                {{"ph":"X","cat":"kernel","ts":9,"dur":3,"args":{{{argument} "External id":4}},"name":"k "1""}}]"#
            ))
            .unwrap_or_else(|error| panic!("{name} {argument}: {error}"));
            assert_eq!((profile.entries()[0].name(), own(&profile, r#"k "1""#, Measure::Kernel)), (name, 3));
            assert_eq!(own(&profile, name, Measure::Kernel), if category == "cpu_op" { 3 } else { 0 });
        }
    }
    let unclosed = r#"[{"name":"a,"x":1},{"ph":"X","name":"b","ts":1,"dur":2}]"#;
    assert!(read(unclosed).unwrap_err().to_string().contains("line 1, column 14"));
}

#[test]
fn slices_that_never_ended_and_memory_events_are_left_out() {
    let slice = |rest| format!(r#"{{"ph":"X","name":"open","ts":0{rest}}},"#);
    let open = ["", r#","dur":-1"#, r#","dur":null"#, r#","dur":18446744073709551.615"#].map(slice).concat();
    let profile = read(format!(
        r#"[{open} {{"ph":"X","cat":"cpu_op","name":"mm","ts":1,"dur":50}},
        {{"ph":"X","cat":"cpu_instant_event","name":"[OutOfMemory]","ts":2,"dur":9}},
        {{"ph":"B","name":"[memory]","ts":3}}, {{"ph":"E","ts":9}}]"#
    ))
    .unwrap();
    assert_eq!((profile.entries().len(), own(&profile, "mm", Measure::Host)), (1, 50));
    assert!(
        matches!(&profile.caveats()[..], [note] if note.contains("never ended") && note.ends_with(": 4."))
    );
}

#[test]
fn an_end_belongs_to_the_innermost_open_slice_of_its_name() {
    let events =
        [("B", "a", 0), ("B", "b", 10), ("B", "a", 20), ("B", "c", 30), ("E", "a", 45), ("E", "a", 70)];
    let more = [("E", "a", 80), ("E", "b", 110), ("E", "end of c", 230)];
    let event = |&(ph, name, ts): &(&str, &str, u64)| json!({ "ph": ph, "name": name, "ts": ts });
    let profile = read(Value::from_iter(events.iter().chain(&more).map(event)).to_string()).unwrap();
    let times: Vec<_> =
        profile.entries().iter().map(|entry| (entry.name(), entry.host_time().as_micros())).collect();
    assert_eq!(times, [("a", 70), ("b", 100), ("a", 25), ("c", 200)]);
    assert_eq!(profile.caveats(), ["End events without a beginning are left out: 1."]);
}
