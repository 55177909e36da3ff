//! Sampled kernel time over two minutes of loads that vary, with a made-up clock.
//!
//! The windows, their price, the allowance and the estimator are the real ones, at the default budget. Elapsed times are
//! given exactly, so the error of the events' split is not in these figures.

use std::sync::Arc;

use foldhash::HashMap;

use super::estimator::{KernelEstimator, NodeActivity};
use super::lesson::{MeasuredStep, MeasuredSteps, WindowLesson};
use super::ratios::KernelEstimates;
use super::steps::{WholeStep, WindowPiece};
use super::windows::{KernelWindows, window_cost_ns};
use crate::clock::{MILLISECOND, SECOND};
use crate::model::{CallPath, EntryId, Fields, Node, NodeData, PathData, StreamTime};
use crate::sampling::Allowance;
use crate::shared::{KernelPart, LaunchedWork, PathId};

const BUDGET: f64 = 0.01;
const RUN_NS: u64 = 120 * SECOND;
const GAP_NS: f64 = 1500.0;
/// What attaching and detaching took on an H100.
const SWITCH_NS: u64 = 27 * MILLISECOND;
const STEP: PathId = 0;
const ATTN: usize = 3;
const ALL_REDUCE: usize = 6;
/// By path, the calls in a step and the microseconds of each: the step, `norm`, `qkv`, `attn`, `proj`, `mlp`,
/// `all_reduce`, `head` and `sample`.
const MODEL: [(u64, f64); 9] =
    [(1, 0.0), (64, 8.0), (32, 40.0), (32, 70.0), (32, 22.0), (32, 120.0), (1, 700.0), (1, 700.0), (1, 30.0)];

#[derive(Clone, Copy, PartialEq)]
enum Program {
    GpuBound,
    /// Each call takes the host a millisecond, and 23% more while CUPTI records.
    HostBound,
    /// Each call takes the host 60 us, and steps whose kernels are longer than that are GPU-bound.
    Mixed,
    Unbound,
}

struct RunResult {
    misplaced: f64,
    /// The worst error of a span with 5% of the time.
    worst: f64,
    reported: f64,
    cost: f64,
}

fn node(id: PathId) -> Node {
    let path = CallPath(Arc::new(PathData { id, parent: None, site: Arc::default(), device: None }));
    Node(Arc::new(NodeData { id, path, labels: Fields::default() }))
}

/// `load` gives a step's calls and microseconds by path, from two random numbers between 0 and 1.
fn run(program: Program, seed: u64, load: impl Fn(f64, f64) -> Vec<(u64, f64)>) -> RunResult {
    let mut state = seed;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 11) as f64 / (1u64 << 53) as f64
    };
    let allowance = Allowance::new(BUDGET);
    allowance.set_aside_for_windows();
    let (mut windows, mut estimator) = (KernelWindows::default(), KernelEstimator::default());
    let nodes: Vec<_> = (0..MODEL.len() as PathId).map(node).collect();
    let (mut truth, mut found) = ([0.0; MODEL.len()], [0.0; MODEL.len()]);
    let (mut pieces, mut work, mut measured) = (Vec::new(), Vec::new(), MeasuredSteps::default());
    let (mut now, mut opened_at, mut cost_ns, mut reported) = (0, None, 0.0, 0.0);
    while now < RUN_NS {
        let (step, id) = (load(random(), random()), EntryId::MIN.saturating_add(now));
        let (mut estimates, mut elapsed, mut calls) =
            (KernelEstimates::new(), Vec::new(), HashMap::default());
        let excess_us: f64 = step.iter().map(|&(count, micros)| count as f64 * (micros - 60.0)).sum();
        let was_queued = program == Program::GpuBound || (program == Program::Mixed && excess_us > 0.0);
        for (&(count, micros), path) in step.iter().zip(0..) {
            let kernel_ns = count as f64 * micros * 1e3;
            let ns = match program {
                Program::HostBound => count as f64 * if opened_at.is_some() { 1.23e6 } else { 1e6 },
                Program::Mixed if !was_queued => count as f64 * if opened_at.is_some() { 74e3 } else { 60e3 },
                _ => kernel_ns + count as f64 * GAP_NS,
            };
            truth[path as usize] += kernel_ns;
            elapsed.push((path, ns));
            calls.insert(path, count);
            windows.add_calls(&[(path, count)]);
            estimator.estimate(&nodes[path as usize], NodeActivity::of_calls(count), &mut estimates);
            if program != Program::Unbound {
                let time = StreamTime::new(ns, count, was_queued);
                estimator.estimate(&nodes[path as usize], NodeActivity::of_time(time), &mut estimates);
            }
            if opened_at.is_some() && kernel_ns > 0.0 {
                let part = KernelPart { path, device: None, kernel: None };
                work.push(LaunchedWork {
                    thread: 1,
                    at_ns: now,
                    launcher: Some(path),
                    part,
                    ns: kernel_ns as u64,
                });
            }
        }
        let step_ns: f64 = elapsed.iter().map(|(_, ns)| ns).sum();
        let mut whole = WholeStep::Timed(id);
        if program == Program::Unbound {
            let time = StreamTime::new(step_ns, 0, false);
            estimator.estimate(&nodes[STEP as usize], NodeActivity::of_time(time), &mut estimates);
            whole = WholeStep::OnHost(STEP);
        }
        let during_ns = now..now + step_ns as u64;
        now = during_ns.end;
        if program != Program::Unbound {
            estimator.note_step(was_queued);
        }
        if let Some(start_ns) = opened_at {
            measured.insert(id, MeasuredStep { paths: elapsed, was_queued });
            pieces
                .push((WindowPiece { thread: 1, during_ns, step: Some(whole), is_cut: false, calls }, true));
            if windows.close_if_done(&pieces, estimator.lacks_steps(&pieces, &measured), now) {
                let records = pieces.iter().flat_map(|(piece, _)| piece.calls.values()).sum();
                let whole_pieces = pieces.drain(..).map(|(piece, _)| piece).collect();
                estimator.learn(
                    WindowLesson::of_both_kinds(whole_pieces, &std::mem::take(&mut work), &measured),
                    &mut estimates,
                );
                let price_ns = window_cost_ns(now - start_ns, records, SWITCH_NS, false);
                allowance.pay_for_window(price_ns, now);
                (cost_ns, opened_at) = (cost_ns + price_ns, None);
            }
        } else if allowance.window_debt_ns(now) == 0 {
            windows.open(now);
            opened_at = Some(now);
        }
        estimates.iter().for_each(|(_, part, ns)| found[part.path as usize] += ns);
        if now / SECOND > (now - step_ns as u64) / SECOND {
            reported += estimator.error(0.0) * SECOND as f64;
        }
    }
    let all: f64 = truth.iter().sum();
    let errors = || truth.iter().zip(found).map(|(truth, found)| (*truth, (found - truth).abs()));
    RunResult {
        misplaced: errors().map(|(_, error)| error).sum::<f64>() / all,
        worst: errors().filter(|(ns, _)| *ns >= 0.05 * all).map(|(ns, error)| error / ns).fold(0.0, f64::max),
        reported: reported / now as f64,
        cost: cost_ns / now as f64,
    }
}

