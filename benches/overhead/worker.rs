//! The worker's CPU time, which a sink can read since it runs on that thread.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sim::{Gpu, Workload};
use tracing_cuda::{Batch, Budget, Stream, builder};

use crate::peers::Peer;
use crate::thread_cpu_time;

pub fn run(gpu: &Gpu) {
    let latest = Arc::new(Mutex::new((Instant::now(), Duration::ZERO)));
    let for_sink = Arc::clone(&latest);
    let sink = move |_: &Batch| *for_sink.lock().unwrap() = (Instant::now(), thread_cpu_time());
    let peer = Peer::ours("", builder().budget(Budget::UNLIMITED).sink(sink));
    let stream = gpu.stream();
    let _bound = Stream::from(&stream).bind();

    // A real model's names and nesting, with no kernels between the boundaries.
    let workload = Workload::minilm();
    peer.run(|| {
        let spans: Vec<_> = workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect();
        for _ in 0..20_000 {
            let mut open = Vec::new();
            for (index, site) in workload.spans().iter().enumerate() {
                while open.pop_if(|(outer, _)| Some(*outer) != site.parent).is_some() {}
                open.push((index, spans[index].enter()));
            }
            while open.pop().is_some() {}
            stream.synchronize().expect("cuStreamSynchronize");
        }
    });
    peer.flush();
    let (status, (_, busy)) = (peer.handle().expect("it is ours").status(), *latest.lock().unwrap());
    let rate = status.timed() as f64 / busy.as_secs_f64() / 1e6;
    println!("Worker, with OpenTelemetry: {rate:.2} million timed entries a second of its CPU time");

    let after = |seconds| (std::thread::sleep(Duration::from_secs(seconds)), *latest.lock().unwrap()).1;
    let ((from, used_before), (to, used)) = (after(2), after(5));
    println!("Idle: {:.3}% of a core", 100.0 * (used - used_before).div_duration_f64(to - from));
}
