//! GPU intervals as spans in a request's distributed trace.

use tracing::{Dispatch, span};

use crate::link::Entered;
use crate::{Builder, Sink};

/// What the builder keeps for this.
#[derive(Default)]
pub(crate) struct Config {}

/// The layer's half.
pub(crate) struct Linker {}

impl Config {
    pub(crate) fn build(self) -> Option<(Linker, Box<dyn Sink>)> {
        None
    }
}

impl Linker {
    pub(crate) fn on_enter(
        &self,
        _span: &span::Id,
        _entered: &Entered,
        _dispatch: impl Fn() -> Option<Dispatch>,
    ) {
    }

    pub(crate) fn on_exit(&self, _span: &span::Id) {}
}

impl Builder {}
