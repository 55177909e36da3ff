//! The HTTP endpoints.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use sim::{Sim, Subprocess};
use tracing_cuda::{ErrorKind, Profile, builder};

use crate::program::{Answer, Program};
use crate::{MS, eventually};

const LISTEN: &str = "TRACING_CUDA_LISTEN";
const PRIVATE: [&str; 3] = ["GET /status", "GET /flight", "POST /profile?seconds=0.01"];

fn profile(answer: &Answer) -> Profile {
    assert!(answer.status == 200 && answer.head.contains("application/json"), "{answer:?}");
    Profile::read_all(answer.body.as_bytes(), "the answer").unwrap().remove(0)
}

fn calls(profile: &Profile, name: &str) -> usize {
    profile.entries().iter().filter(|entry| entry.name() == name && entry.gpu_time().is_some()).count()
}

fn is_recording(program: &Program) -> bool {
    program.gpu.status().to_string().lines().next().unwrap().contains("recording")
}

#[test]
fn nothing_listens_unless_asked_and_a_port_alone_is_on_loopback() {
    let _sim = Sim::start();
    let address =
        |value| builder().prometheus().build_from_vars([(LISTEN, value)]).unwrap().1.listen_address();
    assert_eq!(address(""), None);
    assert!(address(" 0 ").unwrap().ip().is_loopback());
    let error = builder().build_from_vars([(LISTEN, "99999")]).unwrap_err().to_string();
    assert!(error.starts_with("TRACING_CUDA_LISTEN=\"99999\"") && error.contains("HOST:PORT"), "{error}");
}

#[test]
fn a_running_program_gives_its_metrics_status_and_flight_record() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    eventually(|| {
        program.ask("GET /metrics", &[]).body.contains("gpu_span_time_seconds_total{span_name=\"mlp\"")
    });
    assert!(program.ask("GET /metrics", &[]).head.contains("Content-Type: text/plain; version=0.0.4"));
    program.ask("GET /status", &[]).assert(200, "Metrics: exported to");
    eventually(|| calls(&profile(&program.ask("GET /flight", &[])), "decode") > 0);
    program.ask("GET /flight?format=table", &[]).assert(200, "# of Calls");
    program.ask("GET /", &[]).assert(200, "POST /profile");
    assert!(matches!(program.ask("HEAD /metrics", &[]), Answer { status: 200, body, .. } if body.is_empty()));
}

#[test]
fn a_profile_lasts_some_steps_or_some_time() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    assert_eq!(calls(&profile(&program.ask("POST /profile?steps=7", &[])), "mlp"), 7);
    eventually(|| calls(&profile(&program.ask("POST /profile?seconds=0.1", &[])), "mlp") > 0);
    assert!(calls(&profile(&program.ask("POST /profile?steps=1000000&seconds=0.05", &[])), "mlp") < 10_000);
    program.ask("POST /profile?steps=1&format=table", &[]).assert(200, "attention");
    program.ask("POST /profile?steps=1&format=summary", &[]).assert(200, "mlp");
    assert!(!is_recording(&program));
}

#[test]
#[cfg(feature = "cupti")]
fn a_profile_starts_cupti_only_if_it_asks_for_kernels() {
    Subprocess::new().env("CUPTI_LIBRARY_PATH", "libcuda.so").run(|| {
        let sim = Sim::start();
        let program = Program::start(&sim, builder(), &[]);
        let has_kernels = |options: &str| {
            let answer = program.ask(&format!("POST /profile?steps=2{options}"), &[]);
            profile(&answer).has(tracing_cuda::profile::Measure::Kernel)
        };
        assert!(!has_kernels("") && !has_kernels("&kernels=false"));
        assert_eq!(sim.cupti().subscriptions, 0);
        assert!(has_kernels("&kernels=true"));
    });
}

