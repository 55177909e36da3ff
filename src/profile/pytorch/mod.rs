//! PyTorch's `torch.autograd.profiler_util`, for events from anywhere. It needs no layer and no GPU.

mod names;

pub use super::format::{format_memory, format_time, format_time_share};
pub use names::{MEMORY_EVENT_NAME, StringTable, demangle, filter_name, filter_stack_entry, rewrite_name};
