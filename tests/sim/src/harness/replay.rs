//! Runs a recorded step through real driver calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DriverError, result};

use super::gpu::{Kernel, nanos};
use super::library;
use super::workload::{Op, Row, Workload};
use crate::driver::costs;

/// How much longer than its usual cost a driver call may take and still count as part of the recorded gap.
const SLACK: u64 = 400;
const WORK_GAP: Duration = Duration::from_nanos(costs::StreamCosts::MEASURED.work_gap);

impl Workload {
    /// Gets ready to replay on `stream`. Each kernel is `spin` under its recorded name.
    pub fn on(&self, stream: &Arc<CudaStream>) -> Replay {
        stream.context().bind_to_thread().expect("the context is alive");
        let copies = self.rows.iter().filter(|row| !matches!(row.op, Op::Alloc { .. } | Op::Free { .. }));
        let largest = copies.map(|row| row.bytes).max().unwrap_or(0);
        Replay {
            rows: self.rows.clone(),
            kernels: Kernel::spins(&self.kernels),
            // SAFETY: the contents are only ever copied as bytes.
            device: unsafe { stream.alloc(2 * largest) }.expect("cuMemAlloc"),
            host: vec![0; largest],
            allocations: vec![0; self.rows.len()],
            stream: stream.clone(),
            waits: true,
            busy_until: Instant::now(),
            boundary_at: Instant::now(),
            self_times: vec![Duration::ZERO; self.spans().len()],
        }
    }
}

/// A [`Workload`] that is ready to run on a stream.
pub struct Replay {
    rows: Vec<Row>,
    kernels: Vec<Kernel>,
    stream: Arc<CudaStream>,
    /// Both ends of every copy.
    device: CudaSlice<u8>,
    host: Vec<u8>,
    /// By the row that made each.
    allocations: Vec<u64>,
    waits: bool,
    /// When the work that has been launched will end, and when the stream reached the last span boundary.
    busy_until: Instant,
    boundary_at: Instant,
    self_times: Vec<Duration>,
}

impl Replay {
    /// Leaves out the readback, so that the host never waits for the GPU.
    #[must_use]
    pub fn never_waiting(self) -> Self {
        Self { waits: false, ..self }
    }

    /// The true self time on the stream of each of [`Workload::spans`], since the last call.
    ///
    /// It needs no event: work starts when it has been launched and the work before it has ended.
    pub fn take_self_times(&mut self) -> Vec<Duration> {
        self.self_times.iter_mut().map(std::mem::take).collect()
    }

    fn note_boundary(&mut self, owner: Option<usize>, now: Instant) {
        let reached_at = self.busy_until.max(now);
        if let Some(span) = owner {
            self.self_times[span] += reached_at - self.boundary_at;
        }
        self.boundary_at = reached_at;
    }

    /// Runs one step, which ends with a readback. At each entry `enter` gets an index into [`Workload::spans`], and
    /// what it returns is dropped at the exit.
    ///
    /// Recorded gaps are busy-waited. The time that spans take, and any that the driver takes beyond its usual
    /// cost, is added to the step.
    pub fn step<Guard>(&mut self, mut enter: impl FnMut(usize) -> Guard) {
        self.stream.context().bind_to_thread().expect("the context is alive");
        let scratch = self.device.device_ptr(&self.stream).0;
        let mut open: Vec<(usize, Guard)> = Vec::with_capacity(16);
        let mut due = Instant::now();
        for index in 0..self.rows.len() {
            let row = self.rows[index];
            due += row.gap;
            let began = std::iter::repeat_with(Instant::now).find(|&now| now >= due).expect("time passes");
            match row.op {
                Op::Enter { .. } | Op::Exit => self.note_boundary(open.last().map(|(span, _)| *span), began),
                Op::ToHost if !self.waits => continue,
                Op::Alloc { .. } | Op::Free { .. } => {}
                _ => self.busy_until = self.busy_until.max(began) + row.gpu + WORK_GAP,
            }
            let usual_cost = match row.op {
                Op::Enter { span } => {
                    open.push((span, enter(span)));
                    0
                }
                Op::Exit => {
                    open.pop();
                    0
                }
                _ => self.call_driver(row, scratch).expect("the recorded call succeeds") + SLACK,
            };
            due += began.elapsed().saturating_sub(Duration::from_nanos(usual_cost));
        }
    }

    /// Gives the call's usual cost.
    fn call_driver(&mut self, Row { op, gpu, bytes, .. }: Row, scratch: u64) -> Result<u64, DriverError> {
        let stream = self.stream.cu_stream();
        if let (Op::ToDevice | Op::ToHost | Op::OnDevice | Op::Fill, Some(control)) = (op, library::loaded())
        {
            (control.next_transfer_takes)(nanos(gpu));
        }
        // SAFETY: `host` holds the largest copy, and `scratch` twice that. `host` is pageable, so the driver is done
        // with it when a call returns. Each free follows its allocation.
        unsafe {
            match op {
                Op::Kernel { name } => {
                    self.kernels[name].launch(&self.stream, nanos(gpu)).map(|()| costs::KERNEL_LAUNCH)
                }
                Op::ToDevice => {
                    result::memcpy_htod_async(scratch, &self.host[..bytes], stream).map(|()| costs::COPY)
                }
                Op::ToHost => result::memcpy_dtoh_async(&mut self.host[..bytes], scratch, stream).map(|()| 0),
                Op::OnDevice => result::memcpy_dtod_async(scratch + bytes as u64, scratch, bytes, stream)
                    .map(|()| costs::COPY),
                Op::Fill => result::memset_d8_async(scratch, 0, bytes, stream).map(|()| costs::FILL),
                Op::Alloc { slot } => {
                    self.allocations[slot] = result::malloc_async(stream, bytes)?;
                    Ok(0)
                }
                Op::Free { slot } => result::free_async(self.allocations[slot], stream).map(|()| 0),
                Op::Enter { .. } | Op::Exit => unreachable!("spans make no driver call"),
            }
        }
    }
}
