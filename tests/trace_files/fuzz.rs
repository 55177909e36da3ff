//! Mutates valid traces. `FUZZ_RUNS=1000000 cargo test --test trace_files fuzz` goes on for longer.

use std::io::sink;

use fastrand::Rng;
use tracing_cuda::profile::pytorch::EventList;
use tracing_cuda::profile::{Diff, GroupBy, Measure, Ranks};
use tracing_cuda::{ErrorKind, Profile};

use crate::{gzipped, read, saved};

const FOREIGN: &str = r#"{"baseTimeNanoseconds":5,"distributedInfo":{"rank":1},"traceEvents":[
{"ph":"M","name":"thread_name","pid":1,"tid":1,"args":{"name":"main"}},
{"ph":"X","cat":"user_annotation","name":"step","pid":1,"tid":1,"ts":1,"dur":90,"args":{"External id":1}},
{"ph":"X","cat":"cpu_op","name":"mm","pid":1,"tid":1,"ts":2,"dur":50,"args":{"External id":2,"Input Dims":[[2]]}},
{"ph":"X","cat":"cpu_op","name":"mm","pid":1,"tid":1,"ts":3,"dur":40,"args":{"External id":3}},
{"ph":"X","cat":"overhead","name":"buffer","pid":-1,"tid":0,"ts":4,"dur":2},
{"ph":"X","cat":"cuda_runtime","name":"launch","pid":1,"tid":1,"ts":8,"dur":2,"args":{"correlation":4}},
{"ph":"X","cat":"kernel","name":"nccl","pid":0,"tid":7,"ts":9,"dur":5,"args":{"External id":3,"correlation":4}},
{"ph":"X","cat":"cuda_runtime","name":"cudaFree","pid":1,"tid":1,"ts":11,"dur":9,"args":{"x":"a"b"}},
{"ph":"X","cat":"gpu_memcpy","name":"Pageable","pid":0,"tid":7,"ts":30,"dur":5,"args":{"External id":1,"bytes":3}},
{"ph":"B","name":"é","pid":1,"tid":2,"ts":5.5,"args":{"flops":7,"x":[1.5]}},
{"ph":"E","pid":1,"tid":2,"ts":7}]}"#;

const OWN: &str = r#"[{"ph":"M","name":"tracing_cuda_profile","args":{"version":1,"base_seconds":86400,
"process":{"pid":1},"over_limit":1,"lost":{"backlog":2,"too_deep":1},"open":0,"notes":[],
"sites":[{"name":"a","target":""},{"name":"all_reduce","target":""}],"threads":[{"id":1},{"id":2}],
"tracks":[{"stream_id":7,"device_index":0,"device_name":"","device_id":""}]}},
{"ph":"X","ts":1,"dur":9,"entry":{"id":1,"step":true,"site":0,"thread":0,
"gpu":{"track":0,"start_ns":2000,"total_ns":9000,"self_ns":1,"lag_ns":[1,2,3]}}},
{"ph":"X","ts":2,"dur":9,"args":{"bytes":1},"entry":{"id":2,"parent":1,"step":true,"site":0,"thread":0,
"gpu":{"track":0,"start_ns":3000,"total_ns":100,"self_ns":1,"lag_ns":[1,2,3]}}},
{"ph":"X","ts":3,"dur":1,"entry":{"id":3,"parent":2,"site":1,"thread":1,"duration_ns":4,"untimed":"pending"}},
{"ph":"X","name":"k","ts":3,"dur":1,"activity":{"kind":"copy","track":0,"entry":3,"duration_ns":5}}]"#;

const NUMBERS: [&str; 12] = [
    "0",
    "1",
    "2",
    "3",
    "-1",
    "0.0004",
    "4294967295",
    "9223372036854775",
    "-9223372036854775",
    "9223372036854775807",
    "18446744073709551615",
    "null",
];

/// Most changes keep the JSON valid, so that they reach what is behind the parser.
fn mutate(bytes: &mut Vec<u8>, random: &mut Rng) {
    let at = random.usize(..=bytes.len());
    let next =
        |from: usize, wanted: fn(&u8) -> bool| from + bytes[from..].iter().take_while(|b| !wanted(b)).count();
    let line = next(at, |&byte| byte == b'\n');
    let line = line..next((line + 1).min(bytes.len()), |&byte| byte == b'\n');
    let number = next(at, u8::is_ascii_digit);
    let number = number..next(number, |byte| !byte.is_ascii_digit());
    let (range, with) = match random.u8(..16) {
        0 => (at..bytes.len(), Vec::new()),
        1 => (at..(at + random.usize(..9)).min(bytes.len()), vec![random.u8(..)]),
        2 => (line, Vec::new()),
        3 | 4 => (line.start..line.start, bytes[line].to_vec()),
        _ => (number, random.choice(NUMBERS).unwrap().into()),
    };
    bytes.splice(range, with);
}

fn use_in_every_way(profile: &Profile, original: &Profile, random: &mut Rng) {
    let field = GroupBy::Field("flops".to_owned());
    let all = [GroupBy::Name, GroupBy::Path, GroupBy::Instance, GroupBy::Shapes, GroupBy::Stack(3), field];
    let by = random.choice(all).unwrap();
    let report = profile.report(by.clone());
    assert!(!report.to_string().is_empty());
    report.write_csv(sink()).unwrap();
    profile
        .write_folded_stacks(sink(), random.choice([Measure::Host, Measure::Gpu, Measure::Kernel]).unwrap())
        .unwrap();
    let _ = Diff::new(original, profile, by.clone(), None).map(|diff| diff.to_string());
    assert!(profile.summary().to_string().lines().all(|line| line.chars().count() <= 100));
    assert!(EventList::from(profile).len() >= profile.entries().len());
    if let Ok(diff) =
        Diff::per(profile, original, by.clone(), None, random.choice(["step", "flops", "bytes"]).unwrap())
    {
        assert!(!diff.to_string().is_empty());
    }
    let mut ranks = Ranks::new(vec![profile.clone(), original.clone()]);
    let _ = ranks.align_steps();
    assert!(!ranks.to_string().is_empty());
    assert_eq!(read(saved(profile)).unwrap().entries().len(), profile.entries().len());
}

#[test]
fn no_input_panics_and_whatever_loads_can_be_reported_and_saved() {
    let runs = std::env::var("FUZZ_RUNS").map_or(2000, |runs| runs.parse().unwrap());
    let originals = [FOREIGN, OWN].map(|text| (text, read(text).unwrap()));
    let mut loaded = 0;
    for seed in 0..runs {
        let mut random = Rng::with_seed(seed);
        let (text, original) = random.choice(&originals).unwrap();
        let mut bytes = text.as_bytes().to_vec();
        (0..random.u8(1..7)).for_each(|_| mutate(&mut bytes, &mut random));
        if seed % 50 == 0 {
            bytes = gzipped(&bytes);
            mutate(&mut bytes, &mut random);
        }
        let outcome = std::panic::catch_unwind(move || match read(&bytes) {
            Ok(profile) => {
                use_in_every_way(&profile, original, &mut random.clone());
                1
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::InvalidData, "{error}");
                0
            }
        });
        loaded += outcome.unwrap_or_else(|_| panic!("with seed {seed}"));
    }
    assert!(loaded > runs / 5, "only {loaded} of {runs} got past the parser");
}
