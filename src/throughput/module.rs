//! What a benchmark calls.

use super::failure::AnyError;
use crate::cuda::{BindGuard, Stream};

/// What a benchmark calls, from several threads at once. A closure from `&I` to a `Result` is one.
pub trait Module<I>: Sync {
    /// What each calling thread has to itself, such as a stream or a cache. It never leaves that thread.
    type State;
    /// What a call gives. The benchmark drops it.
    type Output;
    /// Why a call failed: any error type, or a string.
    type Error: Into<AnyError>;

    /// Runs once on each calling thread, before its warm-up.
    fn setup(&self, thread: &mut CallingThread) -> Result<Self::State, Self::Error>;

    /// One iteration. It need not wait for the GPU.
    fn forward(&self, state: &mut Self::State, input: &I) -> Result<Self::Output, Self::Error>;
}

/// The thread that [`Module::setup`] runs on.
#[derive(Debug)]
pub struct CallingThread {
    index: usize,
    bound: Option<BindGuard>,
}

impl CallingThread {
    pub(super) fn new(index: usize) -> Self {
        Self { index, bound: None }
    }

    /// Which of the calling threads this is, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// [Binds](Stream::bind) the stream that this thread's calls launch on. GPU latency is measured there.
    pub fn bind(&mut self, stream: impl Into<Stream>) {
        self.bound = Some(stream.into().bind());
    }
}

impl<I, O, E: Into<AnyError>, F: Fn(&I) -> Result<O, E> + Sync> Module<I> for F {
    type State = ();
    type Output = O;
    type Error = E;

    fn setup(&self, _: &mut CallingThread) -> Result<(), E> {
        Ok(())
    }

    #[inline]
    fn forward(&self, (): &mut (), input: &I) -> Result<O, E> {
        self(input)
    }
}

/// A [`Module`] of two closures: `setup` makes each thread's state, and `forward` is the call.
pub fn with_state<I, S, O, E: Into<AnyError>>(
    setup: impl Fn(&mut CallingThread) -> Result<S, E> + Sync,
    forward: impl Fn(&mut S, &I) -> Result<O, E> + Sync,
) -> impl Module<I, State = S, Output = O, Error = E> {
    WithState(setup, forward)
}

struct WithState<Setup, Forward>(Setup, Forward);

impl<I, S, O, E: Into<AnyError>, Setup, Forward> Module<I> for WithState<Setup, Forward>
where
    Setup: Fn(&mut CallingThread) -> Result<S, E> + Sync,
    Forward: Fn(&mut S, &I) -> Result<O, E> + Sync,
{
    type State = S;
    type Output = O;
    type Error = E;

    fn setup(&self, thread: &mut CallingThread) -> Result<S, E> {
        (self.0)(thread)
    }

    #[inline]
    fn forward(&self, state: &mut S, input: &I) -> Result<O, E> {
        (self.1)(state, input)
    }
}
