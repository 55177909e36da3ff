//! Keeps the readings of the pools for the recordings that are running.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use crate::model::{PoolSample, lock};

/// One recording's readings.
pub(crate) struct PoolLog {
    /// `None` once a reading did not fit, since the others would then give wrong sums.
    samples: Mutex<Option<Vec<PoolSample>>>,
    /// What remains of the recording's memory limit.
    room: Arc<AtomicUsize>,
}

impl PoolLog {
    /// `None` if the recording reached its memory limit.
    pub(crate) fn samples(&self) -> Option<Vec<PoolSample>> {
        lock(&self.samples).clone()
    }
}

#[derive(Default)]
pub(super) struct PoolLogs(Mutex<Vec<Weak<PoolLog>>>);

impl PoolLogs {
    /// The log is filled until it is dropped.
    pub(super) fn start(&self, room: Arc<AtomicUsize>) -> Arc<PoolLog> {
        let log = Arc::new(PoolLog { samples: Mutex::new(Some(Vec::new())), room });
        let mut logs = lock(&self.0);
        logs.retain(|log| log.strong_count() > 0);
        logs.push(Arc::downgrade(&log));
        log
    }

    pub(super) fn push(&self, sample: PoolSample) {
        for log in lock(&self.0).iter().filter_map(Weak::upgrade) {
            let mut samples = lock(&log.samples);
            let Some(kept) = samples.as_mut() else { continue };
            // A list that doubles may hold twice what it uses.
            match log
                .room
                .fetch_update(Relaxed, Relaxed, |room| room.checked_sub(2 * size_of::<PoolSample>()))
            {
                Ok(_) => kept.push(sample),
                Err(_) => *samples = None,
            }
        }
    }
}
