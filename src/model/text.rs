//! Bounded copies of users' text.

use std::fmt::{self, Write};

/// The most bytes kept of a name, a field's value or a message.
pub(crate) const MAX_TEXT: usize = 1024;

/// Formats `text`, stopping at [`MAX_TEXT`] bytes. Cut text ends in `…`.
pub(crate) fn bounded(text: impl fmt::Display) -> String {
    let mut out = String::new();
    append_bounded(&mut out, text);
    out
}

/// Appends to `out` until that holds [`MAX_TEXT`] bytes. Cut text ends in `…`.
pub(crate) fn append_bounded(out: &mut String, text: impl fmt::Display) {
    // The error is how a long value is told to stop formatting; what fitted is kept.
    let _ = write!(Bounded(out), "{text}");
}

struct Bounded<'a>(&'a mut String);

impl Write for Bounded<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = MAX_TEXT.checked_sub(self.0.len()).ok_or(fmt::Error)?;
        if text.len() <= room {
            self.0.push_str(text);
            return Ok(());
        }
        let end = (0..=room).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
        self.0.push_str(&text[..end]);
        self.0.push('…');
        Err(fmt::Error)
    }
}
