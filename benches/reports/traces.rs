//! Long traces to read.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;

use serde_json::json;
use tracing_cuda::Profile;

/// About what a timed entry takes in a saved profile.
pub const TIMED_ENTRY_BYTES: usize = 780;

/// The real trace in `tests/data`, over and over with new times and ids.
pub fn write_torch(path: &Path, bytes: usize) {
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/traces/encoder-layer.trace.json.gz");
    let mut text = String::new();
    flate2::read::GzDecoder::new(File::open(sample).unwrap()).read_to_string(&mut text).unwrap();
    let events = &text[text.find("\"traceEvents\": [").unwrap() + 16..text.rfind(']').unwrap()];
    // Each of these is followed by a whole number that a round has to raise, and by how much.
    let raised = [("\"ts\": ", 10_000), ("\"External id\": ", 1000), ("\"correlation\": ", 1000)];
    let mut marks: Vec<(usize, u64)> = (raised.into_iter())
        .flat_map(|(key, step)| events.match_indices(key).map(move |(at, _)| (at + key.len(), step)))
        .collect();
    marks.sort_unstable();

    let mut out = BufWriter::new(File::create(path).unwrap());
    for round in 0..(bytes / events.len()).max(1) as u64 {
        out.write_all(if round == 0 { b"{\"traceEvents\": [" } else { b"," }).unwrap();
        let mut done = 0;
        for &(at, step) in &marks {
            let end = at + events[at..].find(|c: char| !c.is_ascii_digit()).unwrap();
            write!(out, "{}{}", &events[done..at], events[at..end].parse::<u64>().unwrap() + round * step)
                .unwrap();
            done = end;
        }
        out.write_all(&events.as_bytes()[done..]).unwrap();
    }
    out.write_all(b"]}").unwrap();
    out.flush().unwrap();
}

/// A recording of steps with 99 spans each, of 10 names and with one field.
pub fn recording(entries: u64, timed: bool) -> Profile {
    let sites: Vec<_> = (0..11).map(|n| json!({ "name": format!("span_{n}"), "target": "model" })).collect();
    let header = json!({
        "version": 1, "base_seconds": 1_790_000_000, "process": { "pid": 471_100 }, "sites": sites,
        "over_limit": 0, "lost": {}, "open": 0, "notes": [], "threads": [{ "id": 471_100 }],
        "tracks": [{ "stream_id": 7, "device_index": 0, "device_name": "", "device_id": "" }],
    });
    let (reader, writer) = std::io::pipe().unwrap();
    std::thread::spawn(move || {
        let mut out = BufWriter::with_capacity(1 << 16, writer);
        write!(out, r#"[{{"ph":"M","name":"tracing_cuda_profile","args":{header}}}"#).unwrap();
        for index in 0..entries {
            let (id, slot, ts) = (index + 1, index % 100, index * 20);
            let (place, dur) = match slot {
                0 => (r#""step":true,"site":10"#.to_owned(), 2000),
                _ => (format!(r#""parent":{},"site":{}"#, id - slot, slot % 10), 15),
            };
            let (start, total) = (ts * 1000 + 4000, dur * 1000);
            let gpu = match timed {
                true => format!(
                    r#""gpu":{{"track":0,"start_ns":{start},"total_ns":{total},"self_ns":15000,"lag_ns":[4000,4000,6000]}}"#
                ),
                false => r#""untimed":"unbound""#.to_owned(),
            };
            let (args, entry) =
                (format!(r#"{{"layer":{slot}}}"#), format!(r#"{{"id":{id},{place},"thread":0,{gpu}}}"#));
            write!(out, r#",{{"ph":"X","ts":{ts},"dur":{dur},"args":{args},"entry":{entry}}}"#).unwrap();
        }
        out.write_all(b"]").unwrap();
    });
    Profile::read_all(reader, "made up").unwrap().remove(0)
}

/// The floor: the same file through serde_json, keeping nothing.
pub fn skip(path: &str) {
    serde_json::from_slice::<serde::de::IgnoredAny>(&std::fs::read(path).unwrap()).unwrap();
}
