//! What a request for a profile costs a server that replays a graph.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use sim::{CaptureMode, Subprocess};
use tracing::info_span;

use crate::rig::*;

fn post(address: SocketAddr, path: &str) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    write!(socket, "POST {path} HTTP/1.0\r\n\r\n").unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn only_a_request_for_kernels_starts_cupti_and_its_answer_states_the_lasting_cost() {
    Subprocess::new().env("CUPTI_LIBRARY_PATH", sim::library_path().unwrap()).run(|| {
        Rig::new(tracing_cuda::builder().listen("0")).check(|rig| {
            let address = rig.handle.listen_address().unwrap();
            let graph = rig.gpu.capture(&rig.stream, CaptureMode::Global, || rig.spin(100)).unwrap();
            let ask_while_replaying = |path: &'static str| {
                let client = std::thread::spawn(move || post(address, path));
                eventually(|| {
                    info_span!("decode").in_scope(|| graph.replay());
                    client.is_finished()
                });
                client.join().unwrap()
            };
            let answer = ask_while_replaying("/profile?steps=3&format=summary");
            assert_says(&answer, "decode");
            assert_eq!(rig.sim.cupti(), Default::default());

            let answer = ask_while_replaying("/profile?steps=3&format=summary&kernels=true");
            assert_says(&answer, "CUPTI cannot safely leave this process");
            assert_eq!(rig.sim.cupti().subscriptions, 1);
        });
    });
}
