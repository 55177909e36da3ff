//! The two moments at which the driver stops being safe to call: `fork` and exit.

use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

/// How long an exiting process waits for a background thread to come out of the driver.
const EXIT_GRACE: Duration = Duration::from_millis(200);

static FORKS: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static IN_DRIVER: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made. A forked child inherits handles that the driver still claims
/// are good, and locks whose owners are gone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Relaxed);
                IN_DRIVER.store(0, Relaxed);
            }
            static WATCH: Once = Once::new();
            // SAFETY: the handler touches only atomics, which is allowed after `fork`.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        }
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_forked(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

pub(super) fn is_exiting() -> bool {
    EXITING.load(SeqCst)
}

/// Makes exit wait for [`DriverAccess`] before it runs the handlers of the libraries that have started so far.
pub(crate) fn watch_exit() {
    extern "C" fn at_exit() {
        if EXITING.swap(true, SeqCst) {
            return;
        }
        let start = Instant::now();
        while IN_DRIVER.load(SeqCst) > 0 && start.elapsed() < EXIT_GRACE {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
    // Each start of CUPTI asks again, but a process loads only a few libraries.
    static LEFT: AtomicU32 = AtomicU32::new(64);
    if LEFT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { libc::atexit(at_exit) };
    }
}

/// A guard that delays process exit while a background thread is inside the driver.
pub(crate) struct DriverAccess(());

impl DriverAccess {
    /// `None` once the process is exiting.
    pub(crate) fn acquire() -> Option<Self> {
        // Handlers run last first. Access is first wanted once a context exists, so this precedes the driver's.
        static WATCH: Once = Once::new();
        WATCH.call_once(watch_exit);
        Self::acquire_watched()
    }

    /// For a caller that has called [`watch_exit`] itself, and may be here before a context exists.
    pub(crate) fn acquire_watched() -> Option<Self> {
        IN_DRIVER.fetch_add(1, SeqCst);
        let access = Self(());
        (!is_exiting()).then_some(access)
    }
}

impl Drop for DriverAccess {
    fn drop(&mut self) {
        IN_DRIVER.fetch_sub(1, SeqCst);
    }
}

/// The id by which the operating system, and so Nsight, knows this thread.
pub(crate) fn thread_id() -> u64 {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: the call takes no arguments and cannot fail.
        unsafe { libc::syscall(libc::SYS_gettid) as u64 }
    }
    #[cfg(not(target_os = "linux"))]
    {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        thread_local!(static ID: u32 = NEXT.fetch_add(1, Relaxed));
        ID.with(|id| u64::from(*id))
    }
}

/// Nanoseconds on the clock that [`Instant`] reads. Going through that type takes three times the instructions, and each
/// timed boundary reads the clock two or three times.
#[inline]
pub(crate) fn monotonic_ns() -> u64 {
    #[cfg(target_os = "linux")]
    {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is valid for writing.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }
    #[cfg(not(target_os = "linux"))]
    {
        static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
        START.elapsed().as_nanos() as u64
    }
}
