//! The commands that a stream runs. A graph is one of them, and is made of them.

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::Arc;

use super::memory::Transfer;
use crate::driver::account::SpanPath;
use crate::driver::codes::Stop;
use crate::driver::table::Handle;
use crate::driver::timeline::Moment;

#[derive(Clone)]
pub enum Command {
    Kernel {
        function: Handle,
        name: &'static CStr,
        grid: [u32; 3],
        nanos: u64,
        fault: Option<Stop>,
    },
    Transfer {
        transfer: Transfer,
        nanos: u64,
    },
    Record(Handle),
    Wait(Moment),
    Graph(GraphState),
    /// The last three are only ever nodes of a graph.
    Loop {
        body: GraphState,
        times: u32,
    },
    /// These two hold the allocation's address.
    Alloc(u64),
    Free(u64),
}

#[derive(Clone)]
pub struct Node {
    pub command: Command,
    /// It was captured on another stream than the one that began the capture.
    pub is_on_branch: bool,
    /// The span that was open when it was added, if the driver keeps an account.
    pub captured_in: Option<SpanPath>,
}

/// A graph, instantiated or not. An instance has an id of its own.
#[derive(Clone, Default)]
pub struct GraphState {
    pub id: u32,
    pub nodes: Arc<Vec<Node>>,
    /// CUPTI was attached when it was instantiated.
    pub is_known_to_cupti: bool,
    /// It was launched while CUPTI recorded, in the attachment with this number.
    pub instrumented_in: Option<u64>,
}

/// A node's handle is its graph's id and its ordinal.
#[derive(Default)]
pub struct GraphIds(pub HashMap<u32, Handle>);
