//! One thread's choice of the span boundaries that get an event.
//!
//! Steps are measured as often as the allowance permits. In every step, a few single segments are timed: the chances
//! of a path's slots are laid end to end, and a slot is timed if one of the points `u`, `u + 1`, `u + 2`, ... falls in
//! it. `u` is drawn anew for each step, so no pattern in a program can line up with the choice.

use std::sync::Arc;

use fastrand::Rng;

use super::allowance::Allowance;
use super::plan::{CERTAIN, Key, Plan};
use super::stretch::SlotRange;

/// A step that comes this many intervals after the last one of its path is measured, however frequent those were.
const LONG_GAP: f64 = 4.0;
/// A path's first step counts as coming this long after the one before.
const FIRST_GAP_NS: f64 = 1e9;
/// A stream that passes boundaries gets an event at least this often, so that long steps report as they go.
const LONGEST_INTERVAL_NS: u64 = 100_000_000;
/// A step is unusual if a numeric field is this many times its running mean.
const UNUSUAL_SIZE: f32 = 4.0;
/// How often a field is unusual is remembered for about this many steps.
const UNUSUAL_MEMORY: f32 = 2048.0;

/// A call path's place in one planner.
pub(crate) type CursorId = u32;

/// How far a thread has got in one call path.
#[derive(Debug, Default)]
#[repr(align(64))]
struct PlanCursor {
    /// The segments that have begun in this step, which is the slot of the next one.
    slot: u32,
    timed_slot: u32,
    /// How many entries are only counted before one is timed whole.
    entries_to_skip: u32,
    /// Set while the cursor is in the planner's list `unsent`: the cursor that follows it there.
    next_unsent: Option<CursorId>,
    /// Whether the cursor is in the planner's list `in_step`.
    is_in_step: bool,
    key: Key,
    /// The segments that the worker has not been told of are those in `carried`, and the slots from `sent_slots` on.
    sent_slots: u32,
    carried: SlotRange,
    /// Where the next sample falls among the path's chances.
    point: u64,
}

/// The cursors that have counted something since the worker was last told. They are linked through the cursors
/// themselves, so that adding one never allocates and touches no other cache line.
#[derive(Debug, Default)]
struct UnsentList {
    first: CursorId,
    len: u32,
}

/// How often the steps of one path come, and how large they are.
#[derive(Debug, Default)]
struct StepPace {
    entered_at: u64,
    mean_gap_ns: f64,
    gaps: u32,
    mean_sizes: [f32; 4],
    /// The share of recent steps in which each field was unusual.
    unusual_shares: [f32; 4],
}

/// What happens at a span boundary.
#[derive(Clone, Copy)]
pub(crate) enum Boundary {
    Enter,
    /// The enter of an entry that may be measured as a step, with its numeric fields and the time since the
    /// stream's last step.
    StepEnter {
        sizes: [f32; 4],
        idle_ns: u64,
        /// How much more than other events one here costs, since the thread has often just woken with cold caches.
        waking_ns: f64,
    },
    Exit,
}

/// What an event is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Step,
    Sample,
}

/// What a boundary should get.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Decision {
    pub(crate) event: Option<Purpose>,
    /// The entry that begins here gets an event at its exit too.
    pub(crate) times_entry: bool,
    /// The entry was drawn with the same chance as all others of its name, so it may go in a histogram.
    pub(crate) is_drawn: bool,
    /// The step is measured only because it is unusual or follows a pause, so it would skew a histogram.
    pub(crate) is_singled_out: bool,
    times_segment: bool,
}

#[derive(Debug)]
pub(crate) struct Planner {
    cursors: Vec<PlanCursor>,
    /// Each cursor's pace, which the counted path does not need in its cache.
    paces: Vec<StepPace>,
    unsent: UnsentList,
    /// The other cursors that have counted a segment in this step.
    in_step: Vec<CursorId>,
    /// The cursors of the last step, each with its number of segments.
    last_step: Vec<(CursorId, u32)>,
    plan: Arc<Plan>,
    /// The segment that is under way began with an event, and is to end with one.
    is_timing_segment: bool,
    /// That segment has an event at its end only because it is expected to be unusual.
    is_timing_extra: bool,
    is_step_unusual: bool,
    last_event_at: u64,
    rng: Rng,
}

