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
use reqwest::header::{CONTENT_TYPE, LOCATION};
use reqwest::{StatusCode, redirect};

use super::config::{OtlpConfig, without_secrets};
use crate::setup::variables::refuse;
use crate::shared::lock;
use crate::{Error, ErrorKind, Result, text};

const MAX_REPLY_BYTES: u64 = 1 << 20;
const MAX_REDIRECTS: usize = 10;

#[derive(Debug)]
pub(super) struct OtlpClient {
    /// Always the blocking client: another crate's features could make the exporter's default an async one, which
    /// panics on the reader's thread.
    client: Client,
    timeout: Duration,
    /// What went wrong with the last request. The exporter would report only `network error`, and nothing at all
    /// for points that the backend rejects.
    pub(super) problem: Mutex<Option<String>>,
}

impl OtlpClient {
    pub(super) fn new(config: &OtlpConfig) -> Result<Self> {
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
impl HttpClient for OtlpClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let result = self.send(request);
        *lock(&self.problem) = match &result {
            Ok(response) => problem_in(response),
            Err(error) => {
                let causes = std::iter::successors(error.source(), |&cause| cause.source());
                Some(causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}")))
            }
        };
        result
    }
}

/// What a reply shows to have gone wrong, beyond an error status. A proxy's login page has the status 200, and so does
/// the reply in which OTLP reports rejected points.
fn problem_in(response: &Response<Bytes>) -> Option<String> {
    let status = response.status();
    let header =
        |name| response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if status.is_redirection() {
        let target = text::bounded(without_secrets(header(LOCATION)));
        return Some(format!(
            "the backend answered {status}, and the redirect to {target:?} was not followed"
        ));
    }
    if !status.is_success() {
        return None;
    }
    let content_type = header(CONTENT_TYPE);
    match ExportMetricsServiceResponse::decode(&response.body()[..]) {
        Ok(reply) if !content_type.starts_with("text/html") => {
            let partial = reply.partial_success.filter(|partial| partial.rejected_data_points > 0)?;
            let (count, reason) = (partial.rejected_data_points, text::bounded(partial.error_message));
            Some(format!("the backend rejected {count} points: {reason:?}"))
        }
        _ => Some(format!(
            "the answer, of type {:?}, is not OTLP's: check the endpoint and its credentials",
            text::bounded(content_type)
        )),
    }
}

/// Only 307 and 308 send the metrics on. After any other redirect the request would be a `GET` with no body.
fn follow_if_sent_on(attempt: redirect::Attempt<'_>) -> redirect::Action {
    let keeps_body =
        matches!(attempt.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    if keeps_body && attempt.previous().len() <= MAX_REDIRECTS { attempt.follow() } else { attempt.stop() }
}

fn build(config: &OtlpConfig) -> Result<Client> {
    let endpoint = &config.endpoint;
    let build = || {
        if endpoint.url.scheme() == "https" && !has_tls() {
            let allowed = "an http endpoint, such as a local collector, or build with TLS: \
                           `cargo add reqwest@0.13 --no-default-features --features rustls`";
            return Err(refuse(&endpoint.variable, endpoint, allowed));
        }
        let client = Client::builder().redirect(redirect::Policy::custom(follow_if_sent_on)).build();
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
