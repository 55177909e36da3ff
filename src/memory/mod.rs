//! GPU memory by span, from the counters of each device's memory pool.
//!
//! A launching thread's [`cursor`] reads the pool at some span boundaries, as its [`pacing`] allows, and books each change
//! in the device's [`ledger`]. The [`observer`] joins these, and makes the [`report`]. Errors that the driver logs go
//! to [`failures`].

mod account;
mod cursor;
mod failures;
mod holdings;
mod ledger;
mod observer;
mod pacing;
mod recorded;
mod report;
mod text;

pub(crate) use self::observer::MemoryObserver;
pub(crate) use self::recorded::PoolLog;
