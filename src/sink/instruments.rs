//! The metrics that the layer exports. Their names are a promise to users.

pub(crate) struct Instrument {
    pub(super) name: &'static str,
    pub(super) unit: &'static str,
    pub(super) description: &'static str,
}

const fn instrument(name: &'static str, unit: &'static str, description: &'static str) -> Instrument {
    Instrument { name, unit, description }
}

pub(super) const DURATION: Instrument =
    instrument("gpu.span.duration", "s", "Elapsed stream time of timed span entries, idle gaps included.");
pub(super) const CALLS: Instrument =
    instrument("gpu.span.calls", "{call}", "Span entries on threads with a bound stream, timed or not.");
pub(super) const TIME: Instrument = instrument(
    "gpu.span.time",
    "s",
    "Elapsed stream time of spans less their children, idle gaps included, scaled up for sampling.",
);
pub(super) const KERNEL_TIME: Instrument = instrument(
    "gpu.span.kernel_time",
    "s",
    "Time of the kernels, copies and fills that spans launched themselves.",
);
pub(super) const WORK: Instrument =
    instrument("gpu.span.work", "{item}", "The work field of spans, scaled up like gpu.span.time.");
pub(super) const HOST_DURATION: Instrument =
    instrument("gpu.step.host_duration", "s", "Host time of timed steps, from enter to exit.");
pub(super) const LAG: Instrument =
    instrument("gpu.step.lag", "s", "How long after the host exited a step the GPU finished it.");
pub(super) const UNTIMED: Instrument =
    instrument("gpu.layer.untimed", "{entry}", "Span entries that are not in gpu.span.duration, by reason.");
pub(super) const INCIDENTS: Instrument =
    instrument("gpu.layer.incidents", "{incident}", "GPU faults and stalls that were reported.");
pub(super) const OVERHEAD: Instrument = instrument(
    "gpu.layer.overhead",
    "s",
    "Calibrated cost of the layer's events, on the host or the stream.",
);
pub(super) const PENDING: Instrument =
    instrument("gpu.layer.pending", "{entry}", "Span entries that the host has exited and the GPU has not.");
pub(super) const PENDING_AGE: Instrument =
    instrument("gpu.layer.pending_age", "s", "Age of the oldest unfinished event or open step.");

/// Bucket bounds from `10^first` seconds up to but not including `10^last`, with `steps` hundredths in each decade.
fn decades(first: i32, last: i32, steps: &[u32]) -> impl Iterator<Item = f64> {
    // Dividing two exact numbers gives the float nearest to the decimal, so bounds print short.
    (first..last)
        .flat_map(move |decade| steps.iter().map(move |&step| f64::from(step) / 10f64.powi(2 - decade)))
}

/// The bucket bounds of `gpu.span.duration`, in seconds, from a microsecond to a minute. They are at most 15%
/// apart from 100 us to 1 s, where a regression has to show, and wider outside.
pub fn duration_buckets() -> Vec<f64> {
    const WIDE: [u32; 5] = [100, 160, 250, 400, 630];
    const FINE: [u32; 20] =
        [100, 112, 125, 140, 160, 180, 200, 224, 250, 280, 315, 355, 400, 450, 500, 560, 630, 710, 800, 900];
    decades(-6, -4, &WIDE).chain(decades(-4, 0, &FINE)).chain(decades(0, 2, &WIDE)).collect()
}

#[cfg(feature = "opentelemetry")]
pub(super) fn coarse_buckets() -> Vec<f64> {
    decades(-6, 2, &[100, 200, 500]).collect()
}
