//! The command against a running process: `top`, and the file commands with a URL.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use sim::Sim;
use tracing_cuda::builder;

use crate::program::Program;
use crate::{MS, eventually, under};

/// Standard output if the command succeeds, and otherwise standard error.
pub fn run(arguments: &[&str]) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_tracing-cuda")).args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn top(port: u16, seconds: &str) -> Result<String, String> {
    run(&["top", &port.to_string(), "--once", "--interval", seconds])
}

/// The words of a span's row, without its bar.
fn row<'a>(screen: &'a str, name: &str) -> Vec<&'a str> {
    let is_wanted = |line: &&str| line.trim_start_matches([' ', '▾']).starts_with(&format!("{name} "));
    let line = screen.lines().find(is_wanted).expect(screen);
    line.split_whitespace().filter(|word| word.is_ascii()).collect()
}

/// Answers each request with the next of `pages`, and returns the port.
fn serve_pages(pages: &[&str]) -> u16 {
    let (listener, pages) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Vec::from_iter(pages.iter().map(|it| it.to_string())));
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for page in pages {
            let (mut socket, _) = listener.accept().unwrap();
            BufReader::new(&socket).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(
                socket,
                "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{page}",
                page.len()
            )
            .unwrap();
        }
    });
    port
}

#[test]
fn top_shows_each_span_of_a_running_program() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    eventually(|| program.gpu.prometheus_text().contains("gpu_span_time"));
    let screen = top(program.port, "2").unwrap();
    let figure =
        |column: usize, unit| row(&screen, "mlp")[column].strip_suffix(unit).expect(&screen).parse::<f64>();
    assert!((65.0..80.0).contains(&figure(1, "%").unwrap()), "{screen}");
    assert!((2.7..3.2).contains(&figure(5, "ms").unwrap()), "{screen}");
    assert!(row(&screen, "decode")[1] == "100.0%" && screen.contains("\n    mlp "), "{screen}");
    assert!(row(&screen, "decode").contains(&"GPU-bound"), "{screen}");
    assert!(screen.contains(r#"a"} 9\n\u{1b}[2J"#) && !screen.contains('\u{1b}'), "{screen}");
}

#[test]
fn top_groups_by_a_label_with_or_without_the_tree() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder().attributes(["tokens"]), &[]);
    eventually(|| program.gpu.prometheus_text().contains("gpu_span_time"));
    let screen = run(&["top", &program.port.to_string(), "--once", "--by", "tokens"]).unwrap();
    assert_eq!(row(&screen, "tokens=10")[1], "100.0%", "{screen}");
    assert!(screen.contains("\n      mlp "), "{screen}");

    let after = r#"gpu_span_time_seconds_total{span_name="mlp",llm_model="chat"} 1
gpu_span_time_seconds_total{span_name="mlp",llm_model="code"} 2
gpu_span_time_seconds_total{span_name="attn",llm_model="code"} 1
"#;
    let port = serve_pages(&["gpu_layer_pending 0", after]).to_string();
    let screen = run(&["top", &port, "--once", "-i", "0.1", "--by", "llm.model"]).unwrap();
    assert_eq!([row(&screen, "llm.model=code")[1], row(&screen, "llm.model=chat")[1]], ["75.0%", "25.0%"]);
}

