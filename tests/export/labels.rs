//! Labels on the Prometheus page: how spans inherit them, and their limits.

use sim::Sim;
use tracing::field::Empty;
use tracing::info_span;
use tracing_cuda::{Stream, builder};

use crate::page::page_after;
use crate::problems::problems;
use crate::{MS, PATIENCE, under};

/// The values of the series with this name whose lines have all of `labels` in them.
fn values(page: &str, name: &str, labels: &[&str]) -> Vec<f64> {
    let is_wanted = |line: &&str| {
        line.split(['{', ' ']).next() == Some(name) && labels.iter().all(|label| line.contains(label))
    };
    page.lines().filter(is_wanted).map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

fn sum(page: &str, name: &str, labels: &[&str]) -> f64 {
    values(page, name, labels).iter().sum()
}

#[track_caller]
fn assert_near(actual: f64, expected: f64) {
    assert!((actual / expected - 1.0).abs() < 0.02, "{actual} is not {expected}");
}

/// The page after `work`, which is given a function that launches a kernel of so many milliseconds.
fn page_after_kernels(attributes: &[&str], work: impl FnOnce(&dyn Fn(u32))) -> String {
    let sim = Sim::start();
    let device = sim.gpu(0);
    let stream = device.stream();
    let (layer, gpu) = builder().prometheus().attributes(attributes.to_vec()).work_field("tokens").build();
    let _bound = Stream::from(&stream).bind();
    under(layer, || {
        let gate = sim.gate(&stream);
        work(&|millis| device.spin(&stream, millis * MS));
        gate.open();
        assert!(gpu.flush(PATIENCE));
    });
    gpu.prometheus_text()
}

#[test]
fn inner_spans_and_verdicts_inherit_labels_and_the_innermost_value_wins() {
    let page = page_after_kernels(&["model", "phase"], |spin| {
        for (model, millis) in [("chat", 2), ("code", 6)].repeat(3) {
            let _step = info_span!("step", model, phase = "decode").entered();
            for _ in 0..4 {
                info_span!("layer").in_scope(|| info_span!("attn").in_scope(|| spin(millis)));
            }
            info_span!("draft", model = "small").in_scope(|| info_span!("attn").in_scope(|| spin(1)));
        }
    });
    for (model, calls, seconds) in [("chat", 12.0, 0.024), ("code", 12.0, 0.072), ("small", 6.0, 0.006)] {
        let labels = [r#"span_name="attn""#, &format!(r#"model="{model}",phase="decode""#)];
        assert_eq!(sum(&page, "gpu_span_calls_total", &labels), calls);
        assert_near(sum(&page, "gpu_span_time_seconds_total", &labels), seconds);
        assert!(sum(&page, "gpu_span_duration_seconds_count", &labels) > 0.0, "{model}");
    }
    let verdicts = |labels| sum(&page, "gpu_step_verdicts_total", labels);
    assert!(
        verdicts(&[]) > 0.0 && verdicts(&[]) == verdicts(&[r#"model="c"#, r#"phase="decode""#]),
        "{page}"
    );
}

#[test]
fn a_field_that_a_step_records_late_labels_the_whole_step() {
    let page = page_after_kernels(&["model"], |spin| {
        let step = info_span!("step", model = Empty).entered();
        info_span!("route").in_scope(|| spin(3));
        // The worker has time to read what came before the field.
        std::thread::sleep(100 * MS);
        step.record("model", "code");
        info_span!("attn").in_scope(|| spin(5));
    });
    assert_eq!(sum(&page, "gpu_span_calls_total", &[r#"model="code""#]), 3.0);
    assert_near(sum(&page, "gpu_span_time_seconds_total", &["route", r#"model="code""#]), 0.003);
    assert_near(sum(&page, "gpu_span_time_seconds_total", &[r#"model="code""#]), 0.008);
}

/// The recipe of docs/metrics.md. dashboards/rules.test.yml runs its query.
#[test]
fn a_batch_is_shared_among_its_tenants_by_their_tokens() {
    let batches = [("chat", 8, [("ann", 30), ("bob", 10)]), ("code", 20, [("ann", 10), ("bob", 40)])];
    let page = page_after_kernels(&["model", "tenant"], |spin| {
        for (model, millis, requests) in batches.repeat(3) {
            let _batch = info_span!("batch", model).entered();
            for (tenant, tokens) in requests {
                info_span!("share", tenant, tokens).in_scope(|| ());
            }
            info_span!("forward").in_scope(|| spin(millis));
        }
    });
    let seconds_of = |tenant| {
        let in_model = |model| {
            let work = |labels: &[&str]| sum(&page, "gpu_span_work_total", labels);
            sum(&page, "gpu_span_time_seconds_total", &[model]) * work(&[model, tenant]) / work(&[model])
        };
        in_model(r#"model="chat""#) + in_model(r#"model="code""#)
    };
    assert_near(seconds_of(r#"tenant="ann""#), 3.0 * (0.006 + 0.004));
    assert_near(seconds_of(r#"tenant="bob""#), 3.0 * (0.002 + 0.016));
}

#[test]
fn counters_keep_a_thousand_values_after_histograms_have_lost_theirs() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    let (layer, gpu) = builder().prometheus().attributes(["tenant"]).build();
    let _bound = Stream::from(&stream).bind();
    under(layer, || {
        // A recording has every entry timed, so that each tenant needs a histogram.
        let _recording = gpu.record();
        for tenant in 0..1000 {
            info_span!("step", tenant).in_scope(|| info_span!("attn").in_scope(|| ()));
            assert!(tenant % 50 < 49 || gpu.flush(PATIENCE));
        }
    });
    let page = gpu.prometheus_text();
    assert_eq!(values(&page, "gpu_span_calls_total", &["attn"]), [1.0; 1000]);
    assert_eq!(values(&page, "gpu_span_duration_seconds_count", &[]).len(), 502);
    assert!(sum(&page, "gpu_span_duration_seconds_count", &[r#"tenant="(other)""#]) > 0.0);
    assert!(problems(&page).contains(&"label_limit"));
}

#[test]
fn a_few_values_reach_no_limit() {
    let page = page_after(builder().attributes(["tenant"]), &Sim::start(), || {
        (0..200).for_each(|tenant| info_span!("step", tenant).in_scope(|| ()));
    });
    assert!(!page.contains("(other)") && !problems(&page).contains(&"label_limit"));
}
