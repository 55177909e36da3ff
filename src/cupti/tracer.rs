//! One layer's use of CUPTI: attached while the builder or a recording wants it, and detached by the worker after.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use tracing::span;

use super::attachment::Attachment;
use super::join::{Counts, Join};
use super::scope::{self, Scope, TracerId};
use super::{Options, callbacks, inbox};
use crate::clock::{self, MILLISECOND, SECOND};
use crate::cuda::process::Origin;
use crate::cuda::{Binding, Context, Identity};
use crate::link::{Entered, lock};
use crate::settings::Settings;
use crate::sink::KernelTime;
use crate::{Device, Stream};

/// A flush takes up to 4 ms of the worker's time.
const FLUSH_EVERY: u64 = 100 * MILLISECOND;
/// Work or a graph capture that still runs this long after the last use may never end.
const LONGEST_DRAIN: u64 = 5 * SECOND;

#[derive(Debug)]
pub(crate) struct Tracer {
    id: TracerId,
    origin: Origin,
    /// What the builder asked for.
    always: Option<Options>,
    default_stream: Option<Stream>,
    is_running: AtomicBool,
    flushed_at: AtomicU64,
    /// Held while attaching, so that the status must not take it. No callback takes any of these locks.
    uses: Mutex<Uses>,
    /// The builder's use, while the layer is on. Only the worker touches it.
    standing: Mutex<Option<Result<Use, String>>>,
    attachment: Mutex<Option<Arc<Attachment>>>,
    join: Mutex<Join>,
    /// For the status.
    state: Mutex<State>,
}

#[derive(Debug)]
enum State {
    Off,
    Starting,
    On {
        library: String,
    },
    Unavailable {
        reason: String,
    },
    Detaching,
    /// Detached without `cuptiFinalize`.
    Dormant,
}

#[derive(Debug, Default)]
struct Uses {
    all: u32,
    of_memory: u32,
    ended_at: u64,
}

/// To be given back to [`Tracer::end_use`].
#[derive(Debug)]
pub(super) struct Use {
    memory: bool,
}

