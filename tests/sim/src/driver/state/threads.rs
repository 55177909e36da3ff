//! What the driver keeps for each calling thread.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::CStr;

use super::capture::Mode;
use super::context::Owner;
use crate::driver::counters::Calls;
use crate::driver::table::{Handle, Kind, Table};

/// Ended threads with further names are counted together, under no name.
const MAX_NAMES: usize = 256;
/// Linux keeps this many bytes of a thread's name.
const NAME_BYTES: usize = 15;

thread_local! {
    static THREAD: Cell<Handle> = const { Cell::new(Handle::NULL) };
}

#[derive(Default)]
pub struct Thread {
    name: Vec<u8>,
    pub contexts: Vec<Handle>,
    pub per_thread_streams: Vec<(Owner, Handle)>,
    pub capture_mode: Mode,
    /// How long the next copy or fill takes, in place of the estimate from its size.
    pub next_transfer: Option<u64>,
    /// The thread has queued no kernel, copy or fill since it last waited for the GPU.
    pub has_just_waited: bool,
    pub calls: Calls,
}

pub struct Threads {
    pub live: Table<Thread>,
    ended: BTreeMap<Vec<u8>, Calls>,
}

impl Default for Threads {
    fn default() -> Self {
        Self { live: Table::new(Kind::Thread, 0), ended: BTreeMap::new() }
    }
}

impl Threads {
    /// The calling thread. At its first call, `exit_key` gets a value, so that the key's destructor will run.
    pub fn calling(&mut self, exit_key: libc::pthread_key_t) -> Handle {
        let known = THREAD.get();
        if known != Handle::NULL {
            return known;
        }
        let mut name = [0u8; NAME_BYTES + 1];
        // SAFETY: `name` has the 16 bytes that PR_GET_NAME writes. The key's value only has to be non-null.
        unsafe {
            libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
            libc::pthread_setspecific(exit_key, std::ptr::dangling());
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_bytes().to_vec();
        THREAD.set(self.live.insert(Thread { name, ..Thread::default() }));
        THREAD.get()
    }

    /// Forgets the calling thread, keeps its counts, and gives its per-thread streams.
    pub fn end_calling(&mut self) -> Vec<(Owner, Handle)> {
        let Some(mut thread) = self.live.remove(THREAD.replace(Handle::NULL)) else { return Vec::new() };
        if self.ended.len() >= MAX_NAMES && !self.ended.contains_key(&thread.name) {
            thread.name.clear();
        }
        self.ended.entry(thread.name).or_default().add(&thread.calls);
        thread.per_thread_streams
    }

    pub fn start_session(&mut self, caller: Handle) {
        self.ended.clear();
        // Other threads keep their stale contexts, by which their calls are told apart.
        self.live[caller] = Thread { name: self.live[caller].name.clone(), ..Thread::default() };
        for thread in self.live.values_mut() {
            thread.calls = Calls::default();
            thread.per_thread_streams.clear();
        }
    }

    /// The calls of the threads, live or ended, whose names start with `prefix`.
    pub fn calls(&self, prefix: &str) -> Calls {
        let prefix = &prefix.as_bytes()[..prefix.len().min(NAME_BYTES)];
        let live = self.live.values().map(|thread| (&thread.name, &thread.calls));
        let mut sum = Calls::default();
        live.chain(&self.ended)
            .filter(|(name, _)| name.starts_with(prefix))
            .for_each(|(_, calls)| sum.add(calls));
        sum
    }
}
