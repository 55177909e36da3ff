//! `/tree`, `/debug/pprof/gpu`, and `flame` with an address or with pprof as its output.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use prost::Message;
use sim::Sim;
use tracing::info_span;
use tracing_cuda::{Handle, Stream, builder};

use crate::program::{ODD_NAME, Program};
use crate::top::run;
use crate::{MS, PATIENCE, eventually, under};

/// The parts of pprof's `Profile` that these tests read.
#[derive(Message)]
struct PprofFile {
    #[prost(message, repeated, tag = 2)]
    samples: Vec<PprofSample>,
    #[prost(string, repeated, tag = 6)]
    strings: Vec<String>,
    #[prost(int64, tag = 10)]
    duration_ns: i64,
}

#[derive(Message)]
struct PprofSample {
    #[prost(int64, repeated, tag = 2)]
    values: Vec<i64>,
}

fn decode(gzipped: &[u8]) -> PprofFile {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(gzipped).read_to_end(&mut bytes).unwrap();
    PprofFile::decode(&*bytes).unwrap()
}

fn read_pprof(mut socket: TcpStream) -> PprofFile {
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).unwrap();
    let (head, body) = answer.split_at(answer.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4);
    assert!(String::from_utf8_lossy(head).contains("200 OK\r\nContent-Type: application/octet-stream"));
    decode(body)
}

#[test]
fn scrapers_wait_side_by_side_and_get_only_the_growth() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    let total = |file: &PprofFile| file.samples.iter().map(|sample| sample.values[0]).sum::<i64>();
    let so_far = || total(&read_pprof(program.send("GET /debug/pprof/gpu", &[])));
    eventually(|| so_far() > 1_000_000_000);

    let before = so_far();
    let scrapers = [(); 3].map(|()| program.send("GET /debug/pprof/gpu?seconds=1", &[]));
    // They hold no recording, so one can start.
    program.ask("POST /profile?steps=1", &[]).assert(200, "decode");
    for file in scrapers.map(read_pprof) {
        assert!(file.duration_ns >= 1_000_000_000 && (1..=so_far() - before).contains(&total(&file)));
        assert!(file.strings[0].is_empty() && file.strings.iter().any(|text| text == "mlp"));
        assert!(!file.strings.iter().any(|text| text.contains("private")));
    }
}

#[test]
fn the_routes_follow_the_rules_of_the_others() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    eventually(|| program.ask("GET /tree", &[]).body.contains("mlp"));
    let json = program.ask("GET /tree", &[]).body;
    let tree: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert!(tree["paths"].as_array().unwrap().iter().any(|path| path["name"] == ODD_NAME));
    assert!(tree["version"] == 1 && !json.contains("private"), "{json}");
    for path in ["/tree", "/debug/pprof/gpu"] {
        program.ask(&format!("GET {path}"), &["Origin: http://localhost"]).assert(403, "web pages");
        program.ask(&format!("POST {path}"), &[]).assert(405, "GET");
        program.ask(&format!("GET {path}?seconds=61"), &[]).assert(400, "up to 60");
    }
}

#[test]
fn flame_draws_a_running_process() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    eventually(|| program.gpu.prometheus_text().contains("gpu_span_time"));
    let (port, folder) = (program.port.to_string(), tempfile::tempdir().unwrap());
    let flame = |more: &[&str]| run(&[&["flame", &port, "--seconds", "1"], more].concat());
    let folded = flame(&[]).unwrap();
    let times: BTreeMap<_, f64> = folded
        .lines()
        .map(|line| line.rsplit_once(' ').unwrap())
        .map(|(it, ns)| (it, ns.parse().unwrap()))
        .collect();
    assert!(times["decode;mlp"] > times["decode;attention"], "{folded}");

    let (svg, pprof) = (folder.path().join("live.svg"), folder.path().join("live.pprof"));
    for file in [&svg, &pprof] {
        flame(&["-o", file.to_str().unwrap()]).unwrap();
    }
    assert!(std::fs::read_to_string(svg).unwrap().contains("<title>mlp ("));
    assert!(decode(&std::fs::read(pprof).unwrap()).strings.iter().any(|text| text == "mlp"));
    assert!(flame(&["--time", "host"]).unwrap_err().contains("only a recording"));
}

