//! Keeps users' text from acting on a terminal or a spreadsheet.

use std::borrow::Cow;
use std::fmt::{self, Write};

/// Shows text on one line, with control characters written as escapes.
pub(crate) struct Printable<'a>(pub(crate) &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Line separators, direction overrides, and the two characters that XML forbids.
        let disturbs =
            |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}');
        for c in self.0.chars() {
            if c.is_control() || disturbs(c) {
                write!(f, "{}", c.escape_default())?;
            } else {
                f.write_char(c)?;
            }
        }
        Ok(())
    }
}

/// [`Printable`] as a string.
pub(crate) fn printable(text: &str) -> String {
    Printable(text).to_string()
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula.
pub(crate) fn spreadsheet_text(text: &str) -> Cow<'_, str> {
    match text.trim_start().starts_with(['=', '+', '-', '@']) {
        true => format!("'{text}").into(),
        false => text.into(),
    }
}
