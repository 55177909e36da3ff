//! Whether a step was held up by the host or by the GPU.

use std::fmt;

/// What held a step up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// The GPU kept running out of work. Fewer launches or less host work would help; faster kernels would not.
    HostBound,
    /// The GPU had work queued for most of the step.
    GpuBound,
    /// The step was not timed, has too few spans inside it, waits for the GPU between them, or is a mix.
    CannotTell,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::HostBound => "host-bound",
            Self::GpuBound => "GPU-bound",
            Self::CannotTell => "cannot tell",
        })
    }
}
