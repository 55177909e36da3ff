//! Loaded modules, and how each of their kernels behaves.

use std::collections::HashMap;
use std::ffi::{CStr, CString};

use super::context::Owner;
use crate::driver::codes::{ASSERT, LAUNCH_FAILED, Stop};
use crate::driver::table::Handle;

#[derive(Clone, Copy)]
pub enum Behaviour {
    /// Reads `%globaltimer`: runs for its first parameter, a `u64` of nanoseconds.
    Spin,
    /// Named `saxpy`: its first parameter is a `u32` count of elements, each two reads and a write.
    Saxpy,
    Fault(Stop),
    Other,
}

impl Behaviour {
    pub fn of(name: &str, body: &str) -> Self {
        match name {
            "saxpy" => Self::Saxpy,
            _ if body.contains("%globaltimer") => Self::Spin,
            _ if body.contains("__assertfail") => Self::Fault(ASSERT),
            _ if body.contains("trap;") => Self::Fault(LAUNCH_FAILED),
            _ => Self::Other,
        }
    }
}

#[derive(Clone)]
pub struct Function {
    pub context: Owner,
    /// Never freed, since graphs and records outlive the module.
    pub name: &'static CStr,
    pub behaviour: Behaviour,
}

impl Function {
    pub fn new(context: Owner, name: &str, behaviour: Behaviour) -> Self {
        let name = Box::leak(CString::new(name).expect("it came from C").into_boxed_c_str());
        Self { context, name, behaviour }
    }
}

pub struct Module {
    pub context: Owner,
    pub functions: HashMap<String, Handle>,
    /// A module with no code has whichever kernel is asked for.
    pub has_every_kernel: bool,
}
