//! Finds where JSON values begin and end, without decoding them.
//!
//! Most of a trace is never needed, and reading whole events with serde_json took twice as long. Structure is
//! checked here; a string or number is checked when it is used, so an `inf` that nobody reads does no harm.

use super::bare_quotes::{self, JsonPlace};

/// As in serde_json.
const MAX_DEPTH: u32 = 128;
/// The longest object in which bare quotes are looked past.
const MAX_LOOSE_BYTES: usize = 1 << 20;

/// The bytes that a number, `true` or `null` is made of. A table is faster than comparing.
const IN_WORD: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0u8);
    while byte.is_ascii() {
        table[byte as usize] = byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'+' | b'_');
        byte += 1;
    }
    table
};

#[derive(Clone, Copy)]
pub(crate) enum Flaw {
    /// The text ends inside the value.
    Unfinished,
    /// What is wrong at the skimmer's position.
    Syntax(&'static str),
}

pub(crate) struct Skimmer<'a> {
    text: &'a [u8],
    pub(crate) position: usize,
    /// Whether the file goes on after `text`.
    has_more: bool,
    /// The keys so far of the outermost object, while `LENIENT`.
    keys: Vec<&'a [u8]>,
}

impl<'a> Skimmer<'a> {
    pub(crate) fn new(text: &'a [u8], has_more: bool) -> Self {
        Self { text, position: 0, has_more, keys: Vec::new() }
    }

    /// Passes an object as JSON, and if that fails, again with bare quotes let into its
    /// strings. `member` gets each key, without its quotes, and the text of its value, which stands in `place`.
    /// Returns whether the second try was needed. If both fail, the error
    /// is the first one.
    #[inline]
    pub(crate) fn loose_object(
        &mut self,
        place: JsonPlace,
        mut member: impl FnMut(&'a [u8], &'a [u8]),
    ) -> Result<bool, Flaw> {
        let start = self.position;
        let flaw = match self.object_at::<false>(0, place, &mut member) {
            Ok(()) => return Ok(false),
            Err(Flaw::Unfinished) => return Err(Flaw::Unfinished),
            Err(flaw) => flaw,
        };
        let mut again = Self { position: start, ..Self::new(self.text, self.has_more) };
        match again.object_at::<true>(0, place, &mut member) {
            Ok(()) => {
                self.position = again.position;
                Ok(true)
            }
            // The rest of a real event is near, so more text would not help.
            Err(Flaw::Unfinished) if self.text.len() - start < MAX_LOOSE_BYTES && self.has_more => {
                Err(Flaw::Unfinished)
            }
            Err(_) => Err(flaw),
        }
    }

