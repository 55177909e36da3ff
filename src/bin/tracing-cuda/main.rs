//! The `tracing-cuda` command.

fn main() {}
