//! Modules and kernels. PTX is not run: a kernel is recognised by its text, and only takes time.

use std::ffi::{c_char, c_void};

use super::codes::*;
use super::state::command::Command;
use super::state::driver::DriverState;
use super::state::module::{Behaviour, Function, Module};
use super::table::Handle;
use super::{costs, device};

/// How a module from the stand-in compilers in tests/clients begins.
const NO_CODE: &str = "// no code";

impl DriverState {
    pub fn load_module(&mut self, ptx: &str) -> Answer<Handle> {
        let context = self.current()?;
        let has_every_kernel = ptx.starts_with(NO_CODE);
        if !ptx.contains(".version") && !has_every_kernel {
            return Err(INVALID_IMAGE);
        }
        let code: String =
            ptx.lines().flat_map(|line| [line.split("//").next().unwrap_or(""), "\n"]).collect();
        let entries = code.split(".entry").skip(1).filter_map(|entry| entry.split_once('('));
        let functions = entries.map(|(name, body)| {
            let name = name.trim();
            (name.to_owned(), self.functions.insert(Function::new(context, name, Behaviour::of(name, body))))
        });
        let module = Module { context, functions: functions.collect(), has_every_kernel };
        Ok(self.modules.insert(module))
    }

    pub fn unload_module(&mut self, handle: Handle) -> Answer {
        for function in
            self.modules.remove(handle).ok_or_else(|| self.unknown(handle))?.functions.into_values()
        {
            self.functions.remove(function);
        }
        Ok(())
    }

    pub fn function(&mut self, module: Handle, name: &str) -> Answer<Handle> {
        let Some(module) = self.modules.get_mut(module) else { return Err(self.unknown(module)) };
        if module.has_every_kernel && !module.functions.contains_key(name) {
            let function = self.functions.insert(Function::new(module.context, name, Behaviour::Other));
            module.functions.insert(name.to_owned(), function);
        }
        module.functions.get(name).copied().ok_or(NOT_FOUND)
    }

    pub fn function_name(&mut self, function: Handle) -> Answer<*const c_char> {
        self.functions
            .get(function)
            .map(|function| function.name.as_ptr())
            .ok_or_else(|| self.unknown(function))
    }

    /// # Safety
    /// `parameters` is null, or points to a pointer to each of the kernel's arguments.
    pub unsafe fn launch(
        &mut self,
        function: Handle,
        grid: [u32; 3],
        stream: Handle,
        parameters: *const *const c_void,
    ) -> Answer {
        let stream = self.stream(stream)?;
        // SAFETY: the caller's promise is the same.
        let kernel = unsafe { self.kernel(function, grid, parameters) }?;
        if self.functions[function].context != self.streams[stream].context {
            return Err(INVALID_HANDLE);
        }
        self.submit(stream, kernel)
    }

    /// # Safety
    /// As for [`Self::launch`].
    pub unsafe fn kernel(
        &mut self,
        function: Handle,
        grid: [u32; 3],
        parameters: *const *const c_void,
    ) -> Answer<Command> {
        let Function { name, behaviour, .. } =
            self.functions.get(function).cloned().ok_or_else(|| self.unknown(function))?;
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
            Behaviour::Other => {
                let blocks = grid.into_iter().map(u64::from).fold(1, u64::saturating_mul);
                let waves = blocks.div_ceil(device::MULTIPROCESSORS.into());
                (waves.saturating_mul(self.wave_nanos).saturating_add(costs::device_traffic(0)), None)
            }
        };
        Ok(Command::Kernel { function, name, grid, nanos, fault })
    }
}
