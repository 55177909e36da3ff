//! What PyTorch's cases do not reach: links made by hand, misuse, and depth.

use tracing_cuda::profile::pytorch::{
    DeviceType, EventList, FunctionEvent, FunctionEventAvg, KeyOptions, SortBy,
};

fn event(id: u64, name: &str, start: f64, end: f64) -> FunctionEvent {
    FunctionEvent::new(id, name, 1, start, end)
}

#[test]
fn a_hundred_thousand_levels_overflow_no_stack() {
    const DEPTH: u64 = 100_000;
    let nested = |names: u64| {
        let level = |n| event(n, ["a", "b"][(n % names) as usize], n as f64, (2 * DEPTH - n) as f64);
        let mut events: Vec<_> = (0..DEPTH).map(level).collect();
        events[DEPTH as usize - 1].append_kernel("gemm", 0, 7.0).unwrap();
        events[0] = events[0].clone().with_scope(1).with_fwd_thread(Some(1));
        let mut events = EventList::new(events);
        events.build_tree().unwrap();
        events
    };
    let alternating = nested(2);
    assert_eq!(alternating.get(0).unwrap().totals().cuda_time_total, 7.0);
    assert_eq!(alternating.self_cpu_time_total(), 2.0 * DEPTH as f64);
    assert_eq!(alternating.key_averages(KeyOptions::default()).unwrap()[1].totals().count, DEPTH / 2);
    assert_eq!(nested(1).len(), 1);
}

#[test]
fn links_made_by_hand_replace_the_guess_and_refuse_what_is_no_tree() {
    let on_gpu = event(4, "gemm", 0.0, 1.0).with_device_type(DeviceType::Cuda);
    assert!(on_gpu.clone().append_kernel("gemm", 0, 1.0).is_err());
    let mut events =
        EventList::new(vec![event(1, "a", 0.0, 9.0), event(2, "a", 20.0, 24.0), event(3, "c", 1.0, 2.0)]);
    events.set_cpu_parent(1, 0).unwrap();
    events.push(on_gpu);
    for (child, parent, cause) in [
        (0, 1, "inside itself"),
        (2, 2, "inside itself"),
        (1, 2, "already"),
        (3, 0, "CPU event"),
        (9, 0, "no event 9"),
    ] {
        let error = events.set_cpu_parent(child, parent).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    events.build_tree().unwrap();
    let own: Vec<_> = events.iter().map(|event| event.totals().self_cpu_time_total).collect();
    assert_eq!(own, [5.0, 4.0, 1.0, 0.0]);
}

#[test]
fn misuse_is_an_error_that_names_the_cause() {
    let mut events = EventList::new(vec![event(1, "a", 0.0, 9.0), event(2, "b", 10.0, 11.0).with_scope(1)]);
    assert!(events.key_averages(KeyOptions::default()).unwrap_err().to_string().contains("build_tree"));
    assert!(events.build_tree().unwrap_err().to_string().contains("event 2 is a backward function"));
    assert!("speed".parse::<SortBy>().unwrap_err().to_string().contains("self_cpu_time_total"));

    let mut average = FunctionEventAvg::from(events.get(0).unwrap());
    assert!(average.add(events.get(1).unwrap()).is_err());
    average.add(average.clone()).unwrap();
    assert_eq!((average.totals().count, average.totals().cpu_time()), (2, 9.0));
}

#[test]
fn a_trace_without_any_named_event_is_an_empty_array() {
    let mut file = Vec::new();
    EventList::new(vec![event(1, "a", 0.0, 9.0)]).export_chrome_trace(&mut file).unwrap();
    assert_eq!(file, b"[]");
}