impl Planner {
    pub(crate) fn new(plan: Arc<Plan>, seed: u64) -> Self {
        let (cursors, paces, unsent, in_step, last_step) = Default::default();

        Self {
            cursors,
            paces,
            unsent,
            in_step,
            last_step,
            plan,
            is_timing_segment: false,
            is_timing_extra: false,
            is_step_unusual: false,
            last_event_at: 0,
            rng: Rng::with_seed(seed),
        }
    }

    /// Each path takes up the new plan at its next sample or step.
    pub(crate) fn follow(&mut self, plan: &Arc<Plan>) {
        if !Arc::ptr_eq(&self.plan, plan) {
            self.plan = Arc::clone(plan);
        }
    }

    /// How many paths have been added, which is also the id that the next one gets.
    pub(crate) fn paths(&self) -> CursorId {
        self.cursors.len() as CursorId
    }

    pub(crate) fn add_path(&mut self, key: Key) -> CursorId {
        let id = self.cursors.len() as CursorId;
        self.cursors.push(PlanCursor { key, ..PlanCursor::default() });
        self.paces.push(StepPace::default());
        // With this room, a step never allocates.
        self.in_step.reserve(self.cursors.len());
        self.last_step.reserve(self.cursors.len());
        self.start_step(id);
        self.draw_entry(id);
        id
    }

    /// Counts an enter that needs no event, and says whether it was one. If not, nothing has changed.
    #[inline(always)]
    pub(crate) fn count_enter(&mut self, id: CursorId) -> bool {
        let Some(cursor) = self.cursors.get_mut(id as usize) else { return false };
        if cursor.entries_to_skip == 0 || cursor.slot == cursor.timed_slot {
            return false;
        }
        cursor.entries_to_skip -= 1;
        cursor.count_segment(id, &mut self.unsent);
        true
    }

    /// Counts an exit that needs no event, and says whether it was one. `parent` owns the segment that begins there.
    #[inline(always)]
    pub(crate) fn count_exit(&mut self, parent: CursorId) -> bool {
        let Some(cursor) = self.cursors.get_mut(parent as usize) else { return false };
        if cursor.slot == cursor.timed_slot {
            return false;
        }
        cursor.count_segment(parent, &mut self.unsent);
        true
    }

    /// Whether the next boundary has to come to [`Self::at_boundary`].
    pub(crate) fn is_timing_segment(&self) -> bool {
        self.is_timing_segment
    }

    pub(crate) fn is_timing_extra(&self) -> bool {
        self.is_timing_extra
    }

    /// Decides what a boundary gets. `next` owns the segment that begins there. [`Self::pass_boundary`] must follow.
    #[inline]
    pub(crate) fn at_boundary(
        &mut self,
        boundary: &Boundary,
        next: CursorId,
        now: u64,
        event_ns: f64,
        allowance: &Allowance,
    ) -> Decision {
        let can_sample = !allowance.is_overspent(now);
        let (mut is_step, mut is_drawn, mut is_singled_out) = (false, false, false);
        if !matches!(boundary, Boundary::Exit) {
            match self.cursors[next as usize].entries_to_skip.checked_sub(1) {
                Some(left) => self.cursors[next as usize].entries_to_skip = left,
                None => {
                    is_drawn = can_sample;
                    self.draw_entry(next);
                }
            }
        }
        if let &Boundary::StepEnter { ref sizes, idle_ns, waking_ns } = boundary {
            let pace = &mut self.paces[next as usize];
            let extra_ns = 2.0 * event_ns * (self.last_step.len() + 1) as f64;
            let is_unusual = pace
                .note_sizes(sizes)
                .is_some_and(|frequency| allowance.take_extra(extra_ns, frequency, now));
            let interval_ns = allowance.step_interval_ns(2.0 * event_ns + waking_ns, now);
            let gap_ns = pace.note_enter(now);
            let is_chosen = self.rng.f64() < pace.mean_gap_ns() / interval_ns;
            let is_due = is_chosen || gap_ns >= LONG_GAP * interval_ns;
            // The end of a long gap gets an event, so that the gap is not in a run with many steps.
            self.is_timing_extra |= !is_due && idle_ns as f64 > interval_ns;
            is_step = is_due || is_unusual || idle_ns as f64 > interval_ns;
            is_singled_out = is_step && !is_chosen && !is_drawn;
            if is_unusual {
                self.is_step_unusual = true;
                self.sample_every_path();
            }
        }
        let cursor = &self.cursors[next as usize];
        let times_segment = cursor.slot == cursor.timed_slot && (can_sample || self.is_step_unusual);
        let is_overdue = now > self.last_event_at + LONGEST_INTERVAL_NS && can_sample;
        let event = if is_step {
            Some(Purpose::Step)
        } else if is_drawn || times_segment || self.is_timing_segment || is_overdue {
            Some(Purpose::Sample)
        } else {
            None
        };
        Decision { event, times_entry: is_step || is_drawn, is_drawn, is_singled_out, times_segment }
    }

