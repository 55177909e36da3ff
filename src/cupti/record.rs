//! Reads CUPTI's activity records.

use std::ffi::CStr;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;

use super::abi::{self, WorkFields};
use crate::model::OTHER;
use crate::profile::ActivityKind;
use crate::profile::pytorch::demangle;

/// Kernels' names can differ only after their first kilobyte.
const MAX_NAME_BYTES: usize = 8 * 1024;
/// Kernels that are first seen after this much is stored are all named [`OTHER`].
const MAX_STORED_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub(crate) enum ActivityRecord {
    Work(WorkRecord),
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
pub(crate) struct WorkRecord {
    pub(crate) name: Arc<str>,
    pub(crate) kind: ActivityKind,
    pub(crate) correlation: u32,
    pub(crate) device: u32,
    pub(crate) stream: u32,
    pub(crate) start_ns: u64,
    pub(crate) duration_ns: u64,
    /// Zero for a kernel.
    pub(crate) bytes: u64,
    pub(crate) node: Option<GraphNode>,
}

/// Which node of a replayed graph some work is, and what shows which capture that graph came from.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct GraphNode {
    /// The id of the graph's instance, which is not that of the graph.
    pub(crate) exec: u32,
    /// Nodes are numbered in the order of their creation.
    pub(crate) ordinal: u32,
    /// For a kernel: [`hash_symbol`] of its name before demangling, and its grid.
    pub(crate) symbol: u32,
    pub(crate) grid: [u32; 3],
}

pub(crate) fn hash_symbol(symbol: &[u8]) -> u32 {
    foldhash::quality::FixedState::default().hash_one(symbol) as u32
}

/// A copy's direction, and the kind of memory that it reads.
type CopySource = (u8, u8);

/// Stores each name once.
#[derive(Default)]
pub(super) struct RecordDecoder {
    /// By content, since a name's address is reused once its module is unloaded.
    kernels: HashMap<Box<[u8]>, Arc<str>>,
    stored_bytes: usize,
    transfers: HashMap<(Option<CopySource>, u16), Arc<str>>,
}

impl RecordDecoder {
    /// `None` for a record of no interest.
    ///
    /// # Safety
    /// `record` must come from `cuptiActivityGetNextRecord`, in a library of a known version.
    pub(super) unsafe fn decode(&mut self, record: *const u8) -> Option<ActivityRecord> {
        // SAFETY: each field is read only from the kinds of record that have it, and a name is null or a C string.
        unsafe {
            let mut node = GraphNode::default();
            let (kind, name, fields) = match abi::KIND.read(record) {
                abi::KERNEL => {
                    let name = abi::KERNEL_NAME.read(record);
                    let name = if name.is_null() { c"(unnamed)" } else { CStr::from_ptr(name.cast()) };
                    if abi::KERNEL_FIELDS.node.read(record) != 0 {
                        node.symbol = hash_symbol(name.to_bytes());
                        node.grid = [abi::GRID_X, abi::GRID_Y, abi::GRID_Z].map(|size| size.read(record));
                    }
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
            let WorkFields { start, end, device, stream, correlation, node: node_id } = fields;
            let (start_ns, correlation) = (start.read(record), correlation.read(record));
            let end_ns = end.read(record);
            if start_ns == 0 || end_ns < start_ns {
                return Some(ActivityRecord::Untimed { correlation });
            }
            let duration_ns = end_ns - start_ns;
            let (device, stream) = (device.read(record), stream.read(record));
            let bytes = if kind == ActivityKind::Kernel { 0 } else { abi::BYTES.read(record) };
            let node_id = node_id.read(record);
            let node = (node_id != 0).then_some(GraphNode {
                exec: (node_id >> 32) as u32,
                ordinal: node_id as u32,
                ..node
            });
            Some(ActivityRecord::Work(WorkRecord {
                name,
                kind,
                correlation,
                device,
                stream,
                start_ns,
                duration_ns,
                bytes,
                node,
            }))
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
    fn transfer_name(&mut self, from: Option<CopySource>, to: u16) -> Arc<str> {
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
unsafe fn memory(record: *const u8) -> Option<ActivityRecord> {
    // SAFETY: these are that kind's fields.
    unsafe {
        let size = i64::try_from(abi::MEMORY_BYTES.read(record)).ok()?;
        let bytes = match (abi::MEMORY_PLACE.read(record), abi::MEMORY_OPERATION.read(record)) {
            (abi::ON_DEVICE | abi::MANAGED, abi::ALLOCATION) => size,
            (abi::ON_DEVICE | abi::MANAGED, abi::RELEASE) => -size,
            _ => return None,
        };
        let (correlation, at_ns) = (abi::MEMORY_CORRELATION.read(record), abi::MEMORY_TIME.read(record));
        Some(ActivityRecord::Memory { correlation, at_ns, bytes })
    }
}
