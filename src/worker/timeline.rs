//! Turns finished marks into times. With the GPU's clock, this is all of the worker that calls the driver.
//!
//! Each mark is measured from the one before it, so CUDA's `f32` milliseconds never span more than one gap, and
//! one call both asks whether it has finished and reads it.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use super::gpu_clock::{GpuClock, Placed};
use crate::clock::{self, MILLISECOND, SECOND};
use crate::cuda::process::DriverAccess;
use crate::cuda::{self, DriverError};
use crate::link::{LaneKey, LaneLink, Mark};

/// After a gap this long, rounding could misplace a mark, so it is placed anew.
const LONG_GAP_NS: f64 = (100 * MILLISECOND) as f64;
const KEEP_UNUSED_CLOCK: u64 = 60 * SECOND;

/// What the GPU says of one mark.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    /// Since the mark before. `None` for a lane's first mark, and on either side of one that could not be read.
    pub(super) elapsed_ns: Option<f64>,
    /// `None` if the mark follows from the one before, and `Some(None)` if the clocks could not be tied together.
    pub(super) placed: Option<Option<Placed>>,
    pub(super) recorded_at: u64,
}

pub(super) struct Timeline {
    link: Arc<LaneLink>,
    previous: Option<Arc<Mark>>,
    pub(super) waiting: VecDeque<Arc<Mark>>,
    pub(super) readings: Vec<Reading>,
    read: u64,
}

#[derive(Default)]
pub(super) struct Timelines {
    lanes: HashMap<LaneKey, Timeline>,
    /// By context id.
    clocks: HashMap<u64, GpuClock>,
    /// Lanes whose events are still to be destroyed, which cannot be done under the tracker's lock.
    retired: Vec<Timeline>,
    pub(super) error: Option<DriverError>,
}

impl Timelines {
    pub(super) fn lane(&mut self, link: &Arc<LaneLink>) -> &mut Timeline {
        self.lanes.entry(link.key).or_insert_with(|| Timeline {
            link: Arc::clone(link),
            previous: None,
            waiting: VecDeque::new(),
            readings: Vec::new(),
            read: 0,
        })
    }

    pub(super) fn retire(&mut self, key: LaneKey) {
        self.retired.extend(self.lanes.remove(&key));
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.lanes.values().any(|lane| !lane.waiting.is_empty())
    }

    /// Reads every mark that has finished.
    pub(super) fn read(&mut self, look_for_faults: bool) {
        if self.lanes.is_empty() && self.retired.is_empty() && self.clocks.is_empty() {
            return;
        }
        let Some(_access) = DriverAccess::acquire() else { return };
        let _relaxed = (look_for_faults || self.is_waiting()).then(cuda::Relaxed::enter);
        let mut dead = HashMap::default();
        for lane in self.lanes.values().chain(&self.retired) {
            dead.extend(lane.link.failure.get().map(|error| (lane.link.location.context_id, *error)));
        }
        for lane in self.lanes.values_mut() {
            let context_id = lane.link.location.context_id;
            if !dead.contains_key(&context_id)
                && let Err(error) = lane.read(&mut self.clocks, &mut self.error)
            {
                self.error = Some(error);
                dead.insert(context_id, error);
            }
        }
        for (context_id, clock) in self.clocks.iter().filter(|_| look_for_faults) {
            if let Entry::Vacant(slot) = dead.entry(*context_id)
                && let Some(error) = clock.context_failure()
            {
                self.error = Some(*slot.insert(error));
            }
        }
        for lane in self.lanes.values_mut().chain(&mut self.retired) {
            if let Some(error) = dead.get(&lane.link.location.context_id) {
                lane.link.failure.get_or_init(|| *error);
                lane.waiting.clear();
            }
        }
        let now = clock::now();
        self.clocks.retain(|context_id, clock| {
            let is_dead = dead.contains_key(context_id);
            if is_dead {
                clock.abandon();
            }
            !is_dead && now < clock.used_at + KEEP_UNUSED_CLOCK
        });
        self.retired.clear();
    }
}

impl Drop for Timelines {
    fn drop(&mut self) {
        if self.lanes.is_empty() && self.clocks.is_empty() {
            return;
        }
        let access = DriverAccess::acquire();
        if access.is_none() {
            self.clocks.values_mut().for_each(GpuClock::abandon);
        }
        self.clocks.clear();
        self.lanes.clear();
    }
}

impl Timeline {
    /// Returns an error that kills the context, and leaves any other in `last_error`.
    fn read(
        &mut self,
        clocks: &mut HashMap<u64, GpuClock>,
        last_error: &mut Option<DriverError>,
    ) -> Result<(), DriverError> {
        let mut survive = |error: DriverError| {
            *last_error = Some(error);
            if error.kills_context() { Err(error) } else { Ok(()) }
        };
        while let Some(mark) = self.waiting.front() {
            let elapsed = match &self.previous {
                Some(previous) => mark.event.ms_since(&previous.event).map(|ms| ms.map(Some)),
                None => mark.event.is_finished().map(|finished| finished.then_some(None)),
            };
            let mut reading =
                Reading { elapsed_ns: None, placed: None, recorded_at: mark.recorded_at.load(Relaxed) };
            match elapsed {
                Ok(None) => {
                    // Only a query is sure to report a fault in the work that the mark waits for.
                    mark.event.is_finished().map(drop).or_else(&mut survive)?;
                    break;
                }
                Ok(Some(ms)) => {
                    reading.elapsed_ns = ms.map(|ms| f64::from(ms.max(0.0)) * 1e6);
                    if self.readings.is_empty() || reading.elapsed_ns.is_none_or(|ns| ns > LONG_GAP_NS) {
                        reading.placed =
                            Some(self.place(mark, clocks).or_else(|error| survive(error).map(|()| None))?);
                    }
                    self.previous = self.waiting.pop_front();
                }
                Err(error) => {
                    survive(error)?;
                    self.waiting.pop_front();
                    self.previous = None;
                }
            }
            self.readings.push(reading);
            self.read += 1;
        }
        self.link.note_finished(self.read);
        Ok(())
    }

    fn place(&self, mark: &Mark, clocks: &mut HashMap<u64, GpuClock>) -> Result<Option<Placed>, DriverError> {
        let location = &self.link.location;
        let clock = match clocks.entry(location.context_id) {
            Entry::Occupied(clock) => clock.into_mut(),
            Entry::Vacant(slot) => slot.insert(GpuClock::new(location.context)?),
        };
        let placed = clock.place(&mark.event)?;
        self.link.stream_cost_ns.store(clock.event_cost_ns.unwrap_or(0), Relaxed);
        Ok(placed)
    }
}
