//! How much longer or shorter than usual a path's segments are under each value of a label.
//!
//! Means are kept by path alone, so that a new tenant starts with all that is known. But two models can share their
//! spans, and an interval that holds steps of both must not be split as if they were of one size. So each value of a
//! label has a scale for each path, which starts at 1, and the scales of a segment's labels are multiplied.

use foldhash::HashMap;

use super::history::miss;
use super::plan::Key;
use super::stretch::LabelKeys;

/// About how many of the latest samples make up a scale.
const MEMORY: f32 = 256.0;
/// The scale of 1 that a new value starts with counts for this many samples.
const FIRST_SAMPLES: f32 = 4.0;
/// Only the product of a scale and a mean is measured. This slight pull keeps a path's scales around 1.
const PULL: f64 = 0.02;
const MOST_SCALES: usize = 64 * 1024;

#[derive(Clone, Copy, Debug)]
struct LabelScale {
    scale: f32,
    samples: f32,
}

#[derive(Debug, Default)]
pub(super) struct LabelScales {
    scales: HashMap<(Key, u32), LabelScale>,
    /// By path, the mean of the scales that its latest samples had.
    means: Vec<f64>,
}

impl LabelScales {
    pub(super) fn of(&self, key: Key, labels: LabelKeys) -> f64 {
        let known = labels.iter().filter_map(|label| self.scales.get(&(key, label)));
        known.map(|known| f64::from(known.scale)).product()
    }

    /// Learns from a sample. `usual_ns` is what its slot usually takes, at a scale of 1.
    pub(super) fn learn(&mut self, key: Key, labels: LabelKeys, ns: f64, usual_ns: f64) {
        if labels.is_empty() {
            return;
        }
        if self.scales.len() >= MOST_SCALES {
            self.forget_rare_values();
        }
        let scale = self.of(key, labels);
        self.means.resize(self.means.len().max(key as usize + 1), 1.0);
        let mean = &mut self.means[key as usize];
        *mean += (scale - *mean) / f64::from(MEMORY);
        let change = (miss(ns.max(0.0), usual_ns * scale) - PULL * mean.ln()) as f32;
        for label in labels.iter() {
            let new = LabelScale { scale: 1.0, samples: FIRST_SAMPLES };
            let own = self.scales.entry((key, label)).or_insert(new);
            own.samples = (own.samples + 1.0).min(MEMORY);
            own.scale = (own.scale * (1.0 + change / own.samples)).clamp(1e-4, 1e4);
        }
    }

    /// Makes room. A label such as a request's id has ever new values, which must not push out those of the models.
    #[cold]
    fn forget_rare_values(&mut self) {
        self.scales.retain(|_, known| known.samples >= MEMORY);
        if self.scales.len() >= MOST_SCALES / 2 {
            self.scales.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(keys: &[u32]) -> LabelKeys {
        let mut labels = LabelKeys::default();
        keys.iter().for_each(|&key| labels.push(key));
        labels
    }

    #[test]
    fn ever_new_values_take_bounded_memory_and_start_with_the_scale_of_their_model() {
        let mut scales = LabelScales::default();
        for request in 100..3 * MOST_SCALES as u32 {
            let (model, ns) = if request % 2 == 0 { (1, 150e3) } else { (2, 50e3) };
            scales.learn(1, labels(&[model, request]), ns, 100e3);
            assert!(scales.scales.len() <= MOST_SCALES + 1);
        }
        assert!((scales.of(1, labels(&[1, 7])) - 1.5).abs() < 0.01);
        assert!((scales.of(1, labels(&[2, 7])) - 0.5).abs() < 0.01);
        assert_eq!(scales.of(2, labels(&[1, 7])), 1.0);
    }
}