    /// Charges the allowance for an event that sampling asked for.
    #[inline(never)]
    pub(crate) fn pay(&mut self, purpose: Purpose, cost_ns: f64, now: u64, allowance: &Allowance) {
        allowance.spend(cost_ns, purpose == Purpose::Step, now);
        self.last_event_at = now;
    }

    /// Counts the segment of `next` that begins at a boundary. The counts before it must have been taken, if it has an event.
    #[inline(always)]
    pub(crate) fn pass_boundary(&mut self, decision: Decision, next: CursorId, has_event: bool) {
        self.is_timing_segment = decision.times_segment && has_event;
        let cursor = &mut self.cursors[next as usize];
        let was_due = cursor.slot == cursor.timed_slot;
        cursor.count_segment(next, &mut self.unsent);
        self.is_timing_extra = false;
        if was_due {
            self.choose_next_slot(next);
        }
    }

    #[inline(never)]
    fn choose_next_slot(&mut self, id: CursorId) {
        let cursor = &mut self.cursors[id as usize];
        let chances = self.plan.of(cursor.key);
        self.is_timing_extra = self.is_step_unusual && cursor.point >= chances.before(cursor.slot);
        let behind = chances.before(cursor.slot).saturating_sub(cursor.point);
        cursor.point += behind.next_multiple_of(CERTAIN.into());
        cursor.timed_slot = chances.slot_at(cursor.point);
    }

    /// Makes every path's slots count from zero again. Call after the boundary at which a step has exited.
    #[inline(never)]
    pub(crate) fn end_step(&mut self) {
        self.is_step_unusual = false;
        self.last_step.clear();
        let mut unsent = self.unsent.first;
        for _ in 0..self.unsent.len {
            let cursor = &self.cursors[unsent as usize];
            if !cursor.is_in_step {
                self.in_step.push(unsent);
            }
            unsent = cursor.next_unsent.unwrap_or(unsent);
        }
        for index in 0..self.in_step.len() {
            let id = self.in_step[index];
            let cursor = &mut self.cursors[id as usize];
            cursor.is_in_step = false;
            if cursor.slot > 0 {
                cursor.carry();
                self.last_step.push((id, cursor.slot));
                (cursor.slot, cursor.sent_slots) = (0, 0);
                self.start_step(id);
            }
        }
        self.in_step.clear();
    }

    /// Has the path in the next [`Self::take_counts`], even if it begins no segment until then.
    #[inline]
    pub(crate) fn mark_unsent(&mut self, id: CursorId) {
        self.cursors[id as usize].mark_unsent(id, &mut self.unsent);
    }

    /// How many times [`Self::take_counts`] would call back.
    pub(crate) fn unsent_paths(&self) -> usize {
        self.unsent.len as usize
    }

    /// Gives each path's segments since the last call.
    #[inline(always)]
    pub(crate) fn take_counts(&mut self, mut take: impl FnMut(CursorId, SlotRange)) {
        for _ in 0..std::mem::take(&mut self.unsent.len) {
            let id = self.unsent.first;
            let cursor = &mut self.cursors[id as usize];
            self.unsent.first = cursor.next_unsent.take().unwrap_or(id);
            cursor.carry();
            if !std::mem::replace(&mut cursor.is_in_step, true) {
                self.in_step.push(id);
            }
            take(id, std::mem::take(&mut cursor.carried));
        }
    }

