//! Contexts: primary and created, each thread's stack of them, and how they die.

use super::codes::*;
use super::state::context::{Context, Owner};
use super::state::driver::DriverState;
use super::state::stream::Ordering;
use super::table::Handle;
use super::{device, memo};

thread_local! {
    /// The session in which this thread last retained a primary context.
    static RETAINED_IN: std::cell::Cell<Option<u16>> = const { std::cell::Cell::new(None) };
}

impl DriverState {
    pub fn is_alive(&self, owner: Owner) -> bool {
        self.contexts.get(owner.handle).is_some_and(|context| context.id == Some(owner.id))
    }

    /// Fails if the context is destroyed or has a sticky error.
    pub fn health(&self, owner: Owner) -> Answer {
        let context = self.contexts.get(owner.handle).ok_or(Stop::Stale)?;
        if context.id != Some(owner.id) {
            return Err(CONTEXT_IS_DESTROYED);
        }
        match context.faults.iter().min_by_key(|(moment, _)| moment.time()) {
            Some((moment, error)) if moment.time() <= self.timeline.now() => Err(*error),
            _ => Ok(()),
        }
    }

    /// As [`Self::health`], and counts the call if it fails.
    pub fn usable(&mut self, owner: Owner) -> Answer<Owner> {
        self.health(owner).inspect_err(|_| self.counters.calls_on_dead_contexts += 1)?;
        Ok(owner)
    }

    pub fn current_handle(&mut self) -> Handle {
        self.thread().contexts.last().copied().unwrap_or_default()
    }

    /// The context `handle`, or the current one for null, whether or not it has faulted.
    pub fn context(&mut self, handle: Handle) -> Answer<Owner> {
        let handle = if handle == Handle::NULL { self.current_handle() } else { handle };
        match self.contexts.get(handle) {
            Some(Context { id: Some(id), .. }) => Ok(Owner { handle, id: *id }),
            Some(_) => {
                self.counters.calls_on_dead_contexts += 1;
                Err(CONTEXT_IS_DESTROYED)
            }
            None if self.is_stale(handle) => Err(Stop::Stale),
            None => Err(INVALID_CONTEXT),
        }
    }

    /// The calling thread's context, fit for use.
    pub fn current(&mut self) -> Answer<Owner> {
        let owner = self.context(Handle::NULL)?;
        self.usable(owner)
    }

    pub fn device_of(&self, owner: Owner) -> i32 {
        self.contexts[owner.handle].device as i32
    }

    pub fn push_context(&mut self, handle: Handle) -> Answer {
        if self.contexts.get(handle).is_none() && !self.is_stale(handle) {
            return Err(INVALID_CONTEXT);
        }
        self.thread().contexts.push(handle);
        Ok(())
    }

    pub fn pop_context(&mut self) -> Answer<Handle> {
        self.thread().contexts.pop().ok_or(INVALID_CONTEXT)
    }

    pub fn set_context(&mut self, handle: Handle) -> Answer {
        let previous = self.thread().contexts.pop();
        if handle == Handle::NULL {
            return Ok(());
        }
        self.push_context(handle).inspect_err(|_| self.thread().contexts.extend(previous))
    }

    fn make_context(&mut self, device: usize, primary: bool) -> Handle {
        memo::forget();
        let is_spare = |old: &Context| old.id.is_none() && (old.device, old.primary) == (device, primary);
        let spare = self.contexts.iter().find(|(_, old)| is_spare(old)).map(|(handle, _)| handle);
        let handle = spare.unwrap_or_else(|| self.contexts.insert(Context::default()));
        let id = self.next_id();
        let legacy_stream = self.make_stream(Owner { handle, id }, Ordering::Legacy, 0);
        self.contexts[handle] =
            Context { id: Some(id), device, primary, legacy_stream, ..Context::default() };
        self.counters.contexts_created[device] += 1;
        handle
    }

    fn end_context(&mut self, handle: Handle) {
        memo::forget();
        self.contexts[handle].id = None;
        self.streams.remove(self.contexts[handle].legacy_stream);
        self.captures.retain(|capture| capture.context.handle != handle);
        self.free_memory_of(handle);
    }

    pub fn create_context(&mut self, device: i32) -> Answer<Handle> {
        let handle = self.make_context(device::check(device)?, false);
        self.thread().contexts.push(handle);
        Ok(handle)
    }

    pub fn destroy_context(&mut self, handle: Handle) -> Answer {
        if handle == Handle::NULL {
            return Err(INVALID_VALUE);
        }
        self.context(handle)?;
        if self.contexts[handle].primary {
            return Err(INVALID_CONTEXT);
        }
        self.end_context(handle);
        self.thread().contexts.pop_if(|current| *current == handle);
        Ok(())
    }

    /// The device's primary context, if it is active.
    pub fn primary(&self, device: i32) -> Answer<Option<Handle>> {
        let device = device::check(device)?;
        let is_it = |context: &Context| context.primary && context.device == device && context.id.is_some();
        Ok(self.contexts.iter().find(|(_, context)| is_it(context)).map(|(handle, _)| handle))
    }

    pub fn retain_primary(&mut self, device: i32) -> Answer<Handle> {
        let handle = self.primary(device)?.unwrap_or_else(|| self.make_context(device as usize, true));
        self.contexts[handle].retains += 1;
        RETAINED_IN.set(Some(self.session));
        self.counters.primary_retains[device as usize] += 1;
        Ok(handle)
    }

    pub fn release_primary(&mut self, device: i32) -> Answer {
        // A release names only the device. cudarc makes its context current first, which shows whose it is.
        let current = self.current_handle();
        let is_from_old_session =
            current == Handle::NULL && RETAINED_IN.get().is_some_and(|it| it != self.session);
        if self.is_stale(current) || is_from_old_session {
            return Err(Stop::Stale);
        }
        let handle = self.primary(device)?.ok_or(INVALID_CONTEXT)?;
        self.contexts[handle].retains -= 1;
        if self.contexts[handle].retains == 0 {
            self.end_context(handle);
        }
        Ok(())
    }

    pub fn reset_primary(&mut self, device: i32) -> Answer {
        if let Some(handle) = self.primary(device)? {
            self.end_context(handle);
        }
        Ok(())
    }

    pub fn synchronize_context(&mut self, handle: Handle) -> Answer {
        let owner = self.context(handle)?;
        self.usable(owner)?;
        self.ruin(|capture| capture.context == owner, STREAM_CAPTURE_UNSUPPORTED)?;
        self.return_at(owner, self.contexts[owner.handle].all_work.clone());
        Ok(())
    }
}
