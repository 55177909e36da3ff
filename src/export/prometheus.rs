//! Metrics as a page in Prometheus's text format. Values are atomics, so a reader, however slow, holds up nobody.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::backend::Backend;
use super::gauges::Gauges;
use super::instruments::{self as names, Instrument, InstrumentKind};
use super::series::{SeriesLabels, prometheus_label};
use crate::shared::lock;

/// `Display` gives the page. Clones share their series.
#[derive(Clone)]
pub(crate) struct Page(Arc<Contents>);

struct Contents {
    families: BTreeMap<&'static str, Family>,
    gauges: Mutex<Gauges>,
}

struct Family {
    instrument: &'static Instrument,
    name: String,
    /// Empty unless it is a histogram.
    bounds: Arc<[f64]>,
    /// By their labels as written. Values that differ only in type, such as 1 and "1", must be one series.
    series: Mutex<BTreeMap<String, Arc<PageSeries>>>,
}

pub(crate) struct PageSeries {
    /// Such as `a="1",b="2"`.
    labels: String,
    /// The bits of an `f64`: a counter's value, or a histogram's sum.
    sum: AtomicU64,
    bounds: Arc<[f64]>,
    /// A histogram's count in each bucket alone, and last its count above the highest bound.
    counts: Box<[AtomicU64]>,
}

impl Page {
    pub(crate) fn new() -> Self {
        let family = |&instrument: &&'static Instrument| {
            let bounds =
                if let InstrumentKind::Histogram(bounds) = instrument.kind { bounds() } else { Vec::new() };
            let name = instrument.prometheus_name();
            (instrument.name, Family { instrument, name, bounds: bounds.into(), series: Mutex::default() })
        };
        Self(Arc::new(Contents {
            families: names::ALL.iter().map(family).collect(),
            gauges: Mutex::default(),
        }))
    }
}

impl Backend for Page {
    type Series = Arc<PageSeries>;

    fn series(&self, instrument: &'static Instrument, labels: &SeriesLabels) -> Arc<PageSeries> {
        let family = &self.0.families[instrument.name];
        let buckets = if family.bounds.is_empty() { 0 } else { family.bounds.len() + 1 };
        let create = |labels: &String| {
            let counts = (0..buckets).map(|_| AtomicU64::new(0)).collect();
            Arc::new(PageSeries {
                labels: labels.clone(),
                sum: 0.into(),
                bounds: Arc::clone(&family.bounds),
                counts,
            })
        };
        Arc::clone(lock(&family.series).entry(label_list(labels)).or_insert_with_key(create))
    }

    /// Only the worker writes, so a load and a store lose nothing.
    fn record(series: &Arc<PageSeries>, value: f64) {
        series.sum.store((series.sum() + value).to_bits(), Relaxed);
        if let Some(count) = series.counts.get(series.bounds.partition_point(|&bound| bound < value)) {
            count.store(count.load(Relaxed) + 1, Relaxed);
        }
    }

    fn set_gauges(&self, gauges: Gauges) {
        *lock(&self.0.gauges) = gauges;
    }
}

/// Prometheus takes a label with an empty value for a missing one, so that is left out.
fn label_list(labels: &SeriesLabels) -> String {
    let mut pairs = Vec::new();
    for (name, value) in labels {
        let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        if !value.is_empty() {
            pairs.push(format!("{}=\"{value}\"", prometheus_label(name)));
        }
    }
    pairs.join(",")
}

impl fmt::Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gauges = lock(&self.0.gauges).clone();
        for family in self.0.families.values() {
            family.write(f, &gauges)?;
        }
        Ok(())
    }
}

impl Family {
    fn write(&self, f: &mut fmt::Formatter<'_>, gauges: &Gauges) -> fmt::Result {
        let all: Vec<_> = lock(&self.series).values().cloned().collect();
        let gauges: Vec<_> = gauges.read(self.instrument).collect();
        if all.is_empty() && gauges.is_empty() {
            return Ok(());
        }
        let kind = match self.instrument.kind {
            InstrumentKind::Count | InstrumentKind::Sum => "counter",
            InstrumentKind::Histogram(_) => "histogram",
            InstrumentKind::Gauge => "gauge",
        };
        let name = &self.name;
        writeln!(f, "# HELP {name} {}\n# TYPE {name} {kind}", self.instrument.description)?;
        for (labels, value) in gauges {
            match &*label_list(labels) {
                "" => writeln!(f, "{name} {value}")?,
                list => writeln!(f, "{name}{{{list}}} {value}")?,
            }
        }
        let bounds: Vec<_> = self.bounds.iter().map(f64::to_string).chain(["+Inf".into()]).collect();
        let mut lines = String::new();
        for series in all {
            lines.clear();
            series.write(&mut lines, name, &bounds)?;
            f.write_str(&lines)?;
        }
        Ok(())
    }
}

impl PageSeries {
    fn sum(&self) -> f64 {
        f64::from_bits(self.sum.load(Relaxed))
    }

    fn write(&self, out: &mut String, name: &str, bounds: &[String]) -> fmt::Result {
        let (labels, comma) = match &*self.labels {
            "" => (String::new(), ""),
            list => (format!("{{{list}}}"), ","),
        };
        if self.counts.is_empty() {
            return writeln!(out, "{name}{labels} {}", self.sum());
        }
        // Buckets are nearly all of a page, and most repeat the count before them, so each part is formatted once.
        let start = format!("{name}_bucket{{{}{comma}le=\"", self.labels);
        let (mut total, mut end) = (0, "\"} 0\n".to_owned());
        for (bound, count) in bounds.iter().zip(&self.counts) {
            let count = count.load(Relaxed);
            if count > 0 {
                total += count;
                end.clear();
                writeln!(end, "\"}} {total}")?;
            }
            out.extend([start.as_str(), bound, &end]);
        }
        writeln!(out, "{name}_sum{labels} {}\n{name}_count{labels} {total}", self.sum())
    }
}
