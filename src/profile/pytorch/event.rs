//! One event, before it has a place in a tree.

use std::sync::Arc;

use crate::error::{Error, Result};

/// A range of time, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
}

impl Interval {
    /// The end less the start.
    pub fn elapsed_us(&self) -> f64 {
        self.end - self.start
    }
}

/// A kernel that an event launched.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Kernel {
    /// Its name.
    pub name: Arc<str>,
    /// The index of its device.
    pub device: i32,
    /// How long it ran, in microseconds.
    pub duration: f64,
}

/// Where an event ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceType {
    /// On the host.
    #[default]
    Cpu,
    /// On a GPU.
    Cuda,
}

/// The `scope` of a backward function.
pub(super) const BACKWARD_SCOPE: u8 = 1;

/// One call of an operator, or one run of a kernel.
///
/// Its self and total times depend on its children, so those are on [`EventRef`](super::EventRef).
#[derive(Clone, Debug, PartialEq)]
pub struct FunctionEvent {
    id: u64,
    pub(super) name: Arc<str>,
    thread: u64,
    time_range: Interval,
    pub(super) kernels: Vec<Kernel>,
    device_type: DeviceType,
    is_async: bool,
    is_remote: bool,
    is_legacy: bool,
    /// An empty stack or list of shapes is not an absent one, but needs no `details` either.
    has_stack: bool,
    has_shapes: bool,
    details: Option<Box<EventDetails>>,
}

/// What most events lack. Keeping it apart halves their size.
#[derive(Clone, Debug, PartialEq)]
struct EventDetails {
    trace_name: Option<Arc<str>>,
    stack: Option<Arc<[Arc<str>]>>,
    shapes: Vec<Vec<i64>>,
    fwd_thread: Option<u64>,
    sequence_nr: i64,
    node_id: i64,
    flops: i64,
    cpu_memory_usage: i64,
    cuda_memory_usage: i64,
    device_index: i32,
    scope: u8,
}

static NO_DETAILS: EventDetails = EventDetails {
    trace_name: None,
    stack: None,
    shapes: Vec::new(),
    fwd_thread: None,
    sequence_nr: -1,
    node_id: -1,
    flops: 0,
    cpu_memory_usage: 0,
    cuda_memory_usage: 0,
    device_index: 0,
    scope: 0,
};

