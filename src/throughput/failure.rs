//! Carries a module's error or panic out of its thread, as PyTorch's `ExceptionWrapper` does.

use std::any::{Any, type_name};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Error, ErrorKind};

pub(super) type AnyError = Box<dyn std::error::Error + Send + Sync>;

pub(super) struct Failure {
    type_name: &'static str,
    original: AnyError,
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    RunOnce,
    Setup { thread: usize },
    WarmUp { thread: usize, call: u64, input: usize },
    Timed { thread: usize, call: u64, input: usize },
    Ending { thread: usize },
}

/// A state that panicked is only ever dropped, so it is not seen half changed.
#[inline]
pub(super) fn catch<T, E: Into<AnyError>>(call: impl FnOnce() -> Result<T, E>) -> Result<T, Failure> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(output)) => Ok(output),
        Ok(Err(error)) => Err(Failure { type_name: short_name(type_name::<E>()), original: error.into() }),
        Err(payload) => Err(Failure::panic(payload)),
    }
}

fn short_name(type_name: &'static str) -> &'static str {
    match type_name.split('<').next().and_then(|path| path.rsplit("::").next()) {
        None | Some("Box" | "String" | "&str") => "Error",
        Some(name) => name,
    }
}

impl Failure {
    pub(super) fn panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Self { type_name: "panic", original: text.unwrap_or("a value that is not text").into() }
    }

    #[cold]
    pub(super) fn at(self, place: Place) -> Error {
        let Self { type_name, original } = self;
        let message = format!("Caught {type_name} {place}.\nOriginal {type_name}: {original}");
        Error::new(ErrorKind::Callback, message).with_source(original)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RunOnce => f.write_str("in run_once"),
            Self::Setup { thread } => write!(f, "in calling thread {thread}, during setup"),
            Self::WarmUp { thread, call, input } => {
                write!(f, "in calling thread {thread}, at warm-up iteration {call}, on input {input}")
            }
            Self::Timed { thread, call, input } => {
                write!(f, "in calling thread {thread}, at iteration {call}, on input {input}")
            }
            Self::Ending { thread } => write!(f, "in calling thread {thread}, as it ended"),
        }
    }
}
