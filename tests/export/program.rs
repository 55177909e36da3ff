//! A program that listens on loopback and decodes until it is dropped, and a plain HTTP client for it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use sim::Sim;
use tracing::info_span;
use tracing_cuda::setup::Guard;
use tracing_cuda::{Builder, Stream};

use crate::{MS, PATIENCE, under};

/// Each step has 10 tokens, 3 ms in `mlp` and 1 ms in `attention`.
pub struct Program {
    pub gpu: Guard,
    pub port: u16,
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

pub const ODD_NAME: &str = "a\"} 9\n\u{1b}[2J";

impl Program {
    pub fn start(sim: &Sim, builder: Builder, variables: &[(&str, &str)]) -> Self {
        let variables = [("TRACING_CUDA_LISTEN", "0")].into_iter().chain(variables.iter().copied());
        let (layer, gpu) = builder.work_field("tokens").build_from_vars(variables).unwrap();
        let (device, is_stopped) = (sim.gpu(0), Arc::new(AtomicBool::new(false)));
        let stop = Arc::clone(&is_stopped);
        let thread = std::thread::spawn(move || {
            let stream = device.stream();
            let _bound = Stream::from(&stream).bind();
            under(layer, || {
                // The host stays steps ahead of the GPU, so that a busy machine leaves few gaps in the spans.
                let mut ends = std::collections::VecDeque::new();
                while !stop.load(Relaxed) {
                    info_span!("decode", tokens = 10, prompt = "private words").in_scope(|| {
                        info_span!("mlp").in_scope(|| device.spin(&stream, 3 * MS));
                        info_span!("attention").in_scope(|| device.spin(&stream, MS));
                        info_span!(ODD_NAME).in_scope(|| ());
                    });
                    ends.push_back(stream.record_event(None).unwrap());
                    while ends.len() > 25 {
                        if ends[0].is_complete() { drop(ends.pop_front()) } else { std::thread::sleep(MS) }
                    }
                }
            });
        });
        Self { port: gpu.listen_address().unwrap().port(), gpu, is_stopped, thread: Some(thread) }
    }

    pub fn connect(&self) -> TcpStream {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    /// Sends a request such as `GET /status`, in HTTP/1.0 so that the answer has no chunks.
    pub fn send(&self, request: &str, headers: &[&str]) -> TcpStream {
        let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
        let mut socket = self.connect();
        socket.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n").as_bytes()).unwrap();
        socket
    }

    pub fn ask(&self, request: &str, headers: &[&str]) -> Answer {
        Answer::read(self.send(request, headers))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        self.thread.take().unwrap().join().unwrap();
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Answer {
    pub fn read(mut socket: TcpStream) -> Self {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    #[track_caller]
    pub fn assert(&self, status: u16, text: &str) {
        assert!(self.status == status && self.body.contains(text), "{self:?}");
    }
}