#[test]
fn one_profile_is_taken_at_a_time_and_it_ends_when_its_client_leaves() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    let first = program.send("POST /profile?seconds=60", &[]);
    eventually(|| is_recording(&program));
    program.ask("POST /profile", &[]).assert(409, "another client");
    program.ask("GET /metrics", &[]).assert(200, "gpu_layer_pending");
    drop(first);
    eventually(|| program.ask("POST /profile?steps=1", &[]).status == 200);
}

#[test]
fn a_wrong_request_is_told_what_is_allowed() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    for seconds in ["0", "-1", "61", "NaN", "1e999", "2s", ""] {
        program.ask(&format!("POST /profile?seconds={seconds}"), &[]).assert(400, "up to 60");
    }
    program.ask("POST /profile?steps=0", &[]).assert(400, "above 0");
    program.ask("POST /profile?second=2", &[]).assert(400, "seconds, steps");
    program.ask("POST /profile?format=svg", &[]).assert(400, "trace");
    program.ask("POST /profile", &["Content-Length: 9000000000"]).assert(413, "in the URL");
    program.ask("GET /profile", &[]).assert(405, "POST");
    program.ask("GET /metric", &[]).assert(404, "/metrics");
    program.ask("\u{16}\u{3}\u{1}", &[]).assert(400, "not plain HTTP");
    program.ask("GET /metrics", &[&format!("Cookie: {}", "a".repeat(20_000))]).assert(431, "bytes");
    assert!(!is_recording(&program));
}

#[test]
fn requests_and_answers_keep_to_http_1_1() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    let ask = |line: &str, headers: &str| {
        let mut socket = program.connect();
        write!(socket, "{line} HTTP/1.1\r\n{headers}\r\n").unwrap();
        Answer::read(socket)
    };
    let host = "Host: localhost\r\n";
    let answer = ask("GET /status", host);
    answer.assert(200, "tracing-cuda: on");
    assert!(answer.head.contains("Transfer-Encoding: chunked") && answer.body.ends_with("\r\n0\r\n\r\n"));
    let date = answer.head.lines().find_map(|line| line.strip_prefix("Date: ")).unwrap();
    assert!(httpdate::parse_http_date(date).unwrap().elapsed().unwrap() < crate::PATIENCE);

    ask("GET /metrics", "").assert(400, "one Host");
    ask("GET /status", &format!("{host}Host: example.test\r\n")).assert(400, "one Host");
    ask("GET HTTP://localhost:1/status?", "Host: example.test\r\n").assert(200, "tracing-cuda: on");
    ask("GET http://example.test/status", host).assert(403, "by IP address");
    ask("GET http://localhost", host).assert(200, "POST /profile");
    ask("GET /status", &format!("{host}Content-Length: 00\r\n")).assert(200, "tracing-cuda: on");
    ask("GET /status", &format!("{host}Content-Length: -1\r\n")).assert(400, "whole number");
    ask("POST /profile", &format!("{host}Content-Length: 0\r\nContent-Length: 5\r\n"))
        .assert(400, "one whole");
    ask("POST /profile", &format!("{host}Transfer-Encoding: gzip\r\n")).assert(400, "no body");
    ask("POST /profile", &format!("{host}Transfer-Encoding: gzip, Chunked\r\n")).assert(411, "no body");
    ask("GET /metrics", "Host: a b\r\n").assert(400, "a name or an address");
    assert!(
        matches!(ask("HEAD /metrics", "no colon\r\n"), Answer { status: 400, body, .. } if body.is_empty())
    );
    ask(&format!("GET /{}", "a".repeat(20_000)), host).assert(414, "bytes");
}

#[test]
fn a_web_page_can_neither_start_nor_read_a_profile() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    let from_a_page = [
        "Origin: http://example.test",
        "origin: null",
        "Sec-Fetch-Site: cross-site",
        "Sec-Fetch-Site: same-site",
        "Host: example.test:9400",
        "Host: localhost.example.test",
        "Host: 127.0.0.1.example.test",
    ];
    for request in PRIVATE {
        for header in from_a_page {
            let answer = program.ask(request, &[header]);
            assert!(answer.status == 403 && !answer.head.contains("Access-Control"), "{header}: {answer:?}");
        }
    }
    for header in ["Host: LocalHost:1", "Host: [::1]:9400", "Host: 127.0.0.1", "Sec-Fetch-Site: none"] {
        program.ask("GET /status", &[header]).assert(200, "tracing-cuda");
    }
    program.ask("GET /metrics", &["Host: example.test"]).assert(200, "gpu_");
}

