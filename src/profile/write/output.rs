//! Writes the events of a Chrome trace as JSON, with every time exact to the nanosecond.

use std::fmt;
use std::io::{self, Write};

use serde::Serialize;

use super::overlap::Slice;
use crate::profile::saved::{Args, SELF_TIME_KEY};
use crate::profile::{Fields, Lag};

/// The array of events.
pub(super) struct EventWriter<'a> {
    out: &'a mut dyn Write,
    pub(super) base_ns: u64,
    pub(super) pid: u64,
    separator: &'static str,
    arrows: u64,
}

impl<'a> EventWriter<'a> {
    pub(super) fn new(out: &'a mut dyn Write, base_ns: u64) -> Self {
        Self { out, base_ns, pid: 0, separator: "\n", arrows: 0 }
    }

    /// Writes an event's first members. The caller closes it.
    pub(super) fn open(&mut self, phase: char, name: &str, tid: u64, at_ns: u64) -> io::Result<()> {
        let (separator, pid) = (std::mem::replace(&mut self.separator, ",\n"), self.pid);
        let ts = Micros(at_ns - self.base_ns);
        write!(self.out, r#"{separator}{{"ph":"{phase}","pid":{pid},"tid":{tid},"ts":{ts}"#)?;
        self.member("name", name)
    }

    pub(super) fn member(&mut self, key: &str, value: impl Serialize) -> io::Result<()> {
        write!(self.out, r#","{key}":"#)?;
        Ok(serde_json::to_writer(&mut *self.out, &value)?)
    }

    pub(super) fn close(&mut self) -> io::Result<()> {
        self.out.write_all(b"}")
    }

    pub(super) fn metadata(&mut self, name: &str, tid: u64, args: impl Serialize) -> io::Result<()> {
        self.open('M', name, tid, self.base_ns)?;
        self.member("args", args)?;
        self.close()
    }

    pub(super) fn open_slice(
        &mut self,
        category: &str,
        name: &str,
        tid: u64,
        slice: &Slice,
    ) -> io::Result<()> {
        self.open('X', name, tid, slice.start_ns)?;
        write!(self.out, r#","dur":{},"cat":"{category}""#, Micros(slice.end_ns - slice.start_ns))
    }

    /// Writes `args`: the self time, which readers expect first, the lag, and the span's fields.
    pub(super) fn args(&mut self, self_ns: u64, lag: Option<Lag>, fields: &Fields) -> io::Result<()> {
        write!(self.out, r#","args":{{"{SELF_TIME_KEY}":{}"#, Micros(self_ns))?;
        if let Some(lag) = lag {
            let (start, end) = (Micros(lag.start_ns), Micros(lag.end_ns));
            write!(self.out, r#","lag at start (us)":{start},"lag at end (us)":{end}"#)?;
        }
        for (name, value) in fields.iter() {
            self.out.write_all(b",")?;
            serde_json::to_writer(&mut *self.out, name)?;
            self.out.write_all(b":")?;
            serde_json::to_writer(&mut *self.out, &Args(value))?;
        }
        self.close()
    }

    /// A slice of one nanosecond for arrows to start from. An instant would be drawn as a wide mark over its
    /// neighbours.
    pub(super) fn launch(&mut self, name: &str, at: Point) -> io::Result<()> {
        for (phase, at_ns) in [('B', at.ns), ('E', at.ns + 1)] {
            self.open(phase, name, at.tid, at_ns)?;
            self.out.write_all(br#","cat":"launch"}"#)?;
        }
        Ok(())
    }

    /// Each end binds to the slice that started last on its track.
    pub(super) fn arrow(&mut self, from: Point, to: Point) -> io::Result<()> {
        self.arrows += 1;
        self.open('s', "gpu", from.tid, from.ns)?;
        write!(self.out, r#","cat":"flow","id":{}}}"#, self.arrows)?;
        self.open('f', "gpu", to.tid, to.ns)?;
        write!(self.out, r#","cat":"flow","id":{},"bp":"e"}}"#, self.arrows)
    }
}

/// A time on a track.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub(super) tid: u64,
    pub(super) ns: u64,
}

/// Nanoseconds, written exactly as microseconds.
struct Micros(u64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
