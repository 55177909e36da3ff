//! Checks another profiler's records before any report believes them. What is impossible is left out, and counted.

use foldhash::HashMap;

use crate::profile::activity::Activity;
use crate::profile::data::Profile;
use crate::profile::launches::{Launches, match_calls};
use crate::profile::measure::Tree;
use crate::profile::roles::{CallRole, Role};
use crate::profile::text::format::{count, format_ns};

const HOUR_NS: u64 = 3_600_000_000_000;
/// The host's clock and the GPU's may disagree by this much.
const CLOCK_ERROR_NS: u64 = 1_000_000;
/// A record is believed if it is less than this many times as long as the median of the others of its name.
const USUAL_FACTOR: u64 = 4;

/// Removes the records that cannot be true, and notes what the profile lacks. `zero_ns` is the time that the file wrote
/// as 0.
pub(super) fn check(profile: &mut Profile, zero_ns: Option<u64>) {
    let lost_ns = match_calls(profile, |_, _| {});
    if let Some(&first_ns) = lost_ns.first() {
        let come_last = profile
            .work()
            .filter_map(|(_, work)| work.launch_ns)
            .max()
            .is_some_and(|last_ns| last_ns < first_ns);
        profile.add_note(format!(
            "The trace has no kernel record for {}{}, so kernel times are too low.",
            if come_last { "its last " } else { "" },
            count(lost_ns.len() as u64, "launch call")
        ));
    }
    let timeless = remove(profile, &without_times(profile, zero_ns));
    if !timeless.is_empty() {
        profile.add_note(format!(
            "Records of the GPU's work with a time of zero are left out: {}.",
            timeless.len()
        ));
    }
    let too_long = remove(profile, &too_long(profile));
    if !too_long.is_empty() {
        profile.add_note(format!(
            "Records of an impossible length, which outlast later work on their stream or a wait for the device, are \
             left out: {}, of {} in all.",
            too_long.len(),
            total(too_long.iter()),
        ));
    }

    let has_launch = |activity: &Activity| activity.launch_ns.is_some() || activity.entry.is_some();
    let unlaunched = profile.work().filter(|(_, work)| !has_launch(work)).count();
    if unlaunched > 0 && profile.work().any(|(_, work)| has_launch(work)) {
        let launches = Launches::of(&Tree::new(profile));
        let early = profile.work().filter(|&(index, _)| launches.at_ns[index].is_none()).count();
        let time = total(profile.work().map(|(_, work)| work).filter(|work| !has_launch(work)));
        let why = match early {
            0 => String::new(),
            _ if early == unlaunched => {
                " They were queued before the recording began, and are in no step.".to_owned()
            }
            _ => format!(" Of those, {early} were queued before the recording began, and are in no step."),
        };
        profile.add_note(format!(
            "The trace has no launch for {unlaunched} of its kernels, copies and fills ({time}).{why}"
        ));
    }
}

fn total<'a>(activities: impl Iterator<Item = &'a Activity>) -> String {
    format_ns(activities.fold(0, |sum, activity| activity.duration_ns.saturating_add(sum)))
}

/// Takes out the activities at `positions`, which are in order.
fn remove(profile: &mut Profile, positions: &[usize]) -> Vec<Activity> {
    let removed = positions.iter().map(|&index| profile.activities[index].clone()).collect();
    if !positions.is_empty() {
        let all = std::mem::take(&mut profile.activities).into_iter().enumerate();
        let kept = all.filter(|(index, _)| positions.binary_search(index).is_err());
        profile.set_activities(kept.map(|(_, activity)| activity).collect());
    }
    removed
}

/// CUPTI writes zero for a time that it could not take. A trace whose clock starts at zero may have real work there.
fn without_times(profile: &Profile, zero_ns: Option<u64>) -> Vec<usize> {
    let starts = profile.entries.iter().map(|entry| entry.host_start_ns);
    let starts = starts.chain(profile.activities.iter().map(|activity| activity.start_ns));
    let is_far_before = zero_ns.is_some_and(|zero_ns| {
        starts.filter(|&ns| ns > zero_ns).min() > Some(zero_ns.saturating_add(HOUR_NS))
    });
    let is_timeless = |activity: &Activity| {
        let is_zero = Some(activity.start_ns) == zero_ns
            && (activity.duration_ns == 0 || is_far_before || activity.launch_ns > zero_ns);
        // A writer that subtracts its own base from a zero puts the work long before its launch.
        is_zero || activity.launch_ns > Some(activity.start_ns.saturating_add(HOUR_NS))
    };
    (0..profile.activities.len()).filter(|&index| is_timeless(&profile.activities[index])).collect()
}

/// The records that cannot have run for as long as they say.
///
/// A stream runs one thing after another, though a kernel may overlap the start of the next, and the nodes of a graph
/// may run side by side. Some tools also put several streams on one track, which then has many overlaps.
fn too_long(profile: &Profile) -> Vec<usize> {
    let mut streams: HashMap<_, Vec<(usize, &Activity)>> = HashMap::default();
    for (index, activity) in profile.work() {
        streams.entry(activity.track.key()).or_default().push((index, activity));
    }
    // A call waits for the thread's current device, which the trace does not name.
    let has_one_device =
        streams.keys().map(|(device, _)| device).collect::<foldhash::HashSet<_>>().len() == 1;
    let calls = profile.entries.iter().zip(&profile.roles);
    let waits = calls.filter(|&(_, &role)| has_one_device && role == Role::Call(CallRole::DeviceSynchronize));
    let waits: Vec<_> = waits.map(|(call, _)| call.host_start_ns..call.host_end_ns()).collect();
    let outlasts_a_wait = |activity: &Activity| {
        let launch_ns = activity.launch_ns.unwrap_or(activity.start_ns);
        let margin_ns = CLOCK_ERROR_NS.max(activity.duration_ns / 2);
        waits.get(waits.partition_point(|wait| wait.start <= launch_ns)).is_some_and(|wait| {
            activity.start_ns < wait.end && activity.interval().end.saturating_sub(wait.end) > margin_ns
        })
    };

    // Readers keep one copy of each name, so its address stands for it.
    let mut usual: HashMap<*const u8, Vec<u64>> = HashMap::default();
    for (_, activity) in profile.work() {
        usual.entry(activity.name.as_ptr()).or_default().push(activity.duration_ns);
    }
    usual.values_mut().for_each(|times_ns| times_ns.sort_unstable());
    let mut suspects = Vec::new();
    for stream in streams.values() {
        let is_suspect = |&position: &usize| {
            let (_, activity) = stream[position];
            let covers = |&(_, later): &(usize, &Activity)| {
                later.interval().end < activity.interval().end
                    && !(activity.in_graph && later.launch_ns == activity.launch_ns)
            };
            // A record that has no others of its name to be compared with needs stronger evidence.
            let covered = if usual[&activity.name.as_ptr()].len() > 1 { 2 } else { 5 };
            stream.get(position + covered).is_some_and(covers) || outlasts_a_wait(activity)
        };
        let own: Vec<_> = (0..stream.len()).filter(is_suspect).map(|position| stream[position].0).collect();
        if own.len() <= 3.max(stream.len() / 20) {
            suspects.extend(own);
        }
    }

    suspects.sort_unstable();
    suspects.retain(|&index| {
        let Activity { name, duration_ns, .. } = &profile.activities[index];
        let times_ns = &usual[&name.as_ptr()];
        times_ns.len() == 1 || duration_ns / USUAL_FACTOR >= times_ns[(times_ns.len() - 1) / 2]
    });
    suspects
}
