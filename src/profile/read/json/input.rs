//! JSON text read a value at a time, so that a trace is never in memory whole.

use std::io::{self, Read};

use super::skim::{Flaw, Skimmer};
use crate::profile::read::source::UnpackedBytes;

const CHUNK_BYTES: usize = 1 << 20;
/// The most that one event, or one value beside the events, may take.
const MAX_VALUE_BYTES: usize = 128 << 20;

/// Why reading ended early.
#[derive(Debug)]
pub(crate) enum Stop {
    /// The text ends in the middle.
    CutShort,
    /// What is wrong at the input's [place](Input::place).
    Invalid(String),
    Io(io::Error),
}

pub(crate) struct Input<'a> {
    source: UnpackedBytes<'a>,
    buffer: Vec<u8>,
    position: usize,
    ended: bool,
    /// The compressed stream broke off, though the text may look whole.
    pub(crate) cut_short: bool,
    /// Where `buffer` starts, counting from 0.
    line: usize,
    column: usize,
}

impl<'a> Input<'a> {
    /// Looks through a byte-order mark.
    pub(crate) fn new(source: UnpackedBytes<'a>) -> Result<Self, Stop> {
        let mut input = Self {
            source,
            buffer: Vec::new(),
            position: 0,
            ended: false,
            cut_short: false,
            line: 0,
            column: 0,
        };
        input.refill()?;
        match input.buffer[..] {
            [0xef, 0xbb, 0xbf, ..] => drop(input.buffer.drain(..3)),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{' | b'[', 0, 1..=255, 0, ..] | [0, b'{' | b'[', ..] => {
                return Err(Stop::Invalid("the text is UTF-16; save it as UTF-8".to_owned()));
            }
            _ => {}
        }
        Ok(input)
    }

    /// The first bytes that have not been read yet.
    pub(crate) fn head(&self) -> &[u8] {
        &self.buffer[self.position..self.buffer.len().min(self.position + 256)]
    }

    /// The next byte that is not white space, or `None` at the end.
    pub(crate) fn peek(&mut self) -> Result<Option<u8>, Stop> {
        loop {
            match self.buffer.get(self.position) {
                Some(b' ' | b'\t' | b'\r' | b'\n') => self.position += 1,
                None if !self.ended => self.refill()?,
                next => return Ok(next.copied()),
            }
        }
    }

    /// Passes `byte` if it is next.
    pub(crate) fn skip(&mut self, byte: u8) -> Result<bool, Stop> {
        let found = self.peek()?.ok_or(Stop::CutShort)? == byte;
        self.position += usize::from(found);
        Ok(found)
    }

    /// Passes `byte`, which has to be next.
    pub(crate) fn expect(&mut self, byte: u8, expected: &str) -> Result<(), Stop> {
        if self.skip(byte)? { Ok(()) } else { Err(Stop::Invalid(format!("expected {expected}"))) }
    }

    /// Reads the next value with `read`, which is tried again if the text at hand ends too soon.
    /// Its inner error says why a value that is JSON makes no sense.
    pub(crate) fn value<T>(
        &mut self,
        mut read: impl FnMut(&mut Skimmer<'_>) -> Result<Result<T, String>, Flaw>,
    ) -> Result<T, Stop> {
        self.peek()?.ok_or(Stop::CutShort)?;
        loop {
            let rest = &self.buffer[self.position..];
            let mut skimmer = Skimmer::new(rest, !self.ended);
            match read(&mut skimmer) {
                Ok(value) => {
                    return value.inspect(|_| self.position += skimmer.position).map_err(Stop::Invalid);
                }
                Err(Flaw::Syntax(cause)) => {
                    self.position += skimmer.position;
                    return Err(Stop::Invalid(cause.to_owned()));
                }
                Err(Flaw::Unfinished) => {}
            }
            if self.ended {
                return Err(Stop::CutShort);
            }
            if rest.len() >= MAX_VALUE_BYTES {
                return Err(Stop::Invalid(format!("one value is longer than {} MiB", MAX_VALUE_BYTES >> 20)));
            }
            self.refill()?;
        }
    }

    /// `line 3, column 14`, in bytes and counting from 1.
    pub(crate) fn place(&self) -> String {
        let (line, column) = self.line_and_column();
        format!("line {}, column {}", line + 1, column + 1)
    }

    fn line_and_column(&self) -> (usize, usize) {
        let passed = &self.buffer[..self.position];
        let column =
            memchr::memrchr(b'\n', passed).map_or(self.column + passed.len(), |at| passed.len() - at - 1);
        (self.line + memchr::memchr_iter(b'\n', passed).count(), column)
    }

    /// At least doubles what is unread, so that a long value is tried only a few times.
    fn refill(&mut self) -> Result<(), Stop> {
        (self.line, self.column) = self.line_and_column();
        self.buffer.drain(..std::mem::take(&mut self.position));
        let wanted = self.buffer.len().max(CHUNK_BYTES);
        self.buffer.try_reserve_exact(wanted).map_err(|error| Stop::Io(error.into()))?;
        match self.source.by_ref().take(wanted as u64).read_to_end(&mut self.buffer) {
            Ok(read) => self.ended = read < wanted,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                (self.ended, self.cut_short) = (true, true)
            }
            Err(error) if self.source.is_gzip() && error.kind() == io::ErrorKind::InvalidInput => {
                self.position = self.buffer.len();
                return Err(Stop::Invalid(format!("the gzip data is damaged ({error})")));
            }
            Err(error) => return Err(Stop::Io(error)),
        }
        // After a crash, file systems fill what was never written with zeros.
        if self.buffer.last() == Some(&0) {
            self.end_at_zeros()?;
        }
        Ok(())
    }

    fn end_at_zeros(&mut self) -> Result<(), Stop> {
        let text = self.buffer.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let mut chunk = [0; 8192];
        loop {
            match self.source.read(&mut chunk) {
                // Something follows, so the zeros stay for the parser to object to.
                Ok(read) if chunk[..read].iter().any(|&byte| byte != 0) => {
                    self.buffer.extend_from_slice(&chunk[..read]);
                    return Ok(());
                }
                Ok(1..) => {}
                Err(error) if error.kind() == io::ErrorKind::FileTooLarge => return Err(Stop::Io(error)),
                Ok(0) | Err(_) => break,
            }
        }
        self.buffer.truncate(text);
        self.ended = true;
        Ok(())
    }
}
