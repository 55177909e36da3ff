//! The recordings that are under way, where launching threads can read them without a lock.
//!
//! Each recording has a slot, and each entry carries a mask of the slots that want it. A slot with no schedule wants
//! every entry. One with a schedule decides at each step, and the entries inside the step inherit that.

use std::ops::{BitAnd, BitOr, Sub};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use super::schedule::{Schedule, StepPhase};

const SLOTS: usize = u16::BITS as usize;

/// A set of recordings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RecordingMask(u16);

impl RecordingMask {
    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        !(self & other).is_empty()
    }

    /// Each recording in the set, with the index of its slot.
    fn each(self) -> impl Iterator<Item = (Self, usize)> {
        let end = SLOTS - self.0.leading_zeros() as usize;
        (0..end).map(|index| (Self(1 << index), index)).filter(move |(one, _)| self.overlaps(*one))
    }
}

macro_rules! set_operator {
    ($name:ident $method:ident $left:ident $right:ident $bits:expr) => {
        impl $name for RecordingMask {
            type Output = Self;

            #[inline]
            fn $method(self, other: Self) -> Self {
                let ($left, $right) = (self.0, other.0);
                Self($bits)
            }
        }
    };
}
set_operator!(BitAnd bitand left right left & right);
set_operator!(BitOr bitor left right left | right);
set_operator!(Sub sub left right left & !right);

/// What the recordings want of one entry. A schedule's warm-up steps are timed and not kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Interest {
    pub(crate) timed: RecordingMask,
    pub(crate) kept: RecordingMask,
}

/// What the running recordings make of an [`Interest`] now.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wanted {
    pub(crate) interest: Interest,
    /// The recordings that keep the entry, and those that would if they were not full.
    pub(crate) kept_by: RecordingMask,
    pub(crate) dropped_by: RecordingMask,
    pub(crate) is_timed: bool,
}

#[derive(Debug, Default)]
struct AtomicMask(AtomicU16);

impl AtomicMask {
    #[inline]
    fn get(&self) -> RecordingMask {
        RecordingMask(self.0.load(Acquire))
    }

    fn set(&self, recording: RecordingMask, is_in: bool) {
        if is_in {
            self.0.fetch_or(recording.0, Release);
        } else {
            self.0.fetch_and(!recording.0, Release);
        }
    }
}

#[derive(Debug, Default)]
struct RecordingSlot {
    schedule: [AtomicU32; 4],
    /// The steps that have begun, and the kept ones that have exited.
    steps: AtomicU64,
    exited_steps: AtomicU64,
    /// The entries that were left out because the recording was full.
    dropped: AtomicU64,
}

