//! Slow steps of a server with two models, in default mode: the list, its endpoint and command, and the flight recorder.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;
use serde_json::Value;
use sim::{Gpu, Sim};
use tracing::dispatcher::DefaultGuard;
use tracing::{Span, info_span, trace_span};
use tracing_cuda::{BindGuard, Builder, Handle, Stream, Untimed};
use tracing_subscriber::prelude::*;

const LAYERS: u32 = 12;
const USUAL_CONTEXT: u32 = 1000;
const LONG_CONTEXT: u32 = 32_000;
/// The spans of a layer, and the microseconds that each takes in a decode step of the small model.
const PARTS: [(&str, u32); 3] = [("norm", 30), ("attention", 90), ("mlp", 180)];

/// One batch of a model like that of `examples/server`.
#[derive(Clone, Copy)]
struct Work {
    model: &'static str,
    tokens: u32,
    context: u32,
    /// The span that takes too long, and the layers in which it does.
    slowed: Option<(&'static str, [u32; 2])>,
}

const DECODE: Work = Work { model: "text", tokens: 1, context: USUAL_CONTEXT, slowed: None };

struct Server {
    handle: Handle,
    layer: Span,
    parts: [Span; 3],
    _bound: BindGuard,
    _subscriber: DefaultGuard,
    stream: Arc<CudaStream>,
    gpu: Gpu,
    sim: Sim,
}

impl Server {
    fn start(builder: Builder) -> Self {
        let sim = Sim::start();
        let gpu = sim.gpu(0);
        let stream = gpu.stream();
        let (layer, handle) = builder.attributes(["model", "phase"]).work_field("tokens").build();
        Self {
            _subscriber: tracing::subscriber::set_default(tracing_subscriber::registry().with(layer)),
            _bound: Stream::from(&stream).bind(),
            layer: trace_span!("layer"),
            parts: [trace_span!("norm"), trace_span!("attention"), trace_span!("mlp")],
            handle,
            stream,
            gpu,
            sim,
        }
    }

    /// The stream is held back while the step is launched, so that a busy machine cannot slow the step.
    fn run(&self, Work { model, tokens, context, slowed }: Work) {
        let gate = self.sim.gate(&self.stream);
        let phase = if tokens == 1 { "decode" } else { "prefill" };
        let scale = if model == "code" { 2 } else { 1 } * (1 + tokens / 400);
        let step = info_span!("batch", model, phase, tokens, context, prompt = "private words").entered();
        for layer in 0..LAYERS {
            let _layer = self.layer.enter();
            for (span, (name, micros)) in self.parts.iter().zip(PARTS) {
                let extra = match slowed {
                    Some((slowed, [first, end])) if slowed == name && (first..end).contains(&layer) => {
                        7200 / (end - first)
                    }
                    _ => 0,
                };
                let time = Duration::from_micros((scale * (micros + extra)).into());
                span.in_scope(|| self.gpu.spin(&self.stream, time));
            }
        }
        drop((step, gate));
        self.stream.synchronize().unwrap();
    }

    /// Runs a prefill and then 30 decode steps, of a model and a length that depend on `request`.
    fn serve(&self, request: u32) -> &'static str {
        let model = ["text", "code"][request as usize % 2];
        self.run(Work { model, tokens: 1500 + request * 137 % 500, context: 0, slowed: None });
        (0..30).for_each(|token| self.run(Work { model, context: USUAL_CONTEXT + token, ..DECODE }));
        model
    }

    /// Serves until the events that are free at start-up are used up.
    fn warm_up(&self) {
        self.run(Work { slowed: Some(("mlp", [0, 1])), ..DECODE });
        for request in 0..6 {
            self.serve(request);
        }
        assert!(
            self.handle.status().untimed().any(|(reason, count)| reason == Untimed::SampledOut && count > 0)
        );
    }

    fn slow_steps(&self) -> Vec<Value> {
        assert!(self.handle.flush(Duration::from_secs(60)));
        let mut json = Vec::new();
        self.handle.slow_steps().write_json(&mut json).unwrap();
        serde_json::from_slice::<Value>(&json).unwrap()["steps"].as_array().unwrap().clone()
    }
}

