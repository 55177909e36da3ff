//! What the machine has, and what its driver's calls cost. The layer takes no part in this.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::check::{CheckOutcome, LoadResult, TOLERANCE, TruthAndReading};
use super::queue::{BusyQueue, HEAD_START};
use crate::cuda::{Event, TestDevice, probe};
use crate::error::Result;
use crate::model::Device;

const KERNEL: Duration = Duration::from_millis(2);
const KERNELS: u32 = 150;

#[derive(Deserialize, Serialize)]
pub(super) struct Survey {
    /// The newest version of CUDA that the driver supports, such as `12.8`.
    pub(super) cuda_version: String,
    pub(super) devices: Vec<SurveyedDevice>,
    pub(super) tested_device: u32,
    /// What recording a timed event costs the host.
    pub(super) event_ns: u64,
    /// What reading the memory pool costs the host, if the device has a pool.
    pub(super) pool_read_ns: Option<u64>,
    pub(super) events: EventTrial,
}

/// It leaves out the device's UUID, which would identify the machine.
#[derive(Deserialize, Serialize)]
pub(super) struct SurveyedDevice {
    pub(super) name: String,
    pub(super) compute_capability: String,
    pub(super) memory_bytes: u64,
}

/// One run of kernels, as two events and the host's clock saw it.
#[derive(Deserialize, Serialize)]
pub(super) struct EventTrial {
    kernels_ns: u64,
    between_events_ns: u64,
    /// The run cannot have taken longer than the host waited for it.
    host_ns: u64,
    was_host_late: bool,
}

impl Survey {
    pub(super) fn take(tested: Device) -> Result<Self> {
        let version = probe::driver_version()?;
        // This names the devices that there are, if the one that was asked for is not among them.
        tested.properties()?;
        let device = TestDevice::open(tested)?;
        Ok(Self {
            cuda_version: format!("{}.{}", version / 1000, version % 1000 / 10),
            devices: Device::all()?.into_iter().map(SurveyedDevice::of).collect::<Result<_>>()?,
            tested_device: tested.index(),
            event_ns: event_cost(&device)?,
            pool_read_ns: median_cost(|| device.read_pool()).ok(),
            events: EventTrial::run(&device)?,
        })
    }
}

impl SurveyedDevice {
    fn of(device: Device) -> Result<Self> {
        let properties = device.properties()?;
        let (major, minor) = properties.compute_capability;
        Ok(Self {
            name: properties.name,
            compute_capability: format!("{major}.{minor}"),
            memory_bytes: properties.total_memory as u64,
        })
    }
}

impl EventTrial {
    fn run(device: &TestDevice) -> Result<Self> {
        let began = Instant::now();
        let mut queue = BusyQueue::start(device)?;
        let start = timed_event(device)?;
        for _ in 0..KERNELS {
            queue.launch(KERNEL)?;
        }
        let end = timed_event(device)?;
        let was_host_late = queue.was_host_late();
        end.synchronize()?;
        Ok(Self {
            host_ns: began.elapsed().saturating_sub(HEAD_START).as_nanos() as u64,
            kernels_ns: (KERNEL * KERNELS).as_nanos() as u64,
            between_events_ns: (f64::from(start.elapsed_time(&end)?) * 1e6) as u64,
            was_host_late,
        })
    }

    /// The events must read no less than the kernels took, and no more than the host waited. That holds however busy
    /// the machine is.
    pub(super) fn judge(&self) -> (CheckOutcome, LoadResult) {
        let truth = self.between_events_ns.min(self.host_ns).max(self.kernels_ns);
        let [truth, reading] = [truth, self.between_events_ns].map(Duration::from_nanos);
        let shown_truth = if self.is_gpu_busy() || self.was_host_late {
            truth
        } else {
            Duration::from_nanos(self.kernels_ns)
        };
        let result = |truth| LoadResult {
            figures: vec![TruthAndReading::times("kernels", truth, reading)],
            ..LoadResult::default()
        };
        (result(truth).outcome(false), result(shown_truth))
    }

    /// Whether both clocks saw gaps between kernels that were queued back to back.
    pub(super) fn is_gpu_busy(&self) -> bool {
        let slowdown = self.between_events_ns.min(self.host_ns) as f64 / self.kernels_ns as f64 - 1.0;
        slowdown > TOLERANCE && !self.was_host_late
    }
}

/// Records an event with timing on the device's stream.
pub(super) fn timed_event(device: &TestDevice) -> Result<Event> {
    let event = Event::options().timing(true).build();
    event.record_on(&device.stream())?;
    Ok(event)
}

fn event_cost(device: &TestDevice) -> Result<u64> {
    let (event, stream) = (timed_event(device)?, device.stream());
    let cost = median_cost(|| event.record_on(&stream))?;
    stream.synchronize()?;
    Ok(cost)
}

/// The nanoseconds that one call takes. It is the median of short batches, so a busy host hardly changes it.
fn median_cost(mut call: impl FnMut() -> Result<()>) -> Result<u64> {
    const BATCHES: usize = 41;
    const CALLS: u32 = 10;
    let mut costs = Vec::new();
    for _ in 0..BATCHES {
        let began = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        costs.push(began.elapsed() / CALLS);
    }
    costs.sort_unstable();
    Ok(costs[BATCHES / 2].as_nanos() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_gpu_and_a_busy_host_are_told_from_events_that_are_wrong() {
        for (between_events_ns, host_ns, was_host_late, outcome, is_gpu_busy) in [
            (1010, 1020, false, CheckOutcome::Passed, false),
            (1010, 5000, false, CheckOutcome::Passed, false),
            (2000, 2010, true, CheckOutcome::Passed, false),
            (2000, 2010, false, CheckOutcome::Passed, true),
            (2000, 1020, false, CheckOutcome::Failed, false),
            (800, 5000, true, CheckOutcome::Failed, false),
        ] {
            let trial = EventTrial { kernels_ns: 1000, between_events_ns, host_ns, was_host_late };
            assert_eq!((trial.judge().0, trial.is_gpu_busy()), (outcome, is_gpu_busy), "{between_events_ns}");
        }
    }
}
