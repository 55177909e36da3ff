//! Conditions that keep the layer from giving all its numbers.

use std::fmt;

/// Declares the kinds, each with its label and the sentences that tell a user what to do.
macro_rules! problems {
    ($($problem:ident $label:literal $advice:literal,)*) => {
        /// Something that is wrong for as long as it holds: `gpu.layer.problems`. It shows as advice for people to read.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Problem {
            $(#[doc = concat!("`", $label, "`: ", $advice)] $problem,)*
        }

        impl Problem {
            /// Every kind, so that an exporter can start its gauges at zero.
            pub const ALL: &[Self] = &[$(Self::$problem),*];

            /// The name used in metrics.
            pub fn label(self) -> &'static str {
                match self { $(Self::$problem => $label,)* }
            }
        }

        impl fmt::Display for Problem {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$problem => $advice,)* })
            }
        }
    };
}

problems! {
    WrongStream "wrong_stream" "Nothing runs on a bound stream, so its times are withheld: check the bind, which must \
        name the stream that the kernels are launched on.",
    SharedStream "shared_stream" "Several threads launch on one stream at once, so some of its time is under no span: \
        give each thread a stream of its own, or let them take turns.",
    Unbound "unbound" "No stream is bound: on each launching thread, keep `let _bound = Stream::from(stream).bind();` \
        alive, or set `Builder::default_stream`.",
    NoContext "no_context" "The bound thread has no CUDA context: open the device on it first, or bind \
        `Stream::from(a cudarc stream)`.",
    NoDriver "no_driver" "There is no CUDA driver, or one that is too old, so nothing can be timed.",
    GpuStalled "gpu_stalled" "A stream has unfinished work, and has made no progress for the stall timeout.",
    StepBlocked "step_blocked" "A step has made no progress for the stall timeout. Its thread may be waiting for \
        something other than the GPU.",
    LabelLimit "label_limit" "A field has more values, or the fields have more combinations, than the limit, so later \
        ones are counted as `(other)`: list fewer fields in `Builder::attributes`.",
    PathLimit "path_limit" "There are more call paths than the limit, so later ones are counted without the spans \
        around them: hide some spans with `Builder::filter`.",
    SinkFailed "sink_failed" "A sink panicked, and gets no more samples.",
    WorkerStuck "worker_stuck" "The worker thread has reported nothing for 5 seconds, so the figures are out of date: \
        it is blocked in the CUDA driver or in a sink.",
    WorkerFailed "worker_failed" "The worker thread panicked or could not be started, so nothing more is timed.",
}
