//! Walks a trace in either JSON layout, and hands each event to what can make a profile of it.

use std::fmt::Display;
use std::io::{self, Read};

use serde::Deserialize;

use super::event::{Json, TraceEvent};
use super::import::Importer;
use super::restore::Restorer;
use crate::error::{Error, ErrorKind, Result};
use crate::model::text::bounded;
use crate::profile::Profile;
use crate::profile::read::foreign;
use crate::profile::read::json::input::{Input, Stop};
use crate::profile::read::source::UnpackedBytes;
use crate::profile::saved::HEADER_EVENT;
use crate::profile::text::escape::Printable;

/// Reports number entries with 32 bits.
const MAX_EVENTS: u64 = u32::MAX as u64;

/// Gives at least one profile. `name` is what errors call the source.
pub(crate) fn read(
    file: Box<dyn Read + '_>,
    name: &dyn Display,
    max_bytes: Option<u64>,
) -> Result<Vec<Profile>> {
    let invalid = |place: &str, cause: &str| {
        Error::new(ErrorKind::InvalidData, format!("{name}, {place}: {}", Printable(cause)))
    };
    let error = |stop, place: &str| match stop {
        Stop::Io(error) => read_error(name, error),
        Stop::Invalid(cause) => invalid(place, &cause),
        Stop::CutShort => invalid(place, "it ends before any event"),
    };
    let input = UnpackedBytes::new(file, max_bytes).map_err(Stop::Io).and_then(Input::new);
    let mut input = input.map_err(|stop| error(stop, "line 1, column 1"))?;
    let (mut trace, head) = (Trace::default(), input.head().to_vec());
    let cut_short = match trace.documents(&mut input) {
        Ok(()) => input.cut_short,
        Err(Stop::CutShort) if trace.events > 0 => true,
        Err(stop) => {
            return Err(match foreign::describe(&head, &name.to_string()) {
                Some(advice) if trace.events == 0 => {
                    Error::new(ErrorKind::InvalidData, format!("{name}: {advice}"))
                }
                _ => error(stop, &input.place()),
            });
        }
    };
    let mut warnings = Vec::new();
    if trace.with_bare_quotes > 0 {
        let count = trace.with_bare_quotes;
        warnings.push(format!(
            "Events with quotes that are missing or not escaped, which were read as text: {count}."
        ));
    }
    if cut_short {
        warnings
            .push(format!("Warning: {name} is cut short at {}; what came after is missing.", input.place()));
    }
    let mut profiles = trace.finish();
    for profile in &mut profiles {
        profile.coverage.notes.extend_from_slice(&warnings);
    }
    Ok(profiles)
}

pub(crate) fn read_error(name: &dyn Display, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::FileTooLarge => Error::new(ErrorKind::InvalidData, format!("{name}: {error}")),
        _ => Error::io(format_args!("cannot read {name}"), error),
    }
}

#[derive(Default)]
struct Trace {
    saved: Vec<Restorer>,
    /// Which of `saved` each `pid` stands for.
    pids: foldhash::HashMap<Vec<u8>, usize>,
    foreign: Importer,
    about: About,
    /// The profiles of earlier documents.
    imported: Vec<Profile>,
    events: u64,
    has_phases: bool,
    with_bare_quotes: u64,
}

/// What torch.profiler writes beside the events.
#[derive(Default)]
struct About {
    base_ns: i64,
    rank: Option<u32>,
    host: Option<String>,
    devices: Vec<DeviceNameAndId>,
}

#[derive(Deserialize)]
struct DeviceNameAndId {
    id: u32,
    name: String,
}

impl Trace {
    /// A file can hold several documents: Triton's Proton writes one for each stream, and `cat` one for each rank.
    fn documents(&mut self, input: &mut Input<'_>) -> Result<(), Stop> {
        loop {
            if input.skip(b'[')? {
                self.events(input)?;
            } else {
                input.expect(b'{', "a Chrome trace, which is JSON and starts with `{` or `[`")?;
                self.members(input)?;
            }
            match input.peek()? {
                Some(b'{' | b'[') => {}
                Some(_) => {
                    return Err(Stop::Invalid("there is more text after the end of the trace".to_owned()));
                }
                None if self.events > 0 && !self.has_phases => {
                    return Err(Stop::Invalid(
                        "this is no Chrome trace: none of its events has a `ph`".to_owned(),
                    ));
                }
                None => return Ok(()),
            }
            self.pids.clear();
            // Ids start again in each process's trace, so a whole one is not mixed with the next.
            if self.foreign.has_launches() || self.foreign.has_slices() && self.about.rank.is_some() {
                self.finish_import();
            }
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

    fn member(&mut self, key: &str, json: Json<'_>) -> Result<(), String> {
        match key {
            "baseTimeNanoseconds" => {
                self.about.base_ns =
                    json.whole(key)?.unwrap_or(0).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
            }
            "distributedInfo" => {
                let mut rank = Json::default();
                json.members(key, |key, value| rank = if key == b"rank" { value } else { rank })?;
                self.about.rank = rank.whole("rank")?.and_then(|rank| rank.try_into().ok());
            }
            "host_name" => self.about.host = json.present().map(|host| bounded(host.text())),
            // Only the names are wanted, and a trace can do without them.
            "deviceProperties" => self.about.devices = json.parse(key).unwrap_or_default(),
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
                let mut event = TraceEvent::default();
                self.with_bare_quotes += u64::from(event.read(skimmer)?);
                Ok(self.take(&event))
            })
        })
    }

    fn take(&mut self, event: &TraceEvent<'_>) -> Result<(), String> {
        self.events += 1;
        self.has_phases |= !event.ph.0.is_empty();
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

    fn finish_import(&mut self) {
        let About { base_ns, rank, host, devices } = std::mem::take(&mut self.about);
        let mut importer = std::mem::take(&mut self.foreign);
        importer.device_names = devices.into_iter().map(|device| (device.id, bounded(device.name))).collect();
        let mut profiles = importer.finish(base_ns);
        // A tool that merges ranks copies these from one of them.
        if let [only] = &mut profiles[..] {
            (only.process.rank, only.process.host) = (rank, host);
        }
        self.imported.append(&mut profiles);
    }

    fn finish(mut self) -> Vec<Profile> {
        if self.foreign.has_slices() || self.saved.is_empty() && self.imported.is_empty() {
            self.finish_import();
        }
        self.saved.into_iter().map(Restorer::finish).chain(self.imported).collect()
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
