//! Traces in torch.profiler's layout, with chosen times in microseconds.

use std::ops::Range;

use serde_json::{Value, json};
use tracing_cuda::Profile;

pub const MAIN: u64 = 1;
pub const BACKWARD: u64 = 2;

#[derive(Default)]
pub struct Trace {
    events: Vec<Value>,
    rank: Option<u32>,
}

impl Trace {
    pub fn of_rank(rank: u32) -> Self {
        Self { rank: Some(rank), ..Self::default() }
    }

    fn slice(&mut self, category: &str, name: &str, tid: u64, time: Range<u64>, args: Value) -> &mut Value {
        let (ts, dur) = (time.start, time.end - time.start);
        self.events.push(json!({
            "ph": "X", "cat": category, "name": name, "pid": 50, "tid": tid, "ts": ts, "dur": dur, "args": args,
        }));
        self.events.last_mut().unwrap()
    }

    pub fn step(&mut self, time: Range<u64>) {
        self.range(&format!("ProfilerStep#{}", time.start), MAIN, time);
    }

    pub fn range(&mut self, name: &str, thread: u64, time: Range<u64>) {
        self.slice("user_annotation", name, thread, time, json!({}));
    }

    /// An operator that does nothing but this call.
    pub fn call(&mut self, operator: &str, call: &str, time: Range<u64>) {
        self.slice("cpu_op", operator, MAIN, time.clone(), json!({}));
        self.slice("cuda_runtime", call, MAIN, time, json!({}));
    }

    /// An operator of 5 us at `at`, and the kernel or copy that it launches. Returns the event of that.
    pub fn launch(
        &mut self,
        operator: &str,
        thread: u64,
        at: u64,
        work: &str,
        ran: Range<u64>,
    ) -> &mut Value {
        let id = self.events.len() + 1;
        let args = json!({ "External id": id, "correlation": id + 1_000_000 });
        let (category, call) = match work.starts_with("Memcpy") {
            true => ("gpu_memcpy", "cudaMemcpyAsync"),
            false => ("kernel", "cudaLaunchKernel"),
        };
        self.slice("cpu_op", operator, thread, at..at + 5, json!({ "External id": id }));
        self.slice("cuda_runtime", call, thread, at + 1..at + 4, args.clone());
        let work = self.slice(category, work, 7, ran, args);
        work["pid"] = 0.into();
        work
    }

    pub fn profile(&self) -> Profile {
        let trace = json!({ "distributedInfo": { "rank": self.rank }, "traceEvents": self.events });
        Profile::read_all(trace.to_string().as_bytes(), "made-up").unwrap().remove(0)
    }
}