    /// The text of the next value.
    pub(crate) fn value(&mut self) -> Result<&'a [u8], Flaw> {
        self.value_at::<false>(0, JsonPlace::Object)
    }

    /// With `LENIENT`, strings may hold quotes that are not escaped, and arguments may lack their quotes.
    #[inline(always)]
    fn value_at<const LENIENT: bool>(&mut self, depth: u32, place: JsonPlace) -> Result<&'a [u8], Flaw> {
        let (first, start) = (self.peek()?, self.position);
        match first {
            b'"' if LENIENT => self.loose_string(place)?,
            b'"' => self.string()?,
            // torch.profiler leaves out some empty values.
            b',' | b'}' | b']' => {}
            b'{' | b'[' => self.nested::<LENIENT>(first, depth + 1)?,
            _ if LENIENT && place != JsonPlace::Event => self.loose_word()?,
            _ => self.word()?,
        }
        Ok(&self.text[start..self.position])
    }

    fn nested<const LENIENT: bool>(&mut self, first: u8, depth: u32) -> Result<(), Flaw> {
        if depth > MAX_DEPTH {
            return Err(Flaw::Syntax("values are nested more than 128 deep"));
        }
        if first == b'{' {
            return self.object_at::<LENIENT>(depth, JsonPlace::Object, &mut |_, _| {});
        }
        self.position += 1;
        while !self.skip(b']')? {
            self.value_at::<LENIENT>(depth, JsonPlace::Array)?;
            if !self.skip(b',')? {
                return self.expect(b']', "expected `,` or `]`");
            }
        }
        Ok(())
    }

    fn object_at<const LENIENT: bool>(
        &mut self,
        depth: u32,
        place: JsonPlace,
        member: &mut impl FnMut(&'a [u8], &'a [u8]),
    ) -> Result<(), Flaw> {
        self.expect(b'{', "expected an object")?;
        while self.peek()? == b'"' {
            let start = self.position;
            self.string()?;
            let key = &self.text[start + 1..self.position - 1];
            self.expect(b':', "expected `:`")?;
            if LENIENT && depth == 0 {
                self.keys.push(key);
            }
            member(key, self.value_at::<LENIENT>(depth, place)?);
            if !self.skip(b',')? {
                return self.expect(b'}', "expected `,` or `}`");
            }
        }
        self.expect(b'}', "expected a key in double quotes")
    }

    #[inline(always)]
    fn string(&mut self) -> Result<(), Flaw> {
        let mut at = self.position + 1;
        loop {
            while let Some(&chunk) = self.text.get(at..).and_then(<[u8]>::first_chunk) {
                let plain = plain_bytes(u64::from_le_bytes(chunk));
                at += plain;
                if plain < 8 {
                    break;
                }
            }
            match self.text.get(at).ok_or(Flaw::Unfinished)? {
                b'"' => {
                    self.position = at + 1;
                    return Ok(());
                }
                b'\\' => at += 2,
                0 => {
                    self.position = at;
                    return Err(Flaw::Syntax("a string holds a zero byte"));
                }
                _ => at += 1,
            }
        }
    }

    #[cold]
    fn loose_string(&mut self, place: JsonPlace) -> Result<(), Flaw> {
        let rest = &self.text[self.position + 1..];
        let length = bare_quotes::closing_quote(rest, place, &self.keys).ok_or(Flaw::Unfinished)?;
        if bare_quotes::holds_an_event(&rest[..length]) || rest[..length].contains(&0) {
            return Err(Flaw::Syntax("a string has no end"));
        }
        self.position += length + 2;
        Ok(())
    }

    /// An argument that was written without its quotes, such as `my group` or `-nan(ind)`.
    #[cold]
    fn loose_word(&mut self) -> Result<(), Flaw> {
        let ends = |byte: &u8| b",{}[]\":\n\0".contains(byte);
        self.position += self.text[self.position..].iter().position(ends).ok_or(Flaw::Unfinished)?;
        Ok(())
    }

    /// A number, `true`, `null` and the like.
    #[inline(always)]
    fn word(&mut self) -> Result<(), Flaw> {
        let ends = |&byte: &u8| !IN_WORD[usize::from(byte)];
        let length = self.text[self.position..].iter().position(ends).ok_or(Flaw::Unfinished)?;
        self.position += length;
        if length == 0 { Err(Flaw::Syntax("expected a value")) } else { Ok(()) }
    }

    /// The next byte that is not white space.
    #[inline(always)]
    fn peek(&mut self) -> Result<u8, Flaw> {
        loop {
            match *self.text.get(self.position).ok_or(Flaw::Unfinished)? {
                byte @ b'!'.. => return Ok(byte),
                b' ' | b'\t' | b'\r' => self.position += 1,
                // torch.profiler indents every line, so spaces after a line break are passed eight bytes at a time.
                b'\n' => {
                    let next = self.text[self.position + 1..]
                        .first_chunk()
                        .map_or(0, |&next| u64::from_le_bytes(next));
                    self.position += 1 + (next ^ u64::from_le_bytes([b' '; 8])).trailing_zeros() as usize / 8;
                }
                byte => return Ok(byte),
            }
        }
    }

    #[inline(always)]
    fn skip(&mut self, byte: u8) -> Result<bool, Flaw> {
        if self.peek()? != byte {
            return Ok(false);
        }
        self.position += 1;
        Ok(true)
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8, otherwise: &'static str) -> Result<(), Flaw> {
        if self.skip(byte)? { Ok(()) } else { Err(Flaw::Syntax(otherwise)) }
    }
}

/// How many of eight bytes come before the first quote, backslash or zero. Most strings are too short for memchr.
fn plain_bytes(bytes: u64) -> usize {
    const ONES: u64 = u64::MAX / 255;
    // Subtracting one sets the high bit of the lowest byte that is zero.
    let find = |byte: u8| {
        let zero_if_equal = bytes ^ (ONES * u64::from(byte));
        zero_if_equal.wrapping_sub(ONES) & !zero_if_equal & (ONES << 7)
    };
    (find(b'"') | find(b'\\') | find(0)).trailing_zeros() as usize / 8
}
