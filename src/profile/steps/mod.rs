//! The step that a run repeats. `find` chooses which kind of span that is, and `list` measures each repeat.

mod find;
mod list;

pub(super) use find::StepKind;
pub(super) use list::{StepRepeat, Steps};
