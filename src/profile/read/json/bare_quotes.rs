//! Finds the end of a string whose quotes and backslashes were not escaped, as torch.profiler writes users' names.
//!
//! A quote ends such a string only if what follows it could follow a value in that place.

/// Where a string stands.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum JsonPlace {
    /// It is the value of one of an event's own members, such as `name`.
    Event,
    Object,
    Array,
}

const EVENT_KEYS: [&[u8]; 9] = [b"ph", b"cat", b"name", b"pid", b"tid", b"ts", b"dur", b"args", b"id"];

/// The position of the closing quote in `text`, which starts after the opening one. `seen` has the keys of the
/// event's earlier members, which cannot come again.
pub(crate) fn closing_quote(text: &[u8], place: JsonPlace, seen: &[&[u8]]) -> Option<usize> {
    memchr::memchr_iter(b'"', text).find(|&quote| ends_value(&text[quote + 1..], place, seen))
}

/// Whether the string has taken in the start of another event, so that its closing quote must be missing.
pub(crate) fn holds_an_event(content: &[u8]) -> bool {
    memchr::memmem::find_iter(content, br#""ph""#).any(|at| after(&content[at + 4..], b':').is_some())
}

fn ends_value(rest: &[u8], place: JsonPlace, seen: &[&[u8]]) -> bool {
    let first = |text: &[u8]| text.trim_ascii_start().first().copied();
    let closes =
        |close| after(rest, close).is_some_and(|rest| matches!(first(rest), None | Some(b',' | b'}' | b']')));
    let next_key = || after(rest, b',').and_then(key);
    match place {
        JsonPlace::Array => closes(b']') || after(rest, b',').is_some(),
        JsonPlace::Object => closes(b'}') || next_key().is_some(),
        JsonPlace::Event => {
            // A name may be JSON itself, so a brace ends the event only once the event has its time.
            let is_whole = seen.iter().any(|key| matches!(*key, b"ts" | b"args"));
            is_whole && closes(b'}')
                || next_key().is_some_and(|key| EVENT_KEYS.contains(&key) && !seen.contains(&key))
        }
    }
}

/// What follows `byte`, if that comes first.
fn after(text: &[u8], byte: u8) -> Option<&[u8]> {
    text.trim_ascii_start().strip_prefix(&[byte])
}

/// The key that `text` starts with.
fn key(text: &[u8]) -> Option<&[u8]> {
    let text = after(text, b'"')?;
    let (key, rest) = text.split_at(memchr::memchr(b'"', text)?);
    after(&rest[1..], b':').map(|_| key)
}
