//! What a load runs on.

use fastrand::Rng;

/// The fields of a step. `model` and `tenant` are labels, unless `model` is empty.
#[derive(Clone, Copy, Default)]
pub struct StepFields {
    pub size: f32,
    pub model: &'static str,
    pub tenant: u32,
}

/// One thread and one stream. Times are in microseconds.
pub trait Machine {
    /// The span has the fields only if it is a step.
    fn enter(&mut self, name: &'static str, fields: StepFields);
    fn exit(&mut self);
    /// Lets time pass on the stream, in the innermost span.
    fn work(&mut self, micros: f64);
    /// Blocks the host, with nothing queued on the stream.
    fn block(&mut self, micros: f64);
    fn seconds(&self) -> f64;
}

pub struct World<'a> {
    pub rng: Rng,
    /// The fields of the next step.
    pub fields: StepFields,
    pub machine: &'a mut dyn Machine,
}

impl World<'_> {
    pub fn enter(&mut self, name: &'static str) {
        self.machine.enter(name, self.fields);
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
