//! The client's buffers that CUPTI holds.

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;

use super::records::Pending;

pub type OnRequest = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub type OnComplete = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

/// How many are being filled at a time.
pub const OPEN: usize = 3;

pub static DROPPED: AtomicUsize = AtomicUsize::new(0);

pub struct Buffer {
    pub address: usize,
    pub size: usize,
    pub used: usize,
    pub max_records: usize,
    pub records: Vec<Pending>,
}

#[derive(Default)]
pub struct Buffers {
    pub client: Option<(OnRequest, OnComplete)>,
    pub open: [Option<Buffer>; OPEN],
    pub full: Vec<Buffer>,
    random: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flush {
    /// What CUPTI's own thread does: the full buffers in which all work has ended.
    Background,
    /// The open ones too.
    Default,
    Forced,
}

impl Buffers {
    pub fn reseed(&mut self, seed: u64) {
        self.random = seed;
    }

    pub fn held(&self) -> u64 {
        (self.full.len() + self.open.iter().flatten().count()) as u64
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 33) as usize % bound
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.below(last + 1)));
    }
}
