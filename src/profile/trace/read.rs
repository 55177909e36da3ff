//! Walks a trace in either JSON layout, and hands each event to what can make a profile of it.

use std::fmt::Display;
use std::io::Read;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::event::{Event, Whole};
use super::import::Importer;
use super::input::{Input, Stop};
use super::restore::Restorer;
use super::saved::HEADER_EVENT;
use crate::profile::Profile;
use crate::profile::escape::Printable;
use crate::{Error, ErrorKind, Result};

/// Reports number entries with 32 bits.
const MAX_EVENTS: u64 = u32::MAX as u64;

/// Gives at least one profile. `name` is what errors call the source.
pub(super) fn read(source: impl Read, name: &dyn Display) -> Result<Vec<Profile>> {
    let error = |stop, place: String| match stop {
        Stop::Io(error) => Error::io(format_args!("cannot read {name}"), error),
        Stop::Invalid(cause) => {
            Error::new(ErrorKind::InvalidData, format!("{name}, {place}: {}", Printable(&cause)))
        }
        Stop::CutShort => {
            Error::new(ErrorKind::InvalidData, format!("{name}, {place}: it ends before any event"))
        }
    };
    let mut input = Input::new(source).map_err(|stop| error(stop, "line 1, column 1".to_owned()))?;
    let mut trace = Trace::default();
    let cut_short = match trace.document(&mut input) {
        Ok(()) => input.cut_short,
        Err(Stop::CutShort) if trace.events > 0 => true,
        Err(stop) => return Err(error(stop, input.place())),
    };
    let mut profiles = trace.finish();
    if cut_short {
        let warning =
            format!("Warning: {name} is cut short at {}; what came after is missing.", input.place());
        profiles.iter_mut().for_each(|profile| profile.coverage.notes.push(warning.clone()));
    }
    Ok(profiles)
}

#[derive(Default)]
struct Trace {
    saved: Vec<Restorer>,
    /// Which of `saved` each `pid` stands for.
    pids: foldhash::HashMap<String, usize>,
    foreign: Importer,
    events: u64,
    base_ns: i64,
    rank: Option<u32>,
    host: Option<String>,
}

impl Trace {
    fn document(&mut self, input: &mut Input<'_>) -> Result<(), Stop> {
        if input.skip(b'[')? {
            self.events(input)?;
        } else {
            input.expect(b'{', "a Chrome trace, which is JSON and starts with `{` or `[`")?;
            self.members(input)?;
        }
        match input.peek()? {
            Some(_) => Err(Stop::Invalid("there is more text after the end of the trace".to_owned())),
            None if self.events > 0 && self.saved.is_empty() && self.foreign.events == 0 => {
                Err(Stop::Invalid("this is no Chrome trace: none of its events has a `ph`".to_owned()))
            }
            None => Ok(()),
        }
    }

    fn members(&mut self, input: &mut Input<'_>) -> Result<(), Stop> {
        #[derive(Deserialize)]
        struct Job {
            rank: Option<Whole>,
        }
        let mut has_events = false;
        items(input, b'}', |input| {
            let key: String = owned(input)?;
            input.expect(b':', "`:`")?;
            match key.as_str() {
                "traceEvents" => {
                    has_events = true;
                    input.expect(b'[', "`traceEvents` to be an array")?;
                    self.events(input)?;
                }
                "baseTimeNanoseconds" => {
                    self.base_ns = owned::<Whole>(input)?.0.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
                }
                "distributedInfo" => {
                    self.rank = owned::<Option<Job>>(input)?.and_then(|job| job.rank?.0.try_into().ok())
                }
                "host_name" => self.host = owned(input)?,
                _ => _ = owned::<IgnoredAny>(input)?,
            }
            Ok(())
        })?;
        if has_events {
            Ok(())
        } else {
            Err(Stop::Invalid("this is no Chrome trace: it has no `traceEvents`".to_owned()))
        }
    }

    fn events(&mut self, input: &mut Input<'_>) -> Result<(), Stop> {
        items(input, b']', |input| {
            if input.peek()?.is_some_and(|next| next != b'{') {
                return Err(Stop::Invalid("expected a trace event, which is an object".to_owned()));
            }
            input.value(|text| Ok(self.take(&text.parse()?)?))
        })
    }

    fn take(&mut self, event: &Event<'_>) -> Result<(), String> {
        self.events += 1;
        if self.events > MAX_EVENTS {
            return Err(format!("a trace may hold at most {MAX_EVENTS} events"));
        }
        if *event.ph.0 == *b"M" && event.name.0 == HEADER_EVENT.as_bytes() {
            self.saved.push(Restorer::new(event)?);
            self.pids.insert(event.pid().to_owned(), self.saved.len() - 1);
            Ok(())
        } else if let Some(&saved) = self.pids.get(event.pid()) {
            self.saved[saved].take(event)
        } else if event.entry.is_some() || event.activity.is_some() {
            Err(format!("the `{HEADER_EVENT}` event of this slice's process has to come before it"))
        } else if event.ph.0.is_empty() {
            // Some writers end their array with `{}`.
            Ok(())
        } else {
            self.foreign.take(event)
        }
    }

    fn finish(self) -> Vec<Profile> {
        let mut profiles: Vec<_> = self.saved.into_iter().map(Restorer::finish).collect();
        if profiles.is_empty() || self.foreign.has_slices() {
            let mut profile = self.foreign.finish(self.base_ns);
            (profile.process.rank, profile.process.host) = (self.rank, self.host);
            profiles.push(profile);
        }
        profiles
    }
}

/// The inside of an array or object, up to `close`. A comma may follow the last item, as the format allows.
fn items(
    input: &mut Input<'_>,
    close: u8,
    mut item: impl FnMut(&mut Input<'_>) -> Result<(), Stop>,
) -> Result<(), Stop> {
    while !input.skip(close)? {
        item(input)?;
        if !input.skip(b',')? {
            return input.expect(close, &format!("`,` or `{}`", char::from(close)));
        }
    }
    Ok(())
}

fn owned<T: DeserializeOwned>(input: &mut Input<'_>) -> Result<T, Stop> {
    input.value(|text| text.parse())
}
