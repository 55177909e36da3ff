//! `Builder::prometheus` and `Handle::prometheus_text`.

use std::collections::HashSet;
use std::io::Write;
use std::process::{Command, Stdio};

use proptest::prelude::*;
use sim::Sim;
use tracing::info_span;
use tracing_cuda::{Builder, Stream, builder};

use crate::{PATIENCE, decode, under, value};

pub fn page_after(builder: Builder, sim: &Sim, work: impl FnOnce()) -> String {
    let stream = sim.gpu(0).stream();
    let (layer, gpu) = builder.prometheus().build();
    let _bound = Stream::from(&stream).bind();
    under(layer, work);
    assert!(gpu.flush(PATIENCE));
    gpu.prometheus_text()
}

#[test]
fn the_page_has_the_names_that_the_dashboard_uses() {
    let sim = Sim::start();
    let page = page_after(builder().work_field("tokens").attributes(["model"]), &sim, || decode(&sim, 5));
    assert_eq!(value(&page, "gpu_span_calls_total", r#"span_name="decode",hw_id="GPU-"#), 5.0);
    assert_eq!(value(&page, "gpu_span_work_total", r#"model="a \"b\"\n""#), 50.0);
    assert!((value(&page, "gpu_span_time_seconds_total", "") - 0.010).abs() < 1e-4, "{page}");
    for (bound, count) in [("0.0018", 0.0), ("0.00224", 5.0), ("+Inf", 5.0)] {
        assert_eq!(value(&page, "gpu_span_duration_seconds_bucket", &format!("le=\"{bound}\"")), count);
    }
    assert!((value(&page, "gpu_span_duration_seconds_sum", "") - 0.010).abs() < 1e-4, "{page}");
    assert_eq!(value(&page, "gpu_step_host_duration_seconds_count", ""), 5.0);
    assert_eq!(value(&page, "gpu_layer_incidents_total", "fault"), 0.0);
    assert_eq!(value(&page, "gpu_layer_untimed_total", "queue_full"), 0.0);
    for name in ["pending", "pending_age_seconds", "unsampled_time_seconds_total"] {
        assert_eq!(value(&page, &format!("gpu_layer_{name}"), ""), 0.0, "{name}");
    }
    assert!((0.0..=1.0).contains(&value(&page, "gpu_layer_split_error", "")));
    assert!(page.contains("# TYPE gpu_span_time_seconds_total counter\n") && page.ends_with('\n'), "{page}");
}

#[test]
fn without_the_setting_the_page_is_a_comment_that_names_it() {
    let page = builder().build().1.prometheus_text();
    assert!(page.starts_with("# ") && page.contains("Builder::prometheus") && page.lines().count() == 1);
}

#[test]
fn values_that_read_the_same_are_one_series() {
    let page = page_after(builder().attributes(["size"]), &Sim::start(), || {
        info_span!("step", size = 1).in_scope(|| ());
        info_span!("step", size = 1.0).in_scope(|| ());
        info_span!("step", size = "1").in_scope(|| ());
        info_span!("other", size = "").in_scope(|| ());
        info_span!("other").in_scope(|| ());
    });
    assert_eq!(value(&page, "gpu_span_calls_total", r#"size="1""#), 3.0);
    assert_eq!(value(&page, "gpu_span_calls_total", "other"), 2.0);
}

#[test]
fn fields_cannot_replace_the_identity_of_a_process() {
    let fields = ["job", "instance", "service.name", "exported_job"];
    let page = page_after(builder().attributes(fields), &Sim::start(), || {
        info_span!("step", job = 1, instance = 2, service.name = 3, exported_job = 4).in_scope(|| ());
    });
    let labels = r#"",exported_job="1",exported_instance="2",exported_service_name="3"}"#;
    assert_eq!(value(&page, "gpu_span_calls_total", labels), 1.0);
}

fn page_of_odd_names(sim: &Sim, text: &str) -> String {
    page_after(builder().attributes(["größe", "1st", "__name__", "a.b", "a-b"]), sim, || {
        info_span!("", "größe" = text, "1st" = f64::NAN, __name__ = "x", a.b = true).in_scope(|| ());
        info_span!("a\"} 1\n# b\\\0\r<script>🦀", "größe" = text.repeat(5000)).in_scope(|| ());
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: prop::test_runner::RngSeed::Fixed(3), ..Default::default() })]

    #[test]
    fn any_text_gives_one_line_for_each_series(text in r#"(?s)([\\"\n{},= ]|.){1,12}"#) {
        let page = page_of_odd_names(&Sim::start(), &text);
        let mut seen = HashSet::new();
        for line in page.split_terminator('\n').filter(|line| !line.starts_with("# ")) {
            let (series, value) = line.rsplit_once(' ').unwrap();
            prop_assert!(series.trim_start_matches("hw_").starts_with("gpu_") && value.parse::<f64>().is_ok(), "{line}");
            // Outside the quotes there are only names.
            let bare = series.replace(r"\\", "").replace("\\\"", "");
            let names: String = bare.split('"').step_by(2).collect();
            prop_assert!(names.chars().all(|c| c.is_ascii_alphanumeric() || "_{},=".contains(c)), "{line}");
            prop_assert!(seen.insert(series), "{line}");
        }
        prop_assert_eq!(seen.iter().filter(|series| series.starts_with("gpu_span_calls_total")).count(), 2);
    }
}

#[test]
#[ignore = "needs promtool, which .ci/servers installs"]
fn promtool_accepts_any_names() {
    let page = page_of_odd_names(&Sim::start(), "\\n\"\n\0\u{2028}} 1 #\\");
    let promtool = Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn();
    let mut promtool = promtool.expect("promtool is on the PATH");
    promtool.stdin.take().unwrap().write_all(page.as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success(), "{page}");
}

/// The exporters, compiled outside the crate, where they can reach only its public API.
#[allow(dead_code, unused_imports)]
#[path = "../../src/export/mod.rs"]
mod outside;

#[test]
fn a_users_sink_can_make_the_same_page() {
    let (sim, own) = (Sim::start(), outside::Page::new());
    let sink = outside::Meters::new(own.clone());
    let builder = builder().work_field("tokens").attributes(["model"]).sink(sink);
    let page = page_after(builder, &sim, || decode(&sim, 5));
    let of_spans = |page: &str| {
        Vec::from_iter(page.lines().filter(|line| !line.contains("gpu_layer")).map(String::from))
    };
    assert_eq!(value(&page, "gpu_span_work_total", ""), 50.0);
    assert_eq!(of_spans(&own.to_string()), of_spans(&page));
}