#[test]
fn figures_are_the_change_between_two_readings_summed_over_devices() {
    let before = r#"own_requests_total 7
gpu_span_time_seconds_total{span_name="mlp",hw_id="0"} 100
gpu_span_calls_total{span_name="mlp",hw_id="0"} 5
gpu_span_duration_seconds_bucket{span_name="mlp",le="0.001"} 900
gpu_span_duration_seconds_bucket{span_name="mlp",le="0.002"} 900
gpu_span_duration_seconds_bucket{span_name="mlp",le="+Inf"} 900
"#;
    let after = r#"gpu_span_time_seconds_total{span_name="mlp",hw_id="0"} 102
gpu_span_time_seconds_total{span_name="mlp",hw_id="1"} 1
gpu_span_time_seconds_total{span_name="step"} 1
gpu_span_kernel_time_seconds_total{span_name="mlp"} 1
gpu_span_calls_total{span_name="mlp",hw_id="0"} 5
gpu_span_work_total{span_name="step"} 1000
gpu_span_duration_seconds_bucket{span_name="mlp",le="0.001"} 900
gpu_span_duration_seconds_bucket{span_name="mlp",le="0.002"} 1000
gpu_span_duration_seconds_bucket{span_name="mlp",le="+Inf"} 1000
gpu_step_verdicts_total{span_name="step",verdict="host_bound"} 3
gpu_step_verdicts_total{span_name="step",verdict="gpu_bound"} 1
gpu_layer_untimed_total{reason="queue_full"} 4
gpu_layer_split_error 0.021
"#;
    let screen = top(serve_pages(&[before, after]), "0.1").unwrap();
    assert_eq!(row(&screen, "mlp")[..6], ["mlp", "75.0%", "0", "1.50ms", "1.99ms", "3.00ms"], "{screen}");
    assert_eq!(row(&screen, "step"), ["step", "25.0%", "0", "-", "-", "1.00ms", "-", "host-bound", "75%"]);
    assert!(["KERNEL/S", "split error 2.1%", "queue_full"].iter().all(|it| screen.contains(it)), "{screen}");

    assert!(top(serve_pages(&[after, before]), "0.1").unwrap_err().contains("restarted"));
}

#[test]
fn a_plain_page_is_enough_to_show_what_a_problem_means() {
    let page = r#"gpu_span_time_seconds_total{span_name="mlp"} 1
gpu_layer_problems{kind="wrong_stream"} 1
gpu_layer_problems{kind="unbound"} 0
gpu_layer_problems{kind="of_a_later_release"} 1
"#;
    let screen = top(serve_pages(&[page, page]), "0.1").unwrap();
    assert!(screen.contains(&tracing_cuda::Problem::WrongStream.to_string()), "{screen}");
    assert!(screen.contains("of_a_later_release") && !screen.contains("No stream is bound"), "{screen}");
}

#[test]
fn top_shows_an_incident_and_the_span_that_hung() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    let (layer, gpu) = builder().listen("0").stall_timeout(50 * MS).build();
    let (_bound, _gate) = (tracing_cuda::Stream::from(&stream).bind(), sim.gate(&stream));
    under(layer, || tracing::info_span!("hung_here").in_scope(|| ()));
    eventually(|| gpu.prometheus_text().contains("kind=\"stall\"} 1"));
    let screen = top(gpu.listen_address().unwrap().port(), "0.1").unwrap();
    let incident = screen.split_once("Last incident").expect(&screen).1;
    assert!(screen.contains("Incident: 1 stall") && incident.contains("hung_here"), "{screen}");
}

#[test]
fn top_says_why_it_has_nothing_to_show() {
    let _sim = Sim::start();
    let (layer, gpu) = builder().listen("0").build();
    under(layer, || tracing::info_span!("step").in_scope(|| ()));
    let port = gpu.listen_address().unwrap().port();
    assert!(top(port, "0.1").unwrap().contains("No stream is bound"));
    assert!(run(&["top", &port.to_string()]).unwrap_err().contains("--once"));
    assert!(top(serve_pages(&["own_requests_total 7\n"]), "0.1").unwrap_err().contains("no series"));

    let hangs_up = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = hangs_up.local_addr().unwrap().port();
    std::thread::spawn(move || drop(hangs_up.accept()));
    assert!(top(port, "0.1").unwrap_err().contains("TRACING_CUDA_LISTEN"));
}

#[test]
fn file_commands_take_a_url() {
    let sim = Sim::start();
    let program = Program::start(&sim, builder(), &[]);
    let table = |path: &str| run(&["table", &format!("http://127.0.0.1:{}{path}", program.port)]);
    for path in ["/profile?steps=13", "?steps=13"] {
        let table = table(path).unwrap();
        assert!(
            table.lines().any(|line| line.contains("mlp ") && line.split(' ').any(|it| it == "13")),
            "{table}"
        );
    }
    assert!(table("/flight").unwrap().contains("decode"));
    assert!(table("/profile?seconds=61").unwrap_err().contains("up to 60"));
}
