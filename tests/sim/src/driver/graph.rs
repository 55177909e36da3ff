//! Graphs and their nodes. Nodes are numbered in the order of creation, and run in that order.

use std::ffi::c_void;
use std::sync::Arc;

use super::codes::{Answer, INVALID_VALUE, LAUNCH_FAILED};
use super::state::activity::GraphNode;
use super::state::command::{Command, GraphState, Node};
use super::state::driver::DriverState;
use super::state::memory::Transfer;
use super::table::Handle;
use super::timeline::Moment;
use super::{costs, cupti};

/// A `CUDA_KERNEL_NODE_PARAMS_v2`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelParams {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub arguments: *const *const c_void,
    pub unmodelled: [usize; 3],
}

/// One launch of an instance.
#[derive(Clone, Copy)]
struct GraphLaunch {
    exec: u32,
    stream: Handle,
    now: u64,
    is_known_to_cupti: bool,
}

impl DriverState {
    pub fn add_graph(&mut self, nodes: Arc<Vec<Node>>) -> Handle {
        let id = self.next_id() as u32;
        let graph = GraphState { id, nodes, is_known_to_cupti: cupti::is_in_driver(), instrumented_in: None };
        let handle = self.graphs.insert(graph);
        self.graph_ids.0.insert(id, handle);
        handle
    }

    pub fn graph(&mut self, handle: Handle) -> Answer<&mut GraphState> {
        if self.graphs.get(handle).is_none() {
            return Err(self.unknown(handle));
        }
        Ok(&mut self.graphs[handle])
    }

    /// Clones or instantiates.
    pub fn copy_graph(&mut self, handle: Handle) -> Answer<Handle> {
        let nodes = Arc::clone(&self.graph(handle)?.nodes);
        Ok(self.add_graph(nodes))
    }

    pub fn update_graph(&mut self, exec: Handle, from: Handle) -> Answer {
        let nodes = Arc::clone(&self.graph(from)?.nodes);
        let exec = self.graph(exec)?;
        if exec.nodes.len() != nodes.len() {
            return Err(INVALID_VALUE);
        }
        exec.nodes = nodes;
        Ok(())
    }

    pub fn destroy_graph(&mut self, handle: Handle) -> Answer {
        let graph = self.graphs.remove(handle).ok_or_else(|| self.unknown(handle))?;
        self.graph_ids.0.remove(&graph.id);
        Ok(())
    }

    pub fn add_node(&mut self, graph: Handle, command: Command, is_on_branch: bool) -> Answer<Handle> {
        let captured_in = self.account.as_ref().map(|account| account.path(self.caller));
        let graph = self.graph(graph)?;
        Arc::make_mut(&mut graph.nodes).push(Node { command, is_on_branch, captured_in });
        Ok(node_handle(graph.id, graph.nodes.len() - 1))
    }

    /// Adds `body` as a child graph or, with `times`, as the body of a WHILE node.
    pub fn add_body(&mut self, graph: Handle, body: Handle, times: Option<u32>) -> Answer<Handle> {
        let body = self.graph(body)?.clone();
        let command = match times {
            Some(times) => Command::Loop { body, times },
            None => Command::Graph(body),
        };
        self.add_node(graph, command, false)
    }

    /// # Safety
    /// `params` points to the parameters of a kernel, with all its arguments.
    pub unsafe fn add_kernel_node(&mut self, graph: Handle, params: *const KernelParams) -> Answer<Handle> {
        // SAFETY: the caller vouches for both pointers.
        let command = unsafe { self.kernel((*params).function, (*params).grid, (*params).arguments) }?;
        self.add_node(graph, command, false)
    }

    /// # Safety
    /// `count` is valid, and `nodes` is null or has room for that many.
    pub unsafe fn list_nodes(&mut self, graph: Handle, nodes: *mut Handle, count: *mut usize) -> Answer {
        let graph = self.graph(graph)?;
        let (id, all) = (graph.id, graph.nodes.len());
        self.epilogue.cost = Some(costs::list_nodes(all));
        // SAFETY: the caller vouches for both pointers.
        unsafe {
            if nodes.is_null() {
                *count = all;
                return Ok(());
            }
            for (ordinal, place) in std::slice::from_raw_parts_mut(nodes, *count).iter_mut().enumerate() {
                *place = if ordinal < all { node_handle(id, ordinal) } else { Handle::NULL };
            }
            *count = all.min(*count);
        }
        Ok(())
    }

