//! Snapshots of the screen. To accept a change, run the tests with `INSTA_UPDATE=always` and read the difference.

use std::fmt::Write;

use crossterm::event::KeyCode::{self, Char, Down, Left, Right, Tab};
use insta::assert_snapshot;
use ratatui::Terminal;
use ratatui::backend::TestBackend;

use super::memory::{MemoryByPath, parse_memory};
use super::page::ScrapedPage;
use super::rows::Arrangement;
use super::screen::{Screen, ScreenUpdate, lines_of};
use super::view::View;
use crate::profile::summed::{SummedNode, SummedPath, SummedTree};

/// Each path's parent, name, calls and self time in milliseconds, over ten seconds of the smaller model.
const PATHS: [(Option<usize>, &str, u64, u64); 6] = [
    (None, "decode", 1000, 20),
    (Some(0), "attn", 12_000, 500),
    (Some(1), "linear", 48_000, 400),
    (Some(0), "mlp", 12_000, 80),
    (Some(3), "linear", 36_000, 1300),
    (Some(0), "採樣\u{1b}[2J", 1000, 100),
];

/// Two models, one of which takes three times as long as the other. `more` is added to the page.
fn view(by: &[&str], more: &str) -> View {
    let (mut tree, mut page) = (SummedTree::new(), more.to_owned());
    for (parent, name, ..) in PATHS {
        tree.paths.push(SummedPath { parent, name: name.into(), file: None, line: None });
    }
    for (model, factor, bounds) in [("chat", 1, [0.0023, 0.0025]), ("code", 3, [0.0071, 0.0073])] {
        let mut add = |series: &str, name: &str, label: &str, value: f64| {
            writeln!(page, r#"gpu_{series}{{span_name="{name}",model="{model}",{label}}} {value}"#).unwrap();
        };
        for (path, (parent, name, calls, millis)) in PATHS.into_iter().enumerate() {
            let (work, self_ns) = (if parent.is_none() { 8000.0 } else { 0.0 }, factor * millis * 1_000_000);
            let labels = [("model".to_owned(), model.to_owned())].into();
            tree.nodes.push(SummedNode { path, labels, calls, work, self_ns, ..SummedNode::default() });
            add("span_calls_total", name, "", calls as f64);
            add("span_work_total", name, "", work);
            add("span_time_seconds_total", name, "", self_ns as f64 / 1e9);
        }
        for bound in [0.0023, 0.0025, 0.0071, 0.0073] {
            let count = if bound >= bounds[1] { 100.0 } else { 0.0 };
            add("span_duration_seconds_bucket", "decode", &format!(r#"le="{bound}""#), count);
            add("span_duration_seconds_bucket", "linear", &format!(r#"le="{}""#, bound / 100.0), count);
        }
        add("step_verdicts_total", "decode", r#"verdict="gpu_bound""#, 10.0);
    }
    let by = Vec::from_iter(by.iter().map(|label| label.to_string()));
    View {
        page: ScrapedPage::parse(&page, &by).unwrap(),
        tree: Some(tree),
        memory: MemoryByPath::new(),
        by,
        seconds: 10.0,
    }
}

fn draw(view: View, keys: &[KeyCode], width: u16, height: u16) -> String {
    let mut screen = Screen::new("127.0.0.1:9400", Arrangement::default());
    screen.show(ScreenUpdate {
        view: Ok(Some(view)),
        status: vec!["Last incident: a stall in decode/attn".into()],
    });
    keys.iter().for_each(|&key| screen.press(key));
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame)).unwrap();
    lines_of(terminal.backend().buffer()).join("\n")
}

#[test]
fn tree_at_80_columns() {
    assert_snapshot!(draw(view(&[], ""), &[], 80, 13));
}

#[test]
fn groups_at_200_columns() {
    assert_snapshot!(draw(view(&["model"], ""), &[], 200, 20));
}

#[test]
fn folded_and_sorted_by_self_time() {
    assert_snapshot!(draw(view(&["model"], ""), &[Down, Down, Left, Left, Left, Tab], 80, 11));
}

#[test]
fn memory_on_two_devices() {
    let json = r#"{"spans": [
        {"path": "decode", "device": "cuda:0", "kept_bytes": 1048576, "peak_bytes": 3221225472},
        {"path": "decode", "device": "cuda:1", "kept_bytes": 2097152, "peak_bytes": 1024},
        {"path": "decode/mlp/linear", "device": "cuda:0", "kept_bytes": -4096, "peak_bytes": 2147483648}
    ]}"#;
    assert_snapshot!(draw(View { memory: parse_memory(json).unwrap(), ..view(&[], "") }, &[], 120, 13));
}

#[test]
fn flat() {
    assert_snapshot!(draw(view(&[], ""), &[Char('t')], 100, 12));
}

#[test]
fn only_a_page_with_a_problem_and_an_incident() {
    let more = "gpu_layer_problems{kind=\"gpu_stalled\"} 1\ngpu_layer_incidents_total{kind=\"stall\"} 1\n";
    assert_snapshot!(draw(View { tree: None, ..view(&["tenant"], more) }, &[], 80, 22));
}

#[test]
fn unfolding_restores_the_screen() {
    let after = |keys| draw(view(&[], ""), keys, 80, 13);
    assert_ne!(after(&[Down, Left]), after(&[]));
    assert_eq!(after(&[Down, Left, Right]), after(&[]));
}

#[test]
fn no_screen_is_too_small_to_draw() {
    for (width, height) in [(0, 0), (1, 1), (5, 40), (200, 2), (20, 6)] {
        let screen = draw(view(&["model"], ""), &[Down, KeyCode::PageDown], width, height);
        assert!(screen.lines().count() <= height.into());
    }
}
