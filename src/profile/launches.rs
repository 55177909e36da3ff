//! Matches the GPU's work with the calls that launched it, and finds what is missing on either side.

use foldhash::{HashMap, HashSet};

use super::data::Profile;
use super::measure::Tree;
use super::roles::{CallRole, Role};

pub(crate) struct Launches {
    /// For each activity, when it was launched. If the profile does not say, this is the latest time that is possible.
    /// It is `None` for work that was already queued when the recording began.
    pub(super) at_ns: Vec<Option<u64>>,
    /// For each activity, when its launch call had surely returned. It is 0 if the profile does not show that.
    pub(super) returned_ns: Vec<u64>,
    /// The times, in order, of the launch calls whose kernels have no record.
    pub(super) lost_ns: Vec<u64>,
}

impl Launches {
    pub(super) fn of(tree: &Tree<'_>) -> Self {
        let profile = tree.profile;
        let exited_ns = |activity: usize| match tree.launcher(activity) {
            Some(entry) if !profile.activities[activity].in_graph => profile.entries[entry].host_end_ns(),
            _ => 0,
        };
        let mut returned_ns: Vec<_> = (0..profile.activities.len()).map(exited_ns).collect();
        let lost_ns = match_calls(profile, |activity, at_ns| returned_ns[activity] = at_ns);
        Self { at_ns: launch_times(tree), returned_ns, lost_ns }
    }
}

/// Gives `returned` each activity that has a launch call, with the end of that call. Returns the start of each launch
/// call that has no activity.
pub(super) fn match_calls(profile: &Profile, mut returned: impl FnMut(usize, u64)) -> Vec<u64> {
    let mut launched: Vec<_> =
        profile.work().filter_map(|(index, work)| Some((work.launch_ns?, index))).collect();
    // Some formats list calls and kernels without tying them together, so nothing can be said to be missing.
    if launched.is_empty() && profile.work().next().is_some() {
        return Vec::new();
    }
    launched.sort_unstable();
    let mut launched = launched.into_iter().peekable();
    let (mut lost, mut capturing) = (Vec::new(), HashSet::default());
    let (mut last_matched_ns, mut outer_calls) = (None, HashMap::default());
    for (entry, role) in profile.entries.iter().zip(&profile.roles) {
        let Role::Call(call) = role else { continue };
        let start_ns = entry.host_start_ns;
        while let Some((launch_ns, activity)) = launched.next_if(|&(launch_ns, _)| launch_ns <= start_ns) {
            if launch_ns == start_ns {
                returned(activity, entry.host_end_ns());
                last_matched_ns = Some(start_ns);
            }
        }
        let has_record = last_matched_ns == Some(start_ns);
        match call {
            CallRole::BeginCapture => drop(capturing.insert(entry.thread.id)),
            CallRole::EndCapture => capturing.clear(),
            CallRole::KernelLaunch | CallRole::GraphLaunch if capturing.is_empty() => {
                // A runtime call and the driver call inside it are one launch, and the kernel may name either.
                match outer_calls.get(&entry.thread.id) {
                    Some(&(outer, position)) if entry.parent == Some(outer) => {
                        if has_record {
                            lost[position] = None;
                        }
                    }
                    _ => {
                        outer_calls.insert(entry.thread.id, (entry.id, lost.len()));
                        lost.push(if has_record { None } else { Some(start_ns) });
                    }
                }
            }
            _ => {}
        }
    }
    lost.into_iter().flatten().collect()
}

/// The times for [`Launches::at_ns`].
///
/// A stream runs its work in the order of launching. So work with no known launch was launched no later than the next
/// work of its stream. If it ran before all work with a known launch, it was queued before the recording began, unless
/// its launches are missing later on as well.
fn launch_times(tree: &Tree<'_>) -> Vec<Option<u64>> {
    let profile = tree.profile;
    let is_known =
        |index: usize| profile.activities[index].launch_ns.is_some() || tree.launcher(index).is_some();
    let mut at_ns: Vec<_> = (0..profile.activities.len()).map(|index| Some(tree.launch_ns(index))).collect();
    if profile.work().all(|(index, _)| is_known(index)) {
        return at_ns;
    }
    let mut first_known = HashMap::default();
    for (index, work) in profile.work().filter(|&(index, _)| is_known(index)) {
        first_known.entry(work.track.key()).or_insert(index);
    }
    let Some(&first_of_all) = first_known.values().min() else { return at_ns };
    let (mut next_launch_ns, mut never_traced) = (HashMap::default(), HashSet::default());
    for (index, work) in profile.work().rev() {
        let stream = work.track.key();
        let is_leading = index < *first_known.get(&stream).unwrap_or(&first_of_all);
        if is_known(index) {
            next_launch_ns.insert(stream, tree.launch_ns(index));
        } else if is_leading && !never_traced.contains(&work.name) {
            at_ns[index] = None;
        } else {
            never_traced.insert(&work.name);
            at_ns[index] =
                Some(next_launch_ns.get(&stream).map_or(work.start_ns, |&ns| work.start_ns.min(ns)));
        }
    }
    at_ns
}
