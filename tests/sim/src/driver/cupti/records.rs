//! Activity records, byte for byte. Fields that are not modelled hold noise, so that reading one shows.

use std::ffi::CStr;

use super::clock::{STREAM_ID_OFFSET, timestamp};
use crate::driver::state::activity::{Activity, Direction, What};
use crate::driver::timeline::Moment;

pub const COPY: u32 = 1;
pub const FILL: u32 = 2;
pub const KERNEL: u32 = 10;
pub const PEER_COPY: u32 = 22;
pub const MEMORY: u32 = 49;

/// Added to the id of the launching stream for the branches of a graph.
const BRANCH_STREAMS: u64 = 10_000;
const NOISE: u8 = 0xa5;
const PAGEABLE: u8 = 1;
const DEVICE: u8 = 3;

/// As in CUDA 13.0.
pub const fn size_of_kind(kind: u32) -> Option<usize> {
    match kind {
        COPY | PEER_COPY => Some(96),
        FILL => Some(88),
        KERNEL => Some(216),
        MEMORY => Some(128),
        _ => None,
    }
}

enum Subject {
    Kernel { name: &'static CStr, grid: [u32; 3] },
    Copy(Direction),
    PeerCopy,
    Fill,
    Memory { address: u64, is_free: bool },
}

/// A record that is waiting for its work to end.
pub struct Pending {
    subject: Subject,
    bytes: u64,
    device: u32,
    stream: u32,
    correlation: u32,
    /// Zero outside a graph.
    node: u64,
    end: Moment,
    nanos: u64,
    pub is_timed: bool,
}

impl Pending {
    pub fn new(activity: &Activity, device: u32, stream_id: u64) -> Self {
        let (subject, bytes) = match activity.what {
            What::Kernel { name, grid } => (Subject::Kernel { name, grid }, 0),
            What::Copy { .. } if activity.node.is_some_and(|node| !node.is_known_to_cupti) => {
                (Subject::Kernel { name: c"memcpy32_post", grid: [1; 3] }, 0)
            }
            What::Copy { direction, bytes } => (Subject::Copy(direction), bytes),
            What::Fill { bytes } => (Subject::Fill, bytes),
            What::Alloc { address, bytes } => (Subject::Memory { address, is_free: false }, bytes),
            What::Free { address, bytes } => (Subject::Memory { address, is_free: true }, bytes),
        };
        let branch = if activity.node.is_some_and(|node| node.is_on_branch) { BRANCH_STREAMS } else { 0 };
        let (stream, end) = ((stream_id + STREAM_ID_OFFSET + branch) as u32, activity.end.clone());
        let node = activity.node.map_or(0, |node| node.id);
        Self {
            subject,
            bytes: bytes as u64,
            device,
            stream,
            correlation: 0,
            node,
            end,
            nanos: activity.nanos,
            is_timed: true,
        }
    }

    pub fn of_call(self, correlation: u32, is_peer: bool) -> Self {
        Self { correlation, subject: if is_peer { Subject::PeerCopy } else { self.subject }, ..self }
    }

    pub fn kind(&self) -> u32 {
        match self.subject {
            Subject::Kernel { .. } => KERNEL,
            Subject::Copy(_) => COPY,
            Subject::PeerCopy => PEER_COPY,
            Subject::Fill => FILL,
            Subject::Memory { .. } => MEMORY,
        }
    }

    pub fn size(&self) -> usize {
        size_of_kind(self.kind()).expect("it is a known kind")
    }

    pub fn has_ended(&self, now: u64) -> bool {
        self.end.time() <= now
    }

    /// `out` has the record's size. Work that has not ended gets zero for both times.
    pub fn write(&self, out: &mut [u8], now: u64) {
        out.fill(NOISE);
        let mut put = |offset: usize, bytes: &[u8]| out[offset..][..bytes.len()].copy_from_slice(bytes);
        let at = |before: u64| {
            if self.is_timed && self.has_ended(now) { timestamp(self.end.time() - before) } else { 0 }
        };
        let (start, end) = (at(self.nanos).to_ne_bytes(), at(0).to_ne_bytes());
        put(0, &self.kind().to_ne_bytes());
        let (device, stream, correlation) = match &self.subject {
            Subject::Kernel { name, grid } => {
                for (offset, size) in [52, 56, 60].into_iter().zip(grid) {
                    put(offset, &size.to_ne_bytes());
                }
                put(104, &(name.as_ptr() as usize).to_ne_bytes());
                (40, 48, 92)
            }
            Subject::Copy(direction) => {
                let kinds = match direction {
                    Direction::ToDevice => [1, PAGEABLE, DEVICE],
                    Direction::ToHost => [2, DEVICE, PAGEABLE],
                    Direction::OnDevice => [8, DEVICE, DEVICE],
                };
                put(4, &kinds);
                (32, 40, 44)
            }
            Subject::PeerCopy => {
                put(4, &[10, DEVICE, DEVICE]);
                (32, 40, 60)
            }
            Subject::Fill => {
                put(50, &u16::from(DEVICE).to_ne_bytes());
                (32, 40, 44)
            }
            Subject::Memory { address, is_free } => {
                put(4, &(1 + u32::from(*is_free)).to_ne_bytes());
                put(8, &u32::from(DEVICE).to_ne_bytes());
                put(16, &address.to_ne_bytes());
                put(24, &self.bytes.to_ne_bytes());
                put(32, &end);
                (52, 60, 12)
            }
        };
        put(device, &self.device.to_ne_bytes());
        put(stream, &self.stream.to_ne_bytes());
        put(correlation, &self.correlation.to_ne_bytes());
        if self.kind() != MEMORY {
            put(16, &start);
            put(24, &end);
            put(
                match self.kind() {
                    KERNEL => 144,
                    PEER_COPY => 72,
                    _ => 64,
                },
                &self.node.to_ne_bytes(),
            );
        }
        if matches!(self.kind(), COPY | PEER_COPY | FILL) {
            put(8, &self.bytes.to_ne_bytes());
        }
    }
}
