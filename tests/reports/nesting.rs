//! Checks a timeline as a viewer reads it.

use std::collections::HashMap;

use serde_json::Value;

/// Each track's slices as start and end in nanoseconds, read through an f64 as a viewer does.
pub fn tracks(events: &[Value]) -> HashMap<u64, Vec<(i64, i64)>> {
    let ns = |micros: &Value| (micros.as_f64().unwrap() * 1e3).round() as i64;
    let mut tracks: HashMap<_, Vec<_>> = HashMap::new();
    for slice in events.iter().filter(|event| event["ph"] == "X") {
        let start = ns(&slice["ts"]);
        tracks.entry(slice["tid"].as_u64().unwrap()).or_default().push((start, start + ns(&slice["dur"])));
    }
    tracks
}

pub fn assert_slices_nest(events: &[Value]) {
    for (tid, mut slices) in tracks(events) {
        slices.sort_by_key(|&(start, end)| (start, -end));
        let mut open = Vec::new();
        for (start, end) in slices {
            while open.pop_if(|outer| *outer <= start).is_some() {}
            assert!(open.last().is_none_or(|&outer| end <= outer), "{start}..{end} crosses a slice on {tid}");
            open.push(end);
        }
    }
}
