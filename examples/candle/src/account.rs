//! Tells the simulated driver which span is open, so that it can keep its own account of what ran there.
//! The checks in tests/clients compare the layer's figures with that account. Your program needs none of this.

use anyhow::{Context as _, Result};
use libloading::os::unix::Library;
use tracing::{Subscriber, span};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

pub struct AccountLayer {
    enter: unsafe extern "C" fn(name: *const u8, length: usize),
    exit: unsafe extern "C" fn(),
}

impl AccountLayer {
    /// Gives the layer if `CUDA_SIM_ACCOUNT` asks for an account.
    pub fn if_asked() -> Result<Option<Self>> {
        if std::env::var_os("CUDA_SIM_ACCOUNT").is_none() {
            return Ok(None);
        }
        let program = Library::this();
        // SAFETY: these are the functions' signatures, and the driver is linked, so it is never unloaded.
        let find = || unsafe {
            anyhow::Ok(Self { enter: *program.get("cuda_sim_enter")?, exit: *program.get("cuda_sim_exit")? })
        };
        find().map(Some).context("CUDA_SIM_ACCOUNT needs the simulated driver")
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for AccountLayer {
    fn on_enter(&self, id: &span::Id, context: Context<'_, S>) {
        let name = context.metadata(id).expect("an entered span exists").name();
        // SAFETY: the name has this length.
        unsafe { (self.enter)(name.as_ptr(), name.len()) }
    }

    fn on_exit(&self, _: &span::Id, _: Context<'_, S>) {
        // SAFETY: the function has no preconditions.
        unsafe { (self.exit)() }
    }
}
