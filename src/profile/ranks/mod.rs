//! The processes of one job, side by side. A straggler is found from durations alone, so clocks need not agree.

mod job;
mod rounds;

pub use job::Ranks;