#[test]
fn nine_in_ten_injected_steps_are_found_with_their_span_and_no_ordinary_step_is() {
    let server = Server::start(tracing_cuda::builder().flight_recorder(0, 16));
    server.warm_up();
    let span_of = |request: u32| ["attention", "attention", "mlp", "norm"][request as usize % 4];
    for request in 0..20 {
        // About one step in a hundred is slow, and there are three prefills for each.
        let models = [0, 1, 2].map(|turn| server.serve(3 * request + turn));
        let (model, slowed) = (models[2], Some((span_of(request), [0, LAYERS])));
        server.run(Work { model, context: LONG_CONTEXT + request, slowed, ..DECODE });
    }
    let (steps, text) = (server.slow_steps(), server.handle.slow_steps());
    println!("{text}");
    let mut named = 0;
    for step in &steps {
        assert_eq!(step["labels"]["phase"], "decode", "{text}");
        assert_eq!(step["fields"][0]["name"], "context", "{text}");
        assert_eq!(step["late"], "gpu", "{text}");
        let request = step["fields"][0]["value"].as_u64().unwrap() as u32 - LONG_CONTEXT;
        for span in step["spans"].as_array().unwrap() {
            assert_eq!(span["path"], format!("batch/layer/{}", span_of(request)), "{text}");
            named += 1;
        }
    }
    assert!(named >= 18, "{text}");

    let flight = server.handle.flight_record();
    let contexts = flight.entries().iter().filter_map(|entry| entry.field("context")?.as_f64());
    assert_eq!(contexts.map(|context| context >= LONG_CONTEXT.into()).collect::<Vec<_>>(), [true; 16]);
}

#[test]
fn a_spike_that_no_field_announces_is_never_put_on_the_wrong_span() {
    let server = Server::start(tracing_cuda::builder());
    server.warm_up();
    // The spikes are in one span for a while, and then in another. The context tells the test which one it was.
    let span_of = |number: u32| if number < 30 { "attention" } else { "mlp" };
    for number in 0..45 {
        (0..8).for_each(|_| server.run(DECODE));
        let layer = number * 5 % LAYERS;
        let slowed = Some((span_of(number), [layer, layer + 1]));
        server.run(Work { context: 2 * USUAL_CONTEXT + number, slowed, ..DECODE });
    }
    let (steps, text) = (server.slow_steps(), server.handle.slow_steps());
    println!("{text}");
    assert!(!steps.is_empty(), "{text}");
    for step in &steps {
        let number = step["fields"][0]["value"].as_u64().unwrap() as u32 - 2 * USUAL_CONTEXT;
        for span in step["spans"].as_array().unwrap() {
            assert_eq!(span["path"], format!("batch/layer/{}", span_of(number)), "{text}");
        }
    }
}

#[cfg(all(feature = "serve", feature = "cli"))]
#[test]
fn the_endpoint_and_the_command_keep_text_as_text_and_serve_no_unlisted_field() {
    use std::io::{Read, Write};

    let server = Server::start(tracing_cuda::builder().listen("0"));
    let address = server.handle.listen_address().unwrap();
    let ask = |request: &str, headers: &str| {
        let (mut socket, mut answer) = (std::net::TcpStream::connect(address).unwrap(), String::new());
        socket.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n").as_bytes()).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        (answer[9..12].to_owned(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    };
    assert!(ask("GET /slow", "").1.starts_with("No step has been measured"));

    let model = "a\"\n\u{1b}[2J";
    (0..8).for_each(|_| server.run(Work { model, ..DECODE }));
    server.run(Work { model, context: LONG_CONTEXT, slowed: Some(("attention", [0, LAYERS])), ..DECODE });
    assert_eq!(server.slow_steps().len(), 1);

    let (text, json) = (ask("GET /slow", "").1, ask("GET /slow?format=json", "").1);
    assert!(text.contains(r#"  batch  model=a"\n\u{1b}[2J phase=decode  "#), "{text}");
    assert!(text.contains("  layer/attention +7.") && text.contains("context=32000 (usual 1000)"), "{text}");
    assert!(!text.contains("private") && !json.contains("private"));
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!((&json["version"], &json["steps"][0]["labels"]["model"]), (&1.into(), &model.into()));
    assert_eq!(json["steps"][0]["spans"][0]["path"], "batch/layer/attention");

    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tracing-cuda"));
    let output = command.args(["slow", &address.port().to_string()]).output().unwrap();
    assert_eq!((output.status.code(), String::from_utf8(output.stdout).unwrap()), (Some(0), text));

    assert_eq!(ask("GET /slow?format=xml", "").0, "400");
    assert_eq!(ask("POST /slow", "").0, "405");
    assert_eq!(ask("GET /slow", "Origin: http://localhost\r\n").0, "403");
}
