//! Decides whether an entry is timed, and marks its two ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use tracing::{Metadata, span};

use super::Spans;
use super::lanes::{LaneIndex, Lanes, Limits, Marked};
use super::outbox::Outbox;
use super::sampler::{Payer, Sampler, Wallet};
use super::sites::Sites;
use super::tallies::Tallies;
use crate::clock::{self, SECOND};
use crate::cuda::{Binding, Identity};
use crate::link::{Boundary, Enter, Exit, Kept, Phase, Role, Shared, ThreadLink, Weights};
use crate::profile::{EntryId, Fields, Untimed};

/// An entry that has been open this long is a scope, such as a server's loop, and its later children are steps.
const LONGEST_STEP_NS: u64 = SECOND;

/// What an entry passes down to its children.
#[derive(Clone, Copy)]
struct Plan {
    binding: Option<Binding>,
    /// Whether the thread had a stream, and on which device if that is known.
    device: Option<Option<&'static Identity>>,
    /// The weight that its children are timed with, or why they are not.
    children: Result<f32, Untimed>,
    payer: Payer,
    phase: Phase,
}

impl Plan {
    const UNBOUND: Self = Self {
        binding: None,
        device: None,
        children: Err(Untimed::Unbound),
        payer: Payer::Nobody,
        phase: Phase::Wait,
    };
}

/// An open entry.
pub(super) struct Frame {
    pub(super) span: span::Id,
    /// `None` if nothing needed it.
    metadata: Option<&'static Metadata<'static>>,
    /// By the coarse clock.
    entered_at: u64,
    plan: Plan,
    /// The sampler's slot, for a root.
    slot: Option<u16>,
    is_open_step: bool,
    /// Set if the worker knows of the entry.
    sent: Option<Sent>,
}

impl Frame {
    #[inline]
    pub(super) fn new(span: &span::Id) -> Self {
        Self {
            span: span.clone(),
            metadata: None,
            entered_at: 0,
            plan: Plan::UNBOUND,
            slot: None,
            is_open_step: false,
            sent: None,
        }
    }
}

struct Sent {
    id: EntryId,
    /// The lane and the number of the first mark, or why there is none.
    start: Result<(LaneIndex, u64), Untimed>,
    /// The thread's spending once the entry had started.
    cost_ns: u64,
}

/// One thread's timing for one layer.
pub(super) struct Timer {
    pub(super) shared: Arc<Shared>,
    link: Arc<ThreadLink>,
    sites: Sites,
    lanes: Lanes,
    sampler: Sampler,
    tallies: Tallies,
    outbox: Outbox,
}

impl Timer {
    pub(super) fn new(shared: &Arc<Shared>, wallet: &Arc<Wallet>) -> Option<Self> {
        let link = shared.register_thread()?;
        Some(Self {
            shared: Arc::clone(shared),
            lanes: Lanes::new(Arc::clone(shared), Arc::clone(&link)),
            sampler: Sampler::new(Arc::clone(wallet), &link),
            sites: Sites::default(),
            tallies: Tallies::default(),
            outbox: Outbox::default(),
            link,
        })
    }

    /// Gives the entry's id if the worker was told of it, and whether it is timed.
    #[inline]
    pub(super) fn enter(
        &mut self,
        frame: &mut Frame,
        outer: Option<&Frame>,
        spans: &impl Spans,
    ) -> (Option<EntryId>, bool) {
        frame.entered_at = self.shared.coarse_now.load(Relaxed);
        let binding = Binding::current();
        let may_be_bound = binding.is_some() || self.shared.settings.default_stream.is_some();
        frame.metadata = (may_be_bound || self.shared.is_recording())
            .then(|| self.sites.get(&frame.span, || spans.metadata(&frame.span)))
            .flatten();
        let timed = match frame.metadata {
            Some(metadata) => self.plan_and_start(frame, outer, metadata, binding),
            None => Err(Untimed::Unbound),
        };
        self.link.entered.add(1);
        if let Err(reason) = timed {
            self.link.untimed[reason as usize].add(1);
        }
        if let (true, Some(slot)) = (frame.is_open_step, frame.slot) {
            self.link.begin_step(slot, frame.entered_at, timed.is_ok());
        }
        (frame.sent.as_ref().map(|sent| sent.id), timed.is_ok())
    }

