//! Reads the layer's series from a Prometheus page, summed by span over devices and over the labels that are not
//! grouped by. The page may be a server's own, so every other line is passed over.

use std::collections::{BTreeMap, BTreeSet};

use crate::export::prometheus_label;

/// One reading. All but the gauges are totals since the process started.
#[derive(Clone, Debug, Default)]
pub struct ScrapedPage {
    /// By the name of the group, and of the span.
    pub spans: BTreeMap<(String, String), SpanSeries>,
    /// The labels that spans have, apart from their name.
    pub labels: BTreeSet<String>,
    /// By reason.
    pub untimed: BTreeMap<String, f64>,
    /// By kind.
    pub incidents: BTreeMap<String, f64>,
    /// The kinds that hold now.
    pub problems: BTreeSet<String>,
    pub overhead: f64,
    pub unattributed: f64,
    pub pending: f64,
    pub pending_age: f64,
    pub split_error: Option<f64>,
}

#[derive(Clone, Debug, Default)]
pub struct SpanSeries {
    pub calls: f64,
    pub work: f64,
    pub time: Option<f64>,
    pub kernel_time: Option<f64>,
    /// In rising order.
    pub buckets: Vec<Bucket>,
    pub verdicts: BTreeMap<String, f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    pub bound: f64,
    /// The entries that took no longer.
    pub count: f64,
}

impl ScrapedPage {
    /// `None` if the page has none of the layer's series.
    pub fn parse(text: &str, by: &[String]) -> Option<Self> {
        let (mut page, mut is_ours) = (Self::default(), false);
        for line in text.lines().filter(|line| line.starts_with("gpu_")).filter_map(PageLine::parse) {
            is_ours |= page.add(&line, by).is_some();
        }
        is_ours.then_some(page)
    }

    fn add(&mut self, line: &PageLine<'_>, by: &[String]) -> Option<()> {
        let value = line.value;
        let add_by = |totals: &mut BTreeMap<String, f64>, label| {
            *totals.entry(line.label(label).to_owned()).or_default() += value;
        };
        match line.name {
            "gpu_span_calls_total" => self.span(line, by).calls += value,
            "gpu_span_work_total" => self.span(line, by).work += value,
            "gpu_span_time_seconds_total" => *self.span(line, by).time.get_or_insert(0.0) += value,
            "gpu_span_kernel_time_seconds_total" => {
                *self.span(line, by).kernel_time.get_or_insert(0.0) += value
            }
            "gpu_span_duration_seconds_bucket" => {
                let (bound, buckets) =
                    (line.label("le").parse::<f64>().ok()?, &mut self.span(line, by).buckets);
                match buckets.binary_search_by(|bucket| bucket.bound.total_cmp(&bound)) {
                    Ok(index) => buckets[index].count += value,
                    Err(index) => buckets.insert(index, Bucket { bound, count: value }),
                }
            }
            "gpu_step_verdicts_total" => add_by(&mut self.span(line, by).verdicts, "verdict"),
            "gpu_layer_untimed_total" => add_by(&mut self.untimed, "reason"),
            "gpu_layer_incidents_total" => add_by(&mut self.incidents, "kind"),
            "gpu_layer_overhead_seconds_total" => self.overhead += value,
            "gpu_layer_problems" if value > 0.0 => drop(self.problems.insert(line.label("kind").to_owned())),
            "gpu_layer_unattributed_time_seconds_total" => self.unattributed += value,
            "gpu_layer_pending" => self.pending += value,
            "gpu_layer_pending_age_seconds" => self.pending_age = self.pending_age.max(value),
            "gpu_layer_split_error" => self.split_error = Some(value),
            _ => return None,
        }
        Some(())
    }

    fn span(&mut self, line: &PageLine<'_>, by: &[String]) -> &mut SpanSeries {
        for (label, _) in &line.labels {
            if !["span_name", "le", "verdict", "kernel_name"].contains(label) && !self.labels.contains(*label)
            {
                self.labels.insert((*label).to_owned());
            }
        }
        let group = group_name(by, |label| line.label(label));
        self.spans.entry((group, line.label("span_name").to_owned())).or_default()
    }

