//! Reports of real recordings: the layer runs on the simulated driver.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use serde_json::Value;
use sim::{Sim, Workload};
use tracing::subscriber::with_default;
use tracing::{info_span, trace_span};
use tracing_cuda::profile::{Diff, GroupBy, Measure, Ranks};
use tracing_cuda::{Profile, Stream};
use tracing_subscriber::prelude::*;

use crate::nesting::assert_slices_nest;

fn record(body: impl FnOnce()) -> Profile {
    let (layer, gpu) = tracing_cuda::builder().build();
    with_default(tracing_subscriber::registry().with(layer), || {
        let recording = gpu.record();
        body();
        recording.finish_within(Duration::from_secs(60))
    })
}

/// `inside` runs at the start of each entry, with its site.
fn replay(sim: &Sim, workload: &Workload, steps: usize, inside: impl Fn(usize)) -> Profile {
    let stream = sim.gpu(0).per_thread();
    let mut replay = workload.on(&stream);
    record(|| {
        let _bound = Stream::from(&stream).bind();
        let spans: Vec<_> = workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect();
        (0..steps).for_each(|_| replay.step(|site| (spans[site].enter(), inside(site))));
    })
}

/// The timeline's events, after checking that it loads unchanged.
fn timeline(profile: &Profile) -> Vec<Value> {
    let mut text = Vec::new();
    profile.write_chrome_trace(&mut text).unwrap();
    assert!(Profile::read_all(&text[..], "saved").unwrap() == std::slice::from_ref(profile));
    serde_json::from_slice::<Value>(&text).unwrap()["traceEvents"].as_array().unwrap().clone()
}

#[test]
fn a_model_has_its_calls_by_name_and_a_row_for_each_instance() {
    let (sim, workload) = (Sim::start(), Workload::llama());
    let profile = replay(&sim, &workload, 2, |_| ());
    let by_name = profile.report(GroupBy::Name);
    for span in workload.totals() {
        let row = by_name.row(span.name).unwrap();
        assert_eq!(row.calls(), 2 * span.entries);
        assert!(row.times(Measure::Gpu).unwrap().total() >= 2 * span.kernel_time, "{by_name}");
    }
    let instances = profile.report(GroupBy::Instance);
    assert_eq!(instances.rows().len(), workload.spans().len());
    assert_eq!(instances.row("step/block#17/mlp/linear#2").unwrap().calls(), 2);

    let mut folded = Vec::new();
    profile.write_folded_stacks(&mut folded, Measure::Gpu).unwrap();
    let folded = String::from_utf8(folded).unwrap();
    let width: u128 =
        folded.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<u128>().unwrap()).sum();
    assert_eq!(width, by_name.row("step").unwrap().times(Measure::Gpu).unwrap().total().as_nanos());
    assert_slices_nest(&timeline(&profile));
}

#[test]
fn a_diff_of_instances_names_the_one_that_got_slower_first() {
    let (sim, workload) = (Sim::start(), Workload::minilm());
    let device = sim.gpu(0);
    let slow = workload.spans().iter().rposition(|site| site.name == "softmax").unwrap();
    let before = replay(&sim, &workload, 5, |_| ());
    let after = replay(&sim, &workload, 5, |site| {
        if site == slow {
            device.spin(&device.per_thread(), Duration::from_millis(200));
        }
    });
    let diff = Diff::new(&before, &after, GroupBy::Instance, None).unwrap();
    assert_eq!(diff.rows()[0].name(), "step/model/encoder/layer#5/attn/self-attn/softmax", "{diff}");
}

#[test]
fn fields_and_source_locations_of_spans_fill_the_columns() {
    let sim = Sim::start();
    let device = sim.gpu(0);
    let stream = device.stream();
    let mut lines = Vec::new();
    let profile = record(|| {
        let (_bound, _gate) = (Stream::from(&stream).bind(), sim.gate(&stream));
        let step = info_span!("step", batch = 8).entered();
        for rows in [1000u64, 1000, 2000] {
            let span =
                info_span!("matmul", shapes = ?[[rows, 64]], flops = rows * 1_000_000, bytes = rows * 1000);
            span.in_scope(|| device.spin(&stream, Duration::from_micros(rows)));
            lines = [&span, &step].map(|span| span.metadata().unwrap().line().unwrap()).to_vec();
        }
    });
    let report = profile.report(GroupBy::Shapes);
    let row = report.rows().find(|row| row.shapes() == Some("[[1000, 64]]")).unwrap();
    assert_eq!((row.calls(), row.flops(), row.bytes()), (2, Some(2e9), Some(2e6)));
    assert!((row.flops_per_second().unwrap() / 1e12 - 1.0).abs() < 1e-3, "{report}");
    assert!((row.bytes_per_second().unwrap() / 1e9 - 1.0).abs() < 1e-3, "{report}");
    assert_eq!(profile.report(GroupBy::Field("batch".into())).row("matmul{batch=8}").unwrap().calls(), 3);

    let stacks = profile.report(GroupBy::Stack(2));
    let frames: Vec<_> = stacks.row("matmul").unwrap().stack().collect();
    assert_eq!(
        frames,
        [format!("{}({}): matmul", file!(), lines[0]), format!("{}({}): step", file!(), lines[1])]
    );
}

