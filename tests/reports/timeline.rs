use std::collections::HashMap;
use std::fs;

use proptest::prelude::*;
use serde_json::{Value, json};
use tracing_cuda::{ErrorKind, Profile, Untimed};

use crate::made_up::{Span, profile, profile_with, span};
use crate::nesting::{assert_slices_nest, tracks};

fn events(profile: &Profile) -> Vec<Value> {
    let mut text = Vec::new();
    profile.write_chrome_trace(&mut text).unwrap();
    serde_json::from_slice::<Value>(&text).unwrap()["traceEvents"].as_array().unwrap().clone()
}

fn reloaded(profile: &Profile) -> Profile {
    let mut text = Vec::new();
    profile.write_chrome_trace(&mut text).unwrap();
    Profile::read_all(&text[..], "saved").unwrap().remove(0)
}

#[test]
fn a_timeline_has_named_tracks_and_an_arrow_to_each_gpu_slice() {
    let events = events(&profile(&[
        span("step", 0, 100).gpu(5, 300, 295).field("batch", 8),
        span("copy", 10, 20).inside(1).gpu(15, 40, 25).on_stream(1),
        span("log", 30, 40).on_thread(1),
    ]));
    let all = |phase: &'static str| events.iter().filter(move |event| event["ph"] == phase);
    let names: Vec<_> = all("M").filter_map(|event| event["args"]["name"].as_str()).collect();
    let streams = ["GPU0 s7 spans (H100)", "GPU0 s8 spans (H100)"];
    assert_eq!(names, ["serve (pid 4711, on node3)", "main", "4712 thread", streams[0], streams[1]]);
    assert_eq!(all("X").count(), 5);

    let [host, gpu] = all("X").filter(|slice| slice["name"] == "step").collect::<Vec<_>>()[..] else {
        panic!()
    };
    assert_eq!(host["args"], json!({ "self time (us)": 90.0, "batch": 8 }));
    let times =
        json!({ "self time (us)": 295.0, "lag at start (us)": 5.0, "lag at end (us)": 200.0, "batch": 8 });
    assert_eq!(gpu["args"], times);
    assert_eq!(gpu["ts"].as_f64().unwrap() - host["ts"].as_f64().unwrap(), 5.0);
    let at =
        |phase, slice: &Value| all(phase).find(|end| end["tid"] == slice["tid"] && end["ts"] == slice["ts"]);
    assert_eq!(at("s", host).unwrap()["id"], at("f", gpu).unwrap()["id"]);
}

#[test]
fn threads_that_share_a_stream_are_not_drawn_inside_each_other() {
    let shared = [span("a", 0, 50).gpu(0, 100, 100), span("b", 10, 20).on_thread(1).gpu(10, 20, 10)];
    assert!(tracks(&events(&profile(&shared))).values().all(|slices| slices.len() == 1));
}

#[test]
fn a_thousand_slices_that_all_cross_stay_on_few_tracks_and_lose_nothing() {
    let profile = profile(&(0..1000).map(|n| span("a", n, 5000 + n).gpu(n, 6000 + n, 1)).collect::<Vec<_>>());
    let events = events(&profile);
    assert_slices_nest(&events);
    assert_eq!(tracks(&events).len(), 2 * 256);
    assert_eq!(reloaded(&profile), profile);
}

fn any_span() -> impl Strategy<Value = Span> {
    let value = prop_oneof![
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-1e300..1e300).prop_map(Value::from),
        Just(json!(1.0)),
        Just(json!({ "float": "-inf" })),
        "(?s).{0,9}".prop_map(Value::from),
    ];
    let times = || (0..30u64, 0..30u64);
    let gpu = proptest::option::of((times(), 0..2usize));
    ("(?s).{0,4}", times(), 0..2usize, 1..40usize, gpu, value).prop_map(
        |(name, host, thread, parent, gpu, value)| {
            let span =
                span(&name, host.0, host.0 + host.1).on_thread(thread).inside(parent).field(&name, value);
            match gpu {
                Some(((start, length), stream)) => {
                    span.gpu(start, start + length, length / 2).on_stream(stream)
                }
                None => span,
            }
        },
    )
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    #[test]
    fn any_profile_is_drawn_once_per_track_nests_and_loads_unchanged(
        spans in proptest::collection::vec(any_span(), 0..30),
    ) {
        let profile = profile_with(&spans, json!({ "open": 3, "lost": { "backlog": 1 }, "notes": ["\"\n"] }));
        let events = events(&profile);
        assert_slices_nest(&events);
        let count = |category| events.iter().filter(|event| event["ph"] == "X" && event["cat"] == category).count();
        prop_assert_eq!(count("host"), spans.len());
        prop_assert_eq!(count("gpu"), profile.entries().iter().filter_map(|entry| entry.gpu_time()).count());
        prop_assert_eq!(reloaded(&profile), profile);
    }
}

