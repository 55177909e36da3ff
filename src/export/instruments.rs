//! The metrics that the layer exports. Their names are a promise to users.

pub(crate) struct Instrument {
    pub(super) name: &'static str,
    pub(super) kind: InstrumentKind,
    pub(super) unit: &'static str,
    pub(super) description: &'static str,
}

#[derive(Clone, Copy)]
pub(super) enum InstrumentKind {
    /// A counter of whole things.
    Count,
    /// A counter with fractions.
    Sum,
    /// With its bucket bounds.
    Histogram(fn() -> Vec<f64>),
    Gauge,
}

impl Instrument {
    /// The name that Prometheus gives the OpenTelemetry metric, so that one dashboard serves every exporter.
    pub(super) fn prometheus_name(&self) -> String {
        let unit = match self.unit {
            "s" => "_seconds",
            "By" => "_bytes",
            _ => "",
        };
        let suffix =
            if matches!(self.kind, InstrumentKind::Count | InstrumentKind::Sum) { "_total" } else { "" };
        format!("{}{unit}{suffix}", self.name.replace('.', "_"))
    }
}

/// Defines each instrument, and `ALL`.
macro_rules! instruments {
    ($($constant:ident: $name:literal, $kind:expr, $unit:literal, $description:literal;)*) => {
        $(pub(super) const $constant: &Instrument =
            &Instrument { name: $name, kind: $kind, unit: $unit, description: $description };)*
        pub(super) const ALL: &[&Instrument] = &[$($constant),*];
    };
}

instruments! {
    DURATION: "gpu.span.duration", InstrumentKind::Histogram(duration_buckets), "s",
        "Elapsed stream time of a sample of span entries, idle gaps included.";
    CALLS: "gpu.span.calls", InstrumentKind::Count, "{call}",
        "Span entries on threads with a bound stream, timed or not.";
    TIME: "gpu.span.time", InstrumentKind::Sum, "s",
        "Estimated elapsed stream time of all entries of a span, less their children, idle gaps included.";
    KERNEL_TIME: "gpu.span.kernel_time", InstrumentKind::Sum, "s",
        "Time of the kernels, copies and fills that spans launched themselves.";
    WORK: "gpu.span.work", InstrumentKind::Sum, "{item}",
        "The work field of spans, summed over all entries.";
    HOST_DURATION: "gpu.step.host_duration", InstrumentKind::Histogram(coarse_buckets), "s",
        "Host time of timed steps, from enter to exit.";
    LAG: "gpu.step.lag", InstrumentKind::Histogram(coarse_buckets), "s",
        "How long after the host exited a step the GPU finished it.";
    VERDICTS: "gpu.step.verdicts", InstrumentKind::Count, "{step}",
        "Steps that showed what held them up, by verdict.";
    UNTIMED: "gpu.layer.untimed", InstrumentKind::Count, "{entry}",
        "Span entries that are not in gpu.span.duration, by reason.";
    INCIDENTS: "gpu.layer.incidents", InstrumentKind::Count, "{incident}",
        "GPU faults, stalls and failed calls that were reported.";
    OVERHEAD: "gpu.layer.overhead", InstrumentKind::Sum, "s",
        "Calibrated cost of the layer, on the host or the stream.";
    UNSAMPLED_TIME: "gpu.layer.unsampled_time", InstrumentKind::Sum, "s",
        "The part of gpu.span.time that was split among spans with no sample from that kind of step.";
    UNATTRIBUTED_TIME: "gpu.layer.unattributed_time", InstrumentKind::Sum, "s",
        "Time on streams that several threads launched on at once, which is under no span.";
    MEMORY_LIMIT: "hw.gpu.memory.limit", InstrumentKind::Gauge, "By",
        "All of a device's memory.";
    MEMORY_USAGE: "hw.gpu.memory.usage", InstrumentKind::Gauge, "By",
        "A device's memory that is not free, whichever process has it.";
    MEMORY_STATE: "gpu.memory", InstrumentKind::Gauge, "By",
        "A device's memory by state: pool_used, pool_unused, graphs, outside_pool and free.";
    MEMORY_HELD: "gpu.span.memory.held", InstrumentKind::Gauge, "By",
        "The pool's bytes in use by the step that allocated them, if the newest are freed first.";
    MEMORY_KEPT: "gpu.span.memory.kept", InstrumentKind::Gauge, "By",
        "Bytes that a span has allocated less those it has freed, without its children.";
    MEMORY_PEAK: "gpu.span.memory.peak", InstrumentKind::Gauge, "By",
        "The most bytes that were seen in use in the pool while a span ran.";
    PROBLEMS: "gpu.layer.problems", InstrumentKind::Gauge, "{problem}",
        "1 while a kind of problem holds, and otherwise 0.";
    PENDING: "gpu.layer.pending", InstrumentKind::Gauge, "{entry}",
        "Span entries that the host has exited and the GPU has not.";
    PENDING_AGE: "gpu.layer.pending_age", InstrumentKind::Gauge, "s",
        "Age of the oldest unfinished event or open step.";
    KERNEL_TIME_ERROR: "gpu.layer.kernel_time_error", InstrumentKind::Gauge, "{share}",
        "Estimated share of sampled gpu.span.kernel_time that is missing or under the wrong span, from 0 to 1.";
    SPLIT_ERROR: "gpu.layer.split_error", InstrumentKind::Gauge, "{share}",
        "Estimated share of gpu.span.time that sampling puts under the wrong span, from 0 to 1.";
}

#[cfg(any(feature = "opentelemetry", feature = "metrics"))]
pub(super) fn gauges() -> impl Iterator<Item = &'static Instrument> {
    ALL.iter().copied().filter(|instrument| matches!(instrument.kind, InstrumentKind::Gauge))
}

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

fn coarse_buckets() -> Vec<f64> {
    decades(-6, 2, &[100, 200, 500]).collect()
}
