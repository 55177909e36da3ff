//! What each path answers, and to whom. Only `/metrics` is open to all: the rest can hold the values of span fields.

use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use super::http::{HttpRequest, Response, TEXT};
use super::query::{ProfileFormat, ProfileQuery};
use super::tree::TreeRoutes;
use crate::export::NodeSums;
use crate::handle::WeakHandle;
use crate::profile::Process;
use crate::{Handle, Profile};

const INDEX: &str = "\
tracing-cuda
GET  /metrics  a Prometheus page, which `tracing-cuda top` reads too
GET  /status   what is timed and, if nothing is, why
GET  /slow     the slow steps of the last day, and what made each slow. Add ?format=json for JSON
GET  /tree     calls and GPU time by call path and labels, as JSON: so far, or over ?seconds=10
GET  /debug/pprof/gpu  the same as a pprof profile
GET  /memory   what holds the GPU's memory, and what is growing. Add ?format=json for every span
GET  /flight   the last and the slowest steps, as a profile
POST /profile  records a profile: ?seconds=2 or ?steps=20. Add &format=summary to read it here, and
               &kernels=true for kernels, after which CUDA graphs replay 7 to 10% more slowly for good";

/// How often a recording is asked whether its steps are over.
const POLL: Duration = Duration::from_millis(10);

type RouteAnswer<'a> = Result<Response<'a>, Response<'static>>;

pub(super) struct Routes {
    /// The server ends with the layer, so it must not keep that alive.
    handle: WeakHandle,
    serves_profiles: bool,
    host_name: Option<String>,
    tree: TreeRoutes,
    /// A profile can take as much memory as a recording may, so each route makes one at a time.
    is_recording: AtomicBool,
    is_sending_flight: AtomicBool,
}

impl Routes {
    pub(super) fn new(handle: &Handle, serves_profiles: bool) -> Self {
        let sums = NodeSums::default();
        if serves_profiles {
            handle.worker().add_sink(Box::new(sums.clone()));
        }
        Self {
            tree: TreeRoutes::new(sums),
            handle: WeakHandle::new(handle),
            serves_profiles,
            host_name: Process::current().host().map(str::to_owned),
            is_recording: false.into(),
            is_sending_flight: false.into(),
        }
    }

