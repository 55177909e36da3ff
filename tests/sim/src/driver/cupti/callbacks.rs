//! What CUPTI does around each driver call.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use super::{
    CallbackData, DRIVER_API, FIRST_ARGUMENT, IS_IN_DRIVER, IS_IN_EXIT_CALLBACK, LAST_CORRELATION, QUEUED,
    call_name, cost, delivery, is_in_driver, lock,
};
use crate::driver::costs;
use crate::driver::entry::spin_until;
use crate::driver::symbols::Call;
use crate::driver::timeline::host_now;

/// Makes a driver call between its two callbacks, and files the records of what it queued.
pub fn around(call: Call, run: impl FnOnce() -> u32) -> u32 {
    if !IS_IN_DRIVER.load(Relaxed) {
        return run();
    }
    let correlation = LAST_CORRELATION.fetch_add(1, Relaxed).wrapping_add(1);
    let is_followed = call_back(call, correlation, None);
    let is_launch = costs::host(call, false) > 0;
    note_call(call, is_launch);
    let result = run();
    if is_launch {
        lock().submitting_threads -= 1;
    }
    let queued = QUEUED.try_with(RefCell::take).unwrap_or_default();
    if is_launch || !queued.is_empty() {
        let began = host_now();
        let is_peer = matches!(call, Call::cuMemcpyPeerAsync);
        delivery::file(queued.into_iter().map(|pending| pending.of_call(correlation, is_peer)));
        spin_until(began + cost(costs::TRACED_LAUNCH, costs::IDLE_CUPTI_LAUNCH));
    }
    if is_followed {
        IS_IN_EXIT_CALLBACK.set(true);
        call_back(call, correlation, Some(result));
        IS_IN_EXIT_CALLBACK.set(false);
    }
    result
}

/// Applies NVIDIA's rules to a driver call that is past its entry callback.
fn note_call(call: Call, is_launch: bool) {
    use Call::*;
    let touches_graph = matches!(
        call,
        cuStreamEndCapture | cuGraphInstantiateWithFlags | cuGraphUpload | cuGraphExecUpdate_v2
    );
    if is_launch || touches_graph || matches!(call, cuStreamBeginCapture_v2) {
        let mut cupti = lock();
        cupti.counters.misuses += u64::from(cupti.counters.is_finalizing);
        cupti.submitting_threads += u64::from(is_launch);
        cupti.has_touched_graph |= touches_graph && is_in_driver();
        let is_restarted = cupti.counters.subscriptions > 1;
        cupti.counters.replays_after_restart += u64::from(is_restarted && matches!(call, cuGraphLaunch));
    }
}

/// A call's id is one more than its position in [`SYMBOLS`]. Only an exit has a result. Says whether the
/// subscriber wanted the call.
fn call_back(call: Call, correlation: u32, result: Option<u32>) -> bool {
    let id = call as usize + 1;
    let mut cupti = lock();
    let Some((on_call, user_data)) = cupti.subscriber.filter(|_| cupti.enabled_calls[id]) else {
        return false;
    };
    cupti.counters.callbacks += 1;
    drop(cupti);
    let (argument, code) = (FIRST_ARGUMENT.get(), result.unwrap_or(0));
    let data = CallbackData {
        site: result.is_some().into(),
        function_name: call_name(id).unwrap_or(std::ptr::null()),
        arguments: &argument,
        result: &code,
        unmodelled: [0; 2],
        context_uid: 0,
        correlation_data: &mut 0,
        correlation,
    };
    // SAFETY: the subscriber gave this function for this purpose.
    unsafe { on_call(user_data as *mut c_void, DRIVER_API, id as u32, &data) };
    true
}
