//! Works out which event called which.

use foldhash::HashMap;

use super::event::BACKWARD_SCOPE;
use super::{DeviceType, EventList};
use crate::error::{Error, Result};

impl EventList {
    /// Nests the CPU events of each thread and node by their times, merges an event that is the only child of
    /// one with the same name into it, and gives backward functions the stacks of their forward calls.
    ///
    /// The list keeps its order. Nesting is left as it is if it was built or [set](Self::set_cpu_parent) before.
    /// A backward function without a `fwd_thread` is an error, and then no stack is changed.
    pub fn build_tree(&mut self) -> Result<()> {
        if !self.has_tree {
            self.start_linking()?;
            self.nest();
            self.remove_duplicates();
        }
        self.set_backward_stacks()
    }

    /// Links two events by their positions, for callers who know the nesting and need no guess.
    ///
    /// It fails unless both are CPU events, and `child` has no parent yet and is not above `parent`.
    pub fn set_cpu_parent(&mut self, child: usize, parent: usize) -> Result<()> {
        for position in [child, parent] {
            let missing =
                || Error::invalid_input(format!("there is no event {position} in a list of {}", self.len()));
            self.events.get(position).ok_or_else(missing)?.require_cpu("have a parent or a child")?;
        }
        if self.forest.parent(child).is_some() {
            return Err(Error::invalid_input(format!("the event at {child} has a parent already")));
        }
        // Only an event with children can close a cycle, so linking from the top down never walks up.
        let has_children = self.forest.children(child).next().is_some();
        let mut ancestors = std::iter::successors(Some(parent), |&position| self.forest.parent(position));
        if child == parent || has_children && ancestors.any(|position| position == child) {
            return Err(Error::invalid_input(format!("the event at {child} cannot be inside itself")));
        }
        self.start_linking()?;
        self.forest.append(parent, child);
        Ok(())
    }

    fn start_linking(&mut self) -> Result<()> {
        if self.len() >= super::forest::Forest::MAX_NODES {
            return Err(Error::invalid_input(format!("a tree cannot hold {} events", self.len())));
        }
        self.forest.grow(self.events.len());
        self.cuda_totals.take();
        self.has_tree = true;
        Ok(())
    }

    fn nest(&mut self) {
        let mut threads: HashMap<_, Vec<(f64, f64, u32)>> = HashMap::default();
        for (event, position) in self.events.iter().zip(0..) {
            if event.device_type() == DeviceType::Cpu && !event.is_async() {
                // Adding zero makes -0.0 sort with 0.0.
                let (start, end) = (event.time_range().start + 0.0, event.time_range().end + 0.0);
                threads.entry((event.thread(), event.node_id())).or_default().push((start, end, position));
            }
        }
        for mut events in threads.into_values() {
            events.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(b.1.total_cmp(&a.1)).then(a.2.cmp(&b.2)));
            let mut open: Vec<(f64, u32)> = Vec::new();
            for (start, end, position) in events {
                while open.pop_if(|(top_end, _)| !(start < *top_end && end <= *top_end)).is_some() {}
                if let Some(&(_, parent)) = open.last() {
                    self.forest.append(parent as usize, position as usize);
                }
                open.push((end, position));
            }
        }
    }

    fn remove_duplicates(&mut self) {
        let mut removed = vec![false; self.len()];
        for (position, event) in self.events.iter().enumerate() {
            if let Some(child) = self.forest.only_child(position) {
                removed[child] = self.events[child].name == event.name;
            }
        }
        if !removed.contains(&true) {
            return;
        }
        for outer in (0..removed.len()).filter(|&position| !removed[position]) {
            let duplicate =
                |&position: &usize| self.forest.only_child(position).filter(|&child| removed[child]);
            if let Some(innermost) = std::iter::successors(duplicate(&outer), duplicate).last() {
                // As in PyTorch, the outer event's own kernels are lost.
                self.events[outer].kernels = std::mem::take(&mut self.events[innermost].kernels);
                self.forest.move_children(innermost, outer);
            }
        }
        self.forest.remove(&removed);
        let mut removed = removed.into_iter();
        self.events.retain(|_| removed.next() == Some(false));
    }

    fn set_backward_stacks(&mut self) -> Result<()> {
        if self.events.iter().all(|event| event.scope() != BACKWARD_SCOPE) {
            return Ok(());
        }
        // For each event at or under a backward function, that function's forward call.
        let mut forward_calls = vec![None; self.len()];
        for position in self.forest.bottom_up(self.len()).collect::<Vec<_>>().into_iter().rev() {
            let event = &self.events[position];
            forward_calls[position] = match (event.scope(), event.fwd_thread()) {
                (BACKWARD_SCOPE, Some(thread)) => Some((event.sequence_nr(), thread)),
                (BACKWARD_SCOPE, None) => {
                    let message =
                        format!("event {} is a backward function, but has no fwd_thread", event.id());
                    return Err(Error::invalid_input(message));
                }
                _ => self.forest.parent(position).and_then(|parent| forward_calls[parent]),
            };
        }
        let mut stacks = HashMap::default();
        for (event, forward_call) in self.events.iter().zip(&forward_calls) {
            if forward_call.is_none() && event.stack().is_some() {
                stacks.entry((event.sequence_nr(), event.thread())).or_insert_with(|| event.shared_stack());
            }
        }
        for (event, forward_call) in self.events.iter_mut().zip(forward_calls) {
            if let Some(forward_call) = forward_call {
                event.set_stack(stacks.get(&forward_call).cloned().flatten());
            }
        }
        Ok(())
    }
}
