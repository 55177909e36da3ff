//! Modules and kernels. PTX is not run: a kernel is recognised by its text, and only takes time.

use std::ffi::c_void;
use std::sync::Arc;

use super::codes::*;
use super::context::Owner;
use super::table::Handle;
use super::work::Command;
use super::{Driver, costs};

#[derive(Clone, Copy)]
enum Behaviour {
    /// Reads `%globaltimer`: runs for its first parameter, a `u64` of nanoseconds.
    Spin,
    /// Named `saxpy`: its first parameter is a `u32` count of elements, each two reads and a write.
    Saxpy,
    Fault(Stop),
    Other,
}

impl Behaviour {
    fn of(name: &str, body: &str) -> Self {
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
    context: Owner,
    name: Arc<str>,
    behaviour: Behaviour,
}

/// The handles of its functions.
pub type Module = Vec<Handle>;

impl Driver {
    pub fn load_module(&mut self, ptx: &str) -> Answer<Handle> {
        let context = self.current()?;
        if !ptx.contains(".version") {
            return Err(INVALID_IMAGE);
        }
        let code: String =
            ptx.lines().flat_map(|line| [line.split("//").next().unwrap_or(""), "\n"]).collect();
        let entries = code.split(".entry").skip(1).filter_map(|entry| entry.split_once('('));
        let functions = entries.map(|(name, body)| {
            let name = name.trim();
            self.functions.insert(Function {
                context,
                name: name.into(),
                behaviour: Behaviour::of(name, body),
            })
        });
        let module = functions.collect();
        Ok(self.modules.insert(module))
    }

    pub fn unload_module(&mut self, handle: Handle) -> Answer {
        for function in self.modules.remove(handle).ok_or_else(|| self.unknown(handle))? {
            self.functions.remove(function);
        }
        Ok(())
    }

    pub fn function(&mut self, module: Handle, name: &str) -> Answer<Handle> {
        let Some(functions) = self.modules.get(module) else { return Err(self.unknown(module)) };
        functions.iter().copied().find(|&function| &*self.functions[function].name == name).ok_or(NOT_FOUND)
    }

    /// # Safety
    /// `parameters` is null, or points to a pointer to each of the kernel's arguments.
    pub unsafe fn launch(
        &mut self,
        function: Handle,
        stream: Handle,
        parameters: *const *const c_void,
    ) -> Answer {
        let stream = self.stream(stream)?;
        let Function { context, name, behaviour } =
            self.functions.get(function).cloned().ok_or_else(|| self.unknown(function))?;
        if context != self.streams[stream].context {
            return Err(INVALID_HANDLE);
        }
        let (nanos, fault) = match behaviour {
            Behaviour::Spin | Behaviour::Saxpy if parameters.is_null() => return Err(INVALID_VALUE),
            // SAFETY: such a kernel's first argument is a `u64`.
            Behaviour::Spin => (unsafe { (*parameters).cast::<u64>().read_unaligned() }, None),
            Behaviour::Saxpy => {
                // SAFETY: this kernel's first argument is a `u32`.
                let elements = unsafe { (*parameters).cast::<u32>().read_unaligned() };
                (costs::device_traffic(12 * u64::from(elements)), None)
            }
            Behaviour::Fault(error) => (costs::device_traffic(0), Some(error)),
            Behaviour::Other => (costs::device_traffic(0), None),
        };
        self.submit(stream, Command::Kernel { name, nanos, fault })
    }
}
