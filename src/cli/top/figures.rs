//! Figures as short text.

const BAR_WIDTH: usize = 10;

pub fn bar(share: f64) -> String {
    const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
    let eighths = (share.clamp(0.0, 1.0) * (8 * BAR_WIDTH) as f64).round() as usize;
    format!("{:BAR_WIDTH$}", "█".repeat(eighths / 8) + EIGHTHS[eighths % 8])
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub fn duration(seconds: f64) -> String {
    scaled(seconds * 1e9, 1000.0, &["ns", "us", "ms", "s"])
}

pub fn count(amount: f64) -> String {
    scaled(amount, 1000.0, &["", "k", "M", "G"])
}

pub fn bytes(amount: i64) -> String {
    let sign = if amount < 0 { "-" } else { "" };
    let units = ["B", "KiB", "MiB", "GiB", "TiB"];
    format!("{sign}{}", scaled(amount.unsigned_abs() as f64, 1024.0, &units))
}

/// Three digits, in the first of `units` that has room for them. Each unit is `step` times the one before.
fn scaled(mut amount: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while amount >= 999.5 && unit + 1 < units.len() {
        amount /= step;
        unit += 1;
    }
    let decimals = if amount > 0.0 { usize::from(amount < 99.95) + usize::from(amount < 9.995) } else { 0 };
    format!("{amount:.decimals$}{}", units[unit])
}
