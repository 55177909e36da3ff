//! What a load runs on.

use fastrand::Rng;

/// One thread and one stream. Times are in microseconds.
pub trait Machine {
    /// `size` is the span's numeric field, if it is a step.
    fn enter(&mut self, name: &'static str, size: f32);
    fn exit(&mut self);
    /// Lets time pass on the stream, in the innermost span.
    fn work(&mut self, micros: f64);
    /// Blocks the host, with nothing queued on the stream.
    fn block(&mut self, micros: f64);
    fn seconds(&self) -> f64;
}

pub struct World<'a> {
    pub rng: Rng,
    /// The numeric field of the next step.
    pub size: f32,
    pub machine: &'a mut dyn Machine,
}

impl World<'_> {
    pub fn enter(&mut self, name: &'static str) {
        self.machine.enter(name, self.size);
    }

    pub fn exit(&mut self) {
        self.machine.exit();
    }

    pub fn work(&mut self, micros: f64) {
        self.machine.work(micros);
    }

    pub fn block(&mut self, micros: f64) {
        self.machine.block(micros);
    }

    pub fn span(&mut self, name: &'static str, body: impl FnOnce(&mut Self)) {
        self.enter(name);
        body(self);
        self.exit();
    }

    pub fn kernel(&mut self, name: &'static str, micros: f64) {
        self.span(name, |world| world.work(micros));
    }
}
