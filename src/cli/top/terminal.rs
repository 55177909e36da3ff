//! The full-screen view. Readings are taken on another thread, so keys work while the process does not answer.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use crossterm::style::{PrintStyledContent, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use ureq::http::Uri;

use super::view::{Line, Order, Style, View};
use super::{Source, title};
use crate::cli::console::warn;
use crate::profile::text::short::cut;

const POLL: Duration = Duration::from_millis(50);
const KEYS: &str = "q quit   ←→ sort   ↑↓ scroll   s status   space pause";

struct Update {
    view: Result<Option<View>, String>,
    status: Vec<String>,
}

struct Screen {
    url: Uri,
    update: Update,
    order: Order,
    first_row: usize,
    is_paused: bool,
    shows_status: Arc<AtomicBool>,
}

pub fn run(mut source: Source, interval: Duration) -> io::Result<()> {
    let mut screen = Screen {
        url: source.url.clone(),
        update: Update { view: Ok(None), status: Vec::new() },
        order: Order::default(),
        first_row: 0,
        is_paused: false,
        shows_status: Arc::default(),
    };
    let (sender, updates) = mpsc::channel();
    let wants_status = Arc::clone(&screen.shows_status);
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(interval);
            let view = source.read().map_err(|error| error.to_string());
            let is_needed = view.iter().flatten().any(View::needs_status);
            let status = if is_needed || wants_status.load(Relaxed) { source.status() } else { Vec::new() };
            if sender.send(Update { view, status }).is_err() {
                return;
            }
        }
    });

    let _restore = FullScreen::enter()?;
    let mut has_changed = true;
    loop {
        if let Some(update) = updates.try_iter().last().filter(|_| !screen.is_paused) {
            screen.update = update;
            has_changed = true;
        }
        if has_changed {
            screen.draw()?;
        }
        has_changed = event::poll(POLL)?;
        match has_changed.then(event::read).transpose()? {
            Some(Event::Key(key)) if means_quit(key) => return Ok(()),
            Some(Event::Key(key)) if key.kind != KeyEventKind::Release => screen.press(key.code),
            _ => {}
        }
    }
}

fn means_quit(key: KeyEvent) -> bool {
    matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
        || (key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL))
}

impl Screen {
    fn press(&mut self, key: KeyCode) {
        const PAGE: usize = 20;
        let orders = Order::ALL.len();
        let position = Order::ALL.iter().position(|order| *order == self.order).unwrap_or(0);
        match key {
            KeyCode::Right | KeyCode::Tab => self.order = Order::ALL[(position + 1) % orders],
            KeyCode::Left => self.order = Order::ALL[(position + orders - 1) % orders],
            KeyCode::Down | KeyCode::Char('j') => self.first_row += 1,
            KeyCode::Up | KeyCode::Char('k') => self.first_row = self.first_row.saturating_sub(1),
            KeyCode::PageDown => self.first_row += PAGE,
            KeyCode::PageUp => self.first_row = self.first_row.saturating_sub(PAGE),
            KeyCode::Char(' ') => self.is_paused = !self.is_paused,
            KeyCode::Char('s') => {
                self.shows_status.fetch_xor(true, Relaxed);
                self.first_row = 0;
            }
            _ => {}
        }
    }

    /// The lines that stay in place, and those that scroll.
    fn lines(&self, width: usize) -> (Vec<Line>, Vec<Line>) {
        let view = self.update.view.as_ref().ok().and_then(Option::as_ref);
        let mut fixed = vec![title(&self.url, view)];
        match &self.update.view {
            Ok(Some(view)) => fixed.extend(view.header()),
            Ok(None) => fixed.push(Line::new(Style::Faint, "Measuring…")),
            Err(error) => fixed.extend(wrap(error, width, Style::Alarm)),
        }
        fixed.push(Line::new(Style::Plain, ""));

        let mut scrolling = Vec::new();
        if let Some(view) = view.filter(|_| !self.shows_status.load(Relaxed)) {
            scrolling = view.table(self.order, width);
            fixed.push(scrolling.remove(0));
            if !view.needs_status() {
                return (fixed, scrolling);
            }
            scrolling.push(Line::new(Style::Plain, ""));
        }
        scrolling.extend(self.update.status.iter().flat_map(|text| wrap(text, width, Style::Plain)));
        (fixed, scrolling)
    }

    fn draw(&mut self) -> io::Result<()> {
        let (columns, rows) = terminal::size()?;
        let (width, height) = (usize::from(columns), usize::from(rows).saturating_sub(1));
        let (mut lines, scrolling) = self.lines(width);
        let hidden = scrolling.len().saturating_sub(height.saturating_sub(lines.len()));
        self.first_row = self.first_row.min(hidden);
        lines.extend(scrolling.into_iter().skip(self.first_row));
        lines.resize_with(height, || Line::new(Style::Plain, ""));
        let below = hidden - self.first_row;
        let more = if below > 0 { format!("   {below} more below") } else { String::new() };
        lines.push(Line::new(Style::Faint, format!("{KEYS}{}{more}", if self.is_paused { "d" } else { "" })));

        // One write for the whole screen keeps it from flickering.
        let mut frame = Vec::new();
        for (line, row) in lines.iter().zip(0..) {
            let text = cut(&line.text, width);
            let styled = match line.style {
                Style::Plain => text.stylize(),
                Style::Title => text.bold().cyan(),
                Style::Heading => format!("{text:width$}").reverse(),
                Style::Warning => text.yellow(),
                Style::Alarm => text.bold().red(),
                Style::Faint => text.dim(),
            };
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine), PrintStyledContent(styled))?;
        }
        let mut out = io::stdout().lock();
        out.write_all(&frame)?;
        out.flush()
    }
}

/// Breaks text between words.
fn wrap(text: &str, width: usize, style: Style) -> Vec<Line> {
    let mut lines: Vec<Line> = Vec::new();
    for word in text.split_inclusive(' ') {
        match lines.last_mut() {
            Some(line) if line.text.chars().chain(word.chars()).count() <= width => line.text += word,
            _ => lines.push(Line::new(style, word)),
        }
    }
    lines
}

/// Gives the terminal back as it was, also after an error or a panic.
struct FullScreen;

impl FullScreen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let entered = Self;
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide)?;
        Ok(entered)
    }
}

impl Drop for FullScreen {
    fn drop(&mut self) {
        let shown = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
        if let Err(error) = terminal::disable_raw_mode().and(shown) {
            warn(format_args!("cannot restore the terminal: {error}"));
        }
    }
}
