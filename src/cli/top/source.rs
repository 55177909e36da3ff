//! Takes readings of a process, and keeps the ones that the next view needs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ureq::http::Uri;

use super::memory::{MemoryByPath, parse_memory};
use super::page::ScrapedPage;
use super::view::View;
use crate::cli::console::CliResult;
use crate::cli::remote;
use crate::profile::summed::SummedTree;
use crate::profile::text::escape::printable;

/// The layer's estimates are made to hold over about this long.
const WINDOW: Duration = Duration::from_secs(10);

pub struct ProcessReader {
    url: Uri,
    /// The labels to group by.
    by: Vec<String>,
    /// Oldest first. The first is the newest of those that are at least [`WINDOW`] old, once there is one.
    readings: VecDeque<ProcessReading>,
}

struct ProcessReading {
    at: Instant,
    page: ScrapedPage,
    tree: Option<SummedTree>,
}

impl ProcessReader {
    pub fn new(address: &str, by: Vec<String>) -> CliResult<Self> {
        Ok(Self { url: remote::url(address, "/metrics")?, by, readings: VecDeque::new() })
    }

    /// The host and the port.
    pub fn place(&self) -> &str {
        self.url.authority().map_or("", |place| place.as_str())
    }

    /// Takes a reading. `None` if there is no earlier one, of the same process, to compare it with.
    pub fn read(&mut self) -> CliResult<Option<View>> {
        let at = Instant::now();
        let (text, is_from_layer) = remote::page(&self.url)?;
        // A program's own server is not asked for routes that only the layer's has. The layer's refuses them on an
        // address that others can reach, and the page is then all there is.
        let tree = if is_from_layer { remote::tree(self.place(), None).ok() } else { None };
        let page = ScrapedPage::parse(&text, &self.by);
        let page = page.ok_or_else(|| format!("{} has no series from tracing-cuda", self.url))?;
        if self.readings.back().is_some_and(|last| page.since(&last.page).is_none()) {
            self.readings.clear();
        }
        while self.readings.get(1).is_some_and(|second| at - second.at >= WINDOW) {
            self.readings.pop_front();
        }
        let view = self.readings.front().and_then(|first| {
            Some(View {
                page: page.since(&first.page)?,
                tree: tree.clone().zip(first.tree.as_ref()).map(|(now, before)| now.since(before)),
                memory: if tree.is_some() && self.by.is_empty() {
                    self.memory()
                } else {
                    MemoryByPath::new()
                },
                by: self.by.clone(),
                seconds: (at - first.at).as_secs_f64(),
            })
        });
        self.readings.push_back(ProcessReading { at, page, tree });
        Ok(view)
    }

    fn memory(&self) -> MemoryByPath {
        let json = remote::url(self.place(), "/memory?format=json").and_then(|url| remote::text(&url));
        json.ok().and_then(|json| parse_memory(&json)).unwrap_or_default()
    }

    /// The lines of the process's status, or why there are none.
    pub fn status(&self) -> Vec<String> {
        match remote::url(self.place(), "/status").and_then(|url| remote::text(&url)) {
            Ok(status) => status.lines().map(printable).collect(),
            Err(error) => vec![format!("No status: {error}")],
        }
    }
}
