//! CUPTI's life in one layer, as one state machine.
//!
//! ```text
//! Detached -> Attaching -> Attached <-> Switching
//!    ^            |         |    |
//!    |            +---------+----|--> Unavailable, until the next guard tries again
//!    +------- Detaching <--------+
//! ```
//!
//! Attaching and finalizing wait for the GPU, and switching records off can deadlock in an old CUPTI. So each of them
//! runs on a thread of its own, with no lock held.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::attachment::{Attachment, Switches};
use super::callbacks::{self, CuptiListener};
use super::hazards;
use super::options::CuptiOptions;
use crate::clock::{self, SECOND};
use crate::cuda::process::Origin;
use crate::model::lock;

/// Work or a graph capture that still runs this long after the last guard was dropped may never end.
const LONGEST_DRAIN: u64 = 5 * SECOND;

enum SessionState {
    Detached { is_finalized: bool },
    Attaching,
    Attached { attachment: Arc<Attachment>, switches: Switches },
    Switching { attachment: Arc<Attachment> },
    Detaching,
    Unavailable { reason: String },
}

/// The state, as others see it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum CuptiPhase {
    Off,
    /// Unsubscribed without `cuptiFinalize`, or kept attached for the next use.
    Idle,
    Attaching,
    Recording,
    Detaching,
    Unavailable(String),
}

struct StateMachine {
    state: SessionState,
    /// How many guards there are, and how many of them want memory records.
    uses: u32,
    uses_of_memory: u32,
    /// A use has begun since the last attempt to attach.
    should_attach: bool,
    library: Option<PathBuf>,
    last_used_at: u64,
    /// More uses will come, so an attachment that cannot be finalized is kept for them.
    expects_more: bool,
    /// The layer has ended, so no attachment is kept.
    is_closed: bool,
    /// Why the present attachment has to be given up, if it has to.
    failure: Option<String>,
    /// Time spent attaching and detaching since it was last asked for.
    spent_ns: u64,
}

pub(crate) struct CuptiSession {
    listener: Arc<dyn CuptiListener>,
    origin: Origin,
    machine: Mutex<StateMachine>,
    changed: Condvar,
}

/// CUPTI's records are on while one of these exists.
#[derive(Debug)]
pub(crate) struct RecordsGuard {
    session: Arc<CuptiSession>,
    memory: bool,
}

impl CuptiSession {
    /// This makes no CUDA or CUPTI call.
    pub(crate) fn new(listener: Arc<dyn CuptiListener>) -> Arc<Self> {
        let machine = StateMachine {
            state: SessionState::Detached { is_finalized: true },
            uses: 0,
            uses_of_memory: 0,
            should_attach: false,
            library: None,
            last_used_at: 0,
            expects_more: false,
            is_closed: false,
            failure: None,
            spent_ns: 0,
        };
        Arc::new(Self { listener, origin: Origin::here(), machine: machine.into(), changed: Condvar::new() })
    }

    /// In a forked child the lock may be held for ever, so nothing else may be called.
    pub(crate) fn is_forked(&self) -> bool {
        self.origin.is_forked()
    }

    /// Asks for records, and returns at once. They are on when the [phase](Self::phase) says so.
    pub(crate) fn begin(self: &Arc<Self>, options: &CuptiOptions) -> RecordsGuard {
        let mut machine = lock(&self.machine);
        machine.uses += 1;
        machine.uses_of_memory += u32::from(options.memory);
        machine.should_attach = true;
        machine.library.clone_from(&options.library);
        self.advance(&mut machine);
        RecordsGuard { session: Arc::clone(self), memory: options.memory }
    }

    pub(crate) fn expect_more(&self, expects_more: bool) {
        lock(&self.machine).expects_more = expects_more;
    }

    /// Lets go of CUPTI as soon as there is no guard.
    pub(crate) fn close(&self) {
        lock(&self.machine).is_closed = true;
    }

    /// Makes the transitions that depend on time or on CUPTI. `check` also makes sure that no other tool has taken it.
    pub(crate) fn poll(self: &Arc<Self>, check: bool) {
        // The attachment is held only if it has failed, since detaching needs the last reference.
        let checked = if check { self.attachment() } else { None };
        let failed = checked.and_then(|attachment| Some((attachment.check().err()?, attachment)));
        let mut machine = lock(&self.machine);
        if let (Some((reason, _)), SessionState::Attached { .. } | SessionState::Switching { .. }) =
            (failed, &machine.state)
        {
            machine.failure = Some(reason);
        }
        self.advance(&mut machine);
    }

    pub(crate) fn phase(&self) -> CuptiPhase {
        lock(&self.machine).phase()
    }

    /// Waits up to `timeout` while CUPTI is on its way to recording.
    pub(crate) fn wait_until_attached(&self, timeout: Duration) -> CuptiPhase {
        let is_attaching = |machine: &mut StateMachine| machine.phase() == CuptiPhase::Attaching;
        let woken = self.changed.wait_timeout_while(lock(&self.machine), timeout, is_attaching);
        woken.unwrap_or_else(PoisonError::into_inner).0.phase()
    }

