//! Graphs: captured, built by hand, cloned, updated and nested.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUgraph, CUgraphExec, CUgraphNode, CUresult, CUstream};

use super::library;
use crate::driver::graph::KernelParams;
use crate::driver::table::Handle;

/// Makes a driver call by its symbol, since cudarc's bindings of these change with the CUDA version.
macro_rules! call {
    ($symbol:literal($($argument:expr => $type:ty),*)) => {{
        let call = sys::culib().get::<unsafe extern "C" fn($($type),*) -> CUresult>($symbol).expect($symbol);
        call($($argument),*).result().expect($symbol)
    }};
}

/// A graph with an instance of it, ready to replay.
pub struct Graph {
    graph: CUgraph,
    exec: CUgraphExec,
    stream: Arc<CudaStream>,
}

impl Graph {
    pub(super) fn instantiate(graph: CUgraph, stream: &Arc<CudaStream>) -> Self {
        let mut exec = null_mut();
        // SAFETY: this is the call's signature, and the graph is alive.
        unsafe {
            call!("cuGraphInstantiateWithFlags"(&mut exec => *mut CUgraphExec, graph => CUgraph, 0 => u64))
        };
        Self { graph, exec, stream: Arc::clone(stream) }
    }

    /// A chain of launches of `spin`, each for one of `times`, in nanoseconds.
    pub(super) fn chain(spin: Handle, stream: &Arc<CudaStream>, times: impl Iterator<Item = u64>) -> Self {
        let (mut graph, mut last): (CUgraph, CUgraphNode) = (null_mut(), null_mut());
        // SAFETY: these are the calls' signatures, and `spin` takes one `u64`.
        unsafe {
            call!("cuGraphCreate"(&mut graph => *mut CUgraph, 0 => u32));
            for nanos in times {
                let before = last;
                let arguments = [(&raw const nanos).cast::<c_void>()];
                let params = KernelParams {
                    function: spin,
                    grid: [1; 3],
                    block: [1; 3],
                    shared_bytes: 0,
                    arguments: arguments.as_ptr(),
                    unmodelled: [0; 3],
                };
                call!("cuGraphAddKernelNode_v2"(
                    &mut last => *mut CUgraphNode, graph => CUgraph, &before => *const CUgraphNode,
                    usize::from(!before.is_null()) => usize, &params => *const KernelParams
                ));
            }
        }
        Self::instantiate(graph, stream)
    }

    /// Launches it on the stream that it was made for.
    pub fn replay(&self) {
        self.stream.context().bind_to_thread().expect("the context is alive");
        // SAFETY: the instance and the stream are alive.
        unsafe { sys::cuGraphLaunch(self.exec, self.stream.cu_stream()) }.result().expect("cuGraphLaunch");
    }

    /// How many nodes it has.
    pub fn nodes(&self) -> usize {
        let mut count = 0;
        // SAFETY: the graph is alive, and with no array only the count is written.
        unsafe { sys::cuGraphGetNodes(self.graph, null_mut(), &mut count) }
            .result()
            .expect("cuGraphGetNodes");
        count
    }

    /// An instance of a clone of the graph.
    pub fn cloned(&self) -> Self {
        let mut clone = null_mut();
        // SAFETY: the graph is alive.
        unsafe { sys::cuGraphClone(&mut clone, self.graph) }.result().expect("cuGraphClone");
        Self::instantiate(clone, &self.stream)
    }

    /// Gives this instance the parameters of another graph of the same shape.
    pub fn update_from(&self, other: &Self) {
        let mut result = [0usize; 3];
        // SAFETY: this is the call's signature, and `result` has the size of a `CUgraphExecUpdateResultInfo`.
        unsafe {
            call!("cuGraphExecUpdate_v2"(
                self.exec => CUgraphExec, other.graph => CUgraph, &mut result => *mut [usize; 3]
            ));
        }
    }

    /// Adds this graph, as a child, to the one that `stream` is capturing.
    pub fn add_as_child(&self, stream: &CudaStream) {
        let (mut status, mut parent, mut node) = (0, null_mut(), null_mut());
        // SAFETY: these are the calls' signatures, and all handles are alive.
        unsafe {
            call!("cuStreamGetCaptureInfo_v2"(
                stream.cu_stream() => CUstream, &mut status => *mut u32, null_mut() => *mut u64,
                &mut parent => *mut CUgraph, null_mut() => *mut c_void, null_mut() => *mut usize
            ));
            sys::cuGraphAddChildGraphNode(&mut node, parent, null(), 0, self.graph).result()
        }
        .expect("cuGraphAddChildGraphNode");
    }

    /// Adds a WHILE node that runs this graph `times` times to the one that `stream` is capturing. Simulated only.
    pub fn add_as_loop(&self, stream: &CudaStream, times: u32) {
        let control = library::loaded().expect("loops need the simulated driver");
        assert!((control.add_loop)(stream.cu_stream() as u64, self.graph as u64, times), "no capture");
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: both are owned. A lost context makes the calls fail, which is no concern here.
        unsafe {
            sys::cuGraphExecDestroy(self.exec);
            sys::cuGraphDestroy(self.graph);
        }
    }
}
