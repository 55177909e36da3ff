//! Where PyTorch has a bug there is no expected value, so each fix is held to a rule.

use serde_json::{Value, json};

use crate::{array, difference, profiler, text};

/// What is wrong with `got`, if anything.
pub fn not_fixed(bug: &str, case: &Value, op: &str, args: &Value, got: &Value) -> Option<String> {
    let events = array(&case["events"]);
    let run_on = |events: Vec<Value>| {
        profiler::run(&json!({ "options": case["options"], "events": events }), op, args).unwrap()
    };
    match (bug, op) {
        // Each event is nested as if its node were the only one.
        ("B1", "tree") => array(&got["events"]).iter().find_map(|node| {
            let node_id = &events.iter().find(|event| event["id"] == node["id"])?["node_id"];
            let alone = run_on(events.iter().filter(|event| event["node_id"] == *node_id).cloned().collect());
            difference(node, array(&alone["events"]).iter().find(|other| other["id"] == node["id"]).unwrap())
        }),
        // FLOPs come before the source location, in the titles and in the cells.
        ("B2", "table") => {
            let mut lines = text(got).lines().skip_while(|line| !line.contains("Source Location"));
            let titles: Vec<_> =
                lines.next().unwrap().trim().rsplit("  ").filter(|cell| !cell.is_empty()).collect();
            let row: Vec<_> =
                lines.nth(1).unwrap().trim().rsplit("  ").filter(|cell| !cell.is_empty()).collect();
            let titled = titles[0] == "Source Location" && titles[1].ends_with("FLOPs");
            let is_flops =
                |cell: &str| cell.trim() == "--" || cell.contains('.') && cell.trim().parse::<f64>().is_ok();
            let filled = is_flops(row[row.len() + 1 - titles.len()]);
            (!(titled && filled)).then(|| format!("titles and cells disagree in\n{}", text(got)))
        }
        // Absent FLOPs and stacks count as 0 and empty.
        ("B3", _) => {
            let mut filled = events.to_vec();
            for (key, empty) in [("flops", json!(0)), ("stack", json!([]))] {
                filled
                    .iter_mut()
                    .filter(|event| event[key].is_null())
                    .for_each(|event| event[key] = empty.clone());
            }
            difference(got, &run_on(filled))
        }
        // The file parsed, and its names are intact.
        ("B4", "export_chrome_trace") => {
            let slices =
                array(got).iter().filter(|event| event["ph"] == "X").map(|event| event["name"].clone());
            let names = events.iter().map(|event| event["trace_name"].clone()).filter(|name| !name.is_null());
            difference(&slices.collect(), &names.collect())
        }
        ("B5", "table") => {
            (!text(got).contains("  NaN  ")).then(|| format!("no share is NaN in\n{}", text(got)))
        }
        _ => Some(format!("there is no rule for {bug} in this op")),
    }
}
