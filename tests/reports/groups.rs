use std::time::Duration;

use serde_json::{Value, json};
use tracing_cuda::Profile;
use tracing_cuda::profile::{GroupBy, Measure, Order, Row};

use crate::made_up::{profile, span};
use crate::table::cell;

/// Two steps of two blocks, each with a norm and two linears. The last linear of the second block is slow.
pub fn model() -> Profile {
    let mut spans = Vec::new();
    for (at, batch) in [(0, 1), (1000, 8)] {
        spans.push(span("step", at, at + 100).gpu(at, at + 500, 20).field("batch", batch));
        let step = spans.len();
        for (host, gpu, last) in [(at, at, 40), (at + 50, at + 100, 320)] {
            spans.push(span("block", host, host + 40).inside(step).gpu(gpu, gpu + 60 + last, 0));
            let block = spans.len();
            spans.push(span("norm", host, host + 10).inside(block).gpu(gpu, gpu + 20, 20));
            for (n, time, shapes) in [(1, 40, "[[1, 64]]"), (2, last, "[[1, 256]]")] {
                let (host, gpu) = (host + n * 10, gpu + n * 40 - 20);
                let linear = span("linear", host, host + 10).inside(block).gpu(gpu, gpu + time, time);
                spans.push(linear.field("shapes", shapes).field("flops", 110_000_000).field("bytes", "2200"));
            }
        }
    }
    profile(&spans)
}

fn gpu_micros(row: &Row) -> u128 {
    row.times(Measure::Gpu).unwrap().total().as_micros()
}

#[test]
fn paths_print_as_a_tree_with_the_longest_sibling_first() {
    let model = model();
    let table = model.report(GroupBy::Path).to_string();
    let names: Vec<_> = table.lines().skip(3).take(4).map(|line| line[..12].trim_end()).collect();
    assert_eq!(names, ["step", "  block", "    linear", "    norm"]);
    let report = model.report(GroupBy::Path).sort(Order::FirstSeen);
    let rows: Vec<_> = report.rows().map(|row| (row.path(), gpu_micros(row))).collect();
    assert_eq!(
        rows,
        [("step", 1000), ("step/block", 960), ("step/block/norm", 80), ("step/block/linear", 880)]
    );
}

#[test]
fn instances_tell_same_named_spans_apart_across_steps() {
    let model = model();
    let report = model.report(GroupBy::Instance);
    let slowest = report.rows().next().unwrap();
    assert_eq!((slowest.path(), slowest.calls(), gpu_micros(slowest)), ("step/block#1/linear#1", 2, 640));
    assert_eq!(report.row("step/block#0/norm").unwrap().calls(), 2);
    assert_eq!(report.rows().len(), 9);
    assert!(report.limit(2).to_string().contains("Showing 2 of 9 rows"));
}

#[test]
fn a_field_of_an_outer_span_splits_the_rows_inside_it() {
    let model = model();
    let report = model.report(GroupBy::Field("batch".to_owned()));
    assert_eq!(report.row("linear{batch=8}").unwrap().calls(), 4);
    assert_eq!(report.rows().len(), 8);
}

#[test]
fn fields_and_call_paths_fill_pytorchs_columns() {
    let model = model();
    let by_shapes = model.report(GroupBy::Shapes).to_string();
    assert_eq!(cell(&by_shapes, "linear", "Input Shapes"), "[[1, 256]]");
    assert_eq!(cell(&model.to_string(), "linear", "Total MFLOPs"), "880.000");
    let by_stack = model.report(GroupBy::Stack(2));
    assert_eq!(cell(&by_stack.to_string(), "linear", "Source Location"), "src/model.rs(2): linear");
    let frames: Vec<_> = by_stack.row("linear").unwrap().stack().collect();
    assert_eq!(frames, ["src/model.rs(2): linear", "src/model.rs(1): block"]);
}

#[test]
fn rates_come_only_from_entries_with_a_time_and_a_sound_amount() {
    let table = model().report(GroupBy::Name).to_string();
    assert_eq!([cell(&table, "linear", "FLOP/s"), cell(&table, "linear", "Bytes/s")], ["1.000T", "20.000M"]);
    let profile = profile(&[
        span("a", 0, 1).gpu(0, 1000, 1000).field("flops", 5000),
        span("a", 1, 2).field("flops", 5000),
        span("a", 2, 3).gpu(1000, 2000, 1000).field("flops", json!({ "float": "NaN" })),
    ]);
    let report = profile.report(GroupBy::Name);
    let row = report.row("a").unwrap();
    assert_eq!((row.flops(), row.flops_per_second(), row.bytes()), (Some(10_000.0), Some(5e6), None));
}

#[test]
fn quantiles_go_by_nearest_rank() {
    let profile = profile(&(1..=200).rev().map(|n| span("a", n * 1000, n * 1001)).collect::<Vec<_>>());
    let times = *profile.report(GroupBy::Name).row("a").unwrap().times(Measure::Host).unwrap();
    assert_eq!([times.p50(), times.p99(), times.max()], [100, 198, 200].map(Duration::from_micros));
}

#[test]
fn csv_and_json_agree_and_formulas_stay_text() {
    let names = ["=cmd|'/c calc'!A0", " +1", "-1", "@x", "a,\"b\"\n"];
    let profile = profile(&names.map(|name| span(name, 0, 5)));
    let report = profile.report(GroupBy::Name).sort(Order::FirstSeen);
    let (mut csv, mut json) = (Vec::new(), Vec::new());
    report.write_csv(&mut csv).unwrap();
    report.write_json(&mut json).unwrap();
    let json: Value = serde_json::from_slice(&json).unwrap();
    let csv: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(&csv[..]).deserialize().map(Result::unwrap).collect();

    let cells: Vec<_> = csv.iter().map(|row| &row["name"]).collect();
    assert_eq!(cells, ["'=cmd|'/c calc'!A0", "' +1", "'-1", "'@x", "a,\"b\"\\n"]);
    assert_eq!((&*csv[0]["host_total_ns"], &*csv[0]["gpu_total_ns"]), ("5000", ""));
    let row = &json["rows"][4];
    assert_eq!(
        (&row["name"], &row["host_total_ns"], &row["gpu_total_ns"]),
        (&json!(names[4]), &json!(5000), &Value::Null)
    );
    assert_eq!(row.as_object().unwrap().len(), csv[0].len());
    assert_eq!(json["version"], 1);
}

#[test]
fn a_hundred_thousand_levels_overflow_no_stack_in_any_view() {
    const DEPTH: u64 = 100_000;
    let level = |n| {
        format!(r#"{{"ph":"X","name":"recursive_function_{}","ts":{n},"dur":{}}}"#, n % 2, 2 * (DEPTH - n))
    };
    let trace = format!("[{}]", (0..DEPTH).map(level).collect::<Vec<_>>().join(","));
    let profile = Profile::read_all(trace.as_bytes(), "deep").unwrap().remove(0);
    assert_eq!(cell(&profile.to_string(), "recursive_function_0", "CPU total"), "200.000ms");
    assert_eq!(profile.report(GroupBy::Path).rows().last().unwrap().depth(), DEPTH as usize - 1);
    let folded = crate::flame::folded(&profile, Measure::Host);
    assert_eq!(folded.iter().map(|(_, ns)| ns).sum::<u64>(), 2 * DEPTH * 1000);
    assert_eq!(folded.len(), 1025);
    profile.write_chrome_trace(std::io::sink()).unwrap();
}