    /// What was added after `earlier`, with this page's gauges and incidents. `None` if a total has fallen, which
    /// means that the process was restarted.
    pub fn since(&self, earlier: &Self) -> Option<Self> {
        let mut added = self.clone();
        added.overhead = less(self.overhead, earlier.overhead)?;
        added.unattributed = less(self.unattributed, earlier.unattributed)?;
        subtract(&mut added.untimed, &earlier.untimed)?;
        for (name, before) in &earlier.spans {
            let span = added.spans.get_mut(name)?;
            span.calls = less(span.calls, before.calls)?;
            span.work -= before.work;
            span.time = span.time.map(|time| time - before.time.unwrap_or(0.0));
            span.kernel_time = span.kernel_time.map(|time| time - before.kernel_time.unwrap_or(0.0));
            for (bucket, before) in span.buckets.iter_mut().zip(&before.buckets) {
                bucket.count = less(bucket.count, before.count)?;
            }
            subtract(&mut span.verdicts, &before.verdicts)?;
        }
        Some(added)
    }
}

/// Such as `model=chat phase=decode`. `value_of` takes a label in Prometheus's spelling.
pub fn group_name<'a>(by: &[String], value_of: impl Fn(&str) -> &'a str) -> String {
    let pair = |label: &String| match value_of(&prometheus_label(label)) {
        "" => format!("no {label}"),
        value => format!("{label}={value}"),
    };
    Vec::from_iter(by.iter().map(pair)).join(" ")
}

fn less(now: f64, before: f64) -> Option<f64> {
    (now >= before).then_some(now - before)
}

fn subtract(totals: &mut BTreeMap<String, f64>, before: &BTreeMap<String, f64>) -> Option<()> {
    for (key, total) in totals {
        *total = less(*total, before.get(key).copied().unwrap_or(0.0))?;
    }
    Some(())
}

impl SpanSeries {
    /// Interpolates within a bucket, as Prometheus's `histogram_quantile` does.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let rank = share * self.buckets.last().map(|all| all.count).filter(|&count| count > 0.0)?;
        let index = self.buckets.iter().position(|bucket| bucket.count >= rank)?;
        let lower =
            index.checked_sub(1).map_or(Bucket { bound: 0.0, count: 0.0 }, |index| self.buckets[index]);
        let upper = self.buckets[index];
        let width = if upper.bound.is_finite() { upper.bound - lower.bound } else { 0.0 };
        Some(lower.bound + width * (rank - lower.count) / (upper.count - lower.count))
    }
}

struct PageLine<'a> {
    name: &'a str,
    labels: Vec<(&'a str, String)>,
    value: f64,
}

impl<'a> PageLine<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, mut rest) = line.split_at(line.find(['{', ' '])?);
        let mut labels = Vec::new();
        if let Some(mut list) = rest.strip_prefix('{') {
            while !list.starts_with('}') {
                let (key, quoted) = list.split_once("=\"")?;
                let (value, after) = unquote(quoted)?;
                labels.push((key, value));
                list = after.trim_start_matches([',', ' ']);
            }
            rest = &list[1..];
        }
        let value = rest.split_whitespace().next()?.parse().ok().filter(|value: &f64| value.is_finite())?;
        Some(Self { name, labels, value })
    }

    /// As in Prometheus, a missing label is an empty one.
    fn label(&self, name: &str) -> &str {
        self.labels.iter().find(|(key, _)| *key == name).map_or("", |(_, value)| value)
    }
}

/// The text up to the closing quote, and what follows that.
fn unquote(text: &str) -> Option<(String, &str)> {
    let (mut value, mut chars) = (String::new(), text.chars());
    loop {
        match chars.next()? {
            '"' => return Some((value, chars.as_str())),
            '\\' => value.push(chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?),
            other => value.push(other),
        }
    }
}
