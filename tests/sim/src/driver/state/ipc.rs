//! The file in memory through which processes share an event.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;

use crate::driver::codes::{Answer, OPERATING_SYSTEM};
use crate::driver::timeline::{Moment, NEVER, host_now};

pub struct Shared(pub File);

impl Shared {
    pub fn create() -> Answer<Self> {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"cuda-event".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(OPERATING_SYSTEM);
        }
        // SAFETY: the descriptor is open, and nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(descriptor) }))
    }

    /// Tells other processes when the event completes, on the host's clock.
    pub fn publish(&self, end: &Moment, gpu_now: u64) {
        let time = match end.time() {
            NEVER => NEVER,
            time => host_now().saturating_add(time.saturating_sub(gpu_now)),
        };
        let record = u128::from(std::process::id()) << 64 | u128::from(time);
        self.0.write_all_at(&record.to_le_bytes(), 0).expect("a file in memory can be written");
    }

    /// The completion time, if another process made the last record.
    pub fn foreign_record(&self) -> Option<u64> {
        let mut bytes = [0; 16];
        self.0.read_exact_at(&mut bytes, 0).ok()?;
        let record = u128::from_le_bytes(bytes);
        ((record >> 64) as u32 != std::process::id()).then_some(record as u64)
    }

    pub fn was_last_recorded_elsewhere(&self) -> bool {
        self.foreign_record().is_some()
    }

    pub fn is_held_elsewhere(&self) -> bool {
        self.foreign_record() == Some(NEVER)
    }

    pub fn read(&self, gpu_now: u64) -> Moment {
        let left = self.foreign_record().unwrap_or(0).saturating_sub(host_now());
        Moment::at(gpu_now.saturating_add(left))
    }
}
