//! CUPTI's life in one layer, as one state machine.
//!
//! ```text
//! Detached -> Attaching -> Attached (idle <-> recording) -> Detaching -> Detached
//!                 |            |
//!                 +------------+--> Unavailable, until the next use tries again
//! ```
//!
//! Attaching and finalizing wait for the GPU, so each runs on a thread of its own, with no lock held. Switching records
//! on and off never waits, and is done by whichever thread begins or ends a [`Use`].

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::attachment::Attachment;
use super::callbacks::{self, Listener};
use super::{Options, hazards};
use crate::clock::{self, SECOND};
use crate::cuda::process::Origin;
use crate::model::lock;

/// Work or a graph capture that still runs this long after the last use may never end.
const LONGEST_DRAIN: u64 = 5 * SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Switches {
    work: bool,
    memory: bool,
}

enum State {
    Detached { is_finalized: bool },
    Attaching,
    Attached { attachment: Arc<Attachment>, switches: Switches },
    Detaching,
    Unavailable { reason: String },
}

/// The state, as others see it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Phase {
    Off,
    /// Unsubscribed without `cuptiFinalize`, or kept attached for the next use.
    Idle,
    Attaching,
    Recording,
    Detaching,
    Unavailable(String),
}

struct Machine {
    state: State,
    uses: u32,
    uses_of_memory: u32,
    /// A use has begun since the last attempt to attach.
    should_attach: bool,
    library: Option<PathBuf>,
    last_used_at: u64,
    /// More uses will come, so an attachment that cannot be finalized is kept for them.
    expects_more: bool,
    /// Time spent attaching and detaching since it was last asked for.
    spent_ns: u64,
}

pub(crate) struct Session {
    listener: Arc<dyn Listener>,
    origin: Origin,
    machine: Mutex<Machine>,
    changed: Condvar,
}

/// Keeps records on until it is dropped.
#[derive(Debug)]
pub(crate) struct Use {
    session: Arc<Session>,
    memory: bool,
}

impl Session {
    /// This makes no CUDA or CUPTI call.
    pub(crate) fn new(listener: Arc<dyn Listener>) -> Arc<Self> {
        let machine = Machine {
            state: State::Detached { is_finalized: true },
            uses: 0,
            uses_of_memory: 0,
            should_attach: false,
            library: None,
            last_used_at: 0,
            expects_more: false,
            spent_ns: 0,
        };
        Arc::new(Self { listener, origin: Origin::here(), machine: machine.into(), changed: Condvar::new() })
    }

    /// In a forked child the lock may be held for ever, so nothing else may be called.
    pub(crate) fn is_forked(&self) -> bool {
        self.origin.is_forked()
    }

    /// Asks for records, and returns at once. They are on when the [phase](Self::phase) says so.
    pub(crate) fn begin(self: &Arc<Self>, options: &Options) -> Use {
        let mut machine = lock(&self.machine);
        machine.uses += 1;
        machine.uses_of_memory += u32::from(options.memory);
        machine.should_attach = true;
        machine.library.clone_from(&options.library);
        self.advance(&mut machine);
        Use { session: Arc::clone(self), memory: options.memory }
    }

    pub(crate) fn expect_more(&self, expects_more: bool) {
        lock(&self.machine).expects_more = expects_more;
    }

    /// Makes the transitions that depend on time or on CUPTI. `check` also makes sure that no other tool has taken it.
    pub(crate) fn poll(self: &Arc<Self>, check: bool) {
        // The attachment is held only if it has failed, since detaching needs the last reference.
        let failed = self.attachment().filter(|_| check).and_then(|it| Some((it.check().err()?, it)));
        let mut machine = lock(&self.machine);
        if let (Some((reason, attachment)), State::Attached { .. }) = (failed, &machine.state) {
            attachment.unsubscribe();
            machine.state = State::Unavailable { reason };
        }
        self.advance(&mut machine);
    }

    pub(crate) fn phase(&self) -> Phase {
        lock(&self.machine).phase()
    }

    /// Waits up to `timeout` while CUPTI is on its way to recording.
    pub(crate) fn wait_until_attached(&self, timeout: Duration) -> Phase {
        let is_attaching = |machine: &mut Machine| machine.phase() == Phase::Attaching;
        let woken = self.changed.wait_timeout_while(lock(&self.machine), timeout, is_attaching);
        woken.unwrap_or_else(PoisonError::into_inner).0.phase()
    }

    /// CUPTI stays attached while this is held.
    pub(crate) fn attachment(&self) -> Option<Arc<Attachment>> {
        match &lock(&self.machine).state {
            State::Attached { attachment, .. } if callbacks::fatal_error().is_none() => {
                Some(Arc::clone(attachment))
            }
            _ => None,
        }
    }

    pub(crate) fn uses(&self) -> u32 {
        lock(&self.machine).uses
    }

