//! What the screen shows, and what keys do to it. It reads nothing itself, so tests can draw it.

use crossterm::event::KeyCode;
use ratatui::Frame;
use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Modifier, Style};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, TableState, Widget};
use unicode_width::UnicodeWidthStr;

use super::rows::{Arrangement, RowKey};
use super::table::table;
use super::view::{ALARM, FAINT, PLAIN, View};

const KEYS: &str = "q quit  ↑↓ move  ←→ fold  tab sort  t tree/flat  s status  space pause";
const TITLE: Style = Style::new().fg(Color::Cyan).add_modifier(Modifier::BOLD);
const PAGE_ROWS: isize = 20;
/// Leaves room for every column and for long names. The columns take no more of it than they need.
const PLAIN_WIDTH: u16 = 200;

pub struct ScreenUpdate {
    /// `None` until there are two readings.
    pub view: Result<Option<View>, String>,
    pub status: Vec<String>,
}

pub struct Screen {
    place: String,
    update: ScreenUpdate,
    arrangement: Arrangement,
    /// The selection follows its row when the order changes.
    selected: Option<RowKey>,
    table_state: TableState,
    first_status_line: u16,
    is_paused: bool,
    pub shows_status: bool,
}

impl Screen {
    pub fn new(place: &str, arrangement: Arrangement) -> Self {
        Self {
            place: place.to_owned(),
            update: ScreenUpdate { view: Ok(None), status: Vec::new() },
            arrangement,
            selected: None,
            table_state: TableState::new(),
            first_status_line: 0,
            is_paused: false,
            shows_status: false,
        }
    }

    pub fn show(&mut self, update: ScreenUpdate) {
        if self.is_paused {
            self.update.status = update.status;
        } else {
            self.update = update;
        }
    }

    pub fn press(&mut self, key: KeyCode) {
        match key {
            KeyCode::Down | KeyCode::Char('j') => self.move_by(1),
            KeyCode::Up | KeyCode::Char('k') => self.move_by(-1),
            KeyCode::PageDown => self.move_by(PAGE_ROWS),
            KeyCode::PageUp => self.move_by(-PAGE_ROWS),
            KeyCode::Left | KeyCode::Char('h') => self.fold(),
            KeyCode::Right | KeyCode::Char('l') => {
                if let Some(key) = &self.selected {
                    self.arrangement.folded.remove(key);
                }
            }
            KeyCode::Tab => {
                let has_tree = matches!(&self.update.view, Ok(Some(View { tree: Some(_), .. })));
                self.arrangement.sort = self.arrangement.sort.next(has_tree && !self.arrangement.is_flat);
            }
            KeyCode::Char('t') => {
                (self.arrangement.is_flat, self.selected) = (!self.arrangement.is_flat, None)
            }
            KeyCode::Char('s') => (self.shows_status, self.first_status_line) = (!self.shows_status, 0),
            KeyCode::Char(' ') => self.is_paused = !self.is_paused,
            _ => {}
        }
    }

    fn move_by(&mut self, step: isize) {
        if self.shows_status {
            self.first_status_line = self.first_status_line.saturating_add_signed(step as i16);
        } else if let Ok(Some(view)) = &self.update.view {
            let rows = self.arrangement.rows(view).rows;
            let current = rows.iter().position(|row| Some(&row.key) == self.selected.as_ref());
            let next = current.map_or(0, |index| index.saturating_add_signed(step));
            self.selected = rows.get(next).or(rows.last()).map(|row| row.key.clone());
        }
    }

