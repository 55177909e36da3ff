//! `build_with_otlp`, against a backend of the test's own.

use std::sync::mpsc;

use sim::{Sim, Subprocess};
use tracing_cuda::{Budget, Builder, ErrorKind, builder};
use tracing_subscriber::prelude::*;

use crate::backend::{Backend, Mood};
use crate::status::{assert_exported, assert_not_exported, metrics_line};
use crate::{MS, PATIENCE, decode, eventually, under};

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const OFTEN: (&str, &str) = ("OTEL_METRIC_EXPORT_INTERVAL", "50");

/// Runs `test` in a process of its own, with a backend there.
fn alone(test: impl FnOnce(&Sim, &Backend)) {
    Subprocess::new().run(|| test(&Sim::start(), &Backend::start(Mood::Well)));
}

/// A builder, in an environment that has `variables`, the backend's endpoint and no other OTLP setting.
fn aimed_at(backend: &Backend, variables: &[(&str, &str)]) -> Builder {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    // SAFETY: the process runs this test alone, and its other threads read the environment only through `std`.
    unsafe {
        for name in names.filter(|name| name.to_uppercase().starts_with("OTEL_")) {
            std::env::remove_var(name);
        }
        let own = [(ENDPOINT, &*backend.url), ("NO_PROXY", "127.0.0.1")];
        for (name, value) in own.iter().chain(variables) {
            std::env::set_var(name, value);
        }
    }
    builder().budget(Budget::UNLIMITED).work_field("tokens")
}

#[test]
fn dropping_the_guard_exports_the_last_sample() {
    alone(|sim, backend| {
        let (layer, guard) = aimed_at(backend, &[]).build_with_otlp().unwrap();
        under(layer, || decode(sim, 5));
        drop(guard);
        let request = &backend.requests()[0];
        assert_eq!(request.line, "POST /v1/metrics HTTP/1.1");
        assert_eq!((request.total("gpu.span.calls"), request.total("gpu.span.work")), (5.0, 50.0));
        assert!((request.total("gpu.span.time") - 0.010).abs() < 1e-5, "{request:?}");
    });
}

#[test]
fn counters_keep_more_series_than_the_sdk_does_by_default() {
    alone(|sim, backend| {
        let (layer, guard) = aimed_at(backend, &[]).attributes(["tenant"]).build_with_otlp().unwrap();
        let stream = sim.gpu(0).stream();
        let _bound = tracing_cuda::Stream::from(&stream).bind();
        under(layer, || {
            for tenant in 0..700 {
                let _step = tracing::info_span!("step", tenant).entered();
                tracing::info_span!("attn").in_scope(|| ());
                tracing::info_span!("mlp").in_scope(|| ());
            }
            assert!(guard.flush(PATIENCE));
        });
        drop(guard);
        assert_eq!(backend.requests().last().unwrap().series("gpu.span.calls"), 2100);
    });
}

#[test]
fn exports_go_on_without_the_guard() {
    alone(|sim, backend| {
        let (layer, _) = aimed_at(backend, &[OFTEN]).build_with_otlp().unwrap();
        tracing_subscriber::registry().with(layer).init();
        decode(sim, 3);
        backend.wait_for(|request| request.total("gpu.span.work") == 30.0);
    });
}

#[test]
fn it_starts_and_finishes_inside_an_async_runtime() {
    alone(|_, backend| {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            aimed_at(backend, &[]).build_with_otlp().unwrap().1.finish(PATIENCE).unwrap();
        });
        assert_eq!(backend.requests()[0].line, "POST /v1/metrics HTTP/1.1");
    });
}

#[test]
fn the_standard_variables_are_honoured() {
    alone(|_, backend| {
        let endpoint = format!(" {}/own/path ", backend.url);
        let variables = [
            ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", &*endpoint),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
            ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "HTTP/protobuf"),
            ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic%20YQ==, tenant = 7"),
            ("OTEL_EXPORTER_OTLP_COMPRESSION", " GZIP "),
            ("OTEL_SERVICE_NAME", "embed"),
            ("OTEL_RESOURCE_ATTRIBUTES", "service.instance.id=pod-3,zone=b%2C%20c,service.name=loses"),
        ];
        aimed_at(backend, &variables).build_with_otlp().unwrap().1.finish(PATIENCE).unwrap();
        let request = &backend.requests()[0];
        assert_eq!(request.line, "POST /own/path HTTP/1.1");
        let headers = ["authorization", "tenant", "content-encoding"].map(|name| &request.headers[name]);
        assert_eq!(headers, ["Basic YQ==", "7", "gzip"]);
        let resource = ["service.name", "service.instance.id", "zone"].map(|key| request.resource(key));
        assert_eq!(resource, ["embed", "pod-3", "b, c"]);
    });
}

