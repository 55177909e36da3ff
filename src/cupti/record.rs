//! Reads CUPTI's activity records.

use std::ffi::CStr;
use std::sync::Arc;

use foldhash::HashMap;

use super::abi::{self, WorkFields};
use crate::profile::ActivityKind;
use crate::profile::pytorch::demangle;
use crate::sink::OTHER;

/// Kernels' names can differ only after their first kilobyte.
const MAX_NAME_BYTES: usize = 8 * 1024;
/// Kernels that are first seen after this much is stored are all named [`OTHER`].
const MAX_STORED_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub(super) enum Record {
    Work(Work),
    /// Device memory was allocated or, if `bytes` is negative, freed.
    Memory {
        correlation: u32,
        at_ns: u64,
        bytes: i64,
    },
    /// Work that was flushed before it ended, or that CUPTI had no room to time.
    Untimed {
        correlation: u32,
    },
}

/// One run of a kernel, copy or fill. Times and the stream's id are CUPTI's.
#[derive(Clone, Debug)]
pub(super) struct Work {
    pub(super) name: Arc<str>,
    pub(super) kind: ActivityKind,
    pub(super) correlation: u32,
    pub(super) device: u32,
    pub(super) stream: u32,
    pub(super) start_ns: u64,
    pub(super) duration_ns: u64,
    /// Zero for a kernel.
    pub(super) bytes: u64,
}

/// A copy's direction, and the kind of memory that it reads.
type Source = (u8, u8);

/// Stores each name once.
#[derive(Default)]
pub(super) struct Decoder {
    /// By content, since a name's address is reused once its module is unloaded.
    kernels: HashMap<Box<[u8]>, Arc<str>>,
    stored_bytes: usize,
    transfers: HashMap<(Option<Source>, u16), Arc<str>>,
}

impl Decoder {
    /// `None` for a record of no interest.
    ///
    /// # Safety
    /// `record` must come from `cuptiActivityGetNextRecord`, in a library of a known version.
    pub(super) unsafe fn decode(&mut self, record: *const u8) -> Option<Record> {
        // SAFETY: each field is read only from the kinds of record that have it, and a name is null or a C string.
        unsafe {
            let (kind, name, fields) = match abi::KIND.read(record) {
                abi::KERNEL => {
                    let name = abi::KERNEL_NAME.read(record);
                    let name = if name.is_null() { c"(unnamed)" } else { CStr::from_ptr(name.cast()) };
                    (ActivityKind::Kernel, self.kernel_name(name.to_bytes()), abi::KERNEL_FIELDS)
                }
                kind @ (abi::COPY | abi::PEER_COPY) => {
                    let from = (abi::COPY_DIRECTION.read(record), abi::COPY_SOURCE.read(record));
                    let name = self.transfer_name(Some(from), abi::COPY_TARGET.read(record).into());
                    let fields = if kind == abi::COPY { abi::TRANSFER_FIELDS } else { abi::PEER_COPY_FIELDS };
                    (ActivityKind::Copy, name, fields)
                }
                abi::FILL => {
                    let name = self.transfer_name(None, abi::FILL_TARGET.read(record));
                    (ActivityKind::Fill, name, abi::TRANSFER_FIELDS)
                }
                abi::MEMORY => return memory(record),
                _ => return None,
            };
            let WorkFields { start, end, device, stream, correlation } = fields;
            let (start_ns, correlation) = (start.read(record), correlation.read(record));
            let Some(duration_ns) = end.read(record).checked_sub(start_ns).filter(|_| start_ns != 0) else {
                return Some(Record::Untimed { correlation });
            };
            let (device, stream) = (device.read(record), stream.read(record));
            let bytes = if kind == ActivityKind::Kernel { 0 } else { abi::BYTES.read(record) };
            Some(Record::Work(Work { name, kind, correlation, device, stream, start_ns, duration_ns, bytes }))
        }
    }

    fn kernel_name(&mut self, symbol: &[u8]) -> Arc<str> {
        if let Some(known) = self.kernels.get(symbol) {
            return Arc::clone(known);
        }
        if self.stored_bytes >= MAX_STORED_BYTES && symbol != OTHER.as_bytes() {
            return self.kernel_name(OTHER.as_bytes());
        }
        let text = String::from_utf8_lossy(symbol);
        // Without the prefix, a kernel named `Pi` would be read as the type `int*`.
        let name = if text.starts_with("_Z") { demangle(&text) } else { text.as_ref().into() };
        let name: Arc<str> = match name.char_indices().find(|&(offset, _)| offset >= MAX_NAME_BYTES) {
            Some((end, _)) => format!("{}…", &name[..end]).into(),
            None => name.into(),
        };
        self.stored_bytes += symbol.len() + name.len() + size_of::<(Box<[u8]>, Arc<str>)>();
        self.kernels.insert(symbol.into(), Arc::clone(&name));
        name
    }

    /// A fill has no source.
    fn transfer_name(&mut self, from: Option<Source>, to: u16) -> Arc<str> {
        let name = self.transfers.entry((from, to)).or_insert_with(|| {
            let to = abi::place_name(to);
            let Some((direction, from)) = from else { return format!("Memset ({to})").into() };
            format!("Memcpy {} ({} -> {to})", abi::direction_name(direction), abi::place_name(from.into()))
                .into()
        });
        Arc::clone(name)
    }
}

/// # Safety
/// `record` must be of the kind [`abi::MEMORY`].
unsafe fn memory(record: *const u8) -> Option<Record> {
    // SAFETY: these are that kind's fields.
    unsafe {
        let size = i64::try_from(abi::MEMORY_BYTES.read(record)).ok()?;
        let bytes = match (abi::MEMORY_PLACE.read(record), abi::MEMORY_OPERATION.read(record)) {
            (abi::ON_DEVICE | abi::MANAGED, abi::ALLOCATION) => size,
            (abi::ON_DEVICE | abi::MANAGED, abi::RELEASE) => -size,
            _ => return None,
        };
        let (correlation, at_ns) = (abi::MEMORY_CORRELATION.read(record), abi::MEMORY_TIME.read(record));
        Some(Record::Memory { correlation, at_ns, bytes })
    }
}