    #[inline]
    fn plan_and_start(
        &mut self,
        frame: &mut Frame,
        outer: Option<&Frame>,
        metadata: &'static Metadata<'static>,
        binding: Option<Binding>,
    ) -> Result<(), Untimed> {
        let now = frame.entered_at;
        let parent = outer.filter(|outer| now.saturating_sub(outer.entered_at) <= LONGEST_STEP_NS);
        let steps = &self.shared.settings.steps;
        let is_named = steps.iter().any(|name| name == metadata.name());
        let inherited = parent.map(|parent| &parent.plan);
        let inherited =
            inherited.filter(|plan| !is_named && plan.binding == binding && plan.device.is_some());
        let own_lane = inherited.is_none().then(|| self.lanes.current(binding, now));
        // The first bound entry inside an unbound one is outermost as far as the GPU can tell.
        let is_outermost =
            parent.is_none_or(|parent| parent.plan.device.is_none() && matches!(own_lane, Some(Ok(_))));
        let is_step = if steps.is_empty() { is_outermost } else { is_named };

        let schedule = &self.shared.schedule;
        // A server's other threads would use a schedule up with their polls.
        let is_counted =
            || is_named || own_lane != Some(Err(Untimed::Unbound)) || !self.shared.is_bound.load(Relaxed);
        let (phase, is_scheduled_step) = match outer {
            _ if !schedule.is_running() => (Phase::Wait, false),
            _ if is_step && is_counted() => (schedule.next_step(), true),
            _ => (outer.map_or(Phase::Wait, |outer| outer.plan.phase), false),
        };
        let by_plain = self.shared.recordings.load(Relaxed) > 0;
        let kept = Kept { by_plain, by_schedule: phase == Phase::Active };
        let forced = by_plain || phase != Phase::Wait;

        let mut role = Role { is_step, is_root: inherited.is_none(), ..Role::default() };
        frame.plan = Plan { binding, phase, ..*inherited.unwrap_or(&Plan::UNBOUND) };
        let lane = match own_lane {
            Some(lane) => self.plan_root(frame, metadata, lane, forced, &mut role),
            None => {
                // Most entries of a sampled program end here.
                let weight = if forced { frame.plan.children.unwrap_or(0.0) } else { frame.plan.children? };
                role.weights = Weights { ends: weight, tree: weight };
                self.lanes.current(binding, now)
            }
        };
        if !forced {
            lane?;
        }
        let started = self.start(frame, metadata, lane, role, kept, forced);
        if is_scheduled_step && kept.by_schedule {
            self.shared.schedule.note_active_step();
        }
        started
    }

    /// Decides for an entry that is sampled on its own, and for the tree under it.
    #[inline]
    fn plan_root(
        &mut self,
        frame: &mut Frame,
        metadata: &'static Metadata<'static>,
        lane: Result<LaneIndex, Untimed>,
        forced: bool,
        role: &mut Role,
    ) -> Result<LaneIndex, Untimed> {
        if lane == Err(Untimed::Unbound) {
            return lane;
        }
        frame.plan.device = Some(lane.ok().map(|lane| self.lanes.device(lane)));
        let slot = self.sampler.slot(metadata, &self.link);
        frame.slot = Some(slot);
        frame.is_open_step = role.is_step && lane.is_ok();
        frame.plan.children = Err(Untimed::SampledOut);
        (role.weights, frame.plan.payer) = if forced || !self.shared.settings.samples() {
            (Weights::ONE, Payer::Nobody)
        } else {
            // Without a lane yet, the entry may still make the first CUDA call, and its children be timed.
            let cost_ns = lane.map_or(0.0, |lane| self.lanes.event_cost_ns(lane));
            let choice = self.sampler.choose(slot, cost_ns, frame.entered_at);
            choice.ok_or(lane.err().unwrap_or(Untimed::SampledOut))?
        };
        role.past_allowance = !self.sampler.has_allowance();
        if role.weights.tree > 0.0 {
            frame.plan.children = Ok(role.weights.tree);
        }
        lane
    }

