//! Every number that is taken from CUPTI's headers. All are the same in every CUDA 12 and 13 that has them.
//!
//! `.ci/cupti` has the C compiler check each line against the name in its comment.

use std::marker::PhantomData;

/// Where a record has a `T`.
#[derive(Clone, Copy)]
pub(super) struct RecordField<T>(usize, PhantomData<T>);

const fn at<T>(offset: usize) -> RecordField<T> {
    RecordField(offset, PhantomData)
}

impl<T> RecordField<T> {
    /// # Safety
    /// `record` must point to a record of the type that this field belongs to.
    pub(super) unsafe fn read(self, record: *const u8) -> T {
        // SAFETY: the caller vouches that the record reaches this far.
        unsafe { record.add(self.0).cast::<T>().read_unaligned() }
    }
}

/// What the records of all work on the GPU have.
pub(super) struct WorkFields {
    pub(super) start: RecordField<u64>,
    pub(super) end: RecordField<u64>,
    pub(super) device: RecordField<u32>,
    pub(super) stream: RecordField<u32>,
    pub(super) correlation: RecordField<u32>,
    pub(super) node: RecordField<u64>,
}

pub(super) const SUCCESS: u32 = 0; // CUPTI_SUCCESS
pub(super) const NO_MORE_RECORDS: u32 = 12; // CUPTI_ERROR_MAX_LIMIT_REACHED
pub(super) const TAKEN: u32 = 39; // CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED

pub(super) const DRIVER_API: u32 = 1; // CUPTI_CB_DOMAIN_DRIVER_API
pub(super) const API_ENTER: u32 = 0; // CUPTI_API_ENTER
pub(super) const CALL_SITE: RecordField<u32> = at(0); // Callback.callbackSite
pub(super) const CALL_ARGUMENTS: RecordField<*const u8> = at(16); // Callback.functionParams
pub(super) const CALL_RESULT: RecordField<*const u8> = at(24); // Callback.functionReturnValue
pub(super) const CALL_CORRELATION: RecordField<u32> = at(64); // Callback.correlationId

pub(super) const STATE: u32 = 6; // CUPTI_CB_DOMAIN_STATE
pub(super) const FATAL_ERROR: u32 = 1; // CUPTI_CBID_STATE_FATAL_ERROR
pub(super) const STATE_RESULT: RecordField<u32> = at(0); // State.result
pub(super) const STATE_MESSAGE: RecordField<*const u8> = at(8); // State.message

pub(super) const FLUSH_FORCED: u32 = 1; // CUPTI_ACTIVITY_FLAG_FLUSH_FORCED
pub(super) const BUFFER_ALIGNMENT: usize = 8; // ACTIVITY_RECORD_ALIGNMENT
pub(super) const KIND: RecordField<u32> = at(0); // Activity.kind

pub(super) const KERNEL: u32 = 10; // CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL
pub(super) const KERNEL_NAME: RecordField<*const u8> = at(104); // Kernel.name
pub(super) const GRID_X: RecordField<u32> = at(52); // Kernel.gridX
pub(super) const GRID_Y: RecordField<u32> = at(56); // Kernel.gridY
pub(super) const GRID_Z: RecordField<u32> = at(60); // Kernel.gridZ
pub(super) const KERNEL_FIELDS: WorkFields = WorkFields {
    start: at(16),       // Kernel.start
    end: at(24),         // Kernel.end
    device: at(40),      // Kernel.deviceId
    stream: at(48),      // Kernel.streamId
    correlation: at(92), // Kernel.correlationId
    node: at(144),       // Kernel.graphNodeId
};

