//! The standard `OTEL_*` variables. The SDK would ignore a value that it cannot use; here that is an error.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use opentelemetry_sdk::metrics::Temporality;
use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};

use crate::setup::variables::{Variables, items, refuse};
use crate::{Error, Result};

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct OtlpConfig {
    pub(super) endpoint: Endpoint,
    pub(super) headers: HashMap<String, String>,
    pub(super) gzip: bool,
    pub(super) timeout: Duration,
    pub(super) interval: Duration,
    pub(super) temporality: Temporality,
}

/// Where metrics are sent. Its text leaves out the parts that can hold a secret.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub(super) url: Url,
    pub(super) variable: String,
}

impl OtlpConfig {
    /// `None` if the variables turn exporting off.
    pub(super) fn parse(variables: &Variables) -> Result<Option<Self>> {
        let exports = variables.read("OTEL_METRICS_EXPORTER", "otlp or none", |value| {
            let is_listed = |name| items(value).any(|item| item.eq_ignore_ascii_case(name));
            if is_listed("otlp") || is_listed("none") { Some(is_listed("otlp")) } else { None }
        });
        if variables.read_switch("OTEL_SDK_DISABLED")? == Some(true) || exports? == Some(false) {
            return Ok(None);
        }

        let name = |setting| name_of(variables, setting);
        let own_exporter = "or give Builder::meter a meter from an exporter of your own";
        let protocol = format!("http/protobuf, usually on port 4318, {own_exporter}");
        variables.read(&name("PROTOCOL"), &protocol, one_of([("http/protobuf", ())]))?;
        let explicit = "explicit_bucket_histogram";
        variables.read(&name("DEFAULT_HISTOGRAM_AGGREGATION"), explicit, one_of([(explicit, ())]))?;
        for setting in ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"] {
            let allowed = format!("SSL_CERT_FILE to trust a certificate, {own_exporter}");
            variables.read(&name(setting), &allowed, |_| None::<()>)?;
        }

        let milliseconds = |name: &str| {
            variables.read(name, "a whole number of milliseconds above 0, such as 15000", |value| {
                value.parse::<u32>().ok().filter(|&ms| ms > 0).map(|ms| Duration::from_millis(ms.into()))
            })
        };
        let compressions = one_of([("gzip", true), ("none", false)]);
        let temporalities = one_of([
            ("cumulative", Temporality::Cumulative),
            ("delta", Temporality::Delta),
            ("lowmemory", Temporality::LowMemory),
        ]);
        Ok(Some(Self {
            endpoint: Endpoint::parse(variables, name("ENDPOINT"))?,
            headers: parse_headers(variables, &name("HEADERS"))?,
            gzip: variables.read(&name("COMPRESSION"), "gzip or none", compressions)?.unwrap_or(false),
            timeout: milliseconds(&name("TIMEOUT"))?.unwrap_or(DEFAULT_TIMEOUT),
            interval: milliseconds("OTEL_METRIC_EXPORT_INTERVAL")?.unwrap_or(DEFAULT_INTERVAL),
            temporality: variables
                .read(&name("TEMPORALITY_PREFERENCE"), "cumulative, delta or lowmemory", temporalities)?
                .unwrap_or_default(),
        }))
    }
}

/// The variable for metrics if that is set, and otherwise the one for all signals.
fn name_of(variables: &Variables, setting: &str) -> String {
    let specific = format!("OTEL_EXPORTER_OTLP_METRICS_{setting}");
    if variables.names().any(|name| name == specific) { specific } else { specific.replace("_METRICS", "") }
}

fn one_of<T, const N: usize>(choices: [(&str, T); N]) -> impl FnOnce(&str) -> Option<T> {
    move |value| choices.into_iter().find(|(word, _)| word.eq_ignore_ascii_case(value)).map(|(_, it)| it)
}

fn parse_headers(variables: &Variables, name: &str) -> Result<HashMap<String, String>> {
    let header = |item: &str| {
        let (key, value) = item.split_once('=')?;
        let value = percent_encoding::percent_decode_str(value.trim()).decode_utf8().ok()?;
        HeaderValue::from_str(&value).ok()?;
        Some((HeaderName::try_from(key.trim()).ok()?.to_string(), value.into_owned()))
    };
    let allowed = "name=value pairs with commas between them";
    let headers = variables.read(name, allowed, |value| items(value).map(header).collect());
    let hidden = format!("the value of {name}, which may be secret, is not allowed: use {allowed}");
    Ok(headers.map_err(|_| Error::invalid_input(hidden))?.unwrap_or_default())
}

impl Endpoint {
    fn parse(variables: &Variables, variable: String) -> Result<Self> {
        let allowed = format!("a URL such as {DEFAULT_ENDPOINT}");
        let value = variables.read(&variable, &allowed, |value| Some(value.to_owned()))?;
        let value = value.as_deref().unwrap_or(DEFAULT_ENDPOINT);
        let url = Url::parse(value).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.ok_or_else(|| refuse(&variable, without_secrets(value), &allowed))?;
        // The variable for one signal is the whole URL, and the other is a base.
        if !variable.contains("_METRICS_") {
            url.set_path(&format!("{}/v1/metrics", url.path().trim_end_matches('/')));
        }
        Ok(Self { url, variable })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&without_secrets(self.url.as_str()))
    }
}

/// Leaves out the user, password and query, also of text that is not quite a URL.
pub(super) fn without_secrets(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
    let rest = rest.split('?').next().unwrap_or(rest);
    format!("{scheme}{}", rest.rsplit('@').next().unwrap_or(rest))
}
