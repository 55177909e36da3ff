//! The exported functions. Each has the signature and the safety contract of its namesake in `cupti.h`.

use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering::Relaxed;

use super::buffers::{DROPPED, Flush, OnComplete, OnRequest};
use super::clock::{STREAM_ID_OFFSET, timestamp};
use super::records::size_of_kind;
use super::*;
use crate::driver::abi::Out;
use crate::driver::stream::PER_THREAD;
use crate::driver::table::Handle;

const INVALID_PARAMETER: u32 = 1;
const INVALID_OPERATION: u32 = 7;
const MAX_LIMIT_REACHED: u32 = 12;
const INVALID_STREAM: u32 = 20;
const INVALID_KIND: u32 = 21;
const INSUFFICIENT_PRIVILEGES: u32 = 35;
const MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED: u32 = 39;

type CuptiAnswer<T = ()> = Result<T, u32>;

macro_rules! exports {
    ($($name:ident($($argument:ident: $type:ty),*) => $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            let body = || -> CuptiAnswer { $body };
            body().err().unwrap_or(0)
        }
    )*};
}

exports! {
    cuptiGetVersion(out: Out<u32>) => {
        start_on_first_call();
        give(out, lock().staging.version)
    };
    cuptiGetResultString(code: u32, out: Out<*const c_char>) => give(out, result_name(code)?);
    cuptiGetTimestamp(out: Out<u64>) => give(out, timestamp(entry::lock_state().timeline.now()));
    cuptiGetStreamIdEx(_context: Handle, stream: Handle, per_thread: u8, out: Out<u32>) => {
        let stream = if stream == Handle::NULL && per_thread != 0 { PER_THREAD } else { stream };
        let id = entry::lock().inspect_stream(stream).map_err(|_| INVALID_STREAM)?.id;
        give(out, (id + STREAM_ID_OFFSET) as u32)
    };

    cuptiSubscribe(out: Out<u64>, on_call: OnCall, user_data: usize) => give(out, subscribe(on_call, user_data)?);
    cuptiSubscribe_v2(out: Out<u64>, on_call: OnCall, user_data: usize, _parameters: *mut c_void) =>
        give(out, subscribe(on_call, user_data)?);
    cuptiUnsubscribe(subscriber: u64) => subscribed(subscriber).map(|mut cupti| cupti.subscriber = None);
    cuptiGetCallbackName(domain: u32, id: u32, out: Out<*const c_char>) =>
        give(out, call_name(id as usize).filter(|_| domain == DRIVER_API).ok_or(INVALID_PARAMETER)?);
    cuptiEnableCallback(on: u32, subscriber: u64, domain: u32, id: u32) => {
        let mut cupti = subscribed(subscriber)?;
        let slot = cupti.enabled_calls.get_mut(id as usize).filter(|_| domain == DRIVER_API);
        slot.map(|slot| *slot = on != 0).ok_or(INVALID_PARAMETER)
    };
    cuptiEnableDomain(on: u32, subscriber: u64, domain: u32) => match domain {
        DRIVER_API => {
            // The caller's next look-up has to reach its callback.
            crate::driver::memo::forget();
            subscribed(subscriber).map(|mut cupti| cupti.enabled_calls.fill(on != 0))
        }
        STATE => subscribed(subscriber).map(|mut cupti| cupti.follows_state = on != 0),
        _ => Err(INVALID_PARAMETER),
    };
    cuptiFinalize() => finalize();

    cuptiActivityRegisterCallbacks(on_request: OnRequest, on_complete: OnComplete) => {
        lock().buffers.client = Some((on_request, on_complete));
        Ok(())
    };
    cuptiActivityEnable(kind: u32) => match lock().staging.enable_error {
        0 => bit(kind).map(|bit| {
            ENABLED_KINDS.fetch_or(bit, Relaxed);
            HAS_RECORDED.store(true, Relaxed);
        }),
        error => Err(error),
    };
    cuptiActivityDisable(kind: u32) => {
        lock().counters.disables += u64::from(kind == records::KERNEL);
        while lock().staging.hangs_in_disable {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        bit(kind).map(|bit| _ = ENABLED_KINDS.fetch_and(!bit, Relaxed))
    };
    cuptiActivityFlushAll(flags: u32) => {
        lock().buffers.client.ok_or(INVALID_OPERATION)?;
        lock().counters.flushes += 1;
        delivery::flush(if flags & 1 == 0 { Flush::Default } else { Flush::Forced });
        Ok(())
    };
    cuptiActivityGetNumDroppedRecords(_context: *mut c_void, _stream: u32, out: Out<usize>) =>
        give(out, DROPPED.swap(0, Relaxed));
    cuptiActivityGetNextRecord(buffer: *const u8, valid: usize, record: *mut *const u8) =>
        // SAFETY: the caller's promises are the same.
        unsafe { next_record(buffer, valid, record) };
}

fn give<T: Copy>(out: Out<T>, value: T) -> CuptiAnswer {
    out.set(value).map_err(|_| INVALID_PARAMETER)
}

fn bit(kind: u32) -> CuptiAnswer<u64> {
    size_of_kind(kind).map(|_| 1 << kind).ok_or(INVALID_KIND)
}

fn result_name(code: u32) -> CuptiAnswer<*const c_char> {
    match code {
        INVALID_PARAMETER => Ok(c"CUPTI_ERROR_INVALID_PARAMETER".as_ptr()),
        INSUFFICIENT_PRIVILEGES => Ok(c"CUPTI_ERROR_INSUFFICIENT_PRIVILEGES".as_ptr()),
        _ => Err(INVALID_PARAMETER),
    }
}

/// A subscriber's handle is the number of its subscription.
fn subscribe(on_call: OnCall, user_data: usize) -> CuptiAnswer<u64> {
    start_on_first_call();
    if !is_in_driver() {
        let is_capturing = !entry::lock_state().captures.is_empty();
        lock().counters.attaches_beside_captures += u64::from(is_capturing);
        entry::drain_and_pay(costs::ATTACH);
    }
    let mut cupti = lock();
    cupti.note_waiting_call();
    if cupti.staging.is_taken || cupti.subscriber.is_some() {
        return Err(MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
    }
    cupti.subscriber = Some((on_call, user_data));
    cupti.enabled_calls = vec![false; SYMBOLS.len() + 1];
    cupti.counters.subscriptions += 1;
    // Each subscription numbers its calls from 1, whether or not the last one was finalized.
    LAST_CORRELATION.store(0, Relaxed);
    IS_IN_DRIVER.store(true, Relaxed);
    Ok(cupti.counters.subscriptions)
}

fn subscribed(subscriber: u64) -> CuptiAnswer<MutexGuard<'static, Cupti>> {
    let mut cupti = lock();
    if cupti.subscriber.is_none() || subscriber != cupti.counters.subscriptions {
        cupti.counters.misuses += 1;
        return Err(INVALID_PARAMETER);
    }
    Ok(cupti)
}

fn finalize() -> CuptiAnswer {
    let is_capturing = !entry::lock_state().captures.is_empty();
    let mut cupti = lock();
    cupti.counters.is_finalizing = true;
    cupti.counters.misuses += cupti.submitting_threads + u64::from(cupti.has_touched_graph);
    drop(cupti);
    entry::drain_and_pay(costs::FINALIZE);
    let mut cupti = lock();
    cupti.counters.is_finalizing = false;
    cupti.note_waiting_call();
    cupti.counters.misuses +=
        u64::from(!IS_IN_EXIT_CALLBACK.get() || is_capturing || cupti.buffers.held() > 0);
    cupti.leave_driver();
    Ok(())
}

/// # Safety
/// `buffer` has `valid` bytes of records, and `*record` is null or one of them.
unsafe fn next_record(buffer: *const u8, valid: usize, record: *mut *const u8) -> CuptiAnswer {
    // SAFETY: every record starts with its kind, and nothing is read past `valid`.
    unsafe {
        let size = |record: *const u8| size_of_kind(record.cast::<u32>().read()).ok_or(INVALID_KIND);
        let next = if (*record).is_null() { buffer } else { (*record).add(size(*record)?) };
        if next >= buffer.add(valid) {
            return Err(MAX_LIMIT_REACHED);
        }
        *record = next;
    }
    Ok(())
}