#[test]
fn no_two_exporters_share_an_identity() {
    alone(|_, backend| {
        let base = format!("{}/otlp/", backend.url);
        let build = || aimed_at(backend, &[("RANK", "2"), (ENDPOINT, &base)]).build_with_otlp().unwrap();
        let (first, second) = (build(), build());
        for guard in [first.1, second.1] {
            guard.finish(PATIENCE).unwrap();
        }
        let requests = backend.requests();
        let ids = [0, 1].map(|at| requests[at].resource("service.instance.id"));
        assert!(ids[0] != ids[1] && ids[0].starts_with("rank2-"), "{ids:?}");
        assert_eq!(requests[0].line, "POST /otlp/v1/metrics HTTP/1.1");
    });
}

#[test]
fn exporting_can_be_turned_off() {
    alone(|sim, backend| {
        for off in [("OTEL_SDK_DISABLED", "True"), ("OTEL_METRICS_EXPORTER", "none")] {
            let (layer, guard) = aimed_at(backend, &[off]).build_with_otlp().unwrap();
            under(layer, || decode(sim, 1));
            assert!(guard.flush(PATIENCE) && guard.status().timed() == 1);
            guard.finish(PATIENCE).unwrap();
        }
        assert!(backend.requests().is_empty());
    });
}

#[test]
fn what_is_not_supported_is_refused_without_showing_secrets() {
    alone(|_, backend| {
        let [https, bare] = ["https://user:hunter2@", ""].map(|start| backend.url.replace("http://", start));
        let cases = [
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "\"grpc\" is not allowed: use http/protobuf"),
            ("OTEL_METRICS_EXPORTER", "prometheus", "otlp or none"),
            ("OTEL_METRIC_EXPORT_INTERVAL", "15s", "milliseconds"),
            ("OTEL_EXPORTER_OTLP_METRICS_TIMEOUT", "0", "milliseconds"),
            ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd", "gzip or none"),
            ("OTEL_EXPORTER_OTLP_CLIENT_KEY", "key.pem", "exporter of your own"),
            ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: hunter2", "name=value"),
            (ENDPOINT, &bare, "a URL such as http://"),
            (ENDPOINT, &https, "build with TLS"),
        ];
        for (name, value, advice) in cases {
            let error = aimed_at(backend, &[(name, value)]).build_with_otlp().unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(advice) && !error.contains("hunter2"), "{error}");
        }
        assert!(backend.requests().is_empty());
    });
}

#[test]
fn totals_are_right_once_the_backend_is_back() {
    alone(|sim, backend| {
        let variables = [OFTEN, ("OTEL_EXPORTER_OTLP_TIMEOUT", "500")];
        let (layer, guard) = aimed_at(backend, &variables).build_with_otlp().unwrap();
        tracing_subscriber::registry().with(layer).init();
        let moods = [Mood::Down, Mood::Slow, Mood::Refusing(503), Mood::Refusing(400), Mood::Well];
        for (round, mood) in (1..).zip(moods) {
            backend.set(mood);
            decode(sim, 4);
            backend.wait_for(|request| request.total("gpu.span.work") == f64::from(round * 40));
        }
        let request = backend.wait_for(|it| it.mood == Mood::Well && it.total("gpu.span.time") > 0.0399);
        assert_eq!((request.total("gpu.span.calls"), request.total("gpu.span.work")), (20.0, 200.0));
        assert!((request.total("gpu.span.time") - 0.040).abs() < 1e-5, "{request:?}");
        assert_eq!(guard.status().untimed().count(), 0);
    });
}

