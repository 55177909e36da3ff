//! GPU times for `tracing` spans.
