//! Separates the ranks of a job that a tool has put into one trace.
//!
//! The ids that tie kernels to launches start again in each process, so no kernel may be tied across processes.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use foldhash::{HashMap, HashSet};

use super::tracks::FileTrack;
use crate::profile::read::resolve::Unresolved;

/// The slices of one process.
#[derive(Default)]
pub(super) struct TracePart {
    pub(super) found: Unresolved,
    pub(super) rank: Option<u32>,
    pub(super) note: Option<String>,
}

/// Gives one part unless the trace is of several ranks.
pub(super) fn split(found: Unresolved, tracks: &[FileTrack]) -> Vec<TracePart> {
    let Some((mut parts, of_pid)) = by_label(tracks).or_else(|| by_ids(&found, tracks)) else {
        return vec![TracePart { found, ..TracePart::default() }];
    };
    // What belongs to no rank, such as the profiler's own work, goes with the first.
    let of_track: Vec<_> = tracks.iter().map(|track| of_pid.get(&*track.pid).copied().unwrap_or(0)).collect();
    for part in &mut parts {
        part.found.zero_ns = found.zero_ns;
    }
    let mut of_entry = HashMap::default();
    for entry in found.entries {
        let part = of_track[entry.thread.id as usize];
        of_entry.insert(entry.id, part);
        parts[part].found.entries.push(entry);
    }
    for (activity, launch) in found.activities.into_iter().zip(found.launches) {
        let part = &mut parts[of_track[launch.track]].found;
        part.activities.push(activity);
        part.launches.push(launch);
    }
    let part_of = |entry| of_entry.get(&entry).copied().unwrap_or(0);
    for (id, entry) in found.operators {
        parts[part_of(entry)].found.operators.push((id, entry));
    }
    for (id, entry) in found.calls {
        parts[part_of(entry)].found.calls.push((id, entry));
    }
    parts
}

/// Empty parts, and the position among them of each `pid`.
type SplitPlan<'a> = (Vec<TracePart>, HashMap<&'a str, usize>);

/// Tools that merge traces add the rank to each `pid`: `[TP01] 83` or `83_rank1`.
fn label(pid: &str) -> Option<&str> {
    let is_digit = |c: char| c.is_ascii_digit();
    let label = if pid.starts_with(is_digit) {
        pid.trim_start_matches(is_digit)
    } else {
        pid.trim_end_matches(is_digit)
    };
    label.contains(is_digit).then_some(label)
}

fn by_label(tracks: &[FileTrack]) -> Option<SplitPlan<'_>> {
    let used = tracks.iter().filter(|track| track.has_launch_ids || track.stream.is_some());
    let labels: BTreeSet<_> = used.filter_map(|track| label(&track.pid)).collect();
    if labels.len() < 2 {
        return None;
    }
    let number = |label: &&str| label.split(|c: char| !c.is_ascii_digit()).find_map(|text| text.parse().ok());
    let are_ranks = labels.iter().filter_map(number).collect::<HashSet<u32>>().len() == labels.len();
    let parts = labels
        .iter()
        .map(|label| TracePart { rank: number(label).filter(|_| are_ranks), ..TracePart::default() });
    let positions: HashMap<_, _> = labels.iter().copied().zip(0..).collect();
    let of_pid = tracks.iter().filter_map(|track| Some((&*track.pid, *positions.get(label(&track.pid)?)?)));
    Some((parts.collect(), of_pid.collect()))
}

/// Without labels, a GPU belongs to the only process that has nearly all of its kernels' ids.
fn by_ids<'a>(found: &Unresolved, tracks: &'a [FileTrack]) -> Option<SplitPlan<'a>> {
    let hosts: BTreeSet<_> =
        tracks.iter().filter(|track| track.has_launch_ids).map(|track| &*track.pid).collect();
    if hosts.len() < 2 {
        return None;
    }
    let mut of_pid: HashMap<_, _> = hosts.iter().copied().zip(0..).collect();
    let has_calls = !found.calls.is_empty();
    let mut users: HashMap<NonZeroU64, BTreeSet<usize>> = HashMap::default();
    for &(id, entry) in if has_calls { &found.calls } else { &found.operators } {
        users
            .entry(id)
            .or_default()
            .extend(found.track_of(entry).and_then(|track| of_pid.get(&*tracks[track].pid)));
    }
    if users.values().all(|hosts| hosts.len() < 2) {
        return None;
    }

    let mut matches: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
    for launch in &found.launches {
        let counts = matches.entry(&tracks[launch.track].pid).or_insert_with(|| vec![0; hosts.len()]);
        let id = if has_calls { launch.call } else { launch.operator };
        for &host in id.and_then(|id| users.get(&id)).into_iter().flatten() {
            counts[host] += 1;
        }
    }
    let mut parts: Vec<_> = hosts.iter().map(|_| TracePart::default()).collect();
    for (gpu, counts) in matches.into_iter().filter(|(gpu, _)| !hosts.contains(gpu)) {
        let most = counts.iter().copied().max().unwrap_or(0);
        let likely: Vec<_> = (0..hosts.len()).filter(|&host| counts[host] * 10 >= most * 9).collect();
        if let [host] = likely[..] {
            of_pid.insert(gpu, host);
            continue;
        }
        let note = "Several processes in this file use the same launch ids, and it does not say whose each GPU \
                    is, so kernels are listed apart from operators. Read each rank's own file instead.";
        of_pid.insert(gpu, parts.len());
        parts.push(TracePart { note: Some(note.to_owned()), ..TracePart::default() });
        for host in likely {
            parts[host].note = Some(note.to_owned());
        }
    }
    Some((parts, of_pid))
}
