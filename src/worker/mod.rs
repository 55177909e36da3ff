//! The cold path: one thread that reads finished events, works out times, and hands them to the sinks.
//!
//! A thread's messages go through its [`reader`] to the [`timeline`] of their stream, where they wait for the [`poller`]
//! to read their events. Finished entries and times go to the [`outputs`], and from there to recordings and batches.

mod activity;
mod collector;
mod entries;
mod event_cost;
mod flight;
mod gpu_clock;
mod incidents;
mod kernel_nodes;
mod label_history;
mod labels;
mod log;
mod outputs;
mod poller;
mod position;
mod reader;
mod results;
mod shutdown;
mod stream_check;
mod thread;
mod timeline;
mod tracker;
mod tree;

pub(crate) use self::collector::{Collected, CollectorOptions};
pub(crate) use self::log::Log;
pub(crate) use self::reader::EntryTotals;
pub(crate) use self::thread::Worker;