#[cfg(feature = "cupti")]
#[test]
fn kernel_time_has_labels_and_is_the_second_value() {
    sim::Subprocess::new().env("CUPTI_LIBRARY_PATH", "libcuda.so").run(|| {
        let (sim, folder) = (Sim::start(), tempfile::tempdir().unwrap());
        let device = sim.gpu(0);
        let kernels = tracing_cuda::cupti::Options::default();
        let (layer, gpu) = builder().attributes(["model"]).kernels(kernels).listen("0").build();
        under(layer, || {
            // CUPTI has started once this returns.
            assert!(gpu.flush(PATIENCE));
            run_two_models(&sim, &device, &gpu, &folder.path().join("saved.json"));
            let page = gpu.prometheus_text();
            let of_code =
                page.lines().filter(|line| line.contains("attn<T>") && line.contains(r#"model="code""#));
            let of_code = Vec::from_iter(of_code).join("\n");
            assert!((crate::value(&of_code, "gpu_span_kernel_time_seconds_total", "") - 0.018).abs() < 1e-6);

            let mut socket = TcpStream::connect(gpu.listen_address().unwrap()).unwrap();
            std::io::Write::write_all(&mut socket, b"GET /debug/pprof/gpu HTTP/1.0\r\n\r\n").unwrap();
            let kernel_ns: i64 = read_pprof(socket).samples.iter().map(|sample| sample.values[1]).sum();
            assert_eq!(kernel_ns, 36_000_000);
        });
    });
}

/// Runs steps with known times, and saves their profile: `attn<T>` takes 6 ms for `chat` and 18 ms for `code`, and
/// `mlp` takes 12 ms in all. Gives the line on which `mlp` is written.
fn run_two_models(sim: &Sim, device: &sim::Gpu, gpu: &Handle, saved: &Path) -> u32 {
    let stream = device.stream();
    let (_bound, recording, gate) = (Stream::from(&stream).bind(), gpu.record(), sim.gate(&stream));
    let (mlp, line) = (|| info_span!("mlp"), line!());
    for (model, millis) in [("chat", 2), ("code", 6)].repeat(3) {
        let _step = info_span!("decode", model).entered();
        info_span!("attn<T>").in_scope(|| device.spin(&stream, millis * MS));
        mlp().in_scope(|| device.spin(&stream, 2 * MS));
    }
    gate.open();
    stream.synchronize().unwrap();
    recording.finish_within(PATIENCE).export_chrome_trace(saved).unwrap();
    assert!(gpu.flush(PATIENCE));
    line
}

#[test]
#[ignore = "needs Go, which .ci/pprof installs"]
fn go_tool_pprof_reads_live_and_saved_profiles() {
    let (sim, folder) = (Sim::start(), tempfile::tempdir().unwrap());
    let device = sim.gpu(0);
    let (saved, converted) = (folder.path().join("saved.json"), folder.path().join("saved.pb.gz"));
    let (layer, gpu) = builder().attributes(["model"]).listen("0").build();
    under(layer, || {
        let line = run_two_models(&sim, &device, &gpu, &saved);
        let converted = converted.to_str().unwrap();
        run(&["flame", saved.to_str().unwrap(), "-o", converted]).unwrap();
        let pprof = |source: &str, options: &[&str]| {
            let mut go = Command::new("go");
            go.args(["tool", "pprof", "-top", "-unit=ms"]).args(options).arg(source);
            let output = go.env("PPROF_TMPDIR", folder.path()).output().expect("go is on the PATH");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8(output.stdout).unwrap()
        };
        // The columns are the self time, its share, the running share, the total time, its share and the name.
        let millis = |table: &str, name: &str, column: usize| {
            let row = table.lines().find(|row| row.ends_with(name)).expect(table);
            row.split_whitespace().nth(column).unwrap().trim_end_matches("ms").parse::<f64>().unwrap().round()
        };

        let url = format!("http://{}/debug/pprof/gpu", gpu.listen_address().unwrap());
        for source in [&url, converted] {
            let table = pprof(source, &[]);
            assert!(table.contains("Type: gpu"), "{table}");
            assert_eq!([millis(&table, " attn<T>", 0), millis(&table, " decode", 3)], [24.0, 36.0]);
            assert_eq!(millis(&pprof(source, &["-lines"]), &format!("mlp {}:{line}", file!()), 0), 12.0);
        }
        assert_eq!(millis(&pprof(&url, &["-tagfocus=model=code"]), " attn<T>", 0), 18.0);
    });
}