impl RecordingSlot {
    fn schedule(&self) -> Schedule {
        let [wait, warmup, active, repeat] = self.schedule.each_ref().map(|part| part.load(Relaxed));
        Schedule { wait, warmup, active, repeat }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Recordings {
    running: AtomicMask,
    taken: AtomicMask,
    scheduled: AtomicMask,
    /// These have reached their memory limit, so their entries are only counted.
    full: AtomicMask,
    /// These keep text fields that the builder does not list.
    with_text: AtomicMask,
    slots: [RecordingSlot; SLOTS],
}

impl Recordings {
    /// Takes a slot for a recording, if one is free. The worker's lock makes taking and freeing happen one at a time.
    pub(crate) fn start(&self, schedule: Option<Schedule>, keeps_text: bool) -> Option<RecordingMask> {
        let (recording, index) = (RecordingMask(u16::MAX) - self.taken.get()).each().next()?;
        let (slot, Schedule { wait, warmup, active, repeat }) =
            (&self.slots[index], schedule.unwrap_or(Schedule::new(0, 0, 0)));
        for (part, value) in slot.schedule.iter().zip([wait, warmup, active, repeat]) {
            part.store(value, Relaxed);
        }
        for count in [&slot.steps, &slot.exited_steps, &slot.dropped] {
            count.store(0, Relaxed);
        }
        self.full.set(recording, false);
        self.scheduled.set(recording, schedule.is_some());
        self.with_text.set(recording, keeps_text);
        self.taken.set(recording, true);
        self.running.set(recording, true);
        Some(recording)
    }

    pub(crate) fn stop(&self, recording: RecordingMask) {
        self.running.set(recording, false);
    }

    pub(crate) fn free(&self, recording: RecordingMask) {
        self.taken.set(recording, false);
    }

    pub(crate) fn mark_full(&self, recording: RecordingMask) {
        self.full.set(recording, true);
    }

    #[inline]
    pub(crate) fn running(&self) -> RecordingMask {
        self.running.get()
    }

    #[inline]
    fn full(&self) -> RecordingMask {
        self.full.get()
    }

    pub(crate) fn running_schedules(&self) -> RecordingMask {
        self.running() & self.scheduled.get()
    }

    /// The recordings that keep the entries of about now. A step's span is made before it is entered, so the next counts too.
    #[inline]
    pub(crate) fn keeping_now(&self) -> RecordingMask {
        let mut keeping = self.running();
        if keeping.is_empty() {
            return keeping;
        }
        for (recording, index) in self.running_schedules().each() {
            let (schedule, next) = (self.slots[index].schedule(), self.slots[index].steps.load(Relaxed));
            if (next.saturating_sub(1)..=next).all(|step| schedule.phase(step) != StepPhase::Active) {
                keeping = keeping - recording;
            }
        }
        keeping - self.full()
    }

    pub(crate) fn keeps_text_now(&self) -> bool {
        self.keeping_now().overlaps(self.with_text.get())
    }

    /// What the recordings want of an entry that begins inside one that they have the interest `outer` in.
    #[inline(always)]
    pub(crate) fn wanted(&self, outer: Interest) -> Wanted {
        let running = self.running();
        if running.is_empty() {
            return Wanted::default();
        }
        let (always, full) = (running - self.scheduled.get(), self.full());
        let (timed, kept) = (always | outer.timed & running, always | outer.kept & running);
        let is_timed = !(timed - full).is_empty();
        Wanted { interest: Interest { timed, kept }, kept_by: kept - full, dropped_by: kept & full, is_timed }
    }

    /// As [`Self::wanted`], for an entry that does begin. Schedules count it if it is a step, and so do full recordings.
    #[inline(always)]
    pub(crate) fn enter(&self, outer: Interest, is_scheduled_step: bool) -> Wanted {
        let wanted = self.wanted(if is_scheduled_step { self.enter_step() } else { outer });
        if !wanted.dropped_by.is_empty() {
            self.add_dropped(wanted.dropped_by, 1);
        }
        wanted
    }

    /// Counts a step in every schedule, and gives the interest in it.
    #[cold]
    fn enter_step(&self) -> Interest {
        let mut interest = self.wanted(Interest::default()).interest;
        for (recording, index) in self.running_schedules().each() {
            let slot = &self.slots[index];
            match slot.schedule().phase(slot.steps.fetch_add(1, Relaxed)) {
                StepPhase::Wait => {}
                StepPhase::Warmup => interest.timed = interest.timed | recording,
                StepPhase::Active => {
                    interest = Interest { timed: interest.timed | recording, kept: interest.kept | recording }
                }
            }
        }
        interest
    }

    /// Ends each schedule whose last step this was. Call once the step's exit has been sent.
    #[cold]
    pub(crate) fn exit_step(&self, interest: Interest) {
        for (recording, index) in (interest.kept & self.running_schedules()).each() {
            let (slot, Schedule { active, repeat, .. }) = (&self.slots[index], self.slots[index].schedule());
            if slot.exited_steps.fetch_add(1, AcqRel) + 1 == u64::from(active) * u64::from(repeat) {
                self.stop(recording);
            }
        }
    }

    #[cold]
    pub(crate) fn add_dropped(&self, recordings: RecordingMask, entries: u64) {
        for (_, index) in recordings.each() {
            self.slots[index].dropped.fetch_add(entries, Relaxed);
        }
    }

    pub(crate) fn dropped(&self, recording: RecordingMask) -> u64 {
        recording.each().map(|(_, index)| self.slots[index].dropped.load(Relaxed)).sum()
    }
}
