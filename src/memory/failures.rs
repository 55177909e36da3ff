//! Makes sense of the errors that the driver logs, and keeps them from flooding the program's log.

use std::cell::RefCell;

use crate::clock::SECOND;
use crate::cuda::DriverError;
use crate::model::{IncidentKind, text};
use crate::shared::PathId;

const OUT_OF_MEMORY: u32 = 2;
/// For this long after an incident, the same kind of failure in the same span is only counted.
const QUIET_NS: u64 = 30 * SECOND;
/// The most incidents of one kind in that time, over all spans.
const MAX_INCIDENTS: usize = 4;

thread_local! {
    /// The driver may explain a failure in one message, and give its code in the next.
    static EXPLANATION: RefCell<String> = const { RefCell::new(String::new()) };
}

/// The kind of incident that a message calls for, if any, and the driver's words for it.
pub(super) fn classify(message: &str) -> Option<(IncidentKind, String)> {
    let code = message.split_once("Returning ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    let Some(code) = code.or(message.contains("CUDA_ERROR_OUT_OF_MEMORY").then_some(OUT_OF_MEMORY)) else {
        let _ = EXPLANATION
            .try_with(|explanation| explanation.replace(text::bounded(format_args!("{message}; "))));
        return None;
    };
    let explanation = EXPLANATION.try_with(RefCell::take).unwrap_or_default();
    // A fault is an incident already, and the others are no failure of the program.
    let error = DriverError::Call { call: "", code, name: None };
    if error.kills_context() || error.is_not_ready() {
        return None;
    }
    let kind = if code == OUT_OF_MEMORY { IncidentKind::OutOfMemory } else { IncidentKind::DriverError };
    Some((kind, text::bounded(format_args!("{explanation}{message}"))))
}

/// The incidents of the last while.
#[derive(Default)]
pub(super) struct RecentFailures {
    reported: Vec<(IncidentKind, Option<PathId>, u64)>,
    /// How many allocations have failed, reported or not.
    pub(super) allocations: u64,
}

impl RecentFailures {
    /// Counts a failure, and says whether to report it.
    pub(super) fn admit(&mut self, kind: IncidentKind, path: Option<PathId>, now: u64) -> bool {
        self.allocations += u64::from(kind == IncidentKind::OutOfMemory);
        self.reported.retain(|&(.., at)| now.saturating_sub(at) < QUIET_NS);
        let mut of_kind = self.reported.iter().filter(|&&(other, ..)| other == kind);
        let is_new = of_kind.clone().count() < MAX_INCIDENTS && of_kind.all(|&(_, other, _)| other != path);
        if is_new {
            self.reported.push((kind, path, now));
        }
        is_new
    }
}
