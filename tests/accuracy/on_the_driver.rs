//! The whole layer at its default settings, on the simulated driver.
//!
//! The loads take real time, since the budget does. So they all run at once, each in a process of its own, so that
//! they do not wait for each other in the driver. A gate holds the stream back while the host launches, so that the truth
//! does not depend on how busy the machine is.

use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use fastrand::Rng;
use sim::{Gate, Gpu, Sim};
use tracing::span::EnteredSpan;
use tracing::{Span, info_span};
use tracing_cuda::{Batch, Stream, Value};
use tracing_subscriber::prelude::*;

use crate::judge::{HARD, Second, Sums, USUAL};
use crate::loads;
use crate::world::{Machine, StepFields, World};

const WARM_UP: usize = 3;
const SECONDS: usize = WARM_UP + 60;
/// Steps that are shorter than this are launched several at a time.
const LEAST_QUEUED: Duration = Duration::from_micros(1500);

macro_rules! spans {
    ($($name:literal)*) => {
        const NAMES: &[&str] = &[$($name,)* "step"];

        fn span(name: &str, StepFields { size, model, tenant }: StepFields) -> Span {
            match name {
                $($name => info_span!($name),)*
                _ if model.is_empty() => info_span!("step", size),
                _ => info_span!("step", model, tenant),
            }
        }
    };
}
spans!("layer" "norm" "qkv" "attn" "proj" "mlp" "all_reduce" "head" "sample" "fetch" "router" "vision" "linear"
    "e0" "e1" "e2" "e3" "e4" "e5" "e6" "e7");

struct Simulated {
    gpu: Gpu,
    stream: Arc<CudaStream>,
    started_at: Instant,
    open: Vec<(&'static str, EnteredSpan)>,
    model: &'static str,
    truth: Sums,
    gate: Option<Gate>,
    /// The work behind the gate.
    queued: Duration,
    /// The span in which the stream has fallen idle, and when it did.
    idle: Option<(&'static str, Instant)>,
}

impl Simulated {
    /// Lets the queued work run, and waits for it. Gives the time at which it ended.
    fn wait(&mut self) -> Instant {
        self.gate.take().into_iter().for_each(Gate::open);
        let opened_at = Instant::now();
        if let Some((name, since)) = self.idle.take() {
            *self.truth.entry((self.model, name)).or_default() += (opened_at - since).as_nanos() as f64;
        }
        self.stream.synchronize().unwrap();
        opened_at + std::mem::take(&mut self.queued)
    }
}

impl Machine for Simulated {
    fn enter(&mut self, name: &'static str, fields: StepFields) {
        self.model = fields.model;
        if self.gate.is_none() {
            self.gate = Some(Gate::close(&self.stream));
        }
        self.open.push((name, span(name, fields).entered()));
    }

    fn exit(&mut self) {
        self.open.pop();
        if self.open.is_empty() && self.queued >= LEAST_QUEUED {
            self.wait();
        }
    }

    fn work(&mut self, micros: f64) {
        if micros >= 1.0 {
            let time = Duration::from_secs_f64(micros / 1e6);
            self.gpu.spin(&self.stream, time);
            self.queued += time;
            if let Some((name, _)) = self.open.last() {
                *self.truth.entry((self.model, name)).or_default() += micros * 1e3;
            }
        }
    }

    fn block(&mut self, micros: f64) {
        if micros >= 1e3 {
            let ended_at = self.wait();
            self.idle = self.open.last().map(|(name, _)| (*name, ended_at));
            std::thread::sleep(Duration::from_secs_f64(micros / 1e6));
            self.gate = Some(Gate::close(&self.stream));
        }
    }

    fn seconds(&self) -> f64 {
        self.started_at.elapsed().as_secs_f64()
    }
}

fn run(gpu: &Gpu, load: &str) -> Vec<Second> {
    let reported = Arc::<Mutex<Sums>>::default();
    let for_sink = Arc::clone(&reported);
    let sink = move |batch: &Batch| {
        for time in batch.times() {
            let name = NAMES.iter().find(|name| **name == time.name()).unwrap();
            let model = time.node().label("model").map(Value::to_string).unwrap_or_default();
            let model = ["", "small", "large"].into_iter().find(|known| *known == model).unwrap();
            *for_sink.lock().unwrap().entry((model, name)).or_default() += time.time().as_nanos() as f64;
        }
    };
    let (layer, handle) = tracing_cuda::builder().attributes(["model", "tenant"]).sink(sink).build();
    let _subscriber = tracing_subscriber::registry().with(layer).set_default();
    let mut machine = Simulated {
        gpu: gpu.clone(),
        stream: gpu.stream(),
        started_at: Instant::now(),
        open: Vec::new(),
        model: "",
        truth: Sums::new(),
        gate: None,
        queued: Duration::ZERO,
        idle: None,
    };
    let _bound = Stream::from(&machine.stream).bind();
    let (mut step, mut rng, mut seconds) = (loads::named(load), Rng::with_seed(7), Vec::new());
    for end in 1..=SECONDS {
        let mut world = World { rng: rng.fork(), fields: StepFields::default(), machine: &mut machine };
        while world.machine.seconds() < end as f64 {
            step(&mut world);
        }
        machine.wait();
        assert!(handle.flush(Duration::from_secs(30)));
        let (truth, reported) =
            (std::mem::take(&mut machine.truth), std::mem::take(&mut *reported.lock().unwrap()));
        seconds.push(Second { truth, reported, error: handle.status().split_error(), ..Second::default() });
    }
    seconds.split_off(WARM_UP)
}

const LOADS: [(&str, (f64, f64)); 13] = [
    ("log-normal", USUAL),
    ("pareto", HARD),
    ("lengths", USUAL),
    ("prefills", USUAL),
    ("experts", USUAL),
    ("spike in all_reduce", USUAL),
    ("spike in every attn", USUAL),
    ("spike in one attn", HARD),
    ("periodic", USUAL),
    ("host blocks", USUAL),
    ("changing shape", USUAL),
    ("rare long step with a field", USUAL),
    ("short steps of two models", HARD),
];

/// Names the load that a child process is to run.
const CHOSEN_LOAD: &str = "ACCURACY_LOAD";

/// In a child process of [`run_all`], runs its load. Gives the load, its limits and what happened in each second.
pub fn run_chosen() -> Option<(&'static str, (f64, f64), Vec<Second>)> {
    let chosen = std::env::var(CHOSEN_LOAD).ok()?;
    let (load, limits) = LOADS.into_iter().find(|(load, _)| *load == chosen)?;
    let sim = Sim::start();
    Some((load, limits, run(&sim.gpu(0), load)))
}

/// Runs this program again for each load, with these arguments, and passes on what each prints. Gives those that fail.
pub fn run_all(arguments: &[&str]) -> Vec<&'static str> {
    let children = LOADS.map(|(load, _)| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        (load, command.args(arguments).env(CHOSEN_LOAD, load).stdout(Stdio::piped()).spawn().unwrap())
    });
    let mut failed = Vec::new();
    for (load, child) in children {
        let output = child.wait_with_output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        let line = text.lines().find(|line| line.starts_with(load));
        println!("{}", line.unwrap_or(load));
        failed.extend((line.is_none() || !output.status.success()).then_some(load));
    }
    failed
}