    /// CUPTI stays attached while this is held.
    pub(crate) fn attachment(&self) -> Option<Arc<Attachment>> {
        let machine = lock(&self.machine);
        match &machine.state {
            SessionState::Attached { attachment, .. } | SessionState::Switching { attachment }
                if machine.failure().is_none() =>
            {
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

    /// Starts the transition that is due, if any. This calls neither CUPTI nor the driver.
    fn advance(self: &Arc<Self>, machine: &mut StateMachine) {
        machine.state = match std::mem::replace(&mut machine.state, SessionState::Detaching) {
            SessionState::Detached { .. } | SessionState::Unavailable { .. }
                if machine.uses > 0 && machine.should_attach =>
            {
                (machine.should_attach, machine.failure) = (false, None);
                let (library, listener) = (machine.library.clone(), Arc::clone(&self.listener));
                self.in_background(SessionState::Attaching, move || {
                    match Attachment::new(library.as_deref(), &listener) {
                        Ok(attachment) => SessionState::Attached {
                            attachment: attachment.into(),
                            switches: Switches::AT_START,
                        },
                        Err(reason) => SessionState::Unavailable { reason },
                    }
                })
            }
            SessionState::Attached { attachment, switches } => {
                machine.should_attach = false;
                self.advance_attached(machine, attachment, switches)
            }
            state => state,
        };
        self.changed.notify_all();
    }

    fn advance_attached(
        self: &Arc<Self>,
        machine: &StateMachine,
        attachment: Arc<Attachment>,
        switches: Switches,
    ) -> SessionState {
        let work = machine.uses > 0;
        // Finalizing has to know which calls are running, so their callbacks stay on until then.
        let wanted =
            Switches { calls: work || attachment.can_finalize(), work, memory: machine.uses_of_memory > 0 };
        let failure = machine.failure();
        if failure.is_some() || wanted != switches {
            self.in_background(SessionState::Switching { attachment: Arc::clone(&attachment) }, move || {
                let switch =
                    || attachment.set_switches(switches, wanted).err().map(|error| error.to_string());
                match failure.or_else(switch) {
                    None => SessionState::Attached { attachment, switches: wanted },
                    Some(reason) => {
                        attachment.unsubscribe();
                        SessionState::Unavailable { reason }
                    }
                }
            })
        } else if work || machine.keeps(&attachment) {
            SessionState::Attached { attachment, switches }
        } else {
            self.detach_once_drained(attachment, switches, machine.last_used_at)
        }
    }

    /// Finalizing waits for queued work and could ruin a capture, so both have to be known to end.
    fn detach_once_drained(
        self: &Arc<Self>,
        attachment: Arc<Attachment>,
        switches: Switches,
        unused_since: u64,
    ) -> SessionState {
        let is_busy = attachment.holds_buffers_from(unused_since)
            || (attachment.can_finalize() && hazards::is_capturing());
        if is_busy && clock::now().saturating_sub(unused_since) < LONGEST_DRAIN {
            return SessionState::Attached { attachment, switches };
        }
        match Arc::try_unwrap(attachment) {
            Ok(attachment) => self.in_background(SessionState::Detaching, move || {
                if is_busy {
                    attachment.abandon_work();
                }
                SessionState::Detached { is_finalized: attachment.detach() }
            }),
            Err(attachment) => SessionState::Attached { attachment, switches },
        }
    }

    /// Runs `work` on a new thread, and moves to the state that it gives. Gives the state until then.
    fn in_background(
        self: &Arc<Self>,
        meanwhile: SessionState,
        work: impl FnOnce() -> SessionState + Send + 'static,
    ) -> SessionState {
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
                SessionState::Unavailable { reason: format!("no thread could be started for it: {error}") }
            }
        }
    }
}

impl StateMachine {
    fn failure(&self) -> Option<String> {
        callbacks::fatal_error().map(String::from).or_else(|| self.failure.clone())
    }

    /// Whether the attachment stays, with records off, while there is no guard.
    fn keeps(&self, attachment: &Attachment) -> bool {
        !self.is_closed
            && !attachment.can_finalize()
            && (self.expects_more || attachment.should_stay_subscribed())
    }

    fn phase(&self) -> CuptiPhase {
        if let (SessionState::Attached { .. } | SessionState::Switching { .. }, Some(reason)) =
            (&self.state, self.failure())
        {
            return CuptiPhase::Unavailable(reason);
        }
        match &self.state {
            SessionState::Unavailable { reason } => CuptiPhase::Unavailable(reason.clone()),
            SessionState::Attached { switches: Switches { work: true, .. }, .. } => CuptiPhase::Recording,
            SessionState::Attached { attachment, .. } if self.keeps(attachment) => CuptiPhase::Idle,
            SessionState::Attaching => CuptiPhase::Attaching,
            SessionState::Switching { .. } | SessionState::Detaching if self.uses > 0 => {
                CuptiPhase::Attaching
            }
            SessionState::Attached { .. } | SessionState::Switching { .. } | SessionState::Detaching => {
                CuptiPhase::Detaching
            }
            SessionState::Detached { is_finalized: true } => CuptiPhase::Off,
            SessionState::Detached { is_finalized: false } => CuptiPhase::Idle,
        }
    }
}

impl Drop for RecordsGuard {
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

impl fmt::Debug for CuptiSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}
