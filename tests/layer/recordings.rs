//! Recordings, schedules and the flight recorder.

use std::sync::Barrier;

use tracing::info_span;
use tracing_cuda::profile::GroupBy;
use tracing_cuda::{Profile, Schedule, Stream, Untimed, Value};

use crate::rig::*;

/// The `n` of each step.
fn numbers(profile: &Profile) -> Vec<i64> {
    let number = |step: &&tracing_cuda::Entry| step.field("n").and_then(Value::as_f64).unwrap() as i64;
    named(profile, "step").iter().map(number).collect()
}

fn step(rig: &Rig, n: u64, micros: u64) {
    info_span!("step", n).in_scope(|| info_span!("inner").in_scope(|| rig.spin(us(micros))));
}

#[test]
fn finish_waits_for_its_own_entries_only() {
    let rig = Rig::new();
    let other = rig.gpu.stream();
    let _hung = rig.sim.gate(&other);
    drop((Stream::from(&other).bind(), info_span!("before").entered()));
    let recording = rig.handle.record();
    rig.gated(|| info_span!("own").in_scope(|| rig.spin(ms(30))));
    let _hung_later = rig.sim.gate(&rig.stream);
    let profile = recording.finish_within(std::time::Duration::MAX);
    assert_eq!(paths(&profile), ["own"]);
    assert_time(only(&profile, "own").gpu_time(), ms(30));
}

#[test]
fn finish_gives_up_at_its_deadline_and_says_what_is_pending() {
    let rig = Rig::new();
    let (recording, _hung) = (rig.handle.record(), rig.sim.gate(&rig.stream));
    info_span!("hung").in_scope(|| ());
    let profile = recording.finish_within(ms(10));
    assert_eq!(only(&profile, "hung").untimed(), Some(Untimed::Pending));
    assert!(profile.to_string().contains("Still pending: 1 entry"), "{profile}");
}

#[test]
fn half_seen_entries_are_left_out_and_ended_threads_are_in() {
    let rig = Rig::new();
    let (handle, stream, meet) = (&rig.handle, &rig.stream, Barrier::new(2));
    let recording = std::sync::Mutex::new(None);
    rig.on_threads(2, |index| {
        let _bound = Stream::from(stream).bind();
        let _half = info_span!("half").entered();
        meet.wait();
        if index == 0 {
            *recording.lock().unwrap() = Some(handle.record());
        }
        meet.wait();
        info_span!("whole").in_scope(|| ());
    });
    let _open = info_span!("open").entered();
    let profile = recording.into_inner().unwrap().unwrap().finish();
    assert_eq!(paths(&profile), ["whole", "whole"]);
    assert_ne!(profile.entries()[0].thread_id(), profile.entries()[1].thread_id());
    assert!(profile.to_string().contains("Still open: 1 entry"), "{profile}");
}

#[test]
fn a_step_of_over_a_second_stays_one_step_in_a_profile() {
    let rig = Rig::new();
    let profile = rig.record(|| {
        let _step = info_span!("step").entered();
        for pause in [1200, 0, 0] {
            info_span!("layer").in_scope(|| std::thread::sleep(ms(pause)));
        }
    });
    assert_eq!(profile.verdicts().count(), 1);
    let instances = profile.report(GroupBy::Instance);
    assert_eq!(instances.row("step/layer#2").map(|row| row.calls()), Some(1), "{instances}");
}

#[test]
fn overlapping_recordings_each_get_their_own_stretch() {
    let rig = Rig::new();
    let first = rig.handle.record();
    step(&rig, 0, 1);
    let second = rig.handle.record();
    step(&rig, 1, 1);
    let first = first.finish();
    step(&rig, 2, 1);
    assert_eq!((numbers(&first), numbers(&second.finish())), (vec![0, 1], vec![1, 2]));
}

#[test]
fn a_recording_that_is_left_on_stops_at_its_limit_and_the_next_one_works() {
    let rig = Rig::with(tracing_cuda::builder().recording_limit(1 << 20));
    let span = info_span!("work");
    let profile = rig.record(|| (0..100_000).for_each(|_| span.in_scope(|| ())));
    assert!((4000..12_000).contains(&profile.entries().len()), "{}", profile.entries().len());
    assert_eq!(profile.entries().len() as u64 + profile.dropped(), 100_000);
    assert!(profile.to_string().contains("reached its memory limit"), "{profile}");
    drop(rig.flushed());
    assert!(only(&rig.record(|| span.in_scope(|| rig.spin(ms(50)))), "work").gpu_time().is_some());
}

