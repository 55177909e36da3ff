//! Why an entry has no GPU time.

use std::fmt;

/// Declares the reasons, each with its label and its explanation.
macro_rules! reasons {
    ($($reason:ident $label:literal $why:literal,)*) => {
        /// Why an entry has no GPU time. It shows as a phrase for people to read.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Untimed {
            $(#[doc = concat!("`", $label, "`: ", $why, ".")] $reason,)*
        }

        impl Untimed {
            /// Every reason, so that an exporter can start its counters at zero.
            pub const ALL: &[Self] = &[$(Self::$reason),*];

            /// The name used in metrics and saved profiles.
            pub fn label(self) -> &'static str {
                match self { $(Self::$reason => $label,)* }
            }
        }

        impl fmt::Display for Untimed {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$reason => $why,)* })
            }
        }
    };
}

reasons! {
    Unbound "unbound" "the thread had no stream bound",
    NoDriver "no_driver" "no CUDA driver, or one that is too old",
    NoContext "no_context" "the thread had no CUDA context",
    SampledOut "sampled_out" "skipped to stay within the overhead budget",
    Capturing "capturing" "the stream was being captured into a graph",
    QueueFull "queue_full" "too many events were unfinished on the stream",
    Backlog "backlog" "the worker had fallen behind",
    TooDeep "too_deep" "too many spans were entered at once on the thread",
    Reentrant "reentrant" "entered from inside the layer, or while the thread was ending",
    NeverExited "never_exited" "the thread ended with the span still entered",
    ContextLost "context_lost" "the CUDA context faulted or was destroyed",
    DriverError "driver_error" "a driver call failed",
    Pending "pending" "the GPU had not finished when the report was made",
    InGraph "in_graph" "inside a replayed graph, where only its kernels are timed",
    Imported "imported" "read from the trace of another profiler",
    Unknown "unknown" "the profile gives a reason that this release does not know",
    NegativeTime "negative_time" "its events read a negative time, as under confidential computing",
    WrongStream "wrong_stream" "nothing runs on the bound stream",
}

impl Untimed {
    pub(crate) fn from_label(label: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.label() == label)
    }
}

/// A count for each [`Untimed`] reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct UntimedCounts([u64; Untimed::ALL.len()]);

impl UntimedCounts {
    pub(crate) fn add(&mut self, reason: Untimed, count: u64) {
        self.0[reason as usize] += count;
    }

    pub(crate) fn get(&self, reason: Untimed) -> u64 {
        self.0[reason as usize]
    }

    pub(crate) fn total(&self) -> u64 {
        self.0.iter().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// The reasons that occurred.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Untimed, u64)> + use<> {
        Untimed::ALL.iter().copied().zip(self.0).filter(|&(_, count)| count > 0)
    }

    pub(crate) fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|reason| self.0[reason].saturating_sub(earlier.0[reason])))
    }
}
