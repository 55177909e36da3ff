//! What an entry does on the launching thread. How long that takes is for the benchmarks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tracing::info_span;
use tracing_cuda::{Budget, Stream, Untimed};

use crate::rig::*;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size());
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations(work: impl FnOnce()) -> u64 {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn in_the_steady_state_an_entry_allocates_nothing() {
    for budget in [Budget::UNLIMITED, Budget::default()] {
        let rig = Rig::with(tracing_cuda::builder().budget(budget));
        let steps = |count| {
            for _ in 0..count {
                let _bound = Stream::from(&rig.stream).bind();
                info_span!("step").in_scope(|| info_span!("inner").in_scope(|| ()));
            }
        };
        let blocked = rig.sim.block_other_threads();
        assert!(allocations(|| steps(500)) > 0, "the pool has to be filled");
        drop(blocked);
        for _ in 0..30 {
            drop(rig.flushed());
            assert_eq!(allocations(|| steps(100)), 0, "{budget:?}");
        }
        assert_eq!(rig.untimed(Untimed::SampledOut) > 0, budget != Budget::UNLIMITED);
    }
}

#[test]
fn switched_off_it_neither_counts_nor_calls_the_driver() {
    let rig = Rig::with(tracing_cuda::builder().enabled(false));
    let (span, calls) = (info_span!("work"), rig.sim.my_calls());
    let profile = rig.record(|| span.in_scope(|| ()));
    assert!(profile.entries().is_empty() && profile.to_string().contains("switched off"), "{profile}");
    assert_eq!(rig.sim.my_calls(), calls);
    rig.assert_balanced(0);

    rig.handle.set_enabled(true);
    span.in_scope(|| ());
    assert_eq!(rig.flushed().samples.len(), 1);
}

#[test]
fn the_switch_may_be_thrown_inside_a_span() {
    let rig = Rig::new();
    let span = info_span!("work");
    let profile = rig.record_gated(|| {
        span.in_scope(|| {
            rig.handle.set_enabled(false);
            span.in_scope(|| rig.spin(ms(1)));
            rig.spin(ms(2));
        });
        span.in_scope(|| rig.handle.set_enabled(true));
    });
    assert_time(only(&profile, "work").gpu_time(), ms(3));
    rig.assert_balanced(1);
}

#[test]
fn without_sharing_an_entry_takes_two_events() {
    let rig = Rig::with(tracing_cuda::builder().share_events(false));
    let span = info_span!("work");
    (0..100).for_each(|_| span.in_scope(|| ()));
    assert_eq!((rig.sim.my_calls().of("cuEventRecord"), rig.handle.status().events()), (200, 200));
}

#[test]
fn a_bind_ends_the_sharing() {
    let rig = Rig::new();
    let (span, stream) = (info_span!("work"), Stream::current());
    (0..100).for_each(|_| drop((span.enter(), stream.bind())));
    assert_eq!(rig.handle.status().events(), 200);
}

/// Unoptimised code takes longer than the sharing window to get from one boundary to the next.
#[test]
#[cfg_attr(debug_assertions, ignore = "needs --release")]
fn neighbours_share_an_event_but_no_entry_shares_with_itself_or_across_a_launch() {
    let rig = Rig::new();
    let (empty, work) = (info_span!("empty"), info_span!("work"));
    let profile = rig.record(|| (0..1000).for_each(|_| empty.in_scope(|| ())));
    assert!((1001..1500).contains(&rig.handle.status().events()), "{}", rig.handle.status());
    assert!(profile.entries().iter().all(|entry| entry.gpu_time().is_some_and(|time| !time.is_zero())));

    let profile =
        rig.record_gated(|| (0..200).for_each(|_| (work.in_scope(|| rig.spin(us(5))), rig.spin(us(7))).0));
    profile.entries().iter().for_each(|entry| assert_time(entry.gpu_time(), us(5)));
}

#[test]
fn pool_threads_that_bind_for_one_request_at_a_time_take_under_128_kib_each() {
    let rig = Rig::new();
    let (stream, handle, spans) = (&rig.stream, &rig.handle, [info_span!("request"), info_span!("layer")]);
    rig.on_threads(64, |_| {
        // The registry's own memory for a thread is not the layer's.
        drop(tracing::Span::current());
        let before = BYTES.get();
        for _ in 0..5 {
            let _bound = Stream::from(stream).bind();
            spans[0].in_scope(|| (0..20).for_each(|_| spans[1].in_scope(|| ())));
            assert!(handle.flush(PATIENCE));
        }
        assert!(BYTES.get() - before <= 128 << 10, "{} bytes", BYTES.get() - before);
    });
}