/// Declares a getter and a `with_` setter for each attribute.
macro_rules! attributes {
    (inline { $($(#[$doc:meta])* $name:ident $with:ident: $type:ty,)* }
     details { $($(#[$detail_doc:meta])* $detail:ident $with_detail:ident: $detail_type:ty,)* }) => {
        impl FunctionEvent {
            $(
                $(#[$doc])*
                pub fn $name(&self) -> $type {
                    self.$name
                }

                #[doc = concat!("Sets [`", stringify!($name), "`](Self::", stringify!($name), ").")]
                #[must_use]
                pub fn $with(self, $name: $type) -> Self {
                    Self { $name, ..self }
                }
            )*
            $(
                $(#[$detail_doc])*
                pub fn $detail(&self) -> $detail_type {
                    self.details().$detail
                }

                #[doc = concat!("Sets [`", stringify!($detail), "`](Self::", stringify!($detail), ").")]
                #[must_use]
                pub fn $with_detail(mut self, $detail: $detail_type) -> Self {
                    if $detail != self.$detail() {
                        self.details_mut().$detail = $detail;
                    }
                    self
                }
            )*
        }
    };
}

attributes! {
    inline {
        /// Where the event ran; the CPU by default.
        device_type with_device_type: DeviceType,
        /// Whether it ended on another thread. Such an event has no place in the tree and no self time.
        is_async with_async: bool,
        /// Whether it ran on another node.
        is_remote with_remote: bool,
        /// Whether its kernels are its whole elapsed GPU time, children included, as a pair of CUDA events gives.
        is_legacy with_legacy: bool,
    }
    details {
        /// The thread of the forward call that a backward function belongs to.
        fwd_thread with_fwd_thread: Option<u64>,
        /// Ties a backward function to its forward call; -1 by default.
        sequence_nr with_sequence_nr: i64,
        /// The node that it ran on; -1, for this one, by default.
        node_id with_node_id: i64,
        /// Its floating-point operations; 0 if not known.
        flops with_flops: i64,
        /// Bytes allocated less bytes freed on the host, children included.
        cpu_memory_usage with_cpu_memory_usage: i64,
        /// Bytes allocated less bytes freed on GPUs, children included.
        cuda_memory_usage with_cuda_memory_usage: i64,
        /// The index of its device.
        device_index with_device_index: i32,
        /// PyTorch's `RecordScope`: 0 by default, and 1 for a backward function.
        scope with_scope: u8,
    }
}

impl FunctionEvent {
    /// An event on the CPU. Events that are given the same `Arc` share their name's memory.
    pub fn new(id: u64, name: impl Into<Arc<str>>, thread: u64, start_us: f64, end_us: f64) -> Self {
        Self {
            id,
            name: name.into(),
            thread,
            time_range: Interval { start: start_us, end: end_us },
            kernels: Vec::new(),
            device_type: DeviceType::Cpu,
            is_async: false,
            is_remote: false,
            is_legacy: false,
            has_stack: false,
            has_shapes: false,
            details: None,
        }
    }

    /// Its id.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its name, which is also its key in averages.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its thread's id.
    pub fn thread(&self) -> u64 {
        self.thread
    }

    /// When it ran.
    pub fn time_range(&self) -> Interval {
        self.time_range
    }

    /// The kernels that it launched itself.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// Adds a kernel. It fails unless this is a CPU event.
    pub fn append_kernel(&mut self, name: impl Into<Arc<str>>, device: i32, duration_us: f64) -> Result<()> {
        self.require_cpu("launch a kernel")?;
        if self.kernels.is_empty() {
            // Most operators launch one.
            self.kernels.reserve_exact(1);
        }
        self.kernels.push(Kernel { name: name.into(), device, duration: duration_us });
        Ok(())
    }

    /// Its name in a Chrome trace, which leaves out events that have none.
    pub fn trace_name(&self) -> Option<&str> {
        self.details().trace_name.as_deref()
    }

    /// Sets [`trace_name`](Self::trace_name).
    #[must_use]
    pub fn with_trace_name(mut self, name: impl Into<Arc<str>>) -> Self {
        self.details_mut().trace_name = Some(name.into());
        self
    }

    /// The shape of each input.
    pub fn input_shapes(&self) -> Option<&[Vec<i64>]> {
        self.has_shapes.then_some(&self.details().shapes)
    }

    /// Sets [`input_shapes`](Self::input_shapes).
    #[must_use]
    pub fn with_input_shapes(mut self, shapes: Vec<Vec<i64>>) -> Self {
        self.has_shapes = true;
        if shapes != self.details().shapes {
            self.details_mut().shapes = shapes;
        }
        self
    }

    /// The frames, innermost first.
    pub fn stack(&self) -> Option<&[Arc<str>]> {
        self.has_stack.then(|| self.frames())
    }

    /// Sets [`stack`](Self::stack).
    #[must_use]
    pub fn with_stack(mut self, frames: impl IntoIterator<Item = impl Into<Arc<str>>>) -> Self {
        let mut frames = frames.into_iter().map(Into::into).peekable();
        self.set_stack(frames.peek().is_some().then(|| frames.collect()));
        self
    }

    /// The stack, or nothing.
    pub(super) fn frames(&self) -> &[Arc<str>] {
        self.details().stack.as_deref().unwrap_or_default()
    }

    pub(super) fn shared_stack(&self) -> Option<Arc<[Arc<str>]>> {
        self.details().stack.clone()
    }

    /// `None` is an empty stack.
    pub(super) fn set_stack(&mut self, stack: Option<Arc<[Arc<str>]>>) {
        self.has_stack = true;
        if stack.is_some() || self.details.is_some() {
            self.details_mut().stack = stack;
        }
    }

    pub(super) fn require_cpu(&self, to: &str) -> Result<()> {
        match self.device_type {
            DeviceType::Cpu => Ok(()),
            DeviceType::Cuda => Err(Error::invalid_input(format!(
                "event {} ran on a GPU, and only a CPU event can {to}",
                self.id
            ))),
        }
    }

    fn details(&self) -> &EventDetails {
        self.details.as_deref().unwrap_or(&NO_DETAILS)
    }

    fn details_mut(&mut self) -> &mut EventDetails {
        self.details.get_or_insert_with(|| Box::new(NO_DETAILS.clone()))
    }
}

/// `[[2, 3], []]`, or `None`.
pub(super) fn shapes_text(shapes: Option<&[Vec<i64>]>) -> std::borrow::Cow<'static, str> {
    match shapes {
        None => "None".into(),
        Some([]) => "[]".into(),
        Some(shapes) => format!("{shapes:?}").into(),
    }
}
