//! A test's exclusive use of the simulated driver.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, CudaStream};

use super::gpu::{Gpu, nanos};
use super::library;
use crate::driver::control::Control;
use crate::driver::symbols::{SYMBOLS, versions_of};
use crate::{Calls, Counters, CuptiCounters, CuptiStaging, DeviceMemory, Logged};

static TURN: Mutex<()> = Mutex::new(());
static ALLOWS_MISUSE: AtomicBool = AtomicBool::new(false);

/// [`Sim::allow_misuse`], for a test that does not have the session at hand.
pub fn allow_misuse() {
    ALLOWS_MISUSE.store(true, Relaxed);
}

/// A session with the simulated driver. Other tests in the process wait for it to end.
///
/// It fails the test at its end if any call [misused](Counters::misuses) the driver.
///
/// It starts with no contexts, faults, counts or costs. Calls with an earlier session's handles, as from a thread
/// that outlived its test, give `CONTEXT_IS_DESTROYED` and are not counted.
pub struct Sim {
    control: &'static Control,
    _turn: MutexGuard<'static, ()>,
}

impl Drop for Sim {
    fn drop(&mut self) {
        let Counters { misuses, first_misuse, .. } = self.counters();
        if let Some((symbol, code)) = first_misuse.filter(|_| !ALLOWS_MISUSE.load(Relaxed)) {
            let first = SYMBOLS[symbol];
            assert!(
                std::thread::panicking(),
                "{misuses} calls misused the driver; the first, {first}, gave {code}"
            );
        }
    }
}

impl Sim {
    /// Loads the driver, waits for any other session to end, and resets it.
    pub fn start() -> Self {
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let control = library::load();
        (control.start_session)();
        ALLOWS_MISUSE.store(false, Relaxed);
        Self { control, _turn: turn }
    }

    /// For a test that makes [such calls](Counters::misuses) on purpose.
    pub fn allow_misuse(&self) {
        allow_misuse();
    }

    /// Makes every device a MIG instance, whose UUID is not its GPU's.
    pub fn set_mig(&self) {
        (self.control.set_mig)();
    }

    /// Makes elapsed times negative, as they can be under confidential computing, until the guard is dropped.
    pub fn reverse_times(&self) -> Undo {
        let reverse = self.control.reverse_times;
        reverse(true);
        Undo(Box::new(move || reverse(false)))
    }

    /// Opens device 0 or 1, and makes its primary context current on this thread.
    pub fn gpu(&self, ordinal: usize) -> Gpu {
        Gpu::open(ordinal)
    }

    /// Makes calls and commands cost what they do on an H100, with threads queueing for one lock.
    ///
    /// Without, they cost nothing on the stream and as little as possible on the host, except that a kernel,
    /// copy, fill or graph always takes 830 ns to queue, since no real one is quicker. With costs, repeated
    /// calls of `cuCtxGetCurrent`, `cuCtxGetId` and `cuStreamIsCapturing` take a short cut, and are not counted.
    pub fn set_measured_costs(&self, on: bool) {
        (self.control.set_costs)(on);
    }

    /// Makes a call such as `"cuMemPoolGetAttribute"` keep the host busy for this long, whether or not the measured
    /// costs are on. Zero gives it back its usual cost. No call takes less than the simulation's own 100 ns or so.
    pub fn set_cost(&self, call: &str, cost: Duration) {
        versions_of(call).into_iter().for_each(|symbol| (self.control.set_cost)(symbol, nanos(cost)));
    }

    /// Gives each device this many bytes of memory in place of 80 GiB. Allocations past that fail.
    pub fn set_memory_limit(&self, bytes: u64) {
        (self.control.set_memory_limit)(bytes);
    }

    /// Makes other processes hold this much of a device's memory.
    pub fn set_memory_of_other_processes(&self, device: usize, bytes: u64) {
        assert!(device < crate::DEVICES, "there is no device {device}");
        (self.control.set_memory_of_other_processes)(device, bytes);
    }

    /// How a device's memory is taken now. Asking is not a driver call, so it is not counted and cannot fail.
    pub fn memory(&self, device: usize) -> DeviceMemory {
        assert!(device < crate::DEVICES, "there is no device {device}");
        (self.control.memory)(device)
    }

    /// Chooses which failed calls reach the callbacks of `cuLogsRegisterCallback`.
    pub fn set_logged(&self, logged: Logged) {
        (self.control.set_logged)(logged);
    }

    /// Makes the timer of events advance in steps of `tick`. On many GPUs that is 1.024 us.
    pub fn set_timer_tick(&self, tick: Duration) {
        (self.control.set_timer_tick)(nanos(tick));
    }

    /// How long this thread has spent inside the driver while costs were on, waits included.
    pub fn time_in_driver(&self) -> Duration {
        Duration::from_nanos((self.control.nanos_inside)())
    }

