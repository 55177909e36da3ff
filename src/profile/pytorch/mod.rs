//! PyTorch's `torch.autograd.profiler_util`, for events from anywhere. It needs no layer and no GPU.
//!
//! Results are those of PyTorch 1.10 and 1.11, quirks included. Times are microseconds and memory is bytes.
//!
//! ```
//! use tracing_cuda::profile::pytorch::{EventList, FunctionEvent, KeyOptions, SortBy};
//!
//! let mut events = EventList::new(vec![
//!     FunctionEvent::new(1, "linear", 1, 0.0, 50.0),
//!     FunctionEvent::new(2, "addmm", 1, 10.0, 45.0),
//! ]);
//! events.build_tree()?;
//! let averages = events.key_averages(KeyOptions::default())?;
//! assert_eq!(averages[0].totals().self_cpu_time_total, 15.0);
//! println!("{}", averages.table().sort_by(SortBy::SelfCpuTimeTotal).row_limit(10));
//! # Ok::<(), tracing_cuda::Error>(())
//! ```

mod average;
mod event;
mod export;
mod forest;
mod from_profile;
mod list;
mod memory;
mod names;
mod table;
mod totals;
mod tree;

pub use average::{Averages, FunctionEventAvg, KeyOptions};
pub use event::{DeviceType, FunctionEvent, Interval, Kernel};
pub use list::{EventList, EventRef};
pub use memory::MemRecordsAcc;
pub use names::{MEMORY_EVENT_NAME, StringTable, demangle, filter_name, filter_stack_entry, rewrite_name};
pub use table::Table;
pub use totals::{SortBy, StackMetric, Totals};

pub use super::format::{format_memory, format_time, format_time_share};
