//! Random programs against a model that adds up kernels.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tracing::info_span;
use tracing_cuda::Stream;

use crate::rig::*;

#[derive(Clone, Debug)]
enum Op {
    Enter,
    /// Any open entry, so exits cross.
    Exit(prop::sample::Index),
    Launch {
        stream: usize,
        micros: u64,
    },
    Bind(usize),
}

#[derive(Default)]
struct Expected {
    stream: usize,
    total: Duration,
    own: Duration,
}

#[test]
fn any_order_of_entries_binds_and_launches_gives_each_entry_its_kernels() {
    let op = prop_oneof![
        3 => Just(Op::Enter),
        3 => any::<prop::sample::Index>().prop_map(Op::Exit),
        3 => (0..2usize, 1..200u64).prop_map(|(stream, micros)| Op::Launch { stream, micros }),
        1 => (0..2usize).prop_map(Op::Bind),
    ];
    let rig = Rig::new();
    let streams = [rig.gpu.stream(), rig.gpu.stream()];
    let config =
        Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let result = TestRunner::new(config).run(&prop::collection::vec(op, 0..80), |ops| {
        let mut expected: Vec<Expected> = Vec::new();
        let profile = rig.record(|| {
            let _gates = streams.each_ref().map(|stream| rig.sim.gate(stream));
            let (mut bound, mut open) = ((0, Stream::from(&streams[0]).bind()), Vec::new());
            for op in &ops {
                match *op {
                    Op::Enter => {
                        open.push((expected.len(), info_span!("span").entered()));
                        expected.push(Expected { stream: bound.0, ..Expected::default() });
                    }
                    Op::Exit(which) if !open.is_empty() => drop(open.remove(which.index(open.len()))),
                    Op::Exit(_) => {}
                    Op::Bind(stream) => bound = (stream, Stream::from(&streams[stream]).bind()),
                    Op::Launch { stream, micros } => {
                        rig.gpu.spin(&streams[stream], us(micros));
                        let mut around: Vec<_> = open.iter().map(|(index, _)| *index).collect();
                        around.retain(|&index| expected[index].stream == stream);
                        around.iter().for_each(|&index| expected[index].total += us(micros));
                        around.last().into_iter().for_each(|&index| expected[index].own += us(micros));
                    }
                }
            }
        });
        prop_assert_eq!(profile.entries().len(), expected.len());
        for (entry, expected) in profile.entries().iter().zip(expected) {
            assert_time(entry.gpu_time(), expected.total);
            assert_time(entry.self_gpu_time(), expected.own);
        }
        Ok(())
    });
    result.unwrap();
}