#[test]
fn a_backend_that_never_answers_holds_up_neither_spans_nor_the_exit() {
    alone(|sim, backend| {
        backend.set(Mood::Slow);
        let for_ever = [OFTEN, ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")];
        let (layer, guard) = aimed_at(backend, &for_ever).build_with_otlp().unwrap();
        tracing_subscriber::registry().with(layer).init();
        backend.wait_for(|_| true);
        decode(sim, 100);
        assert!(guard.flush(PATIENCE) && guard.status().timed() == 100);
        let error = guard.finish(200 * MS).unwrap_err();
        assert!(error.kind() == ErrorKind::TimedOut && error.to_string().contains(&backend.url), "{error}");
    });
}

#[test]
fn a_user_and_password_in_the_url_are_sent_and_never_shown() {
    alone(|_, backend| {
        let url = backend.url.replace("http://", "http://me:p%40ss@");
        let (_layer, guard) = aimed_at(backend, &[(ENDPOINT, &url)]).build_with_otlp().unwrap();
        assert_not_exported(&guard, &format!("{}/v1/metrics yet", backend.url));
        guard.finish(PATIENCE).unwrap();
        assert_eq!(backend.requests()[0].headers["authorization"], "Basic bWU6cEBzcw==");
    });
}

#[test]
fn the_status_names_the_cause_of_each_failure_and_exports_go_on() {
    alone(|_, backend| {
        let variables = [OFTEN, ("OTEL_EXPORTER_OTLP_TIMEOUT", "300")];
        let (_layer, guard) = aimed_at(backend, &variables).build_with_otlp().unwrap();
        let cases = [
            (Mood::Rejecting, "rejected 3 points: \"too old\""),
            (Mood::Trickling, "timed out"),
            (Mood::Down, "connection closed"),
            (Mood::Slow, "timed out"),
            (Mood::Refusing(401), "401"),
        ];
        for (mood, cause) in cases {
            backend.set(mood);
            backend.wait_for(|request| request.mood == mood);
            eventually(|| metrics_line(&guard).contains(cause));
            assert_not_exported(&guard, &backend.url);
        }
        backend.set(Mood::Well);
        eventually(|| !metrics_line(&guard).contains("not reaching"));
        assert_exported(&guard);
    });
}

#[test]
fn only_a_redirect_that_keeps_the_body_is_followed() {
    alone(|_, backend| {
        let export = |mood| {
            backend.set(mood);
            aimed_at(backend, &[]).build_with_otlp().unwrap().1.finish(PATIENCE)
        };
        for status in [307, 308] {
            export(Mood::Redirecting(status)).unwrap();
            backend.wait_for(|it| it.mood == Mood::Redirecting(status) && it.line.starts_with("POST /moved"));
        }
        for mood in [301, 302, 303].map(Mood::Redirecting).into_iter().chain([Mood::Looping]) {
            let error = export(mood).unwrap_err().to_string();
            assert!(error.contains("the redirect to \"/moved\" was not followed"), "{mood:?}: {error}");
        }
    });
}

#[test]
fn an_answer_that_is_not_otlps_is_no_export() {
    alone(|_, backend| {
        let answers = [
            ("text/html", "<!DOCTYPE html><title>Sign in</title>"),
            ("text/html; charset=utf-8", ""),
            ("text/plain", "OK"),
            ("application/json", r#"{"error":"no such tenant"}"#),
        ];
        for (kind, body) in answers {
            backend.set(Mood::Answering(kind, body));
            let (_layer, guard) = aimed_at(backend, &[]).build_with_otlp().unwrap();
            let handle = guard.clone();
            let error = guard.finish(PATIENCE).unwrap_err().to_string();
            assert!(error.contains(&format!("of type {kind:?}, is not OTLP's")), "{error}");
            assert_not_exported(&handle, &backend.url);
        }
    });
}

#[test]
fn a_refused_connection_is_named() {
    alone(|_, backend| {
        // A connected socket keeps its port to itself, and accepts nothing on it.
        let held = std::net::TcpStream::connect(backend.url.strip_prefix("http://").unwrap()).unwrap();
        let url = format!("http://{}", held.local_addr().unwrap());
        let variables = [(ENDPOINT, &*url), ("OTEL_EXPORTER_OTLP_TIMEOUT", "300")];
        let error = aimed_at(backend, &variables).build_with_otlp().unwrap().1.finish(PATIENCE).unwrap_err();
        assert!(error.to_string().contains("Connection refused"), "{error}");
    });
}

/// Passes on the levels of the crate's own log events.
struct Levels(mpsc::Sender<tracing::Level>);

impl<S: tracing::Subscriber> tracing_subscriber::Layer<S> for Levels {
    fn on_event(&self, event: &tracing::Event<'_>, _: tracing_subscriber::layer::Context<'_, S>) {
        if event.metadata().target().starts_with("tracing_cuda") {
            _ = self.0.send(*event.metadata().level());
        }
    }
}

#[test]
fn an_outage_is_logged_once_and_so_is_its_end() {
    alone(|sim, backend| {
        let (sender, levels) = mpsc::channel();
        tracing_subscriber::registry().with(Levels(sender)).init();
        backend.set(Mood::Refusing(401));
        let (layer, guard) = aimed_at(backend, &[OFTEN]).build_with_otlp().unwrap();
        under(layer, || {
            backend.wait_for(|_| true);
            decode(sim, 1);
            backend.wait_for(|request| request.total("gpu.span.calls") == 1.0);
            let error = guard.finish(PATIENCE).unwrap_err();
            assert!(error.to_string().contains("401"), "{error}");
            backend.set(Mood::Well);
            let logged = [(); 2].map(|()| levels.recv_timeout(PATIENCE).unwrap());
            assert_eq!(logged, [tracing::Level::WARN, tracing::Level::INFO]);
        });
    });
}