#[test]
fn a_nan_field_is_valid_json_and_loads_as_nan() {
    let profile = reloaded(&profile(&[span("a", 0, 1).field("loss", json!({ "float": "NaN" }))]));
    assert!(profile.entries()[0].field("loss").unwrap().as_f64().unwrap().is_nan());
}

#[test]
fn paths_name_the_process_and_choose_gzip() {
    let folder = tempfile::tempdir().unwrap();
    let process = json!({ "process": { "pid": 12, "host": "../node", "rank": 3 } });
    let profile = profile_with(&[span("a", 0, 1)], process);
    profile.export_chrome_trace(folder.path().join("%h-%r-%p-%%p-%s%.json.gz")).unwrap();
    let [file] = &fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path()).collect::<Vec<_>>()[..]
    else {
        panic!("not one file")
    };
    assert_eq!(file.file_name().unwrap(), ".._node-3-12-%p-%s%.json.gz");
    assert_eq!(fs::read(file).unwrap()[..2], [0x1f, 0x8b]);
    assert_eq!(Profile::load(file).unwrap(), profile);
}

#[test]
fn a_failed_write_is_returned_and_leaves_no_file() {
    let (folder, profile) = (tempfile::tempdir().unwrap(), profile(&[span("a", 0, 1)]));
    // The last one fails only at the rename, when all has been written.
    for name in ["missing/trace.json", ".", &"long".repeat(100)] {
        let error = profile.export_chrome_trace(folder.path().join(name)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        assert!(error.to_string().contains(name), "{error}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
    let mut nearly_full = [0; 100];
    assert!(profile.write_chrome_trace(&mut nearly_full[..]).is_err());
}

#[test]
fn a_reason_from_a_later_release_costs_no_entry() {
    let profile =
        profile_with(&[span("a", 0, 1).untimed("new")], json!({ "lost": { "newer": 2, "newest": 3 } }));
    assert_eq!((profile.entries()[0].untimed(), profile.dropped()), (Some(Untimed::Unknown), 5));
}

/// Perfetto binds each end of an arrow to what started last on its track, and draws from the end of that.
#[test]
fn on_a_real_profile_every_arrow_runs_forwards_from_a_launch_to_its_own_work() {
    let profile = crate::h100("llama-kernels");
    let mut events = events(&profile);
    let ns = |micros: &Value| (micros.as_f64().unwrap_or(0.0) * 1e3).round() as i64;
    events.sort_by_key(|event| (ns(&event["ts"]), event["ph"] != "X", -ns(&event["dur"])));
    let (mut latest, mut sources, mut arrows) = (HashMap::new(), HashMap::new(), 0);
    for event in &events {
        match event["ph"].as_str().unwrap() {
            "X" | "B" => {
                latest.insert(&event["tid"], event);
            }
            "s" => {
                sources.insert(&event["id"], latest[&event["tid"]]);
            }
            "f" => {
                let (from, to) = (sources[&event["id"]], latest[&event["tid"]]);
                let entry = |id: &Value| profile.entries().iter().find(|entry| entry.id() == *id).unwrap();
                let owner = if to["cat"] == "gpu" {
                    to["name"].clone()
                } else {
                    entry(&to["activity"]["entry"]).name().into()
                };
                assert!(from["name"] == owner && to["ts"] == event["ts"], "{from} {to}");
                assert!(ns(&from["ts"]) + ns(&from["dur"]) <= ns(&to["ts"]), "{from} {to}");
                arrows += 1;
            }
            _ => {}
        }
    }
    assert!(arrows > 3 * (423 + 1057) * 8 / 10, "{arrows}");
}