#[test]
fn a_schedule_keeps_its_active_steps_whole() {
    let rig = Rig::new();
    let recording = rig
        .handle
        .record_with(tracing_cuda::RecordOptions::new().schedule(Schedule::new(2, 1, 2).repeat(2)))
        .unwrap();
    let refused = rig
        .handle
        .record_with(tracing_cuda::RecordOptions::new().schedule(Schedule::new(0, 0, 1)))
        .unwrap_err();
    assert!(refused.to_string().contains("another scheduled recording"));
    for n in 0..15 {
        assert_eq!(recording.is_complete(), n >= 10);
        step(&rig, n, 1);
    }
    let profile = recording.finish();
    assert_eq!(numbers(&profile), [3, 4, 8, 9]);
    assert_eq!(named(&profile, "inner").iter().filter(|entry| entry.gpu_time().is_some()).count(), 4);

    let refused = rig
        .handle
        .record_with(tracing_cuda::RecordOptions::new().schedule(Schedule::new(1, 1, 0)))
        .unwrap_err();
    assert!(refused.to_string().contains("at least one active step"));
}

#[test]
fn spans_on_threads_that_launch_nothing_do_not_use_up_a_schedule() {
    let rig = Rig::new();
    step(&rig, 0, 1);
    let recording =
        rig.handle.record_with(tracing_cuda::RecordOptions::new().schedule(Schedule::new(1, 0, 2))).unwrap();
    let stream = &rig.stream;
    rig.on_threads(1, |_| {
        (0..100).for_each(|_| info_span!("poll").in_scope(|| ()));
        let (_handler, _bound) = (info_span!("handler").entered(), Stream::from(stream).bind());
        (1..5).for_each(|n| info_span!("step", n).in_scope(|| ()));
    });
    assert!(recording.is_complete());
    assert_eq!(numbers(&recording.finish()), [2, 3]);
}

#[test]
fn the_flight_recorder_keeps_the_last_steps_and_the_slowest() {
    let rig = Rig::with(tracing_cuda::builder().flight_recorder(3, 2));
    rig.gated(|| {
        (0..50).for_each(|n| {
            step(&rig, n, [(7, 900), (20, 500), (30, 700)].iter().find(|s| s.0 == n).map_or(100, |s| s.1))
        })
    });
    drop(rig.flushed());
    let profile = rig.handle.flight_record();
    assert_eq!(numbers(&profile), [7, 30, 47, 48, 49]);
    assert_time(named(&profile, "inner")[0].gpu_time(), us(900));
    assert_eq!(profile.entries().len(), 10);
}

#[test]
fn a_flight_recorder_that_is_off_says_how_to_turn_it_on() {
    assert!(Rig::new().handle.flight_record().to_string().contains("Builder::flight_recorder"));
}

#[test]
fn fields_keep_their_types_and_long_text_is_cut_between_characters() {
    let rig = Rig::new();
    let long = "é😀".repeat(200_000);
    let profile = rig.record(|| {
        info_span!("work", yes = true, n = -3, huge = u64::MAX, x = 0.5, odd = "a\0\"\n%s", long)
            .in_scope(|| ());
    });
    let field = |name| only(&profile, "work").field(name).unwrap().clone();
    assert_eq!(
        [field("yes"), field("n"), field("x")],
        [Value::Bool(true), Value::Int(-3), Value::Float(0.5)]
    );
    assert_eq!([field("huge").to_string(), field("odd").to_string()], [&u64::MAX.to_string(), "a\0\"\n%s"]);
    let cut = field("long").to_string();
    assert!((1000..1100).contains(&cut.len()) && long.starts_with(cut.trim_end_matches('…')), "{cut}");
}

#[test]
fn a_recording_that_is_full_stops_timing_everything_and_still_counts_what_it_drops() {
    for schedule in [None, Some(Schedule::new(0, 0, 30_000))] {
        let rig = Rig::with(tracing_cuda::builder().recording_limit(10_000));
        rig.pass_start_up();
        let recording = schedule.map_or_else(
            || rig.handle.record(),
            |it| rig.handle.record_with(tracing_cuda::RecordOptions::new().schedule(it)).unwrap(),
        );
        (0..200).for_each(|n| step(&rig, n, 0));
        drop(rig.flushed());
        let timed = rig.handle.status().timed();
        (0..10_000).for_each(|n| step(&rig, n, 0));
        drop(rig.flushed());
        assert!(rig.handle.status().timed() - timed < 5000, "{}", rig.handle.status());
        let profile = recording.finish();
        assert_eq!(profile.entries().len() as u64 + profile.dropped(), 20_400);
    }
}

#[test]
fn a_schedule_that_starts_inside_a_servers_loop_counts_the_loops_children() {
    let rig = Rig::new();
    let _serve = info_span!("serve").entered();
    let recording =
        rig.handle.record_with(tracing_cuda::RecordOptions::new().schedule(Schedule::new(1, 0, 2))).unwrap();
    eventually(|| {
        step(&rig, 0, 1);
        recording.is_complete()
    });
    assert_eq!(paths(&recording.finish()), ["step", "step/inner", "step", "step/inner"]);
}
