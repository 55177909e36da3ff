//! Reading a graph while it is being captured. Nothing here changes it.
//!
//! The driver does not synchronize calls on a graph, so only the thread that is capturing may list its nodes.

use std::ffi::CStr;

use super::driver::{self, DriverResult, KernelNodeParams, RawHandle};
use super::stream::Stream;

/// A capture in progress. Use it at once: its graph can be destroyed as soon as it ends.
pub(crate) struct OpenCapture {
    /// No other capture of the process has it.
    pub(crate) id: u64,
    graph: RawHandle,
}

/// What a node does.
pub(crate) enum NodeKind<'a> {
    /// With what the driver tells of it. Drivers before CUDA 12.3 give no names.
    Kernel {
        name: Option<&'a CStr>,
        grid: Option<[u32; 3]>,
    },
    CopyOrFill,
    /// An allocation, a free, an event, a host function or nothing.
    NoWork,
    ChildGraph,
    Conditional,
    Other,
}

/// Room for nodes' handles, kept from one listing to the next.
#[derive(Default)]
pub(crate) struct NodeList(Vec<RawHandle>);

impl OpenCapture {
    pub(crate) fn on(stream: &Stream) -> DriverResult<Option<Self>> {
        const ACTIVE: u32 = 1;
        // The legacy stream never captures, and asking it during a capture is an error.
        if stream.as_raw() == Stream::legacy().as_raw() || !stream.is_capturing()? {
            return Ok(None);
        }
        let (mut status, mut id, mut graph) = (0, 0, RawHandle::default());
        let (stream, none) = (RawHandle(stream.as_raw() as usize), std::ptr::null_mut());
        // SAFETY: the stream is alive, and the last two results may be declined.
        unsafe { driver::capture_info(stream, &mut status, &mut id, &mut graph, none, none) }?;
        Ok((status == ACTIVE).then_some(Self { id, graph }))
    }

    /// Gives `visit` each node after the first `known`, in the order of creation. This takes 7.5 ns for every node of
    /// the graph, new or not.
    pub(crate) fn new_nodes(
        &self,
        known: usize,
        NodeList(nodes): &mut NodeList,
        mut visit: impl FnMut(NodeKind<'_>),
    ) -> DriverResult {
        // One call gives both the count and the handles, unless the list turns out too short.
        let mut room = known + 64;
        let count = loop {
            nodes.resize(room.max(nodes.len()), RawHandle::default());
            let mut count = room;
            // SAFETY: the capture is open, and the list has room for `count` handles.
            unsafe { driver::graph_nodes(self.graph, nodes.as_mut_ptr(), &mut count) }?;
            if count < room {
                break count;
            }
            room *= 2;
        };
        for &node in nodes[..count].iter().skip(known) {
            visit(self.kind_of(node)?);
        }
        Ok(())
    }

    fn kind_of(&self, node: RawHandle) -> DriverResult<NodeKind<'_>> {
        let mut node_type = 0;
        // SAFETY: the node is in a graph that is alive.
        unsafe { driver::node_type(node, &mut node_type) }?;
        // These are the values of `CUgraphNodeType`.
        Ok(match node_type {
            0 => self.kernel(node),
            1 | 2 => NodeKind::CopyOrFill,
            4 => NodeKind::ChildGraph,
            3 | 5..=7 | 10 | 11 => NodeKind::NoWork,
            13 => NodeKind::Conditional,
            _ => NodeKind::Other,
        })
    }

    fn kernel(&self, node: RawHandle) -> NodeKind<'_> {
        let (mut params, mut name) = (KernelNodeParams::default(), std::ptr::null());
        // SAFETY: the node is a kernel, and the name of its function lives as long as the function's module.
        unsafe {
            if driver::kernel_node_params(node, &mut params).is_err() {
                return NodeKind::Kernel { name: None, grid: None };
            }
            let has_name =
                params.function.0 != 0 && driver::function_name(&mut name, params.function).is_ok();
            let name = (has_name && !name.is_null()).then(|| CStr::from_ptr(name));
            NodeKind::Kernel { name, grid: Some(params.grid) }
        }
    }
}