pub(super) const COPY: u32 = 1; // CUPTI_ACTIVITY_KIND_MEMCPY
pub(super) const COPY_DIRECTION: RecordField<u8> = at(4); // Copy.copyKind PeerCopy.copyKind
pub(super) const COPY_SOURCE: RecordField<u8> = at(5); // Copy.srcKind PeerCopy.srcKind
pub(super) const COPY_TARGET: RecordField<u8> = at(6); // Copy.dstKind PeerCopy.dstKind
pub(super) const BYTES: RecordField<u64> = at(8); // Copy.bytes PeerCopy.bytes Fill.bytes
pub(super) const TRANSFER_FIELDS: WorkFields = WorkFields {
    start: at(16),       // Copy.start Fill.start PeerCopy.start
    end: at(24),         // Copy.end Fill.end PeerCopy.end
    device: at(32),      // Copy.deviceId Fill.deviceId PeerCopy.deviceId
    stream: at(40),      // Copy.streamId Fill.streamId PeerCopy.streamId
    correlation: at(44), // Copy.correlationId Fill.correlationId
    node: at(64),        // Copy.graphNodeId Fill.graphNodeId
};

pub(super) const PEER_COPY: u32 = 22; // CUPTI_ACTIVITY_KIND_MEMCPY2
pub(super) const PEER_COPY_FIELDS: WorkFields = WorkFields {
    correlation: at(60), // PeerCopy.correlationId
    node: at(72),        // PeerCopy.graphNodeId
    ..TRANSFER_FIELDS
};

pub(super) const FILL: u32 = 2; // CUPTI_ACTIVITY_KIND_MEMSET
pub(super) const FILL_TARGET: RecordField<u16> = at(50); // Fill.memoryKind

pub(super) const MEMORY: u32 = 49; // CUPTI_ACTIVITY_KIND_MEMORY2
pub(super) const MEMORY_OPERATION: RecordField<u32> = at(4); // Memory.memoryOperationType
pub(super) const MEMORY_PLACE: RecordField<u32> = at(8); // Memory.memoryKind
pub(super) const MEMORY_CORRELATION: RecordField<u32> = at(12); // Memory.correlationId
pub(super) const MEMORY_BYTES: RecordField<u64> = at(24); // Memory.bytes
pub(super) const MEMORY_TIME: RecordField<u64> = at(32); // Memory.timestamp
pub(super) const ALLOCATION: u32 = 1; // CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_ALLOCATION
pub(super) const RELEASE: u32 = 2; // CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_RELEASE
pub(super) const ON_DEVICE: u32 = 3; // CUPTI_ACTIVITY_MEMORY_KIND_DEVICE
pub(super) const MANAGED: u32 = 5; // CUPTI_ACTIVITY_MEMORY_KIND_MANAGED

/// As PyTorch spells it.
pub(super) fn direction_name(direction: u8) -> &'static str {
    match direction {
        1 => "HtoD",  // CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
        2 => "DtoH",  // CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
        3 => "HtoA",  // CUPTI_ACTIVITY_MEMCPY_KIND_HTOA
        4 => "AtoH",  // CUPTI_ACTIVITY_MEMCPY_KIND_ATOH
        5 => "AtoA",  // CUPTI_ACTIVITY_MEMCPY_KIND_ATOA
        6 => "AtoD",  // CUPTI_ACTIVITY_MEMCPY_KIND_ATOD
        7 => "DtoA",  // CUPTI_ACTIVITY_MEMCPY_KIND_DTOA
        8 => "DtoD",  // CUPTI_ACTIVITY_MEMCPY_KIND_DTOD
        9 => "HtoH",  // CUPTI_ACTIVITY_MEMCPY_KIND_HTOH
        10 => "PtoP", // CUPTI_ACTIVITY_MEMCPY_KIND_PTOP
        _ => "Unknown",
    }
}

/// As PyTorch spells it.
pub(super) fn place_name(place: u16) -> &'static str {
    match place {
        1 => "Pageable",       // CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE
        2 => "Pinned",         // CUPTI_ACTIVITY_MEMORY_KIND_PINNED
        3 => "Device",         // CUPTI_ACTIVITY_MEMORY_KIND_DEVICE
        4 => "Array",          // CUPTI_ACTIVITY_MEMORY_KIND_ARRAY
        5 => "Managed",        // CUPTI_ACTIVITY_MEMORY_KIND_MANAGED
        6 => "Device Static",  // CUPTI_ACTIVITY_MEMORY_KIND_DEVICE_STATIC
        7 => "Managed Static", // CUPTI_ACTIVITY_MEMORY_KIND_MANAGED_STATIC
        _ => "Unknown",
    }
}