    fn node(&mut self, node: Handle) -> Answer<&Command> {
        let Some(&graph) = self.graph_ids.0.get(&((node.0 >> 32) as u32)) else {
            self.counters.uses_of_destroyed_handles += 1;
            return Err(INVALID_VALUE);
        };
        Ok(&self.graphs[graph].nodes.get(node.0 as u32 as usize).ok_or(INVALID_VALUE)?.command)
    }

    /// A `CUgraphNodeType`.
    pub fn node_type(&mut self, node: Handle) -> Answer<u32> {
        Ok(match self.node(node)? {
            Command::Kernel { .. } => 0,
            Command::Transfer { transfer: Transfer::Fill { .. }, .. } => 2,
            Command::Transfer { .. } => 1,
            Command::Graph(_) => 4,
            Command::Wait(_) => 6,
            Command::Record(_) => 7,
            Command::Alloc(_) => 10,
            Command::Free(_) => 11,
            Command::Loop { .. } => 13,
        })
    }

    pub fn kernel_params(&mut self, node: Handle) -> Answer<KernelParams> {
        let &Command::Kernel { function, grid, .. } = self.node(node)? else { return Err(INVALID_VALUE) };
        let arguments = std::ptr::null();
        Ok(KernelParams { function, grid, block: [1; 3], shared_bytes: 0, arguments, unmodelled: [0; 3] })
    }

    pub fn launch_graph(&mut self, exec: Handle, stream: Handle) -> Answer {
        let stream = self.stream(stream)?;
        let graph = self.graph(exec)?;
        // A real graph breaks if it is replayed between switching records off and `cuptiFinalize`. Another thread
        // can always do that, so the simulation assumes that one did.
        if graph.instrumented_in.is_some_and(|attachment| attachment <= cupti::finalized_attachments()) {
            let context = self.streams[stream].context.handle;
            self.contexts[context].faults.push((Moment::at(0), LAUNCH_FAILED));
            return Err(LAUNCH_FAILED);
        }
        if cupti::is_recording() {
            graph.instrumented_in = Some(cupti::finalized_attachments() + 1);
        }
        let command = Command::Graph(graph.clone());
        self.submit(stream, command)
    }

    pub fn replay(&mut self, graph: &GraphState, stream: Handle, now: u64) -> Answer {
        let replay = GraphLaunch { exec: graph.id, stream, now, is_known_to_cupti: graph.is_known_to_cupti };
        self.replay_nodes(replay, &graph.nodes, &mut 0, true)
    }

    /// A body's nodes are numbered after all of its parent's.
    fn replay_nodes(&mut self, replay: GraphLaunch, nodes: &[Node], next: &mut u32, is_seen: bool) -> Answer {
        let first = *next;
        *next += nodes.len() as u32;
        for (ordinal, node) in (first..).zip(nodes) {
            match &node.command {
                Command::Graph(child) => self.replay_nodes(replay, &child.nodes, next, is_seen)?,
                Command::Loop { body, times } => {
                    let first_of_body = *next;
                    for pass in 0..*times {
                        *next = first_of_body;
                        // Reported by others: CUPTI sees one pass of a loop that was instantiated before it came.
                        let is_seen = is_seen && (pass == 0 || replay.is_known_to_cupti);
                        self.replay_nodes(replay, &body.nodes, next, is_seen)?;
                    }
                }
                command => {
                    self.tally(command, node.captured_in.as_deref().unwrap_or_default());
                    let node = GraphNode {
                        id: u64::from(replay.exec) << 32 | u64::from(ordinal),
                        is_on_branch: node.is_on_branch,
                        is_known_to_cupti: replay.is_known_to_cupti,
                        is_seen,
                    };
                    self.execute(replay.stream, command, replay.now, Some(node))?;
                }
            }
        }
        Ok(())
    }
}

fn node_handle(graph_id: u32, ordinal: usize) -> Handle {
    Handle(u64::from(graph_id) << 32 | ordinal as u64)
}
