//! Ties kernels, copies and fills to spans, also inside replayed graphs. This is plain code over plain records: all
//! foreign calls are in `cupti` and `cuda`. A kernel is never put under a span that may be wrong.
//!
//! A callback on each launch leaves the thread's innermost span in the `inbox`, under the launch's correlation id.
//! CUPTI later returns records with the same id, and the `join` pairs them up, for the `metric` and for what each
//! `recording` has `collected`. The `tracer` holds these parts, and the `observer` is what the layer and the worker
//! call.
//!
//! The `live` metric is exact, or sampled in `windows` of whole `steps`. Each window gives a `lesson`, whose `ratios` the
//! `estimator` applies to measured time.
//!
//! For graphs, the `marker` notes during a `capture` which nodes each span creates, and `placement` finds that
//! capture again from a replay's records.

#[cfg(test)]
mod accuracy;
mod assemble;
mod calls;
mod capture;
mod capturer;
mod collected;
mod estimator;
mod inbox;
mod join;
mod launch;
mod lesson;
mod live;
mod marker;
mod metric;
mod notes;
mod observer;
mod placement;
mod ratios;
mod recording;
mod replay;
mod spans;
mod steps;
mod timed_on;
mod tracer;
mod windows;

pub(crate) use observer::Kernels;
pub(crate) use recording::KernelRecording;
