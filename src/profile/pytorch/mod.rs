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
//!
//! # Quirks that are kept
//!
//! - Merging an event into a parent of the same name loses the parent's own kernels.
//! - A name of 52 characters or more is cut to 52 and gets `...`.
//! - A table shows five frames of a stack, and writes memory as `Kb` and `b`.
//! - A `sequence_nr` of -1 matches like any other.
//!
//! # Bugs that are not
//!
//! | In PyTorch | Here |
//! | --- | --- |
//! | Nodes that share a thread id lose their nesting | Each node and thread nests by itself |
//! | With FLOPs and stacks, titles and cells are in different orders | FLOPs come first in both |
//! | Absent FLOPs or stacks crash tables and averages | They count as 0 and empty |
//! | Trace names are not escaped; a list with none crashes the export | Valid JSON; `[]` |
//! | A share of a zero total crashes the table | `NaN` |
//! | Deep nesting overflows the stack | Any depth works |
//!
//! Demangling is by the crate `cpp_demangle`. It spells a few rare types differently from GNU, such as
//! `std::nullptr_t` for `decltype(nullptr)`.
//!
//! The crate's other counterparts of PyTorch differ from it in these ways:
//!
//! | In PyTorch | Here |
//! | --- | --- |
//! | `nvtx.range` skips its pop on an error | The guard always pops |
//! | `reraise` can lose the message | The message and the original error are kept |
//! | A module's error, or no threads or iterations, crashes the benchmark | Errors |
//! | The benchmark's trace is empty | It has the calling threads |
//! | `cuda:200` wraps to -56; an optional device with no GPU is `None` | Errors |
//! | An empty unflattened buffer gets the shape `[0]` | It keeps its shape |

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

pub use crate::profile::text::format::{format_memory, format_time, format_time_share};
