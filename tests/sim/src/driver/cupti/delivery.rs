//! Puts records into the client's buffers, and returns those.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use super::buffers::{Buffer, DROPPED, Flush, OPEN};
use super::records::Pending;
use super::{Cupti, is_enabled, lock};
use crate::driver::entry::lock_state;

impl Cupti {
    fn request(&mut self) -> Option<Buffer> {
        let (mut address, mut size, mut max_records) = (std::ptr::null_mut(), 0, 0);
        // SAFETY: the client gave this function for this purpose.
        unsafe { self.buffers.client?.0(&mut address, &mut size, &mut max_records) };
        if address.is_null() || !address.addr().is_multiple_of(8) {
            self.counters.misuses += 1;
            return None;
        }
        let own_max = 1 + self.buffers.below(self.staging.records_per_buffer);
        let max_records = if max_records == 0 { own_max } else { max_records.min(own_max) };
        Some(Buffer { address: address as usize, size, used: 0, max_records, records: Vec::new() })
    }

    /// Says whether that filled a buffer.
    fn place(&mut self, mut record: Pending) -> bool {
        const LARGEST_RECORD: usize = 256;
        record.is_timed = !self.staging.loses_times || self.buffers.below(2) == 0;
        let slot = self.buffers.below(OPEN);
        let is_dropped = self.staging.records_to_drop > 0;
        self.staging.records_to_drop -= usize::from(is_dropped);
        let buffer = (!is_dropped).then(|| self.buffers.open[slot].take().or_else(|| self.request()));
        let Some(mut buffer) = buffer.flatten() else {
            DROPPED.fetch_add(1, Relaxed);
            return false;
        };
        buffer.used += record.size();
        assert!(buffer.used <= buffer.size, "the client's buffer is too small for a record");
        buffer.records.push(record);
        let is_full =
            buffer.records.len() == buffer.max_records || buffer.size - buffer.used < LARGEST_RECORD;
        if is_full {
            self.buffers.full.push(buffer);
        } else {
            self.buffers.open[slot] = Some(buffer);
        }
        is_full
    }
}

pub fn file(records: impl Iterator<Item = Pending>) {
    let mut cupti = lock();
    let filled = records.filter(|record| is_enabled(record.kind())).map(|record| cupti.place(record));
    if filled.filter(|&is_full| is_full).count() > 0 {
        drop(cupti);
        flush(Flush::Background);
    }
}

pub fn flush(how: Flush) {
    let _returning = match RETURNING.try_lock() {
        Ok(guard) => guard,
        Err(_) if how == Flush::Background => return,
        Err(_) => RETURNING.lock().unwrap_or_else(PoisonError::into_inner),
    };
    let now = lock_state().timeline.now();
    let is_due = |buffer: &mut Buffer| {
        how == Flush::Forced || buffer.records.iter().rev().all(|record| record.has_ended(now))
    };
    let mut cupti = lock();
    let buffers = &mut cupti.buffers;
    let Some((_, on_complete)) = buffers.client else { return };
    let mut due: Vec<_> = buffers.full.extract_if(.., is_due).collect();
    if how != Flush::Background {
        due.extend(buffers.open.iter_mut().filter_map(|open| open.take_if(is_due)));
    }
    buffers.shuffle(&mut due);
    due.iter_mut().for_each(|buffer| buffers.shuffle(&mut buffer.records));
    cupti.counters.buffers_returned += due.len() as u64;
    drop(cupti);

    for Buffer { address, size, used, records, .. } in due {
        // SAFETY: the client lent at least this many bytes.
        let mut rest = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, used) };
        for record in &records {
            record.write(rest.split_off_mut(..record.size()).expect("its size was counted"), now);
        }
        // SAFETY: the client gave this function for this purpose.
        unsafe { on_complete(std::ptr::null_mut(), 0, address as *mut u8, size, used) };
    }
}

/// Held while buffers are with the client's callback, so that a flush ends only after those before it.
static RETURNING: Mutex<()> = Mutex::new(());