#[test]
fn other_addresses_serve_only_metrics_unless_the_user_opts_in() {
    let sim = Sim::start();
    let closed = Program::start(&sim, builder(), &[(LISTEN, "0.0.0.0:0")]);
    let open =
        Program::start(&sim, builder(), &[(LISTEN, "0.0.0.0:0"), ("TRACING_CUDA_EXPOSE_PROFILES", "1")]);
    for request in PRIVATE {
        closed.ask(request, &[]).assert(403, "TRACING_CUDA_EXPOSE_PROFILES");
        assert_eq!(open.ask(request, &[]).status, 200);
    }
    eventually(|| closed.ask("GET /metrics", &[]).body.contains("decode"));
    assert!(!closed.ask("GET /metrics", &[]).body.contains("private words"));
}

#[test]
fn a_text_field_is_served_only_if_it_is_listed() {
    let sim = Sim::start();
    for (listed, is_served) in [("none", false), ("prompt", true)] {
        let program = Program::start(&sim, builder(), &[("TRACING_CUDA_ATTRIBUTES", listed)]);
        for request in ["POST /profile?steps=2", "GET /flight", "GET /tree", "GET /metrics"] {
            eventually(|| program.ask(request, &[]).body.contains("attention"));
            let body = program.ask(request, &[]).body;
            assert_eq!(body.contains("private words"), is_served, "{request} with {listed} listed");
        }
    }
}

#[test]
fn silent_and_slow_clients_are_refused_and_hold_up_nobody() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    let recording = program.send("POST /profile?seconds=2", &[]);
    eventually(|| is_recording(&program));
    let silent = Vec::from_iter((0..100).map(|_| program.connect()));
    program.ask("GET /metrics", &[]).assert(200, "gpu_layer_pending");

    // Each byte comes well within the deadline, which is for the whole request.
    let mut slow = program.connect();
    slow.write_all(b"GET /metrics HTTP/1.1\r\nSlow: ").unwrap();
    eventually(|| {
        std::thread::sleep(20 * MS);
        slow.write_all(b"a").is_err()
    });
    let statuses = Vec::from_iter(silent.into_iter().map(|socket| Answer::read(socket).status));
    assert!(statuses.contains(&503) && statuses.contains(&408), "{statuses:?}");
    assert!(statuses.iter().all(|status| [408, 503].contains(status)), "{statuses:?}");
    assert!(calls(&profile(&Answer::read(recording)), "mlp") > 0);
}

#[test]
fn a_port_in_use_is_an_error_and_ranks_can_each_have_their_own() {
    Subprocess::new().env("RANK", "1").run(|| {
        let taken = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = taken.local_addr().unwrap().port();
        let error = builder().build_from_vars([(LISTEN, port.to_string())]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        assert!(error.to_string().contains("in use") && error.to_string().contains("+rank"), "{error}");

        let (_layer, gpu) = builder().listen(port.to_string()).build();
        assert!(gpu.listen_address().is_none() && gpu.status().to_string().contains("in use"));

        drop(taken);
        let (_layer, gpu) = builder().build_from_vars([(LISTEN, format!("{}+rank", port - 1))]).unwrap();
        assert_eq!(gpu.listen_address().unwrap().port(), port);
    });
}

#[test]
fn the_port_is_served_for_as_long_as_the_layer_lives() {
    Subprocess::new().run(|| {
        let (layer, gpu) = builder().listen("0").build();
        let address = gpu.listen_address().unwrap();
        drop(gpu);
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        Answer::read(socket).assert(200, "gpu_layer_pending");
        drop(layer);
        eventually(|| TcpListener::bind(address).is_ok());
    });
}
