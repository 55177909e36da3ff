//! Interprocess events. Each is a small file in memory that says who recorded it last and when it completes.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;

use super::Driver;
use super::codes::*;
use super::event::{Event, Record};
use super::table::Handle;
use super::timeline::{Moment, NEVER, host_now};

/// `CUipcEventHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle {
    process: [u8; 4],
    descriptor: [u8; 4],
    unused: [u8; 56],
}

pub struct Shared(File);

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
    fn foreign_record(&self) -> Option<u64> {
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

impl Driver {
    pub fn export_event(&mut self, event: Handle) -> Answer<IpcHandle> {
        let Shared(file) = self.event(event)?.shared.as_ref().ok_or(INVALID_HANDLE)?;
        let (process, descriptor) = (std::process::id().to_le_bytes(), file.as_raw_fd().to_le_bytes());
        Ok(IpcHandle { process, descriptor, unused: [0; 56] })
    }

    pub fn import_event(&mut self, handle: IpcHandle) -> Answer<Handle> {
        let context = self.current()?;
        let (process, descriptor) =
            (u32::from_le_bytes(handle.process), i32::from_le_bytes(handle.descriptor));
        if process == std::process::id() {
            return Err(INVALID_CONTEXT);
        }
        let path = format!("/proc/{process}/fd/{descriptor}");
        // A garbled handle must not open some other file.
        if !std::fs::read_link(&path)
            .is_ok_and(|file| file.to_string_lossy().starts_with("/memfd:cuda-event"))
        {
            return Err(INVALID_VALUE);
        }
        let file = File::options().read(true).write(true).open(path).map_err(|_| MAP_FAILED)?;
        self.counters.events_created += 1;
        Ok(self.events.insert(Event {
            context,
            timed: false,
            record: Record::None,
            shared: Some(Shared(file)),
        }))
    }

    /// After a gate opened, some have a time that they lacked.
    pub fn publish_shared_events(&self) {
        for event in self.events.values() {
            if let (Some(shared), Record::At(end)) = (&event.shared, &event.record)
                && !shared.was_last_recorded_elsewhere()
            {
                shared.publish(end, self.timeline.now());
            }
        }
    }
}