    /// How long attaching and detaching have taken since the last call.
    pub(crate) fn take_spent_ns(&self) -> u64 {
        std::mem::take(&mut lock(&self.machine).spent_ns)
    }

    /// Makes every transition that is due. None waits.
    fn advance(self: &Arc<Self>, machine: &mut Machine) {
        let wanted = Switches { work: machine.uses > 0, memory: machine.uses_of_memory > 0 };
        let is_kept = machine.expects_more;
        let unused_since = machine.last_used_at;
        machine.state = match std::mem::replace(&mut machine.state, State::Detaching) {
            State::Detached { .. } | State::Unavailable { .. } if wanted.work && machine.should_attach => {
                machine.should_attach = false;
                let (library, listener) = (machine.library.clone(), Arc::clone(&self.listener));
                self.in_background(State::Attaching, move || {
                    match Attachment::new(library.as_deref(), &listener) {
                        Ok(attachment) => {
                            State::Attached { attachment: attachment.into(), switches: Switches::default() }
                        }
                        Err(reason) => State::Unavailable { reason },
                    }
                })
            }
            State::Attached { attachment, switches } => {
                machine.should_attach = false;
                if let Err(reason) = switch(&attachment, switches, wanted) {
                    attachment.unsubscribe();
                    State::Unavailable { reason }
                } else if wanted.work || (is_kept && !attachment.can_finalize()) {
                    State::Attached { attachment, switches: wanted }
                } else {
                    self.detach_once_drained(attachment, unused_since)
                }
            }
            state => state,
        };
        self.changed.notify_all();
    }

    /// Finalizing waits for queued work and could ruin a capture, so both have to be known to end.
    fn detach_once_drained(self: &Arc<Self>, attachment: Arc<Attachment>, unused_since: u64) -> State {
        let is_busy = attachment.holds_buffers_from(unused_since)
            || (attachment.can_finalize() && hazards::is_capturing());
        if is_busy && clock::now().saturating_sub(unused_since) < LONGEST_DRAIN {
            return State::Attached { attachment, switches: Switches::default() };
        }
        match Arc::try_unwrap(attachment) {
            Ok(attachment) => self.in_background(State::Detaching, move || {
                if is_busy {
                    attachment.abandon_work();
                }
                State::Detached { is_finalized: attachment.detach() }
            }),
            Err(attachment) => State::Attached { attachment, switches: Switches::default() },
        }
    }

    /// Runs `work` on a new thread, and moves to the state that it gives. Gives the state until then.
    fn in_background(
        self: &Arc<Self>,
        meanwhile: State,
        work: impl FnOnce() -> State + Send + 'static,
    ) -> State {
        let session = Arc::clone(self);
        let run = move || {
            let start = clock::now();
            let state = work();
            let mut machine = lock(&session.machine);
            machine.spent_ns += clock::now().saturating_sub(start);
            machine.state = state;
            session.advance(&mut machine);
        };
        match std::thread::Builder::new().name("tracing-cupti".into()).spawn(run) {
            Ok(_) => meanwhile,
            Err(error) => {
                State::Unavailable { reason: format!("no thread could be started for it: {error}") }
            }
        }
    }
}

fn switch(attachment: &Attachment, from: Switches, to: Switches) -> Result<(), String> {
    if let Some(error) = callbacks::fatal_error() {
        return Err(error.into());
    }
    let work = if from.work == to.work { Ok(()) } else { attachment.follow_work(to.work) };
    let memory = if from.memory == to.memory { Ok(()) } else { attachment.follow_memory(to.memory) };
    work.and(memory).map_err(|error| {
        let _ = attachment.follow_work(false).and(attachment.follow_memory(false));
        error.to_string()
    })
}

impl Machine {
    fn phase(&self) -> Phase {
        if let (State::Attached { .. }, Some(error)) = (&self.state, callbacks::fatal_error()) {
            return Phase::Unavailable(error.into());
        }
        match &self.state {
            State::Unavailable { reason } => Phase::Unavailable(reason.clone()),
            State::Attached { switches: Switches { work: true, .. }, .. } => Phase::Recording,
            State::Attached { attachment, .. } if self.expects_more && !attachment.can_finalize() => {
                Phase::Idle
            }
            State::Attaching => Phase::Attaching,
            State::Detaching if self.uses > 0 => Phase::Attaching,
            State::Attached { .. } | State::Detaching => Phase::Detaching,
            State::Detached { is_finalized: true } => Phase::Off,
            State::Detached { is_finalized: false } => Phase::Idle,
        }
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        if !self.session.is_forked() {
            let mut machine = lock(&self.session.machine);
            machine.uses -= 1;
            machine.uses_of_memory -= u32::from(self.memory);
            machine.last_used_at = clock::now();
            self.session.advance(&mut machine);
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}