    pub(super) fn answer(&self, request: &HttpRequest<'_>) -> Response<'_> {
        self.try_answer(request).unwrap_or_else(|refusal| refusal)
    }

    fn try_answer(&self, request: &HttpRequest<'_>) -> RouteAnswer<'_> {
        request.check()?;
        let gone = || Response::refusal("503 Service Unavailable", "the layer has been dropped");
        let handle = self.handle.upgrade().ok_or_else(gone)?;
        match request.path.as_str() {
            "/" => {
                require(request, "GET, HEAD")?;
                Ok(Response::ok(TEXT, |out| writeln!(out, "{INDEX}")))
            }
            "/metrics" => {
                require(request, "GET, HEAD")?;
                let page = handle.exports().read_page().ok_or_else(gone)?;
                Ok(Response::ok("text/plain; version=0.0.4; charset=utf-8", move |out| write!(out, "{page}")))
            }
            "/status" => {
                self.check_access(request)?;
                require(request, "GET, HEAD")?;
                let status = handle.status();
                Ok(Response::ok(TEXT, move |out| writeln!(out, "{status}")))
            }
            "/slow" => {
                self.check_access(request)?;
                require(request, "GET, HEAD")?;
                super::slow::answer(&handle, &request.query)
            }
            path @ ("/tree" | "/debug/pprof/gpu") => {
                self.check_access(request)?;
                require(request, "GET, HEAD")?;
                if path == "/tree" { self.tree.json(request) } else { self.tree.pprof(request) }
            }
            "/memory" => {
                self.check_access(request)?;
                require(request, "GET, HEAD")?;
                let wants_json = super::query::wants_json(&request.query).map_err(Response::bad_request)?;
                let report = handle.memory();
                Ok(match wants_json {
                    true => {
                        Response::ok("application/json", move |out| writeln!(out, "{}", report.to_json()))
                    }
                    false => Response::ok(TEXT, move |out| writeln!(out, "{report}")),
                })
            }
            "/flight" => {
                self.check_access(request)?;
                require(request, "GET, HEAD")?;
                let query =
                    ProfileQuery::parse(&request.query, &["format"]).map_err(Response::bad_request)?;
                let turn = RouteTurn::take(&self.is_sending_flight)?;
                Ok(send_profile(handle.flight_record(), query.format, turn))
            }
            "/profile" => {
                self.check_access(request)?;
                require(request, "POST")?;
                let names = ["seconds", "steps", "kernels", "format", "memory"];
                let query = ProfileQuery::parse(&request.query, &names).map_err(Response::bad_request)?;
                let turn = RouteTurn::take(&self.is_recording)?;
                Ok(send_profile(record(&handle, &query, request)?, query.format, turn))
            }
            _ => Err(Response::refusal("404 Not Found", INDEX)),
        }
    }

    fn check_access(&self, request: &HttpRequest<'_>) -> Result<(), Response<'static>> {
        // Browsers add these headers to what a page asks for, and a page cannot remove them.
        let is_from_a_page = request.headers("origin").next().is_some()
            || request.headers("sec-fetch-site").any(|site| site != "none");
        let reason = if !self.serves_profiles {
            "only /metrics is served on this address, since profiles hold the values of span fields: listen on \
             loopback, or set TRACING_CUDA_EXPOSE_PROFILES=true"
        } else if is_from_a_page {
            "this is not served to web pages: use curl or the tracing-cuda command"
        } else if !request.host().is_none_or(|host| self.is_own(host)) {
            "ask for this by IP address, as localhost, or by the machine's own name"
        } else {
            return Ok(());
        };
        Err(Response::refusal("403 Forbidden", reason))
    }

    /// A page can point a name of its own at this address (DNS rebinding), and its requests then have no `Origin`.
    fn is_own(&self, host: &str) -> bool {
        let name = match host.strip_prefix('[') {
            Some(rest) => rest.split(']').next(),
            None => host.split(':').next(),
        };
        name.is_some_and(|name| {
            let mut own = self.host_name.as_deref().into_iter().chain(["localhost"]);
            name.parse::<IpAddr>().is_ok() || own.any(|own| own.eq_ignore_ascii_case(name))
        })
    }
}

/// Checks that the request has one of `methods`.
fn require(request: &HttpRequest<'_>, methods: &'static str) -> Result<(), Response<'static>> {
    if !methods.split(", ").any(|method| method == request.method) {
        return Err(Response::wrong_method(methods));
    }
    Ok(())
}

/// Records until the time is up or the steps are over. It stops early if the client hangs up.
fn record(
    handle: &Handle,
    query: &ProfileQuery,
    request: &HttpRequest<'_>,
) -> Result<Profile, Response<'static>> {
    let recording =
        query.start(handle).map_err(|error| Response::refusal("409 Conflict", error.to_string()))?;
    let start = Instant::now();
    while let Some(left) = query.longest_time().checked_sub(start.elapsed()) {
        if recording.is_complete() {
            break;
        }
        if request.is_abandoned_within(left.min(POLL)) {
            return Err(Response::bad_request("the client closed its side before the recording ended"));
        }
    }
    Ok(recording.finish())
}

fn send_profile(profile: Profile, format: ProfileFormat, turn: RouteTurn<'_>) -> Response<'_> {
    let content_type = if format == ProfileFormat::Trace { "application/json" } else { TEXT };
    Response::ok(content_type, move |out| {
        let _turn = turn;
        match format {
            ProfileFormat::Trace => profile.write_chrome_trace(out),
            ProfileFormat::Summary => writeln!(out, "{}", profile.summary()),
            ProfileFormat::Table => writeln!(out, "{profile}"),
        }
    })
}

/// Holds a flag up until it is dropped.
struct RouteTurn<'a>(&'a AtomicBool);

impl<'a> RouteTurn<'a> {
    fn take(flag: &'a AtomicBool) -> Result<Self, Response<'static>> {
        if flag.swap(true, Acquire) {
            return Err(Response::refusal(
                "409 Conflict",
                "another client is taking this profile: try again",
            ));
        }
        Ok(Self(flag))
    }
}

impl Drop for RouteTurn<'_> {
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}
