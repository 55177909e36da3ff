//! Talks to a running process. A request has a deadline, goes through no proxy and follows no redirect.

use std::io::Read;
use std::time::Duration;

use ureq::Agent;
use ureq::http::{Request, Response, Uri};

use super::console::CliResult;
use crate::profile::summed::SummedTree;
use crate::profile::text::escape::printable;

const TIME_TO_CONNECT: Duration = Duration::from_secs(3);
const TIME_FOR_TEXT: Duration = Duration::from_secs(5);
/// The longest recording, and the time that the process allows for sending it.
const TIME_FOR_PROFILE: Duration = Duration::from_secs(370);
const MAX_TEXT_BYTES: u64 = 256 << 20;
const MAX_REASON_BYTES: u64 = 500;

/// Reads `PORT`, `HOST:PORT` or a URL. One with no path gets `default_path`.
pub(super) fn url(address: &str, default_path: &str) -> CliResult<Uri> {
    let rest = address.trim().strip_prefix("http://").unwrap_or(address.trim());
    if rest.contains("://") {
        return Err(format!("cannot read {address:?}: only http:// is supported").into());
    }
    let (place, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (path, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
    let path = if path.len() > 1 { path } else { default_path };
    let url = match place.strip_prefix(':').unwrap_or(place).parse::<u16>() {
        Ok(port) => format!("http://127.0.0.1:{port}{path}{query}"),
        Err(_) => format!("http://{place}{path}{query}"),
    };
    url.parse().map_err(|_| format!("{address:?} is no address: use PORT, HOST:PORT or a URL").into())
}

/// Whether `text` has the form `PORT` or `HOST:PORT`.
pub(super) fn is_address(text: &str) -> bool {
    !text.contains(['/', '\\']) && text.rsplit(':').next().is_some_and(|port| port.parse::<u16>().is_ok())
}

pub(super) fn text(url: &Uri) -> CliResult<String> {
    read_text(open("GET", url, TIME_FOR_TEXT)?, url)
}

/// A Prometheus page, and whether the layer's own server sent it.
pub(super) fn page(url: &Uri) -> CliResult<(String, bool)> {
    let response = open("GET", url, TIME_FOR_TEXT)?;
    let is_from_layer = response.headers().get("server").is_some_and(|name| name == "tracing-cuda");
    Ok((read_text(response, url)?, is_from_layer))
}

/// The call tree's growth over the next `seconds`, or its sums so far.
pub(super) fn tree(address: &str, seconds: Option<u64>) -> CliResult<SummedTree> {
    let query = seconds.map(|seconds| format!("?seconds={seconds}")).unwrap_or_default();
    let url = url(&format!("{address}{query}"), "/tree")?;
    let time = TIME_FOR_TEXT + Duration::from_secs(seconds.unwrap_or(0));
    let json = read_text(open("GET", &url, time)?, &url)?;
    Ok(SummedTree::parse(&json).map_err(|error| format!("{url} gave no call tree: {}", printable(&error)))?)
}

fn read_text(mut response: Response<ureq::Body>, url: &Uri) -> CliResult<String> {
    let text = response.body_mut().with_config().limit(MAX_TEXT_BYTES).read_to_string();
    Ok(text.map_err(|error| format!("cannot read {url}: {error}"))?)
}

/// A new recording if the URL's path is `/profile` or missing, and otherwise what is there, such as `/flight`.
pub(super) fn profile(address: &str) -> CliResult<impl Read + use<>> {
    let url = url(address, "/profile")?;
    let method = if url.path().ends_with("/profile") { "POST" } else { "GET" };
    Ok(open(method, &url, TIME_FOR_PROFILE)?.into_body().into_reader())
}

fn open(method: &str, url: &Uri, time: Duration) -> CliResult<Response<ureq::Body>> {
    let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
    let agent = config.timeout_connect(Some(TIME_TO_CONNECT)).timeout_global(Some(time)).build().new_agent();
    let request = Request::builder().method(method).uri(url);
    let sent = if method == "POST" { agent.run(request.body("")?) } else { agent.run(request.body(())?) };
    let response = sent.map_err(|error| {
        let advice = "Is the program running, with the feature `serve` and TRACING_CUDA_LISTEN?";
        format!("cannot reach {url}: {error}. {advice}")
    })?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let mut reason = Vec::new();
    response.into_body().into_reader().take(MAX_REASON_BYTES).read_to_end(&mut reason)?;
    Err(format!("{url} answered {status}: {}", printable(String::from_utf8_lossy(&reason).trim())).into())
}
