//! Which kernels, copies and memory each span caused, from CUPTI.

use std::sync::Arc;
use std::time::Duration;

use tracing::span;

use crate::Profile;
use crate::link::Entered;
use crate::sink::KernelTime;

/// What to ask CUPTI for.
#[derive(Clone, Debug, Default)]
pub struct Options {}

/// One layer's use of CUPTI.
#[derive(Debug)]
pub(crate) struct Tracer {}

/// One recording's use of CUPTI. Dropping it ends that.
#[derive(Debug)]
pub(crate) struct Capture {}

impl Tracer {
    /// `always` is set if the builder asked for kernels. This must make no CUDA or CUPTI call.
    pub(crate) fn new(_always: Option<Options>) -> Arc<Self> {
        Arc::new(Self {})
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        false
    }

    /// Called only while running. `on_exit` is called for every exit.
    #[inline]
    pub(crate) fn on_enter(&self, _span: &span::Id, _entered: &Entered) {}

    #[inline]
    pub(crate) fn on_exit(&self, _span: &span::Id) {}

    /// Called on each pass of the worker, with no lock held.
    pub(crate) fn poll(&self, _is_on: bool, _is_hurried: bool, _times: &mut Vec<KernelTime>) {}

    /// Called once when the worker ends.
    pub(crate) fn stop(&self) {}

    /// For the status.
    pub(crate) fn describe(&self) -> String {
        String::new()
    }

    /// Called as each recording starts. `asked` is set if it asked for kernels itself.
    pub(crate) fn capture(self: &Arc<Self>, _asked: Option<Options>, _limit: usize) -> Option<Capture> {
        None
    }
}

impl Capture {
    /// Gives `profile`'s entries their kernels, waiting up to `timeout` for them.
    pub(crate) fn add_to(&self, _profile: &mut Profile, _timeout: Duration) {}
}
