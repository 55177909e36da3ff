//! Commands, and the one way in which they reach a stream or a capture.

use std::sync::Arc;

use super::activity::{Activity, What};
use super::capture::Graph;
use super::codes::{Answer, Stop};
use super::memory::Transfer;
use super::table::Handle;
use super::timeline::Moment;
use super::{Driver, cupti};

#[derive(Clone)]
pub enum Command {
    Kernel { name: Arc<str>, nanos: u64, fault: Option<Stop> },
    Transfer { transfer: Transfer, nanos: u64 },
    Record(Handle),
    Wait(Moment),
    Graph(Graph),
}

impl Driver {
    /// Queues a command on a checked stream, or adds it to the stream's capture.
    pub fn submit(&mut self, stream: Handle, command: Command) -> Answer {
        if let Some(capture) = self.capture_to_add_to(stream)? {
            capture.nodes.push(command);
            return Ok(());
        }
        let now = self.wait_for_room(stream)?;
        let timed_event = self.execute(stream, &command, now)?;
        self.occupy(stream, timed_event);
        Ok(())
    }

    /// Says whether the command was a timed event.
    fn execute(&mut self, stream: Handle, command: &Command, now: u64) -> Answer<bool> {
        match command {
            Command::Record(event) => return Ok(self.stamp(*event, stream, now)),
            Command::Wait(moment) => drop(self.schedule(stream, moment, 0)),
            Command::Kernel { name, nanos, fault } => {
                let end = self.run(stream, What::Kernel(name), *nanos, now);
                let context = self.streams[stream].context.handle;
                self.contexts[context].faults.extend(fault.map(|error| (end, error)));
            }
            Command::Transfer { transfer, nanos } => {
                // Bytes move at once. A program that synchronises as it should cannot tell.
                self.memory.apply(transfer)?;
                self.run(stream, transfer.what(), *nanos, now);
            }
            Command::Graph(nodes) => {
                for node in nodes.iter() {
                    self.execute(stream, node, now)?;
                }
            }
        }
        Ok(false)
    }

    fn run(&mut self, stream: Handle, what: What, nanos: u64, now: u64) -> Moment {
        let costs = self.stream_costs;
        let arrival = Moment::at(now + costs.work_latency);
        let gap = costs.work_gap + cupti::work_gap();
        let end = self.schedule(stream, &arrival, nanos.saturating_add(gap));
        self.streams[stream].last_was_event = false;
        self.observe(Activity { what, stream, end: &end, nanos });
        end
    }
}
