//! The numbers that events and averages both have.

use std::ops::AddAssign;
use std::str::FromStr;

use crate::error::{Error, Result};

/// The times, in microseconds, and memory, in bytes, of one event or summed over several.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Totals {
    /// How many events there are.
    pub count: u64,
    /// Floating-point operations.
    pub flops: i64,
    /// Host time, children included.
    pub cpu_time_total: f64,
    /// Host time less the children's.
    pub self_cpu_time_total: f64,
    /// GPU time, children included.
    pub cuda_time_total: f64,
    /// GPU time less the children's.
    pub self_cuda_time_total: f64,
    /// Host memory, children included.
    pub cpu_memory_usage: i64,
    /// Host memory less the children's.
    pub self_cpu_memory_usage: i64,
    /// GPU memory, children included.
    pub cuda_memory_usage: i64,
    /// GPU memory less the children's.
    pub self_cuda_memory_usage: i64,
}

impl Totals {
    /// The mean host time, or 0 without events.
    pub fn cpu_time(&self) -> f64 {
        self.mean(self.cpu_time_total)
    }

    /// The mean GPU time, or 0 without events.
    pub fn cuda_time(&self) -> f64 {
        self.mean(self.cuda_time_total)
    }

    fn mean(&self, total: f64) -> f64 {
        if self.count == 0 { 0.0 } else { total / self.count as f64 }
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.cpu_time_total += other.cpu_time_total;
        self.self_cpu_time_total += other.self_cpu_time_total;
        self.cuda_time_total += other.cuda_time_total;
        self.self_cuda_time_total += other.self_cuda_time_total;
        let add = |sum: &mut i64, more| *sum = sum.saturating_add(more);
        add(&mut self.flops, other.flops);
        add(&mut self.cpu_memory_usage, other.cpu_memory_usage);
        add(&mut self.self_cpu_memory_usage, other.self_cpu_memory_usage);
        add(&mut self.cuda_memory_usage, other.cuda_memory_usage);
        add(&mut self.self_cuda_memory_usage, other.self_cuda_memory_usage);
    }
}

/// Declares an enum that picks one of the [`Totals`], and parses from PyTorch's name for it.
macro_rules! keys {
    ($(#[$doc:meta])* $name:ident $what:literal { $($key:ident $field:ident $(($($call:tt)*))?,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = concat!("[`", stringify!($field), "`](Totals::", stringify!($field), ").")] $key,)*
        }

        impl $name {
            pub(super) fn of(self, totals: &Totals) -> f64 {
                match self { $(Self::$key => totals.$field$(($($call)*))? as f64,)* }
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self> {
                match name {
                    $(stringify!($field) => Ok(Self::$key),)*
                    _ => {
                        let known = [$(stringify!($field)),*].join(", ");
                        Err(Error::invalid_input(format!("{name:?} is no {}: use one of {known}", $what)))
                    }
                }
            }
        }
    };
}

keys! {
    /// What a table is sorted by, the largest first. It parses from PyTorch's names.
    SortBy "sort key" {
        Count count,
        Flops flops,
        CpuTime cpu_time(),
        CudaTime cuda_time(),
        CpuTimeTotal cpu_time_total,
        SelfCpuTimeTotal self_cpu_time_total,
        CudaTimeTotal cuda_time_total,
        SelfCudaTimeTotal self_cuda_time_total,
        CpuMemoryUsage cpu_memory_usage,
        SelfCpuMemoryUsage self_cpu_memory_usage,
        CudaMemoryUsage cuda_memory_usage,
        SelfCudaMemoryUsage self_cuda_memory_usage,
    }
}

keys! {
    /// What exported stacks are weighed by. It parses from PyTorch's names.
    StackMetric "metric for stacks" {
        SelfCpuTimeTotal self_cpu_time_total,
        SelfCudaTimeTotal self_cuda_time_total,
    }
}
