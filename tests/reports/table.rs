use std::time::Duration;

use serde_json::json;
use tracing_cuda::profile::{GroupBy, Measure};

use crate::made_up::{profile, profile_with, span};

/// The cells of the row with this name, by column title.
pub fn cell(table: &str, name: &str, title: &str) -> String {
    let cells = |line: &str| -> Vec<String> {
        line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).map(String::from).collect()
    };
    let titles = cells(table.lines().nth(1).unwrap());
    let row = table.lines().map(cells).find(|row| row.first().is_some_and(|first| first == name));
    let column = titles.iter().position(|other| other == title);
    let (row, column) = row.zip(column).unwrap_or_else(|| panic!("no {name} / {title} in\n{table}"));
    row[column].clone()
}

#[test]
fn a_profile_prints_as_pytorchs_table_by_self_gpu_time() {
    let profile = profile(&[
        span("a", 0, 100).gpu(0, 10_000, 2000),
        span("b", 10, 30).inside(1).gpu(1000, 4000, 3000),
        span("c", 30, 60).inside(1).gpu(4000, 9000, 5000),
    ]);
    let rule = format!("-----  {}", "------------  ".repeat(10));
    let expected = [
        &rule,
        " Name    Self CPU %      Self CPU   CPU total %     CPU total  CPU time avg     Self CUDA   Self CUDA %    CUDA total  CUDA time avg    # of Calls  ",
        &rule,
        "    c        30.00%      30.000us        30.00%      30.000us      30.000us       5.000ms        50.00%       5.000ms       5.000ms             1  ",
        "    b        20.00%      20.000us        20.00%      20.000us      20.000us       3.000ms        30.00%       3.000ms       3.000ms             1  ",
        "    a        50.00%      50.000us       100.00%     100.000us     100.000us       2.000ms        20.00%      10.000ms      10.000ms             1  ",
        &rule,
        "Self CPU time total: 100.000us",
        "Self CUDA time total: 10.000ms",
        "GPU time (the CUDA columns) is elapsed stream time: it includes idle gaps.",
        "Step a: GPU-bound in 1 of 1.",
    ];
    assert_eq!(profile.to_string().lines().collect::<Vec<_>>(), expected);
    assert_eq!(profile.to_string(), profile.to_string());
}

#[test]
fn without_gpu_times_rows_go_by_self_host_time() {
    let table = profile(&[span("short", 0, 10), span("long", 10, 90)]).to_string();
    assert!(table.find("long") < table.find("short"), "{table}");
    assert!(!table.contains("CUDA"), "{table}");
    assert!(table.contains("Left untimed: 2 entries (the thread had no stream bound)."), "{table}");
}

#[test]
fn untimed_entries_are_never_zero_and_do_not_lower_the_average() {
    let table = profile(&[
        span("partly", 0, 10).gpu(0, 400, 400),
        span("partly", 10, 20).untimed("pending"),
        span("never", 20, 30).untimed("capturing"),
    ])
    .to_string();
    for title in ["Self CUDA", "Self CUDA %", "CUDA total", "CUDA time avg"] {
        assert_eq!(cell(&table, "never", title), "--");
    }
    assert_eq!(cell(&table, "partly", "CUDA time avg"), "400.000us");
    assert_eq!(cell(&table, "partly", "# of Calls"), "2");
    assert_eq!(cell(&table, "partly", "# Timed"), "1");
    assert!(table.contains("Still pending: 1 entry"), "{table}");
}

#[test]
fn an_empty_profile_says_what_is_missing_and_why() {
    let header = json!({ "over_limit": 7, "lost": { "backlog": 2 }, "open": 1, "notes": ["There is no CUDA driver."] });
    let profile = profile_with(&[], header);
    assert_eq!(profile.dropped(), 9);
    assert_eq!(
        profile.to_string(),
        "The profile is empty: it holds no entry of any span.\n\
         Entirely dropped: 2 entries (the worker had fallen behind).\n\
         Entirely dropped: 7 entries (the recording had reached its memory limit).\n\
         Still open: 1 entry (not exited when the profile ended, so left out).\n\
         There is no CUDA driver.\n"
    );
}

#[test]
fn recursion_counts_once_and_another_stream_counts_apart() {
    let profile = profile(&[
        span("f", 0, 100).gpu(0, 1000, 400),
        span("g", 10, 90).inside(1).gpu(100, 700, 100),
        span("f", 20, 80).inside(2).gpu(200, 700, 500),
        span("f", 30, 40).inside(3).gpu(30, 80, 50).on_stream(1),
    ]);
    let report = profile.report(GroupBy::Name);
    let [host, gpu] =
        [Measure::Host, Measure::Gpu].map(|measure| *report.row("f").unwrap().times(measure).unwrap());
    assert_eq!([host.total(), host.self_total()], [100, 80].map(Duration::from_micros));
    assert_eq!([gpu.total(), gpu.self_total()], [1050, 950].map(Duration::from_micros));
    assert_eq!(gpu.mean(), Duration::from_nanos(516_667));
}

#[test]
fn self_host_times_add_up_after_crossed_exits_and_with_a_parent_missing() {
    let table = profile(&[
        span("outer", 0, 200).inside(99),
        span("a", 10, 100).inside(1),
        span("b", 50, 150).inside(2),
    ])
    .to_string();
    let own = ["outer", "a", "b"].map(|name| cell(&table, name, "Self CPU"));
    assert_eq!(own, ["60.000us", "40.000us", "100.000us"]);
    assert_eq!(cell(&table, "a", "CPU total"), "90.000us");
}

#[test]
fn times_near_the_noise_floor_are_marked() {
    let profile = profile(&[span("tiny", 0, 1).gpu(0, 4, 4), span("large", 1, 2).gpu(4, 104, 100)]);
    assert!(profile.to_string().contains("of which events add up to 5us): tiny.\n"), "{profile}");
    let table = profile.report(GroupBy::Name).to_string();
    assert_eq!(cell(&table, "tiny", "CUDA time avg"), "~4.000us");
    assert_eq!(cell(&table, "large", "CUDA time avg"), "100.000us");
}

#[test]
fn control_characters_neither_break_lines_nor_reach_the_terminal() {
    let with = |text: &str| {
        let spans = [span(text, 0, 9).gpu(0, 4, 4).field("shapes", text), span("b", 1, 2).inside(1)];
        let profile = profile_with(&spans, json!({ "notes": [text] }));
        let field = GroupBy::Field("shapes".to_owned());
        let all =
            [GroupBy::Name, GroupBy::Path, GroupBy::Instance, field, GroupBy::Shapes, GroupBy::Stack(3)];
        all.map(|by| profile.report(by).to_string()).concat() + &profile.to_string()
    };
    let text = with("a\n\r\0\x1b[2J\u{9b}\u{202e}%s🦀");
    assert_eq!(text.lines().count(), with("plain").lines().count());
    assert!(!text.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'), "{text}");
    assert!(text.contains("%s🦀"));
}
