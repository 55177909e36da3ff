//! The gauge `gpu.layer.problems`.

use std::sync::mpsc;

use sim::Sim;
use tracing::info_span;
use tracing_cuda::{Batch, Builder, Problem, builder};

use crate::page::page_after;
use crate::{PATIENCE, decode, eventually, under, value};

/// The kinds that hold. Every other kind must be on the page as zero.
pub fn problems(page: &str) -> Vec<&'static str> {
    let holds = |kind: &&str| value(page, "gpu_layer_problems", &format!("kind=\"{kind}\"")) == 1.0;
    Problem::ALL.iter().map(|problem| problem.label()).filter(holds).collect()
}

/// Adds a sink that blocks the worker until the sender is dropped.
pub fn with_blocking_sink(builder: Builder) -> (Builder, mpsc::Sender<()>) {
    let (release, blocked) = mpsc::channel();
    (builder.sink(move |_: &Batch| _ = blocked.recv()), release)
}

#[test]
fn a_healthy_program_has_every_kind_at_zero() {
    let sim = Sim::start();
    let page = page_after(builder(), &sim, || decode(&sim, 5));
    assert_eq!(problems(&page), [""; 0]);
    assert_eq!(value(&page, "gpu_layer_unattributed_time_seconds_total", ""), 0.0);
}

#[test]
fn a_program_with_no_bind_has_a_problem_until_it_binds() {
    let sim = Sim::start();
    let (layer, gpu) = builder().prometheus().build();
    under(layer, || {
        info_span!("step").in_scope(|| ());
        eventually(|| problems(&gpu.prometheus_text()) == ["unbound"]);
        decode(&sim, 1);
        eventually(|| problems(&gpu.prometheus_text()).is_empty());
    });
}

#[test]
fn a_blocked_worker_shows_until_it_goes_on() {
    let _sim = Sim::start();
    let (builder, release) = with_blocking_sink(builder().prometheus());
    let (_layer, gpu) = builder.build();
    eventually(|| problems(&gpu.prometheus_text()) == ["worker_stuck"]);
    drop(release);
    assert!(gpu.flush(PATIENCE));
    assert_eq!(problems(&gpu.prometheus_text()), [""; 0]);
}
