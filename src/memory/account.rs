//! All that threads share about one device's memory.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::ledger::{Ledger, UnreadRun};
use crate::cuda::{self, ContextId, ContextOwners, DriverError, PoolUse};
use crate::model::{Identity, MemoryTotals, lock};
use crate::shared::{PathId, SharedStream};

const NO_PATH: PathId = 0;
const SEVERAL_PATHS: PathId = PathId::MAX;

pub(super) struct DeviceAccount {
    pub(super) identity: &'static Identity,
    device_handle: i32,
    /// Nobody holds this lock across a driver call, or for longer than a copy of the ledger takes.
    pub(super) ledger: Mutex<Ledger>,
    pub(super) unread: UnreadSteps,
    /// The context in which to ask for the device's free memory. Launching threads only try this lock.
    context: Mutex<Option<(ContextId, ContextOwners)>>,
    /// The last answer.
    pub(super) totals: Mutex<Option<MemoryTotals>>,
}

/// Counts the steps that get no reading. They may be very short, so they take no lock.
#[derive(Default)]
pub(super) struct UnreadSteps {
    open: AtomicU64,
    since_reading: AtomicU64,
    path: AtomicU32,
}

impl UnreadSteps {
    pub(super) fn enter(&self, path: PathId) {
        self.open.fetch_add(1, Relaxed);
        self.since_reading.fetch_add(1, Relaxed);
        let known = self.path.load(Relaxed);
        if known != path {
            self.path.store(if known == NO_PATH { path } else { SEVERAL_PATHS }, Relaxed);
        }
    }

    pub(super) fn exit(&self) {
        self.open.fetch_sub(1, Relaxed);
    }

    pub(super) fn peek(&self) -> UnreadRun {
        let path = Some(self.path.load(Relaxed)).filter(|path| ![NO_PATH, SEVERAL_PATHS].contains(path));
        UnreadRun { steps: self.since_reading.load(Relaxed), path }
    }

    /// Ends the run. Steps that are still open are in the next one too.
    pub(super) fn take(&self) -> UnreadRun {
        let (run, open) = (self.peek(), self.open.load(Relaxed));
        if run.steps > 0 || open > 0 {
            self.since_reading.store(open, Relaxed);
            self.path.store(if open > 0 { SEVERAL_PATHS } else { NO_PATH }, Relaxed);
        }
        UnreadRun { steps: run.steps.max(open), ..run }
    }
}

impl DeviceAccount {
    pub(super) fn new(stream: &SharedStream) -> Self {
        Self {
            identity: stream.location.device,
            device_handle: stream.location.context.device_handle,
            ledger: Mutex::default(),
            unread: UnreadSteps::default(),
            context: Mutex::default(),
            totals: Mutex::default(),
        }
    }

    /// Offers the context of a stream that is in use. Says whether the offer could be looked at.
    pub(super) fn offer_context(&self, stream: &SharedStream) -> bool {
        let Ok(mut known) = self.context.try_lock() else { return false };
        let context = stream.location.context;
        let mut owners = match known.take_if(|(id, _)| *id == context) {
            Some((_, owners)) => owners,
            None => ContextOwners::default(),
        };
        stream.weak.iter().for_each(|weak| owners.add(weak));
        if owners.can_hold(context) {
            *known = Some((context, owners));
        }
        true
    }

    /// Call when the context has faulted, since it must then be left alone.
    pub(super) fn forget_context(&self) {
        *lock(&self.context) = None;
    }

    pub(super) fn read_pool(&self) -> Result<PoolUse, DriverError> {
        PoolUse::read(self.device_handle)
    }

    /// Asks for the device's totals, and then reads the pool. This may be slow, so no launching thread calls it.
    pub(super) fn read_device(&self) -> Result<PoolUse, DriverError> {
        let mut known = lock(&self.context);
        let held = known.as_mut().map(|(context, owners)| owners.hold(*context));
        let totals = held.unwrap_or(Err(DriverError::NoContext)).and_then(|guard| cuda::read_totals(&guard));
        if totals.is_err() {
            *known = None;
        }
        drop(known);
        *lock(&self.totals) = totals.ok();
        totals.and_then(|_| self.read_pool())
    }
}
