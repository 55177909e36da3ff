//! Formats, names and memory records.

use serde_json::{Value, json};
use tracing_cuda::profile::pytorch::{self, Interval, MemRecordsAcc, StringTable};

use crate::{Family, Outcome, get, text};

pub const FAMILY: Family = Family {
    ops: &[
        "format_time",
        "format_time_share",
        "format_memory",
        "filter_name",
        "filter_stack_entry",
        "rewrite_name",
        "demangle",
        "mem_records_in_interval",
    ],
    run,
};

fn run(_: &Value, op: &str, args: &Value) -> Outcome {
    Ok(match op {
        "format_time" => json!(pytorch::format_time(get(args, "time_us"))),
        "format_time_share" => {
            json!(pytorch::format_time_share(get(args, "time_us"), get(args, "total_time_us")))
        }
        "format_memory" => json!(pytorch::format_memory(get(args, "nbytes"))),
        "filter_name" => json!(pytorch::filter_name(text(&args["name"]))),
        "filter_stack_entry" => json!(pytorch::filter_stack_entry(text(&args["entry"]))),
        "rewrite_name" => json!(pytorch::rewrite_name(text(&args["name"]), get(args, "with_wildcard"))),
        "demangle" => json!(StringTable::default().get(text(&args["name"]))),
        "mem_records_in_interval" => {
            let starts: Vec<f64> = get(args, "starts");
            let records = MemRecordsAcc::new(0..starts.len(), |&position| starts[position]);
            let interval = Interval { start: get(args, "start_us"), end: get(args, "end_us") };
            records.in_interval(interval).copied().collect()
        }
        _ => unreachable!(),
    })
}
