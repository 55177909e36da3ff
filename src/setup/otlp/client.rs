//! The HTTP client. Each request has one deadline, and a failure keeps its cause.

use std::io::Read;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;
use prost::Message;
use reqwest::blocking::Client;
use reqwest::dns::{Name, Resolve, Resolving};

use super::config::Config;
use crate::setup::variables::refuse;
use crate::shared::lock;
use crate::{Error, ErrorKind, Result, text};

const MAX_REPLY_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Sender {
    /// Always the blocking client: another crate's features could make the exporter's default an async one, which
    /// panics on the reader's thread.
    client: Client,
    timeout: Duration,
    /// What went wrong with the last request. The exporter would report only `network error`, and nothing at all
    /// for points that the backend rejects.
    pub(super) problem: Mutex<Option<String>>,
}

impl Sender {
    pub(super) fn new(config: &Config) -> Result<Self> {
        Ok(Self { client: build(config)?, timeout: config.timeout, problem: Mutex::default() })
    }

    fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (head, body) = request.into_parts();
        // `post` turns the URL's user and password into a header. A request's timeout covers all of the reply,
        // while the client's starts again at each read.
        let request = self.client.post(head.uri.to_string()).headers(head.headers).timeout(self.timeout);
        let mut reply = request.body(body).send().map_err(reqwest::Error::without_url)?;
        let mut body = Vec::new();
        reply.by_ref().take(MAX_REPLY_BYTES).read_to_end(&mut body)?;
        let mut response = Response::builder().status(reply.status()).body(body.into())?;
        *response.headers_mut() = std::mem::take(reply.headers_mut());
        Ok(response)
    }
}

#[async_trait::async_trait]
impl HttpClient for Sender {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let result = self.send(request);
        *lock(&self.problem) = match &result {
            Ok(response) => rejection(response),
            Err(error) => {
                let causes = std::iter::successors(error.source(), |&cause| cause.source());
                Some(causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}")))
            }
        };
        result
    }
}

/// OTLP reports rejected points in a reply whose status is 200.
fn rejection(response: &Response<Bytes>) -> Option<String> {
    let body = response.status().is_success().then(|| &response.body()[..])?;
    let partial = ExportMetricsServiceResponse::decode(body).ok()?.partial_success?;
    let (count, reason) = (partial.rejected_data_points, text::bounded(partial.error_message));
    (count > 0).then(|| format!("the backend rejected {count} points: {reason:?}"))
}

fn build(config: &Config) -> Result<Client> {
    let endpoint = &config.endpoint;
    let build = || {
        if endpoint.url.scheme() == "https" && !has_tls() {
            let allowed = "an http endpoint, such as a local collector, or build with TLS: \
                           `cargo add reqwest@0.13 --no-default-features --features rustls`";
            return Err(refuse(&endpoint.variable, endpoint, allowed));
        }
        let client = Client::builder().build();
        client.map_err(|error| Error::io("cannot make an HTTP client", std::io::Error::other(error)))
    };
    // A blocking client may not be built on a thread of an async runtime.
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, build);
        let built = thread.map_err(|error| Error::io("cannot start a thread", error))?.join();
        built.unwrap_or_else(|_| Err(Error::new(ErrorKind::Io, "making an HTTP client panicked")))
    })
}

/// The program chooses the TLS library, through reqwest's features, and reqwest cannot be asked whether it has one.
/// But without one it refuses an https URL before it looks the host up. Nothing reaches the network either way.
fn has_tls() -> bool {
    let resolver = Arc::new(NoHosts::default());
    let client = Client::builder().no_proxy().dns_resolver(Arc::clone(&resolver)).build();
    let _refused = client.and_then(|client| client.head("https://tls.invalid").send());
    resolver.was_asked.load(SeqCst)
}

#[derive(Default)]
struct NoHosts {
    was_asked: AtomicBool,
}

impl Resolve for NoHosts {
    fn resolve(&self, _: Name) -> Resolving {
        self.was_asked.store(true, SeqCst);
        Box::pin(async { Err("no hosts".into()) })
    }
}
