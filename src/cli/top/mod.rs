//! `tracing-cuda top`: a live view of a running process. Every figure is the change between two readings of its
//! Prometheus page, so the process does no extra work for it.

mod page;
mod terminal;
mod view;

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use ureq::http::Uri;

use self::page::Page;
use self::view::{Line, Order, Style, View};
use super::console::{CliResult, print};
use super::remote;
use crate::profile::text::escape::printable;

/// The layer's estimates are made to hold over about this long.
const WINDOW: Duration = Duration::from_secs(10);
const PLAIN_WIDTH: usize = 120;

#[derive(clap::Args)]
pub struct TopArgs {
    /// Where the process listens (TRACING_CUDA_LISTEN): PORT, HOST:PORT, or the URL of a Prometheus page
    address: String,
    /// Print one plain screen, of what happens in one interval, and exit
    #[arg(long)]
    once: bool,
    /// The time between readings
    #[arg(long, short, default_value = "1", value_name = "SECONDS", value_parser = interval)]
    interval: Duration,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("use a number from 0.1 to 3600")
}

pub fn run(args: TopArgs) -> CliResult<ExitCode> {
    if !args.once && !std::io::stdout().is_terminal() {
        return Err("top needs a terminal: use --once for plain text".into());
    }
    let mut source = Source { url: remote::url(&args.address, "/metrics")?, readings: VecDeque::new() };
    source.read()?;
    if !args.once {
        terminal::run(source, args.interval)?;
        return Ok(ExitCode::SUCCESS);
    }

    std::thread::sleep(args.interval);
    let view = source.read()?.ok_or("the process restarted between the two readings: try again")?;
    let mut lines = vec![title(&source.url, Some(&view))];
    lines.extend(view.header());
    lines.push(Line::new(Style::Plain, ""));
    lines.extend(view.table(Order::default(), PLAIN_WIDTH));
    if view.needs_status() {
        lines.push(Line::new(Style::Plain, ""));
        lines.extend(source.status().into_iter().map(|text| Line::new(Style::Plain, text)));
    }
    print(|out| {
        for line in &lines {
            writeln!(out, "{}", line.text)?;
        }
        Ok(())
    })?;
    Ok(ExitCode::SUCCESS)
}

fn title(url: &Uri, view: Option<&View>) -> Line {
    let period = view.map(|view| format!("   last {:.1} s", view.seconds)).unwrap_or_default();
    let place = url.authority().map_or("", |place| place.as_str());
    Line::new(Style::Title, format!("tracing-cuda top   {place}{period}"))
}

struct Source {
    url: Uri,
    /// Oldest first. The first is the newest of those that are at least [`WINDOW`] old, once there is one.
    readings: VecDeque<(Instant, Page)>,
}

impl Source {
    /// Takes a reading. `None` if there is no earlier one, of the same process, to compare it with.
    fn read(&mut self) -> CliResult<Option<View>> {
        let now = Instant::now();
        let page = Page::parse(&remote::text(&self.url)?);
        let page = page.ok_or_else(|| format!("{} has no series from tracing-cuda", self.url))?;
        if self.readings.back().is_some_and(|(_, last)| page.since(last).is_none()) {
            self.readings.clear();
        }
        while self.readings.get(1).is_some_and(|(at, _)| now - *at >= WINDOW) {
            self.readings.pop_front();
        }
        let view = self.readings.front().and_then(|(at, first)| {
            Some(View { added: page.since(first)?, seconds: (now - *at).as_secs_f64() })
        });
        self.readings.push_back((now, page));
        Ok(view)
    }

    /// The lines of the process's status, or why there are none.
    fn status(&self) -> Vec<String> {
        let place = self.url.authority().map_or("", |place| place.as_str());
        match remote::url(place, "/status").and_then(|url| remote::text(&url)) {
            Ok(status) => status.lines().map(printable).collect(),
            Err(error) => vec![format!("No status: {error}")],
        }
    }
}