#[track_caller]
fn assert_accurate(program: Program, load: impl Fn(f64, f64) -> Vec<(u64, f64)>) {
    for seed in 1..=5 {
        let RunResult { misplaced, worst, reported, cost } = run(program, seed, &load);
        println!("misplaced {misplaced:.4}, worst {worst:.4}, reported {reported:.4}, cost {cost:.4}");
        assert!(misplaced <= 0.05 && worst <= 0.1, "{misplaced} was misplaced, and a span was {worst} off");
        assert!(reported < 0.1 && cost < 0.35 * BUDGET, "it reported {reported}, and cost {cost}");
    }
}

fn spike(path: usize) -> impl Fn(f64, f64) -> Vec<(u64, f64)> {
    move |chance, _| {
        let mut step = MODEL.to_vec();
        step[path].1 *= if chance < 0.01 { 50.0 } else { 1.0 };
        step
    }
}

/// One step in ten also has a prompt, which lengthens the layers' kernels.
fn prefills(chance: f64, size: f64) -> Vec<(u64, f64)> {
    let mut step = MODEL.to_vec();
    if chance < 0.1 {
        let scale = 1.0 + 30.0 * size;
        step[1..ALL_REDUCE].iter_mut().for_each(|(_, micros)| *micros *= scale);
        step[ATTN].1 *= 1.0 + size;
    }
    step
}

#[test]
fn a_rare_spike_goes_to_its_span() {
    assert_accurate(Program::GpuBound, spike(ALL_REDUCE));
    assert_accurate(Program::GpuBound, spike(ATTN));
}

#[test]
fn prefills_are_counted_at_their_own_size() {
    assert_accurate(Program::GpuBound, prefills);
}

#[test]
fn prefills_among_host_bound_decodes_are_counted_at_their_own_size() {
    for share in [0.01, 0.1, 0.6] {
        assert_accurate(Program::Mixed, |chance, size| {
            let scale = if chance < share { 2.0 + 30.0 * size } else { 0.2 };
            MODEL.iter().map(|&(calls, micros)| (calls, scale * micros)).collect()
        });
    }
}

#[test]
fn steps_of_one_long_span_get_their_time_with_or_without_a_stream() {
    for program in [Program::GpuBound, Program::Unbound] {
        assert_accurate(program, |_, _| vec![(1, 140_000.0)]);
        assert_accurate(program, |_, size| vec![(1, 40_000.0 + 200_000.0 * size)]);
    }
}

#[test]
fn a_host_bound_program_is_not_biased_by_being_slower_in_windows() {
    assert_accurate(Program::HostBound, |_, _| MODEL.to_vec());
}

#[test]
fn with_no_stream_the_error_covers_an_excess_whose_span_is_not_known() {
    for seed in 1..=3 {
        for result in [run(Program::Unbound, seed, spike(ATTN)), run(Program::Unbound, seed, prefills)] {
            let RunResult { misplaced, worst, reported, .. } = result;
            println!("misplaced {misplaced:.4}, worst {worst:.4}, reported {reported:.4}");
            // The sum of the errors has each misplaced nanosecond twice.
            assert!(reported >= misplaced / 4.0, "{misplaced} was misplaced, and it reported {reported}");
        }
    }
}
