//! Numbers as PyTorch's profiler writes them.

/// Microseconds as `us`, `ms` or `s`, with three decimals.
pub fn format_time(time_us: f64) -> String {
    match time_us {
        1e6.. => format!("{:.3}s", time_us / 1e6),
        1e3.. => format!("{:.3}ms", time_us / 1e3),
        _ => format!("{time_us:.3}us"),
    }
}

/// A percentage with two decimals, or `NaN` if the total is zero.
pub fn format_time_share(time_us: f64, total_time_us: f64) -> String {
    if total_time_us == 0.0 { "NaN".to_owned() } else { format!("{:.2}%", time_us * 100.0 / total_time_us) }
}

/// Bytes as `b`, `Kb`, `Mb` or `Gb`, in powers of 1,024.
pub fn format_memory(bytes: i64) -> String {
    let units = [(1u64 << 30, "Gb"), (1 << 20, "Mb"), (1 << 10, "Kb")];
    match units.into_iter().find(|&(size, _)| bytes.unsigned_abs() >= size) {
        Some((size, unit)) => format!("{:.2} {unit}", bytes as f64 / size as f64),
        None => format!("{bytes} b"),
    }
}

/// Such as `1.5 GiB`. [`format_memory`] is for the tables that have to look like PyTorch's.
pub(crate) fn format_bytes(bytes: i64) -> String {
    let units = [(1u64 << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    match units.into_iter().find(|&(size, _)| bytes.unsigned_abs() >= size) {
        Some((size, unit)) => format!("{:.1} {unit}", bytes as f64 / size as f64),
        None => format!("{bytes} B"),
    }
}

/// The cell of a value that is not known.
pub(crate) const MISSING: &str = "--";

pub(crate) fn micros(ns: u64) -> f64 {
    ns as f64 / 1e3
}

pub(crate) fn format_ns(ns: u64) -> String {
    format_time(micros(ns))
}

/// The power of 1,000 that suits a count, as a factor and a prefix.
pub(crate) fn scale(count: f64) -> (f64, &'static str) {
    const SCALES: [(f64, &str); 6] =
        [(1.0, ""), (1e-3, "K"), (1e-6, "M"), (1e-9, "G"), (1e-12, "T"), (1e-15, "P")];
    SCALES[((count.log10() / 3.0) as usize).min(SCALES.len() - 1)]
}

/// Such as `1.250M`.
pub(crate) fn scaled(rate: f64) -> String {
    let (factor, prefix) = scale(rate);
    format!("{:.3}{prefix}", rate * factor)
}

/// `part` of `whole`, from 0 to 1.
pub(crate) fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

/// A share in whole percent, which is 0% only for nothing and 100% only for all.
pub(crate) fn percent(part: u64, whole: u64) -> String {
    match share(part, whole) * 100.0 {
        ..1.0 if part > 0 => "under 1%".to_owned(),
        99.5.. if part < whole => "over 99%".to_owned(),
        percent => format!("{percent:.0}%"),
    }
}

/// `1 step`, `2 steps`.
pub(crate) fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `1 entry`, `2 entries`.
pub(crate) fn count_entries(count: u64) -> String {
    format!("{count} {}", if count == 1 { "entry" } else { "entries" })
}