    fn start_step(&mut self, id: CursorId) {
        let cursor = &mut self.cursors[id as usize];
        cursor.point = self.rng.u32(..CERTAIN).into();
        cursor.timed_slot = self.plan.of(cursor.key).slot_at(cursor.point);
    }

    #[inline(never)]
    fn draw_entry(&mut self, id: CursorId) {
        let cursor = &mut self.cursors[id as usize];
        // The least chance keeps a path that was once very frequent from waiting too long for its next draw.
        let chance = f64::from(self.plan.of(cursor.key).entry).max(1e-5);
        cursor.entries_to_skip = ((1.0 - self.rng.f64()).ln() / (1.0 - chance).ln()) as u32;
    }

    /// Gives each sizeable path a sample in this step, so that the split can show which of them an unusual step slows.
    #[cold]
    fn sample_every_path(&mut self) {
        let sum = |&(id, slots): &(CursorId, u32)| self.plan.of(self.cursors[id as usize].key).before(slots);
        let least = self.last_step.iter().map(sum).sum::<u64>() / 50;
        for &(id, slots) in &self.last_step {
            let cursor = &mut self.cursors[id as usize];
            let chances = self.plan.of(cursor.key);
            if cursor.slot == 0 && cursor.timed_slot >= slots && chances.before(slots) > least {
                cursor.timed_slot = chances.slot_at(self.rng.u64(..chances.before(slots)));
            }
        }
    }
}

impl PlanCursor {
    #[inline(always)]
    fn count_segment(&mut self, id: CursorId, unsent: &mut UnsentList) {
        self.slot = self.slot.wrapping_add(1);
        self.mark_unsent(id, unsent);
    }

    #[inline(always)]
    fn mark_unsent(&mut self, id: CursorId, unsent: &mut UnsentList) {
        if self.next_unsent.is_none() {
            self.next_unsent = Some(std::mem::replace(&mut unsent.first, id));
            unsent.len += 1;
        }
    }

    /// Moves the slots that the worker has not been told of into `carried`.
    #[inline]
    fn carry(&mut self) {
        let first = std::mem::replace(&mut self.sent_slots, self.slot);
        self.carried.extend(SlotRange::new(first, self.slot.wrapping_sub(first)));
    }
}

impl StepPace {
    fn mean_gap_ns(&self) -> f64 {
        if self.gaps == 0 { FIRST_GAP_NS } else { self.mean_gap_ns }
    }

    /// Gives the time since the path's last step began.
    fn note_enter(&mut self, now: u64) -> f64 {
        let before = std::mem::replace(&mut self.entered_at, now);
        if before == 0 {
            return FIRST_GAP_NS;
        }
        let gap_ns = (now.saturating_sub(before) as f64).min(FIRST_GAP_NS);
        // Without this cap, a program that works in bursts would spend the allowance of its pauses on its steps.
        let longest_ns = if self.gaps == 0 { FIRST_GAP_NS } else { 8.0 * self.mean_gap_ns.max(1.0) };
        self.gaps = (self.gaps + 1).min(256);
        self.mean_gap_ns += (gap_ns.min(longest_ns) - self.mean_gap_ns) / f64::from(self.gaps);
        gap_ns
    }

    /// If a field of the step is unusual, gives how often that happens. Of several such fields, the rarest counts.
    fn note_sizes(&mut self, sizes: &[f32]) -> Option<f32> {
        let mut rarest: Option<f32> = None;
        for ((&size, mean), share) in sizes.iter().zip(&mut self.mean_sizes).zip(&mut self.unusual_shares) {
            let is_unusual = self.gaps > 0 && size > UNUSUAL_SIZE * mean.max(1.0);
            if is_unusual {
                rarest = Some(rarest.unwrap_or(1.0).min(*share));
            }
            // The least share keeps the arithmetic clear of subnormal numbers, which are slow.
            *share = (*share + (f32::from(is_unusual) - *share) / UNUSUAL_MEMORY).max(1e-9);
            // One huge step must not make the next huge one look usual.
            *mean += (size.min(UNUSUAL_SIZE * mean.max(1.0)) - *mean) / (self.gaps + 1).min(32) as f32;
        }
        rarest
    }
}