    /// Folds the selected row. If that has nothing to fold, the selection moves to the row around it.
    fn fold(&mut self) {
        let (Ok(Some(view)), Some(key)) = (&self.update.view, &mut self.selected) else { return };
        let rows = self.arrangement.rows(view).rows;
        if rows.iter().any(|row| row.key == *key && row.has_children && !row.is_folded) {
            self.arrangement.folded.insert(key.clone());
        } else if key.len() > 1 {
            key.pop();
        }
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let width = usize::from(frame.area().width);
        let view = self.update.view.as_ref().ok().and_then(Option::as_ref);
        let paused = if self.is_paused { "   paused" } else { "" };
        let mut header = vec![(TITLE, title(&self.place, view) + paused)];
        match &self.update.view {
            Ok(Some(view)) => header.extend(view.header()),
            Ok(None) => header.push((FAINT, "Measuring…".into())),
            Err(error) => header.push((ALARM, error.clone())),
        }
        let header = Vec::from_iter(header.iter().flat_map(|(style, text)| wrap(text, width, *style)));
        let heights =
            [Constraint::Length(header.len() as u16 + 1), Constraint::Fill(1), Constraint::Length(1)];
        let [header_area, mut body, keys_area] = Layout::vertical(heights).areas(frame.area());
        frame.render_widget(Paragraph::new(header), header_area);
        frame.render_widget(Line::styled(KEYS, FAINT), keys_area);

        if let (Some(view), false) = (view, self.shows_status) {
            let shown = self.arrangement.rows(view);
            let mut table_area = body;
            if view.needs_status() {
                let height = (shown.rows.len() + 2).min(usize::from(body.height) * 2 / 3) as u16;
                [table_area, body] =
                    Layout::vertical([Constraint::Length(height), Constraint::Fill(1)]).areas(body);
            }
            self.table_state
                .select(shown.rows.iter().position(|row| Some(&row.key) == self.selected.as_ref()));
            let table = table(view, &shown, self.arrangement.sort, width);
            frame.render_stateful_widget(table, table_area, &mut self.table_state);
            let room = usize::from(table_area.height).saturating_sub(1);
            let below = shown.rows.len().saturating_sub(self.table_state.offset() + room);
            if below > 0 {
                frame.render_widget(Line::styled(format!(" {below} more"), FAINT).right_aligned(), keys_area);
            }
            if !view.needs_status() {
                return;
            }
        }
        let status = Vec::from_iter(self.update.status.iter().flat_map(|text| wrap(text, width, PLAIN)));
        self.first_status_line =
            self.first_status_line.min((status.len() as u16).saturating_sub(body.height));
        frame.render_widget(Paragraph::new(status).scroll((self.first_status_line, 0)), body);
    }
}

/// The screen of `--once`, which has every row and breaks no sentence.
pub fn plain_screen(place: &str, view: &View, arrangement: &Arrangement, status: &[String]) -> String {
    let mut lines = vec![title(place, Some(view))];
    lines.extend(view.header().into_iter().map(|(_, text)| text));
    // The status repeats the problems.
    let is_new =
        |line: &&String| line.trim().is_empty() || !lines.iter().any(|shown| shown.ends_with(line.trim()));
    let status = Vec::from_iter(status.iter().filter(is_new).cloned());

    let shown = arrangement.rows(view);
    let height = u16::try_from(shown.rows.len() + 1).unwrap_or(u16::MAX);
    let mut buffer = Buffer::empty(Rect::new(0, 0, PLAIN_WIDTH, height));
    table(view, &shown, arrangement.sort, PLAIN_WIDTH.into()).render(buffer.area, &mut buffer);
    lines.push(String::new());
    lines.extend(lines_of(&buffer));
    let left_out = shown.rows.len() + 1 - usize::from(height);
    if left_out > 0 {
        lines.push(format!("{left_out} more rows"));
    }
    if !status.is_empty() {
        lines.push(String::new());
        lines.extend(status);
    }
    lines.join("\n") + "\n"
}

/// The text of a buffer. A wide character covers the cell after it.
pub fn lines_of(buffer: &Buffer) -> Vec<String> {
    let line = |y| {
        let (mut text, mut x) = (String::new(), 0);
        while let Some(cell) = buffer.cell((x, y)) {
            text += cell.symbol();
            x += cell.symbol().width().max(1) as u16;
        }
        text.trim_end().to_owned()
    };
    (0..buffer.area.height).map(line).collect()
}

fn title(place: &str, view: Option<&View>) -> String {
    let period = view.map(|view| format!("   last {:.1} s", view.seconds)).unwrap_or_default();
    format!("tracing-cuda top   {place}{period}")
}

/// Breaks text between words. The layout needs the number of lines, which a paragraph that wraps itself does not give.
fn wrap(text: &str, width: usize, style: Style) -> Vec<Line<'static>> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_inclusive(' ') {
        match lines.last_mut() {
            Some(line) if line.width() + word.trim_end().width() <= width => *line += word,
            _ => lines.push(word.to_owned()),
        }
    }
    lines.into_iter().map(|line| Line::styled(line, style)).collect()
}
