//! Interprocess events. Each is a small file in memory that says who recorded it last and when it completes.

use std::fs::File;
use std::os::fd::AsRawFd;

use super::codes::*;
use super::state::driver::DriverState;
use super::state::event::{EventState, Record};
use super::state::ipc::Shared;
use super::table::Handle;

/// `CUipcEventHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle {
    process: [u8; 4],
    descriptor: [u8; 4],
    unused: [u8; 56],
}

impl DriverState {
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
        Ok(self.events.insert(EventState {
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
