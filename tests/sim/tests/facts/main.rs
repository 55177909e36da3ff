//! What the CUDA driver does, one test for each assumption. Every test runs on the simulated driver, and on a real
//! GPU if there is one, each time in a process of its own. Where they differ, the real one is right.

mod capture;
mod contexts;
mod events;
mod logs;
mod memory;
mod pools;
mod process;
mod streams;

use std::time::Duration;

use cudarc::driver::CudaStream;
use tracing_cuda_sim::{CUresult, Event, Gpu, allow_misuse};

/// Many facts are about what the driver answers to a wrong call.
fn on_each_driver(fact: impl Fn()) {
    tracing_cuda_sim::on_each_driver(|| {
        allow_misuse();
        fact();
    });
}

fn on_each_gpu(fact: impl Fn(&Gpu)) {
    tracing_cuda_sim::on_each_gpu(|gpu| {
        allow_misuse();
        fact(gpu);
    });
}

/// A kernel this long is still running whenever a test looks. It ends with the process.
const FOREVER: Duration = Duration::from_secs(100);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Records an event on each side of `work`, and waits for the second.
fn pair(stream: &CudaStream, work: impl FnOnce()) -> (Event, Event) {
    let start = Event::recorded(stream);
    work();
    let end = Event::recorded(stream);
    end.synchronize().unwrap();
    (start, end)
}

/// The pair around `work`, in milliseconds, while a kernel ahead of it keeps the stream from waiting for the host.
fn busy_pair(gpu: &Gpu, stream: &CudaStream, work: impl Fn()) -> f32 {
    // If a slow host lets the stream run dry, try again with a longer lead.
    let mut attempts = (0..10).filter_map(|doublings| {
        gpu.spin(stream, ms(10 << doublings));
        let start = Event::recorded(stream);
        work();
        let end = Event::recorded(stream);
        let queued_in_time = start.query().is_err();
        end.synchronize().unwrap();
        queued_in_time.then(|| end.millis_since(&start).unwrap())
    });
    attempts.next().expect("the host keeps up with some lead")
}

/// Runs `work` on a new thread, which has no current context.
fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// The result that a driver call writes through a pointer.
fn out<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T, CUresult> {
    let mut value = std::mem::MaybeUninit::uninit();
    match call(value.as_mut_ptr()) {
        // SAFETY: a call that succeeds has written its result.
        CUresult::CUDA_SUCCESS => Ok(unsafe { value.assume_init() }),
        error => Err(error),
    }
}

/// Calls the driver directly, and gives its `CUresult`; or, with `_` for the result's pointer, a `Result`.
macro_rules! cu {
    ($function:ident(_ $(, $after:expr)*)) => { $crate::out(|out| $crate::cu!($function(out $(, $after)*))) };
    ($function:ident($before:expr, _)) => { $crate::out(|out| $crate::cu!($function($before, out))) };
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: tests pass handles that the driver gave them, and pointers to live values.
        unsafe { cudarc::driver::sys::$function($($argument),*) }
    };
}
use cu;
