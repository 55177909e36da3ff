use std::sync::OnceLock;

use super::*;
use CUresult::*;

#[test]
fn nothing_works_before_init() {
    on_each_driver(|| {
        assert_eq!(cu!(cuCtxGetCurrent(_)), Err(CUDA_ERROR_NOT_INITIALIZED));
        assert_eq!(cu!(cuDeviceGetCount(_)), Err(CUDA_ERROR_NOT_INITIALIZED));
        assert_eq!(Event::new().err(), Some(CUDA_ERROR_NOT_INITIALIZED));
    });
}

#[test]
fn errors_have_names_even_before_init() {
    on_each_driver(|| {
        let name = cudarc::driver::DriverError(CUDA_ERROR_ASSERT);
        assert_eq!(name.error_name().unwrap(), c"CUDA_ERROR_ASSERT");
    });
}

#[test]
fn in_a_forked_child_only_the_current_context_admits_the_driver_is_gone() {
    on_each_gpu(|gpu| {
        let stream = gpu.stream();
        let (_, event) = pair(&stream, || ());
        let observe = || (cu!(cuCtxGetCurrent(_)).err(), event.query(), event.record(&stream));
        assert_eq!(observe(), (None, Ok(()), Ok(())));
        let mut status = -1;
        // SAFETY: the child makes only driver calls that cudarc has already looked up, and never returns.
        unsafe {
            match libc::fork() {
                0 => libc::_exit((observe() != (Some(CUDA_ERROR_NOT_INITIALIZED), Ok(()), Ok(()))).into()),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(status, 0);
    });
}

#[test]
fn a_late_exit_handler_finds_the_driver_shut_down() {
    static EVENT: OnceLock<Event> = OnceLock::new();
    extern "C" fn handler() {
        let shut_down = EVENT.get().map(Event::query) == Some(Err(CUDA_ERROR_DEINITIALIZED));
        // SAFETY: no preconditions.
        unsafe { libc::_exit((!shut_down).into()) }
    }
    on_each_driver(|| {
        // SAFETY: it is a plain function. Registered before the driver's own handler, it runs after that.
        unsafe { libc::atexit(handler) };
        let gpu = Gpu::open(0);
        EVENT.get_or_init(|| Event::recorded(&gpu.legacy())).synchronize().unwrap();
        // Only the handler can turn this into a success.
        std::process::exit(2);
    });
}
