//! Profiles that release 0.1.0 saved on an H100.

use std::time::Duration;

use tracing_cuda::Profile;
use tracing_cuda::profile::pytorch::{EventList, KeyOptions, StackMetric};
use tracing_cuda::profile::{GroupBy, Measure};

use crate::h100;

#[test]
fn they_open_whole_and_survive_saving() {
    for (name, entries, kernels) in [("bert", 6 * 197, 0), ("llama-kernels", 3 * 423, 3168)] {
        let profile = h100(name);
        let timed =
            profile.entries().iter().filter(|entry| entry.gpu_time().is_some() && entry.lag().is_some());
        assert_eq!((profile.entries().len(), timed.count(), profile.dropped()), (entries, entries, 0));
        let report = profile.report(GroupBy::Name);
        assert_eq!(report.rows().filter(|row| row.is_kernel()).map(|row| row.calls()).sum::<u64>(), kernels);
        assert_eq!(profile.caveats(), [""; 0]);

        let mut saved = Vec::new();
        profile.write_chrome_trace(&mut saved).unwrap();
        assert!(Profile::read_all(&saved[..], "saved").unwrap() == [profile]);
    }
}

#[test]
fn as_pytorchs_events_they_have_the_reports_times_and_their_call_paths() {
    for (name, measure) in [("bert", Measure::Gpu), ("llama-kernels", Measure::Kernel)] {
        let profile = h100(name);
        let (events, report) = (EventList::from(&profile), profile.report(GroupBy::Name));
        let averages = events.key_averages(KeyOptions::default()).unwrap();
        assert_eq!(averages.len(), report.rows().len());
        let time = |us: f64| Duration::from_nanos((us * 1e3).round() as u64);
        for average in averages.iter() {
            let (totals, row) = (average.totals(), report.row(average.key()).unwrap());
            let own = |measure| row.times(measure).map(|times| times.self_total()).unwrap_or_default();
            assert_eq!(totals.count, row.calls());
            assert_eq!(time(totals.self_cpu_time_total), own(Measure::Host), "{}", row.name());
            assert_eq!(time(totals.self_cuda_time_total), own(measure), "{}", row.name());
        }
        let total = if measure == Measure::Gpu { "475.446ms" } else { "8.591ms" };
        assert!(averages.table().to_string().contains(&format!("Self CUDA time total: {total}")));

        let mut stacks = Vec::new();
        events.export_stacks(&mut stacks, StackMetric::SelfCudaTimeTotal).unwrap();
        let stacks = String::from_utf8(stacks).unwrap();
        assert!(stacks.lines().all(|line| line.starts_with("src/workload.rs(61):_step")));
        assert!(stacks.lines().any(|line| line.contains(":_attn;") && line.contains(":_linear ")));
    }
}
