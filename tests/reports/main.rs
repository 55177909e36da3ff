//! What is made of a profile: tables, data, timelines, flame graphs, comparisons and verdicts.

mod diff;
mod diff_kernels;
mod event_lists;
mod flame;
mod gate;
mod groups;
mod made_up;
mod nesting;
mod ranks;
mod recorded;
mod released;
mod steps;
mod summary;
mod table;
mod timeline;
mod torch_like;
mod traffic;
mod verdicts;

use proptest::test_runner::{Config, RngSeed};

fn h100(name: &str) -> tracing_cuda::Profile {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/recordings");
    tracing_cuda::Profile::load(format!("{folder}/h100-{name}.profile.json.gz")).unwrap()
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() }
}
