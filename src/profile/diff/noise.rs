//! How much a series of steps says about the next run.

/// A series is cut into this many blocks of consecutive steps, to see whether it drifts.
pub(super) const BLOCKS: usize = 10;
/// Without drift, the blocks vary by over this many times what single steps predict in only 1 series of 30.
const CHANCE_FACTOR: f64 = 2.0;
/// Chance gives over this factor in fewer than 1 series of 1,000, so the series surely drifts.
pub(super) const SURE_FACTOR: f64 = 3.5;

/// How many times more the mean of `values` varies than it would if they were independent.
///
/// A server's load drifts, so that neighbouring steps are alike, and a thousand steps may say no more than twenty.
pub(super) fn drift_factor(values: &[f64]) -> f64 {
    if values.len() < 2 * BLOCKS {
        return 1.0;
    }
    let block = |n: usize| mean(&values[n * values.len() / BLOCKS..(n + 1) * values.len() / BLOCKS]);
    let blocks: Vec<_> = (0..BLOCKS).map(block).collect();
    let factor = variance_of_mean(&blocks) / variance_of_mean(values);
    if !factor.is_finite() || factor <= CHANCE_FACTOR {
        return 1.0;
    }
    if factor <= SURE_FACTOR {
        return factor;
    }
    // A slow drift makes neighbouring blocks alike too. So few blocks understate that, which Kendall's term corrects.
    let (center, count) = (mean(&blocks), BLOCKS as f64);
    let products: f64 = blocks.windows(2).map(|pair| (pair[0] - center) * (pair[1] - center)).sum();
    let seen = products / blocks.iter().map(|block| (block - center).powi(2)).sum::<f64>();
    let correlation = (seen + (1.0 + 3.0 * seen) / count).clamp(0.0, 0.99);
    (factor * (1.0 + correlation) / (1.0 - correlation)).min(values.len() as f64)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The variance of the mean of two or more independent values.
pub(super) fn variance_of_mean(values: &[f64]) -> f64 {
    let (center, count) = (mean(values), values.len() as f64);
    values.iter().map(|value| (value - center).powi(2)).sum::<f64>() / (count - 1.0) / count
}

/// The quantile of Student's t that matches the normal quantile `z`, by the first terms of Fisher's expansion.
pub(super) fn student_t(z: f64, freedom: f64) -> f64 {
    z + (z.powi(3) + z) / (4.0 * freedom)
        + (5.0 * z.powi(5) + 16.0 * z.powi(3) + 3.0 * z) / (96.0 * freedom.powi(2))
}