impl Tracer {
    /// This makes no CUDA or CUPTI call.
    pub(crate) fn new(settings: &Settings) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let always = settings.kernels.clone();
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            origin: Origin::here(),
            default_stream: settings.default_stream.clone(),
            // Spans that are entered before the worker has attached then get their later kernels.
            is_running: always.is_some().into(),
            flushed_at: 0.into(),
            uses: Mutex::default(),
            standing: Mutex::default(),
            attachment: Mutex::default(),
            join: Mutex::new(Join::new(always.as_ref().map(|options| options.kernel_names))),
            state: Mutex::new(if always.is_some() { State::Starting } else { State::Off }),
            always,
        })
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.is_running.load(Relaxed)
    }

    /// Called only while running. `on_exit` is called for every exit.
    pub(crate) fn on_enter(&self, span: &span::Id, entered: &Entered) {
        let stream = entered.is_timed.then(|| self.bound_stream_id()).flatten();
        scope::enter(self.id, span, Scope { name: entered.metadata.name(), entry: entered.id, stream });
    }

    #[inline]
    pub(crate) fn on_exit(&self, span: &span::Id) {
        scope::exit(self.id, span);
    }

    /// CUPTI's id of the stream that this thread's entries are timed on.
    fn bound_stream_id(&self) -> Option<u32> {
        type Key = (u64, Option<Binding>, Option<Context>);
        thread_local!(static LAST: Cell<Option<(Key, Option<u32>)>> = const { Cell::new(None) });

        let key = (inbox::turn(), Binding::current(), Context::current().ok());
        if let Some((_, id)) = LAST.get().filter(|(last, _)| *last == key) {
            return id;
        }
        let stream = Stream::bound().or_else(|| self.default_stream.clone())?;
        let id = self.attachment()?.stream_id(&stream);
        LAST.set(Some((key, id)));
        id
    }

    pub(super) fn is_forked(&self) -> bool {
        self.origin.is_forked()
    }

    /// It stays attached while this is held.
    pub(super) fn attachment(&self) -> Option<Arc<Attachment>> {
        lock(&self.attachment).clone()
    }

    /// The join, up to date with the inbox.
    pub(super) fn join(&self) -> MutexGuard<'_, Join> {
        let mut join = lock(&self.join);
        join.read_inbox(self.id);
        join
    }

    pub(super) fn begin_use(&self, options: &Options) -> Result<Use, String> {
        if self.is_forked() {
            return Err("this process was forked after the layer was built".into());
        }
        let mut uses = lock(&self.uses);
        let attachment =
            self.attach(options).and_then(|attachment| match options.memory && uses.of_memory == 0 {
                true => attachment.follow_memory(true).map(|()| attachment),
                false => Ok(attachment),
            });
        if uses.all == 0 {
            uses.ended_at = clock::now();
            *lock(&self.state) = match &attachment {
                Ok(attachment) => State::On { library: attachment.to_string() },
                Err(reason) => State::Unavailable { reason: reason.clone() },
            };
            self.is_running.store(attachment.is_ok(), Relaxed);
            attachment.iter().for_each(|_| inbox::set_reader(Some(self.id)));
        }
        attachment?;
        uses.all += 1;
        uses.of_memory += u32::from(options.memory);
        Ok(Use { memory: options.memory })
    }

    fn attach(&self, options: &Options) -> Result<Arc<Attachment>, String> {
        if let Some(attachment) = self.attachment() {
            return Ok(attachment);
        }
        let library = options.library.as_deref().or_else(|| self.always.as_ref()?.library.as_deref());
        let attachment = Arc::new(Attachment::new(library)?);
        *lock(&self.attachment) = Some(Arc::clone(&attachment));
        Ok(attachment)
    }

    pub(super) fn end_use(&self, used: Use) {
        let mut uses = lock(&self.uses);
        uses.all -= 1;
        uses.of_memory -= u32::from(used.memory);
        if let Some(attachment) = self.attachment().filter(|_| used.memory && uses.of_memory == 0) {
            let _ = attachment.follow_memory(false);
        }
        if uses.all == 0 {
            uses.ended_at = clock::now();
            self.is_running.store(false, Relaxed);
            let mut join = self.join();
            inbox::set_reader(None);
            join.forget_launches();
            *lock(&self.state) = State::Detaching;
        }
    }

    pub(super) fn has_one_use(&self) -> bool {
        lock(&self.uses).all == 1
    }

    /// Called on each pass of the worker, with no lock held.
    pub(crate) fn poll(&self, is_on: bool, is_hurried: bool, times: &mut Vec<KernelTime>) {
        if is_on {
            self.always.iter().for_each(|options| {
                // Only recordings have a use for memory.
                lock(&self.standing).get_or_insert_with(|| self.begin_use(&options.clone().memory(false)));
            });
        }
        let now = clock::now();
        let is_due = is_hurried || now.saturating_sub(self.flushed_at.load(Relaxed)) >= FLUSH_EVERY;
        if let Some(attachment) = self.attachment().filter(|_| is_due) {
            self.flushed_at.store(now, Relaxed);
            attachment.flush();
        }
        if !is_on {
            self.end_standing_use();
        }
        let sums = std::mem::take(&mut self.join().times);
        times.extend(sums.into_iter().map(|((span, device, kernel), ns)| {
            let device_id = Identity::of(Device::new(device)).ok().map(|identity| identity.uuid.as_str());
            KernelTime { span, device_id, kernel, ns }
        }));
        self.detach_if_unused();
    }

    /// Called once when the worker ends.
    pub(crate) fn stop(&self) {
        self.end_standing_use();
        // With the last handle gone there is no recording, so this ends within `LONGEST_DRAIN`.
        while self.attachment().map(|attachment| attachment.flush()).is_some() && !self.detach_if_unused() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }

    fn end_standing_use(&self) {
        let standing = lock(&self.standing).take();
        standing.into_iter().flatten().for_each(|used| self.end_use(used));
    }

    /// Detaches once the work that was queued at the last use has ended, and says whether it did.
    fn detach_if_unused(&self) -> bool {
        let unused = {
            let Ok(uses) = self.uses.try_lock() else { return false };
            let mut slot = lock(&self.attachment);
            let Some(attachment) = slot.as_ref().filter(|_| uses.all == 0) else { return false };
            if attachment.owes_buffers(uses.ended_at) || callbacks::is_capturing() {
                if clock::now() - uses.ended_at < LONGEST_DRAIN {
                    return false;
                }
                attachment.abandon_work();
            }
            slot.take_if(|attachment| Arc::strong_count(attachment) == 1).and_then(Arc::into_inner)
        };
        let Some(is_gone) = unused.map(Attachment::detach) else { return false };
        let mut state = lock(&self.state);
        if matches!(*state, State::Detaching) {
            *state = if is_gone { State::Off } else { State::Dormant };
        }
        true
    }

    /// For the status.
    pub(crate) fn describe(&self) -> String {
        if self.is_forked() {
            return "off".into();
        }
        let state = match &*lock(&self.state) {
            State::Off => "off".into(),
            State::Starting => "not started yet".into(),
            State::On { library } => format!("on ({library})"),
            State::Unavailable { reason } => format!("not available: {reason}"),
            State::Detaching => "detaching".into(),
            State::Dormant => "off, but not finalized, so launches may be slower than before".into(),
        };
        let counts = self.join().counts;
        if counts == Counts::default() { state } else { format!("{state}; {counts}") }
    }
}
