//! What is made of a profile: tables, data, timelines, flame graphs, comparisons and verdicts.

mod diff;
mod event_lists;
mod flame;
mod groups;
mod made_up;
mod nesting;
mod ranks;
mod recorded;
mod table;
mod timeline;
mod verdicts;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() }
}
