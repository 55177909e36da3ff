//! What marking spans adds to the capture of a graph.

use std::time::{Duration, Instant};

use sim::{CaptureMode, Graph, RecordedGraph};
use tracing_cuda::Stream;
use tracing_subscriber::prelude::*;

use crate::{Setup, median};

pub fn run(Setup { gpu, .. }: &Setup) {
    let (layer, handle) = tracing_cuda::builder().build();
    let _installed = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    let stream = gpu.stream();
    let _bound = Stream::from(&stream).bind();

    let model = RecordedGraph::llama(gpu, &stream);
    let llama = |passes| model.capture(passes, |name| sim::recorded_span!(name).entered());
    let flat = || {
        let spans = || {
            for _ in 0..10_000 {
                tracing::info_span!("five").in_scope(|| [(); 5].map(|()| gpu.spin(&stream, Duration::ZERO)));
            }
        };
        gpu.capture(&stream, CaptureMode::Global, spans).expect("it is captured")
    };
    let graphs: [(&str, usize, &dyn Fn() -> Graph); 3] =
        [("llama-graph", 15, &|| llama(1)), ("ten times that", 3, &|| llama(10)), ("10,000 spans", 3, &flat)];

    println!("\n{:<25} {:>9} {:>9} {:>9}", "Marking a capture", "nodes", "layer off", "added");
    for (name, rounds, capture) in graphs {
        let time = |is_on| {
            handle.set_enabled(is_on);
            let start = Instant::now();
            let _graph = capture();
            start.elapsed()
        };
        let times: Vec<_> = (0..rounds).map(|_| [time(false), time(true)]).collect();
        let [off, on] = [0, 1].map(|mode| median(times.iter().map(|round| round[mode])));
        println!("{name:<25} {:>9} {off:>9.2?} {:>9.2?}", capture().nodes(), on.saturating_sub(off));
    }
}
