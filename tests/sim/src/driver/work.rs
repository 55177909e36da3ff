//! Commands, and the one way in which they reach a stream or a capture.

use super::codes::Answer;
use super::cupti;
use super::state::activity::{Activity, GraphNode, What};
use super::state::command::Command;
use super::state::driver::DriverState;
use super::state::memory::Transfer;
use super::table::Handle;
use super::timeline::Moment;

impl DriverState {
    /// Queues a command on a checked stream, or adds it to the stream's capture.
    pub fn submit(&mut self, stream: Handle, mut command: Command) -> Answer {
        if let Some(capture) = self.capture_to_add_to(stream)? {
            let (graph, is_on_branch) = (capture.graph, capture.origin != stream);
            return self.add_node(graph, command, is_on_branch).map(drop);
        }
        // Untimed events, and waits for them, take no place in the queue.
        let is_untimed = |event: &Handle| self.events.get(*event).is_some_and(|event| !event.timed);
        if matches!(&command, Command::Record(event) if is_untimed(event))
            || matches!(command, Command::Wait(_))
        {
            return self.execute(stream, &command, self.timeline.now(), None).map(drop);
        }
        let now = self.wait_for_room(stream)?;
        if let Command::Kernel { nanos, .. } | Command::Transfer { nanos, .. } = &mut command
            && std::mem::take(&mut self.thread().has_just_waited)
        {
            *nanos = nanos.saturating_add(self.head_start_nanos);
        }
        let timed_event = self.execute(stream, &command, now, None)?;
        self.occupy(stream, timed_event);
        self.tally(&command, "");
        Ok(())
    }

    /// Enters a kernel, copy or fill in the account. `captured_in` is empty, except for a graph's node.
    pub fn tally(&mut self, command: &Command, captured_in: &str) {
        let Some(account) = &mut self.account else { return };
        let (Command::Kernel { nanos, .. } | Command::Transfer { nanos, .. }) = command else { return };
        let tally = account.tally(self.caller, captured_in);
        tally.gpu_nanos += nanos;
        match command {
            Command::Transfer { transfer: Transfer::Fill { .. }, .. } => tally.fills += 1,
            Command::Transfer { .. } => tally.copies += 1,
            _ => tally.kernels += 1,
        }
    }

    /// Says whether the command was a timed event.
    pub fn execute(
        &mut self,
        stream: Handle,
        command: &Command,
        now: u64,
        node: Option<GraphNode>,
    ) -> Answer<bool> {
        match command {
            Command::Record(event) => return Ok(self.stamp(*event, stream, now)),
            Command::Wait(moment) => drop(self.schedule(stream, moment, 0)),
            Command::Kernel { name, grid, nanos, fault, .. } => {
                let end = self.run(stream, What::Kernel { name, grid: *grid }, *nanos, now, node);
                let context = self.streams[stream].context.handle;
                self.contexts[context].faults.extend(fault.map(|error| (end, error)));
            }
            Command::Transfer { transfer, nanos } => {
                // Bytes move at once. A program that synchronises as it should cannot tell.
                self.memory.apply(transfer)?;
                self.run(stream, transfer.what(), *nanos, now, node);
            }
            Command::Graph(graph) => self.replay(graph, stream, now)?,
            Command::Alloc(address) => self.allocate_for_graph(*address)?,
            Command::Free(address) => self.free_for_graph(*address),
            Command::Loop { .. } => {}
        }
        Ok(false)
    }

    fn run(&mut self, stream: Handle, what: What, nanos: u64, now: u64, node: Option<GraphNode>) -> Moment {
        let costs = self.stream_costs;
        let arrival = Moment::at(now + costs.work_latency);
        // The recorded graph replays in the sum of its kernels, so nodes have no gap of their own.
        let gap = if node.is_some() { cupti::node_gap() } else { costs.work_gap + cupti::work_gap() };
        let end = self.schedule(stream, &arrival, nanos.saturating_add(gap));
        self.streams[stream].last_was_event = false;
        self.observe(Activity { what, stream, end: &end, nanos, node });
        end
    }
}
