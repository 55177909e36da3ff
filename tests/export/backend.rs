//! An OTLP/HTTP backend on loopback that can be made to misbehave.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};

use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsPartialSuccess, ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::any_value;
use opentelemetry_proto::tonic::metrics::v1::{NumberDataPoint, ResourceMetrics, metric, number_data_point};
use prost::Message;

use crate::PATIENCE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mood {
    Well,
    /// Drops the connection.
    Down,
    /// Never answers.
    Slow,
    Refusing(u16),
    /// Answers 200, and says that it rejected some points.
    Rejecting,
    /// Sends a byte of its answer now and then, for ever.
    Trickling,
    /// Redirects with this status to `/moved`, which answers any request with 200.
    Redirecting(u16),
    /// Redirects every request to itself.
    Looping,
    /// Answers 200 with this content type and body.
    Answering(&'static str, &'static str),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub mood: Mood,
    pub line: String,
    pub headers: HashMap<String, String>,
    metrics: ResourceMetrics,
}

#[derive(Clone)]
pub struct Backend {
    pub url: String,
    mood: Arc<Mutex<Mood>>,
    requests: Arc<(Mutex<Vec<Request>>, Condvar)>,
}

impl Backend {
    pub fn start(mood: Mood) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let backend = Self { url, mood: Arc::new(mood.into()), requests: Arc::default() };
        let server = backend.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let server = server.clone();
                std::thread::spawn(move || server.serve(connection));
            }
        });
        backend
    }

    pub fn set(&self, mood: Mood) {
        *self.mood.lock().unwrap() = mood;
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.0.lock().unwrap().clone()
    }

    pub fn wait_for(&self, wanted: impl Fn(&Request) -> bool) -> Request {
        let (requests, arrived) = &*self.requests;
        let waited =
            arrived.wait_timeout_while(requests.lock().unwrap(), PATIENCE, |all| !all.iter().any(&wanted));
        waited.unwrap().0.iter().find(|request| wanted(request)).expect("no such request came").clone()
    }

    fn serve(&self, mut connection: TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(&connection);
        let mut head = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let line = head.next().ok_or(io::ErrorKind::UnexpectedEof)?;
        let pair = |line: String| line.split_once(": ").map(|(name, value)| (name.into(), value.into()));
        let headers: HashMap<String, String> = head.filter_map(pair).collect();
        if line.starts_with("GET /moved") {
            return write!(connection, "HTTP/1.1 200 \r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
        }
        let has_moved = line.contains("/moved");
        let mut body = vec![0; headers["content-length"].parse().unwrap()];
        reader.read_exact(&mut body)?;
        if headers.contains_key("content-encoding") {
            flate2::read::GzDecoder::new(&*std::mem::take(&mut body)).read_to_end(&mut body)?;
        }
        let metrics = ExportMetricsServiceRequest::decode(&*body)?.resource_metrics.remove(0);

        let mood = *self.mood.lock().unwrap();
        self.requests.0.lock().unwrap().push(Request { mood, line, headers, metrics });
        self.requests.1.notify_all();
        let status = match mood {
            Mood::Well => 200,
            Mood::Redirecting(_) if has_moved => 200,
            Mood::Redirecting(_) | Mood::Looping => {
                let status = if let Mood::Redirecting(status) = mood { status } else { 307 };
                let head = "location: /moved?token=hunter2\r\ncontent-length: 0\r\nconnection: close";
                return write!(connection, "HTTP/1.1 {status} \r\n{head}\r\n\r\n");
            }
            Mood::Answering(kind, body) => {
                let head =
                    format!("content-type: {kind}\r\ncontent-length: {}\r\nconnection: close", body.len());
                return write!(connection, "HTTP/1.1 200 \r\n{head}\r\n\r\n{body}");
            }
            Mood::Refusing(status) => status,
            Mood::Rejecting => {
                let partial =
                    ExportMetricsPartialSuccess { rejected_data_points: 3, error_message: "too old".into() };
                let body = ExportMetricsServiceResponse { partial_success: Some(partial) }.encode_to_vec();
                write!(
                    connection,
                    "HTTP/1.1 200 \r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
                    body.len()
                )?;
                return connection.write_all(&body);
            }
            Mood::Trickling => {
                write!(connection, "HTTP/1.1 200 \r\ncontent-length: 1000000\r\n\r\n")?;
                loop {
                    connection.write_all(b"a")?;
                    std::thread::sleep(10 * crate::MS);
                }
            }
            Mood::Down => return Ok(()),
            Mood::Slow => return connection.read(&mut [0]).map(|_| ()),
        };
        write!(connection, "HTTP/1.1 {status} \r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
    }
}

impl Request {
    fn points(&self, counter: &str) -> &[NumberDataPoint] {
        let mut metrics = self.metrics.scope_metrics.iter().flat_map(|scope| &scope.metrics);
        match metrics.find(|it| it.name == counter).and_then(|it| it.data.as_ref()) {
            Some(metric::Data::Sum(sum)) => &sum.data_points,
            _ => &[],
        }
    }

    /// A counter, summed over its series.
    pub fn total(&self, name: &str) -> f64 {
        let values = self.points(name).iter().map(|point| match point.value.unwrap() {
            number_data_point::Value::AsDouble(value) => value,
            number_data_point::Value::AsInt(value) => value as f64,
        });
        values.sum()
    }

    /// How many series a counter has.
    pub fn series(&self, name: &str) -> usize {
        self.points(name).len()
    }

    pub fn resource(&self, key: &str) -> &str {
        let found = self.metrics.resource.as_ref().unwrap().attributes.iter().find(|it| it.key == key);
        match found.and_then(|it| it.value.as_ref()?.value.as_ref()) {
            Some(any_value::Value::StringValue(text)) => text,
            other => panic!("{key} is {other:?}"),
        }
    }
}