#[test]
fn odd_names_and_fields_of_spans_stay_text_in_every_output() {
    const ODD: &str = "=\"a\";b\0\n<script>%s🦀";
    let profile = record(|| {
        let _outer = info_span!(ODD, odd = ODD, long = "🦀".repeat(250_000), flops = f64::NAN).entered();
        info_span!("inner").in_scope(|| std::thread::sleep(Duration::from_millis(1)));
    });
    let mut text = Vec::new();
    profile.write_chrome_trace(&mut text).unwrap();
    let saved: Value = serde_json::from_slice(&text).unwrap();
    let slice = saved["traceEvents"].as_array().unwrap().iter().find(|event| event["name"] == ODD).unwrap();
    assert_eq!(slice["args"]["odd"], ODD);
    assert_eq!(slice["args"]["long"], format!("{}…", "🦀".repeat(256)));

    let report = profile.report(GroupBy::Path);
    assert!(report.to_string().contains(r#"="a";b\u{0}\n<script>%s🦀"#), "{report}");
    let [mut json, mut csv, mut folded] = [(); 3].map(|()| Vec::new());
    report.write_json(&mut json).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&json).unwrap()["rows"][0]["name"], ODD);
    report.write_csv(&mut csv).unwrap();
    let rows: Vec<_> = csv::Reader::from_reader(&csv[..]).records().map(Result::unwrap).collect();
    assert!(rows.len() == 2 && rows[0][0].starts_with("'=") && rows[1][1].starts_with("'="), "{rows:?}");
    profile.write_folded_stacks(&mut folded, Measure::Host).unwrap();
    let depths: Vec<_> =
        str::from_utf8(&folded).unwrap().lines().map(|line| line.split(';').count()).collect();
    assert_eq!(depths, [1, 2]);
}

#[test]
fn tiny_spans_on_two_drifting_streams_nest_and_never_start_before_their_entry() {
    for drift in [50.0, -50.0] {
        let sim = Sim::start();
        sim.set_drift(drift);
        let device = sim.gpu(0);
        let streams = [device.stream(), device.stream()];
        let profile = record(|| {
            let (outer, inner) = (trace_span!("outer"), trace_span!("inner"));
            for (index, stream) in streams.iter().cycle().take(2500).enumerate() {
                let (_bound, _outer) = (Stream::from(stream).bind(), outer.enter());
                // With only kernels that end before the next event, the streams would look empty.
                for micros in [1, 1, if index % 25 == 0 { 1000 } else { 1 }] {
                    inner.in_scope(|| device.spin(stream, Duration::from_micros(micros)));
                }
            }
        });
        assert_eq!((profile.entries().len(), profile.caveats()), (10_000, vec![]));
        assert!(profile.entries().iter().all(|entry| entry.gpu_start().unwrap() >= entry.host_start()));
        assert_slices_nest(&timeline(&profile));
    }
}

#[test]
fn four_silent_processes_with_one_path_leave_four_files_that_line_up() {
    const OUTPUT: &str = "TEST_PROFILE_PATH";
    if let Some(pattern) = std::env::var_os(OUTPUT) {
        let sim = Sim::start();
        let device = sim.gpu(std::env::var("RANK").unwrap().parse::<usize>().unwrap() % 2);
        let stream = device.stream();
        let _bound = Stream::from(&stream).bind();
        let step = || info_span!("step").in_scope(|| device.spin(&stream, Duration::from_millis(1)));
        return record(step).export_chrome_trace(pattern).unwrap();
    }
    let (folder, began) = (tempfile::tempdir().unwrap(), SystemTime::now());
    let start = |rank: u32| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap()]);
        command.env(OUTPUT, folder.path().join("%h-%r-%p.json.gz")).env("RANK", rank.to_string());
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    let pids =
        [0, 1, 2, 3].map(start).map(|mut child| child.wait().unwrap().success().then(|| child.id()).unwrap());

    let files = fs::read_dir(&folder).unwrap().map(|file| Profile::load(file.unwrap().path()).unwrap());
    let ranks = Ranks::new(files.collect());
    let found: Vec<_> = ranks.profiles().iter().map(|profile| profile.process().pid().unwrap()).collect();
    assert_eq!(found, pids);
    let steps: Vec<_> = ranks.profiles().iter().map(|profile| &profile.entries()[0]).collect();
    assert!(steps.iter().all(|step| (began..SystemTime::now()).contains(&step.gpu_start().unwrap())));
    let devices: Vec<_> = steps.iter().map(|step| step.device_id().unwrap()).collect();
    assert!(devices[0] != devices[1] && devices[..2] == devices[2..], "{devices:?}");
}
