//! Lets one layer at a time use CUPTI, which belongs to the whole process.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::callbacks;

/// How long a new attachment waits for an idle one of another layer to end.
const PATIENCE: Duration = Duration::from_secs(2);

static IS_CLAIMED: AtomicBool = AtomicBool::new(false);
static IS_RECORDING: AtomicBool = AtomicBool::new(false);

/// The right to use CUPTI. It is held from before subscribing until after detaching.
#[derive(Debug)]
pub(super) struct CuptiClaim(());

impl CuptiClaim {
    pub(super) fn take() -> Result<Self, String> {
        let start = Instant::now();
        while IS_CLAIMED.swap(true, Acquire) {
            if IS_RECORDING.load(Relaxed) || start.elapsed() > PATIENCE {
                return Err("another tracing-cuda layer in this process is using it".into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Self(()))
    }
}

/// While the holder of the claim has records on, another layer gives up at once instead of waiting for the claim.
pub(super) fn set_recording(is_recording: bool) {
    IS_RECORDING.store(is_recording, Relaxed);
}

impl Drop for CuptiClaim {
    fn drop(&mut self) {
        callbacks::set_subscription(None);
        set_recording(false);
        IS_CLAIMED.store(false, Release);
    }
}
