//! Made-up recordings of a server under random traffic, and how often the gate fails on them.

use std::fmt::Write;

use tracing_cuda::Profile;
use tracing_cuda::profile::{Diff, GroupBy};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Traffic {
    /// Each step decodes a batch of 1 to 32 tokens.
    Batches,
    /// One step in ten also has a prompt, of a log-normal length.
    Prompts,
    /// Requests arrive at random and stay for about 15 steps, so neighbouring steps are alike.
    Drifting,
    /// The batch wanders between 1 and 32 so slowly that a whole run can be light or heavy.
    Wandering,
    /// The host stalls for 20 ms in one step of a hundred.
    Stalls,
}

impl Traffic {
    /// A recording of 270 to 330 steps, in which all work takes `factor` times its usual time.
    pub fn record(self, seed: u64, factor: f64) -> Profile {
        let mut random = fastrand::Rng::with_seed(seed);
        let sites =
            ["step", "attn", "mlp", "prefill"].map(|name| format!(r#"{{"name":"{name}","target":""}}"#));
        let mut text = format!(
            r#"[{{"ph":"M","name":"tracing_cuda_profile","args":{{"version":1,"base_seconds":0,"process":{{}},
            "over_limit":0,"lost":{{}},"open":0,"notes":[],"sites":[{}],"threads":[{{"id":1}}],
            "tracks":[{{"stream_id":7,"device_index":0,"device_name":"","device_id":""}}]}}}}"#,
            sites.join(",")
        );
        let (mut now_us, mut id, mut batch) = (0, 0, random.u64(1..=32));
        for _ in 0..random.u32(270..=330) {
            batch = match self {
                Self::Drifting => {
                    let staying = (0..batch).filter(|_| random.u8(..15) > 0).count() as u64;
                    (staying + random.u64(..=2)).max(1)
                }
                Self::Wandering => (batch + random.u64(..5)).saturating_sub(2).clamp(1, 32),
                _ => random.u64(1..=32),
            };
            let normal = (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
            let prompt = if self == Self::Prompts && random.u8(..10) == 0 {
                (100.0 * (0.7 * normal).exp()) as u64
            } else {
                0
            };
            let stall_us = if self == Self::Stalls && random.u8(..100) == 0 { 20_000 } else { 0 };
            let parts_us = [200 + 25 * batch, 400 + 15 * batch, 20 * prompt]
                .map(|us| (us as f64 * factor * (0.95 + 0.1 * random.f64())) as u64);
            let (step, step_us) = (id + 1, parts_us.iter().sum::<u64>() + stall_us);
            let mut entry = |site: usize, at_us: u64, us: u64, self_us: u64| {
                id += 1;
                let (place, args) = match site {
                    0 => (r#""step":true"#.to_owned(), format!(r#"{{"tokens":{}}}"#, batch + prompt)),
                    _ => (format!(r#""parent":{step}"#), "{}".to_owned()),
                };
                let [start_ns, ns, self_ns] = [at_us, us, self_us].map(|us| us * 1000);
                write!(
                    text,
                    r#",{{"ph":"X","ts":{at_us},"dur":{us},"args":{args},"entry":{{"id":{id},{place},"site":{site},"thread":0,"gpu":{{"track":0,"start_ns":{start_ns},"total_ns":{ns},"self_ns":{self_ns}}}}}}}"#
                )
                .unwrap();
            };
            entry(0, now_us, step_us, stall_us);
            for (site, us) in (1..).zip(parts_us).filter(|&(_, us)| us > 0) {
                entry(site, now_us, us, us);
                now_us += us;
            }
            now_us += stall_us + random.u64(..3000);
        }
        Profile::read_all((text + "]").as_bytes(), "made-up").unwrap().remove(0)
    }

    /// In how many of `pairs` pairs of runs a check at 10% does not pass, if the second run takes `factor` times as
    /// long: by step, and then for each token.
    pub fn failures(self, pairs: u64, factor: f64) -> [u64; 2] {
        let mut failures = [0; 2];
        for pair in 0..pairs {
            let (before, after) = (self.record(2 * pair, 1.0), self.record(2 * pair + 1, factor));
            let diffs = [
                Diff::new(&before, &after, GroupBy::Name, None),
                Diff::per(&before, &after, GroupBy::Name, None, "tokens"),
            ];
            for (failures, diff) in failures.iter_mut().zip(diffs) {
                *failures += u64::from(!diff.unwrap().slower_than(10.0).unwrap().is_empty());
            }
        }
        failures
    }
}