    /// Holds back what is queued on `stream` from now on, like a kernel that runs until the gate is opened.
    ///
    /// The per-thread stream is that of the calling thread. The stream's context becomes current.
    pub fn gate(&self, stream: &CudaStream) -> Gate {
        Gate::close(stream)
    }

    /// Changes how many unfinished commands a stream holds, for a test that queues more than 1,021 behind a gate.
    pub fn set_queue_depth(&self, commands: usize) {
        (self.control.set_queue_depth)(commands);
    }

    /// Blocks every driver call, from any thread, until the guard is dropped.
    pub fn block_calls(&self) -> Undo {
        (self.control.block)(false, None);
        Undo(Box::new(self.control.unblock))
    }

    /// Blocks driver calls from all threads but this one until the guard is dropped.
    pub fn block_other_threads(&self) -> Undo {
        (self.control.block)(true, None);
        Undo(Box::new(self.control.unblock))
    }

    /// Blocks one call, such as `"cuEventRecord"`, on all threads but this one until the guard is dropped.
    pub fn block_other_threads_at(&self, call: &str) -> Undo {
        (self.control.block)(true, Some(versions_of(call)[0]));
        Undo(Box::new(self.control.unblock))
    }

    /// How many calls are blocked in any of these ways right now.
    pub fn blocked_calls(&self) -> u64 {
        (self.control.blocked_calls)()
    }

    /// Gives a context a sticky error, at once. For one that a kernel causes, see [`Gpu::fail_assert`].
    pub fn fault(&self, context: &CudaContext, error: CUresult) {
        assert!((self.control.fault)(context.cu_ctx() as u64, error as u32), "not a live context");
    }

    /// Makes a call such as `"cuEventCreate"`, in all its `_v` versions, fail until the guard is dropped.
    pub fn fail(&self, call: &str, error: CUresult) -> Undo {
        let (fail, symbols) = (self.control.fail, versions_of(call));
        symbols.iter().for_each(|&symbol| fail(symbol, Some(error as u32)));
        Undo(Box::new(move || symbols.iter().for_each(|&symbol| fail(symbol, None))))
    }

    /// Moves the GPU's clock ahead of the host's. Queued work makes that much progress; an idle stream has a gap.
    pub fn skip(&self, time: Duration) {
        (self.control.skip)(nanos(time));
    }

    /// Makes the GPU's clock gain this many microseconds a second, or lose them if negative. 0.75 was measured.
    pub fn set_drift(&self, micros_per_second: f64) {
        assert!(micros_per_second > -1e6, "the GPU's clock must go forwards");
        (self.control.set_drift)(micros_per_second / 1e6);
    }

    /// Changes how the simulated CUPTI behaves. It is in the same library, at [`library_path`](crate::library_path).
    ///
    /// CUPTI belongs to the process and outlives a session, so test it in a [`Subprocess`](crate::Subprocess).
    pub fn stage_cupti(&self, staging: CuptiStaging) {
        (self.control.stage_cupti)(staging);
    }

    /// Gives the simulated CUPTI a fatal error, after which it finalizes itself.
    pub fn fail_cupti(&self) {
        (self.control.fail_cupti)();
    }

    /// What has been done with the simulated CUPTI in this process.
    pub fn cupti(&self) -> CuptiCounters {
        (self.control.cupti_counters)()
    }

    /// Harm done, objects made and work queued.
    pub fn counters(&self) -> Counters {
        (self.control.counters)()
    }

    /// The calls of all threads.
    pub fn calls(&self) -> Calls {
        self.calls_on("")
    }

    /// The calls of this thread.
    pub fn my_calls(&self) -> Calls {
        (self.control.my_calls)()
    }

    /// The calls of the threads, live or ended, whose names start with `prefix`.
    ///
    /// Only 15 bytes of a name count, and an unnamed thread has the name of the one that spawned it.
    pub fn calls_on(&self, prefix: &str) -> Calls {
        (self.control.calls)(prefix)
    }
}

/// Holds a stream back. Dropping it opens it; `mem::forget` makes a kernel that never ends.
#[must_use = "a gate opens when it is dropped"]
pub struct Gate(u64);

impl Gate {
    /// [`Sim::gate`], for a thread that does not have the session at hand.
    pub fn close(stream: &CudaStream) -> Self {
        let control = library::loaded().expect("gates need the simulated driver");
        stream.context().bind_to_thread().expect("the context is alive");
        Self((control.close_gate)(stream.cu_stream() as u64).expect("the stream is alive"))
    }

    /// Lets the stream go on.
    pub fn open(self) {}
}

impl Drop for Gate {
    fn drop(&mut self) {
        (library::load().open_gate)(self.0);
    }
}

/// Ends a staged fault when dropped.
#[must_use = "the fault ends when this is dropped"]
pub struct Undo(Box<dyn Fn() + Send + Sync>);

impl Drop for Undo {
    fn drop(&mut self) {
        (self.0)();
    }
}
