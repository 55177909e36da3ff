//! The driver's error log, which a program hears through `cuLogsRegisterCallback`.
//!
//! `cuda.h` promises only "error log messages". Their text, and that they come on the thread whose call failed before
//! that call returns, is what others have reported.

use std::cell::Cell;
use std::ffi::{c_char, c_void};

use super::codes::{self, Answer, INVALID_VALUE, NOT_READY, Stop};

/// A `CUlogsCallback`. Its arguments are the user's pointer, the level, the message and the message's length.
pub type LogCallback = unsafe extern "C" fn(*mut c_void, u32, *mut c_char, usize);

/// `CU_LOG_LEVEL_ERROR`.
const ERROR_LEVEL: u32 = 0;

thread_local! {
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Which failed calls the simulated driver logs. Which ones a real driver logs is not documented.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Logged {
    /// Every failed call, except a query of work that has not finished.
    #[default]
    Errors,
    /// Those queries too.
    ErrorsAndNotReady,
    /// None, although callbacks can be registered.
    Nothing,
}

#[derive(Clone, Copy)]
pub struct Listener {
    id: u64,
    callback: LogCallback,
    user_data: usize,
}

#[derive(Default)]
pub struct Logs {
    listeners: Vec<Listener>,
    last_id: u64,
    pub logged: Logged,
}

impl Logs {
    pub fn register(&mut self, callback: Option<LogCallback>, user_data: usize) -> Answer<u64> {
        let callback = callback.ok_or(INVALID_VALUE)?;
        self.last_id += 1;
        self.listeners.push(Listener { id: self.last_id, callback, user_data });
        Ok(self.last_id)
    }

    pub fn unregister(&mut self, id: u64) -> Answer {
        let index = self.listeners.iter().position(|listener| listener.id == id).ok_or(INVALID_VALUE)?;
        self.listeners.remove(index);
        Ok(())
    }

    pub fn callbacks(&self) -> usize {
        self.listeners.len()
    }

    /// Those who are to hear that a call failed with `code`.
    pub fn listeners_for(&self, code: u32) -> Vec<Listener> {
        let is_logged = match self.logged {
            Logged::Errors => Stop::Error(code) != NOT_READY,
            Logged::ErrorsAndNotReady => true,
            Logged::Nothing => false,
        };
        if is_logged && !is_in_callback() { self.listeners.clone() } else { Vec::new() }
    }
}

/// Whether this thread is inside a log callback, from which the driver may not be called.
pub fn is_in_callback() -> bool {
    IS_IN_CALLBACK.get()
}

/// Tells the listeners that `symbol` failed. The driver must not be locked.
pub fn deliver(listeners: &[Listener], symbol: &str, code: u32) {
    for listener in listeners {
        let name = codes::describe(code).map_or(c"CUDA_ERROR_UNKNOWN", |(name, _)| name).to_string_lossy();
        let mut message = format!("Returning {code} ({name}) from {symbol}\0").into_bytes();
        let (text, length) = (message.as_mut_ptr().cast(), message.len() - 1);
        IS_IN_CALLBACK.set(true);
        // SAFETY: the program registered this function with this pointer, and the message outlives the call.
        unsafe { (listener.callback)(listener.user_data as *mut c_void, ERROR_LEVEL, text, length) };
        IS_IN_CALLBACK.set(false);
    }
}
