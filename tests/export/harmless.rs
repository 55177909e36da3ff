//! The README's set-up leaves the rest of the program as it was.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use sim::Subprocess;
use tracing_subscriber::prelude::*;

/// Runs the README's lines, and checks that `log` still formats nothing at TRACE.
fn set_up_and_log() {
    static FORMATTED: AtomicU32 = AtomicU32::new(0);
    let readme = include_str!("../../README.md");
    assert!(readme.contains("tracing::subscriber::set_global_default(") && !readme.contains(").init();"));

    let level = log::max_level();
    let (layer, gpu) = tracing_cuda::builder().build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer)).unwrap();
    tracing::trace_span!("tokenize").in_scope(|| log::trace!("{}", FORMATTED.fetch_add(1, Relaxed)));
    assert_eq!((log::max_level(), FORMATTED.load(Relaxed), gpu.status().entered()), (level, 0, 1));
}

#[test]
fn the_log_level_stays_as_it_was() {
    Subprocess::new().run(set_up_and_log);
}

#[test]
fn it_works_after_env_logger() {
    let outcome = Subprocess::new().env("RUST_LOG", "info").output(|| {
        env_logger::init();
        set_up_and_log();
        log::info!("still logging");
    });
    if let Some(outcome) = outcome {
        assert!(outcome.status.success() && outcome.stderr.contains("still logging"), "{outcome:?}");
    }
}
