//! Replays of the recorded models.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use tracing_cuda_sim::{Sim, Workload, recorded_span};

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

#[test]
fn a_replayed_step_gives_every_span_its_recorded_totals() {
    for (workload, launches) in Workload::all().into_iter().zip([329, 1_057, 576]) {
        let sim = Sim::start();
        let mut replay = workload.on(&sim.gpu(0).per_thread());
        let entries = RefCell::new(Vec::new());
        replay.step(|site| {
            let (sim, entries, before) = (&sim, &entries, sim.counters().gpu_work);
            let name = workload.spans()[site].name;
            OnDrop(move || entries.borrow_mut().push((name, sim.counters().gpu_work - before)))
        });

        for span in workload.totals() {
            let entries = entries.borrow();
            let times: Vec<_> =
                entries.iter().filter(|entry| entry.0 == span.name).map(|entry| entry.1).collect();
            assert_eq!(
                (times.len() as u64, times.iter().sum()),
                (span.entries, span.kernel_time),
                "{span:?}"
            );
        }
        let counters = sim.counters();
        assert_eq!(counters.kernels + counters.copies + counters.fills, launches);
        assert_eq!(counters.allocations - counters.frees, 2, "only the harness's and the replay's buffers");
        assert_eq!(sim.my_calls().synchronising(), 1);
    }
}

#[test]
fn sites_are_entered_in_order_inside_their_parents() {
    let sim = Sim::start();
    let workload = Workload::llama().scaled(0.01);
    let (open, mut next) = (RefCell::new(Vec::new()), 0);
    workload.on(&sim.gpu(0).stream()).step(|site| {
        assert_eq!((site, workload.spans()[site].parent), (next, open.borrow().last().copied()));
        next += 1;
        open.borrow_mut().push(site);
        OnDrop(|| assert!(open.borrow_mut().pop().is_some()))
    });
    assert_eq!((next, open.borrow().len()), (423, 0));
    assert!(sim.counters().gpu_work.abs_diff(Duration::from_nanos(28_719)) < Duration::from_micros(1));
}

#[test]
fn a_step_is_no_quicker_than_the_recorded_one() {
    for workload in Workload::all() {
        let sim = Sim::start();
        sim.set_measured_costs(true);
        let spans: Vec<_> = workload.spans().iter().map(|site| recorded_span!(site.name)).collect();
        let mut replay = workload.on(&sim.gpu(0).per_thread());
        let began = Instant::now();
        replay.step(|site| spans[site].enter());
        assert!(began.elapsed() > workload.step_time().mul_f64(0.9), "{}", workload.name());
    }
}
