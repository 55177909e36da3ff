//! The one rule that gives a verdict from kernel records.

use crate::model::{VERDICT_SHARE, Verdict};
use crate::profile::text::format::{percent, share};

/// The host holds a step up if the GPU waits for it for this share of the step.
const HOST_SHARE: f64 = 0.5;
/// Idle time of one cause is worth a mention from this share. So much unexplained time rules out an unclear verdict.
const NOTABLE_SHARE: f64 = 0.15;

/// What held a stretch of time up. It refines [`Verdict`], which events alone can give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Bound {
    Host,
    PartlyHost,
    Gpu,
    Communication,
    Copies,
    CannotTell,
}

impl Bound {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Host => "host-bound",
            Self::PartlyHost => "partly host-bound",
            Self::Gpu => "GPU-bound",
            Self::Communication => "communication-bound",
            Self::Copies => "copy-bound",
            Self::CannotTell => "cannot tell",
        }
    }

    pub(crate) fn coarse(self) -> Verdict {
        match self {
            Self::Host => Verdict::HostBound,
            Self::Gpu | Self::Communication | Self::Copies => Verdict::GpuBound,
            Self::PartlyHost | Self::CannotTell => Verdict::CannotTell,
        }
    }

    pub(super) fn from_events(verdict: Verdict) -> Self {
        match verdict {
            Verdict::HostBound => Self::Host,
            Verdict::GpuBound => Self::Gpu,
            _ => Self::CannotTell,
        }
    }
}

/// A stretch of one device's time. Each instant is in one part at most. The rest is the short gaps that a GPU needs
/// between kernels that are already queued.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TimeSplit {
    pub(crate) all_ns: u64,
    pub(crate) compute_ns: u64,
    /// Collectives while no other kernel ran.
    pub(crate) communication_ns: u64,
    /// Copies and fills while no kernel ran.
    pub(crate) copies_ns: u64,
    /// Gaps in which the GPU waited for the host to launch work.
    pub(crate) late_ns: u64,
    /// Long gaps in which work had been launched, and waited for something else.
    pub(crate) blocked_ns: u64,
    /// Gaps that missing records could explain.
    pub(crate) unknown_ns: u64,
}

impl TimeSplit {
    pub(crate) fn busy_ns(&self) -> u64 {
        self.compute_ns + self.communication_ns + self.copies_ns
    }

    /// The time that is left once `part`, which lies inside this stretch, is taken out.
    pub(super) fn without(self, part: Self) -> Self {
        Self {
            all_ns: self.all_ns - part.all_ns,
            compute_ns: self.compute_ns - part.compute_ns,
            communication_ns: self.communication_ns - part.communication_ns,
            copies_ns: self.copies_ns - part.copies_ns,
            late_ns: self.late_ns - part.late_ns,
            blocked_ns: self.blocked_ns - part.blocked_ns,
            unknown_ns: self.unknown_ns - part.unknown_ns,
        }
    }

    fn with_work_ns(&self) -> u64 {
        self.all_ns - self.late_ns - self.blocked_ns - self.unknown_ns
    }

    /// A verdict is given only if it holds whatever happened in the unknown time.
    pub(super) fn judge(&self) -> Bound {
        let of_all = |ns| share(ns, self.all_ns);
        let has_work = of_all(self.with_work_ns()) > VERDICT_SHARE;
        let (transfer_ns, transfer) =
            (self.communication_ns, Bound::Communication).max((self.copies_ns, Bound::Copies));
        if of_all(self.late_ns) >= HOST_SHARE {
            Bound::Host
        } else if transfer_ns > (self.compute_ns + self.unknown_ns).max(self.late_ns).max(self.blocked_ns) {
            transfer
        } else if has_work {
            Bound::Gpu
        } else if of_all(self.unknown_ns) >= NOTABLE_SHARE || self.blocked_ns >= self.late_ns {
            Bound::CannotTell
        } else {
            Bound::PartlyHost
        }
    }

    /// The figures behind the verdict. `whole` is what the stretch is called, such as `a step`.
    pub(super) fn reason(&self, whole: &str) -> String {
        let part = |ns| format!("{} of {whole}", percent(ns, self.all_ns));
        let idle = part(self.all_ns - self.busy_ns());
        match self.judge() {
            Bound::Host | Bound::PartlyHost => format!("the GPU is idle for {idle}"),
            Bound::Communication => {
                format!("the GPU does nothing but communicate for {}", part(self.communication_ns))
            }
            Bound::Copies => format!("the GPU does nothing but copy for {}", part(self.copies_ns)),
            Bound::Gpu if share(self.late_ns, self.all_ns) >= NOTABLE_SHARE => {
                format!(
                    "the GPU has work for {}, and waits for the host for {}",
                    part(self.with_work_ns()),
                    percent(self.late_ns, self.all_ns)
                )
            }
            Bound::Gpu if share(self.busy_ns(), self.all_ns) > VERDICT_SHARE => {
                format!("the GPU is busy for {}", part(self.busy_ns()))
            }
            Bound::Gpu => format!("the GPU has work running or queued for {}", part(self.with_work_ns())),
            Bound::CannotTell if self.all_ns == 0 => "the GPU's work took no measurable time".to_owned(),
            Bound::CannotTell if self.unknown_ns > self.blocked_ns => {
                format!("records of launches or kernels are missing for {}", part(self.unknown_ns))
            }
            Bound::CannotTell => {
                format!("the GPU is idle for {idle}, mostly after its next work had been launched")
            }
        }
    }
}
