//! Walks a trace in either JSON layout, and hands each event to what can make a profile of it.

use std::fmt::Display;
use std::io::Read;

use super::event::{Event, Json};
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
    pids: foldhash::HashMap<Vec<u8>, usize>,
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
        let mut has_events = false;
        items(input, b'}', |input| {
            let key: String = read_value(input, |json| json.parse("a key"))?;
            input.expect(b':', "`:`")?;
            if key != "traceEvents" {
                return read_value(input, |json| self.member(&key, json));
            }
            has_events = true;
            input.expect(b'[', "`traceEvents` to be an array")?;
            self.events(input)
        })?;
        if has_events {
            Ok(())
        } else {
            Err(Stop::Invalid("this is no Chrome trace: it has no `traceEvents`".to_owned()))
        }
    }

    /// What torch.profiler writes beside the events.
    fn member(&mut self, key: &str, json: Json<'_>) -> Result<(), String> {
        match key {
            "baseTimeNanoseconds" => {
                self.base_ns = json.whole(key)?.unwrap_or(0).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
            }
            "distributedInfo" => {
                let mut rank = Json::default();
                json.members(key, |key, value| rank = if key == b"rank" { value } else { rank })?;
                self.rank = rank.whole("rank")?.and_then(|rank| rank.try_into().ok());
            }
            "host_name" => self.host = json.parse(key)?,
            _ => {}
        }
        Ok(())
    }

    fn events(&mut self, input: &mut Input<'_>) -> Result<(), Stop> {
        items(input, b']', |input| {
            if input.peek()?.is_some_and(|next| next != b'{') {
                return Err(Stop::Invalid("expected a trace event, which is an object".to_owned()));
            }
            input.value(|skimmer| {
                let mut event = Event::default();
                event.read(skimmer).map(|()| self.take(&event))
            })
        })
    }

    fn take(&mut self, event: &Event<'_>) -> Result<(), String> {
        self.events += 1;
        if self.events > MAX_EVENTS {
            return Err(format!("a trace may hold at most {MAX_EVENTS} events"));
        }
        if event.ph.unquoted() == b"M" && event.name.unquoted() == HEADER_EVENT.as_bytes() {
            self.saved.push(Restorer::new(event)?);
            self.pids.insert(event.pid.unquoted().to_owned(), self.saved.len() - 1);
            Ok(())
        } else if let Some(&saved) = self.pids.get(event.pid.unquoted()) {
            self.saved[saved].take(event)
        } else if event.entry.present().or(event.activity.present()).is_some() {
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

fn read_value<T>(
    input: &mut Input<'_>,
    mut decode: impl FnMut(Json<'_>) -> Result<T, String>,
) -> Result<T, Stop> {
    input.value(|skimmer| skimmer.value().map(|text| decode(Json(text))))
}