    /// Records the entry's first mark and tells the worker. A recording is told even if there is no mark.
    fn start(
        &mut self,
        frame: &mut Frame,
        metadata: &'static Metadata<'static>,
        lane: Result<LaneIndex, Untimed>,
        role: Role,
        kept: Kept,
        forced: bool,
    ) -> Result<(), Untimed> {
        let now = clock::now();
        let limits = match (forced, role.is_root) {
            (true, _) => Limits::RECORDING,
            (false, true) => Limits::STEP,
            (false, false) => Limits::DETAIL,
        };
        let has_room = self.outbox.has_room(&self.link);
        let marked = match lane {
            Ok(lane) if has_room && !self.shared.saturated.load(Relaxed) => {
                frame.plan.device = Some(Some(self.lanes.device(lane)));
                self.lanes.start(lane, limits, now)
            }
            Ok(_) => Err(Untimed::Backlog),
            Err(reason) => Err(reason),
        };
        let start = lane.and_then(|lane| Ok((lane, marked.as_ref().map_err(|reason| *reason)?.number)));

        let is_kept = kept.by_plain || kept.by_schedule;
        if start.is_ok() || (is_kept && has_room) {
            let id = self.outbox.next_id();
            let (boundary, host_ns) = self.boundary(marked, lane, frame.plan.payer, now);
            self.outbox.send_enter(Enter { id, metadata, host_ns, boundary, role, kept }, &self.shared);
            frame.sent = Some(Sent { id, start, cost_ns: self.link.cost_ns.get() });
        } else if is_kept {
            self.shared.lost.add(Untimed::Backlog);
        } else if let (Some(slot), Err(reason @ (Untimed::QueueFull | Untimed::Backlog))) =
            (frame.slot, start)
        {
            self.sampler.put_back(slot, role.weights);
            frame.plan.children = Err(reason);
        }
        if let Ok(lane) = lane {
            self.lanes.after_boundary(lane, start.is_ok(), now);
        }
        start.map(|_| ())
    }

    /// Pays for a boundary's event, if it has one of its own, and gives its host time.
    #[inline(always)]
    fn boundary(
        &mut self,
        marked: Result<Marked, Untimed>,
        lane: Result<LaneIndex, Untimed>,
        payer: Payer,
        now: u64,
    ) -> (Result<Boundary, Untimed>, u64) {
        if let (Ok(Marked { boundary: Boundary::Fresh(_), .. }), Ok(lane)) = (&marked, lane) {
            let cost_ns = self.lanes.event_cost_ns(lane);
            self.sampler.charge_event(payer, cost_ns);
            self.link.events.add(1);
            self.link.cost_ns.add(cost_ns as u64);
        }
        match marked {
            Ok(marked) => (Ok(marked.boundary), marked.host_ns),
            Err(reason) => {
                self.lanes.end_sharing();
                (Err(reason), now)
            }
        }
    }

    #[inline]
    pub(super) fn exit(&mut self, frame: &Frame, spans: &impl Spans) {
        let Some(metadata) = frame.metadata else { return };
        let sent = frame.sent.as_ref().map(|sent| (sent, clock::now()));
        // Read at exit, so that values recorded during the entry count.
        let wants_fields = frame.sent.is_some() || !self.shared.settings.attributes.is_empty();
        let fields = if wants_fields && !metadata.fields().is_empty() {
            spans.fields(&frame.span)
        } else {
            Fields::default()
        };
        if let Some(device) = frame.plan.device {
            self.tallies.count(metadata, device, &fields, &self.shared, &self.link);
        }
        if let Some((sent, now)) = sent {
            self.end(frame, sent, fields, now);
        }
        if frame.is_open_step {
            self.link.end_step();
        }
    }

    fn end(&mut self, frame: &Frame, sent: &Sent, fields: Fields, now: u64) {
        let tree_cost_ns = self.link.cost_ns.get() - sent.cost_ns;
        let lane = sent.start.map(|(lane, _)| lane);
        let marked = sent.start.and_then(|(lane, start)| self.lanes.end(lane, start, now));
        let was_marked = marked.is_ok();
        let (boundary, host_ns) = self.boundary(marked, lane, frame.plan.payer, now);
        self.outbox.send_exit(Exit { id: sent.id, host_ns, boundary, fields }, &self.shared);
        if let Ok(lane) = lane {
            self.lanes.after_boundary(lane, was_marked, now);
        }
        if let Some(slot) = frame.slot {
            if was_marked && frame.plan.children.is_ok() {
                self.sampler.note_tree_cost(slot, tree_cost_ns as f64);
            }
            self.sampler.settle(host_ns);
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.link.end_step();
        self.link.closed.store(true, Release);
    }
}
