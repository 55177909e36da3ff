//! Turns a recording's readings of the memory pools into a profile's history of them.

use std::collections::BTreeMap;

use foldhash::HashSet;

use super::data::Profile;
use super::pool::{PoolHistory, PoolLevel, PoolPeak};
use crate::model::{Entry, PoolSample};

impl Profile {
    /// The most bytes that were seen in use in one device's memory pool. `None` if no pool was read or used.
    pub fn peak_memory(&self) -> Option<u64> {
        self.pool.peak.map(|peak| peak.bytes)
    }

    /// Adds a recording's readings. They fill the memory columns too, unless CUPTI's exact account has done that.
    pub(crate) fn set_pool_samples(&mut self, mut samples: Vec<PoolSample>) {
        let ends = self.entries.iter().map(Entry::host_end_ns);
        let Some((first, last_ns)) = self.entries.first().zip(ends.max()) else { return };
        let (first_ns, mut kept) = (first.host_start_ns, BTreeMap::new());
        let known: HashSet<_> = self.entries.iter().map(|entry| entry.id).collect();
        let (mut history, mut unowned) = (PoolHistory::default(), false);
        samples.sort_by_key(|sample| sample.at_ns);
        for sample in samples {
            let owner = sample.entry.filter(|entry| known.contains(entry));
            if owner.is_none() && !(first_ns..=last_ns).contains(&sample.at_ns) {
                continue;
            }
            let (device, at_ns) = (sample.device.index(), sample.at_ns.max(first_ns + 1));
            let mut highest = sample.used;
            if let Some(owner) = owner {
                *kept.entry(owner).or_default() += sample.growth;
                highest = sample.peak;
            }
            unowned |= sample.is_shared && sample.growth != 0;
            // When in its segment a temporary was alive is not known, so it is drawn at the end.
            if highest > sample.used.max(sample.used.saturating_add_signed(-sample.growth)) {
                history.levels.push(PoolLevel { at_ns: at_ns - 1, device, bytes: highest });
            }
            history.levels.push(PoolLevel { at_ns, device, bytes: sample.used });
            if highest > history.peak.map_or(0, |peak| peak.bytes) {
                history.peak = Some(PoolPeak { device, bytes: highest, entry: owner });
            }
        }
        if history.peak.is_none() {
            return;
        }
        self.pool = history;
        if self.memory.is_some() {
            return;
        }
        if unowned {
            self.add_note(
                "The memory columns are left out, because several threads allocated from one pool at once."
                    .into(),
            );
        } else {
            self.set_memory(kept);
        }
    }
}
