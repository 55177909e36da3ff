//! The calls into one libcupti.
//!
//! cudarc's bindings are not used. They follow the CUDA version of the build and not of the library, they panic on a
//! missing symbol, they take no path, and beside candle they would make the program need libcupti to start.

use std::ffi::{CStr, c_char, c_void};
use std::fmt;
use std::path::Path;
use std::time::Duration;

use libloading::Library;

use super::abi;
use super::version::CuptiVersion;
use crate::clock;

pub(super) type OnCall = unsafe extern "C" fn(*mut c_void, u32, u32, *const u8);
pub(super) type OnRequest = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub(super) type OnComplete = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

/// A `CUpti_SubscriberHandle`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(super) struct SubscriberHandle(usize);

#[derive(Clone, Copy, Debug)]
pub(super) struct CallError {
    call: &'static str,
    pub(super) code: u32,
    name: Option<&'static str>,
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { call, code, name } = self;
        match name {
            Some(name) => write!(f, "{call} failed with {name} ({code})"),
            None => write!(f, "{call} failed with CUPTI error {code}"),
        }
    }
}

/// Declares each call as a method. `.ci/cupti` checks the parameters against the headers.
macro_rules! cupti_calls {
    ($($call:ident = $symbol:literal($($arg:ident: $ty:ty),*);)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(super) struct CuptiApi {
            /// The major version of CUDA that the library belongs to, which is known without calling it.
            pub(super) cuda_major: u32,
            $($call: unsafe extern "C" fn($($ty),*) -> u32,)*
        }

        impl CuptiApi {
            /// Fails with the name of a missing symbol.
            fn new(library: &'static Library) -> Result<Self, &'static str> {
                // SAFETY: the symbol, which came with CUDA 13, is only looked up.
                let is_cuda_13 = unsafe { library.get::<*const c_void>("cuptiSubscribe_v2") }.is_ok();
                let cuda_major = if is_cuda_13 { 13 } else { 12 };
                // SAFETY: each field's type is the signature of its symbol, and the library is never closed.
                unsafe { Ok(Self { cuda_major, $($call: *library.get($symbol).map_err(|_| $symbol)?,)* }) }
            }

            $(
                /// # Safety
                /// Handles and pointers must be valid, and no other thread may be detaching CUPTI.
                pub(super) unsafe fn $call(&self, $($arg: $ty),*) -> Result<(), CallError> {
                    // SAFETY: the caller vouches for the arguments.
                    match unsafe { (self.$call)($($arg),*) } {
                        abi::SUCCESS => Ok(()),
                        code => Err(CallError { call: $symbol, code, name: None }),
                    }
                }
            )*
        }
    };
}

cupti_calls! {
    version = "cuptiGetVersion"(version: &mut u32);
    result_name = "cuptiGetResultString"(code: u32, name: &mut *const c_char);
    timestamp = "cuptiGetTimestamp"(ns: &mut u64);
    subscribe = "cuptiSubscribe"(subscriber: &mut SubscriberHandle, on_call: OnCall, data: *mut c_void);
    unsubscribe = "cuptiUnsubscribe"(subscriber: SubscriberHandle);
    call_name = "cuptiGetCallbackName"(domain: u32, id: u32, name: &mut *const c_char);
    enable_call = "cuptiEnableCallback"(enable: u32, subscriber: SubscriberHandle, domain: u32, id: u32);
    enable_domain = "cuptiEnableDomain"(enable: u32, subscriber: SubscriberHandle, domain: u32);
    register_buffers = "cuptiActivityRegisterCallbacks"(on_request: OnRequest, on_complete: OnComplete);
    enable_records = "cuptiActivityEnable"(kind: u32);
    disable_records = "cuptiActivityDisable"(kind: u32);
    flush = "cuptiActivityFlushAll"(flags: u32);
    next_record = "cuptiActivityGetNextRecord"(buffer: *mut u8, valid: usize, record: &mut *const u8);
    dropped = "cuptiActivityGetNumDroppedRecords"(context: *mut c_void, stream: u32, count: &mut usize);
    stream_id = "cuptiGetStreamIdEx"(context: *mut c_void, stream: *mut c_void, per_thread: u8, id: &mut u32);
    finalize = "cuptiFinalize"();
}

impl CuptiApi {
    /// `Ok(Err(_))` is a library that loads and is of no use.
    pub(super) fn load(path: &Path) -> Result<Result<Self, String>, libloading::Error> {
        // SAFETY: loading libcupti runs only its own initialisers.
        let library = unsafe { Library::new(path) }?;
        // It starts threads and hooks the driver, so it is never unloaded.
        Ok(Self::new(Box::leak(Box::new(library))).map_err(|symbol| format!("it lacks {symbol}")))
    }

    /// The error with CUPTI's name for its code.
    pub(super) fn explain(&self, error: CallError) -> CallError {
        // SAFETY: the call writes one pointer.
        CallError { name: text(|name| unsafe { self.result_name(error.code, name) }), ..error }
    }

    /// Such as `cuLaunchKernel_ptsz`.
    pub(super) fn driver_call(&self, id: u32) -> Option<&'static str> {
        // SAFETY: the call checks the id, and writes one pointer.
        text(|name| unsafe { self.call_name(abi::DRIVER_API, id, name) })
    }

    /// CUPTI's time, with the host's just before and just after.
    fn read_clock(&self) -> Option<(u64, u64, u64)> {
        let (before, mut theirs) = (clock::now(), 0);
        // SAFETY: the call writes one integer.
        unsafe { self.timestamp(&mut theirs) }.ok()?;
        Some((before, theirs, clock::now()))
    }

    /// What to add to CUPTI's times to put them on the host's clock.
    pub(super) fn clock_offset(&self) -> i64 {
        let readings = (0..5).filter_map(|_| self.read_clock());
        let best = readings.min_by_key(|(before, _, after)| after.saturating_sub(*before));
        best.map_or(0, |(before, theirs, after)| before.midpoint(after).wrapping_sub(theirs) as i64)
    }

    /// False if another client has given CUPTI a clock of its own, as PyTorch's profiler does with the CPU's ticks.
    pub(super) fn counts_nanoseconds(&self) -> bool {
        let keeps_pace = || {
            let (first_before, first, first_after) = self.read_clock()?;
            std::thread::sleep(Duration::from_micros(50));
            let (second_before, second, second_after) = self.read_clock()?;
            let least = second_before.saturating_sub(first_after) / 10 * 9;
            let most = second_after.saturating_sub(first_before) / 10 * 11;
            Some((least..=most).contains(&second.wrapping_sub(first)))
        };
        // One miss can be the system's clock being set.
        (0..3).any(|_| keeps_pace().unwrap_or(true))
    }

    /// Fails unless the library lays its records out as [`abi`] says.
    pub(super) fn known_version(&self) -> Result<CuptiVersion, String> {
        let mut version = 0;
        // SAFETY: the call writes one integer.
        unsafe { self.version(&mut version) }.map_err(|error| self.explain(error).to_string())?;
        CuptiVersion::new(version)
    }
}

fn text(get: impl FnOnce(&mut *const c_char) -> Result<(), CallError>) -> Option<&'static str> {
    let mut text = std::ptr::null();
    if get(&mut text).is_err() || text.is_null() {
        return None;
    }
    // SAFETY: CUPTI's names are C strings that live as long as the library.
    unsafe { CStr::from_ptr(text) }.to_str().ok()
}
