//! The throughput benchmark's arithmetic and text.

use serde_json::{Value, json};
use tracing_cuda::throughput::{ExecutionStats, format_time};

use crate::{Family, Outcome, get};

pub const FAMILY: Family = Family { ops: &["benchmark_format_time", "execution_stats"], run };

fn run(_: &Value, op: &str, args: &Value) -> Outcome {
    if op == "benchmark_format_time" {
        return Ok(json!(format_time(get(args, "time_us"), get(args, "time_ms"), get(args, "time_s"))?));
    }
    let stats = ExecutionStats::new(
        get(args, "latency_avg_ms"),
        get(args, "num_iters"),
        get(args, "num_calling_threads"),
    )?;
    Ok(json!({
        "total_time_seconds": stats.total_time_seconds(),
        "iters_per_second": stats.iters_per_second(),
        "text": stats.to_string(),
    }))
}
