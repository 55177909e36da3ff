//! The arguments of `top`, its loop on a terminal, and its one plain screen.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use ratatui::DefaultTerminal;

use super::rows::{Arrangement, SortKey};
use super::screen::{Screen, ScreenUpdate, plain_screen};
use super::source::ProcessReader;
use super::view::View;
use crate::cli::console::{CliResult, print};

const POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct TopArgs {
    /// Where the process listens (TRACING_CUDA_LISTEN): PORT, HOST:PORT, or the URL of a Prometheus page
    address: String,
    /// Group the spans by these labels, such as model,phase. The process must list them as attributes
    #[arg(long, value_name = "LABEL,...", value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    by: Vec<String>,
    /// Show a row for each span name, in place of the call tree
    #[arg(long)]
    flat: bool,
    /// The column to sort by
    #[arg(long, default_value = "total")]
    sort: SortKey,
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
    if !args.once && !io::stdout().is_terminal() {
        return Err("top needs a terminal: use --once for plain text".into());
    }
    let mut reader = ProcessReader::new(&args.address, args.by)?;
    reader.read()?;
    let arrangement = Arrangement { is_flat: args.flat, sort: args.sort, ..Arrangement::default() };
    if args.once {
        std::thread::sleep(args.interval);
        let view = reader.read()?.ok_or("the process restarted between the two readings: try again")?;
        let status = if view.needs_status() { reader.status() } else { Vec::new() };
        print(|out| out.write_all(plain_screen(reader.place(), &view, &arrangement, &status).as_bytes()))?;
        return Ok(ExitCode::SUCCESS);
    }

    let screen = Screen::new(reader.place(), arrangement);
    // ratatui gives the terminal back after a panic, and this does so after an error.
    let outcome = ratatui::try_init().and_then(|terminal| watch(terminal, screen, reader, args.interval));
    outcome.and(ratatui::try_restore())?;
    Ok(ExitCode::SUCCESS)
}

/// Readings are taken on another thread, so that keys work while the process does not answer.
fn watch(
    mut terminal: DefaultTerminal,
    mut screen: Screen,
    mut reader: ProcessReader,
    interval: Duration,
) -> io::Result<()> {
    let (sender, updates) = mpsc::channel();
    let shows_status = Arc::new(AtomicBool::new(false));
    let wants_status = Arc::clone(&shows_status);
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(interval);
            let view = reader.read().map_err(|error| error.to_string());
            let is_needed = view.iter().flatten().any(View::needs_status);
            let status = if is_needed || wants_status.load(Relaxed) { reader.status() } else { Vec::new() };
            if sender.send(ScreenUpdate { view, status }).is_err() {
                return;
            }
        }
    });

    let mut has_changed = true;
    loop {
        if let Some(update) = updates.try_iter().last() {
            screen.show(update);
            has_changed = true;
        }
        if has_changed {
            terminal.draw(|frame| screen.draw(frame))?;
        }
        has_changed = event::poll(POLL)?;
        match has_changed.then(event::read).transpose()? {
            Some(Event::Key(key)) if means_quit(key) => return Ok(()),
            Some(Event::Key(key)) if key.kind != KeyEventKind::Release => screen.press(key.code),
            _ => {}
        }
        shows_status.store(screen.shows_status, Relaxed);
    }
}

fn means_quit(key: KeyEvent) -> bool {
    matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
        || (key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL))
}
