//! Finding the NVTX tool, and the text and numbers that it can be given.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use libloading::Library;

use crate::text::{self, MAX_TEXT};

/// Whether the process was started under a tool.
///
/// This looks where NVTX looks. Asking NVTX itself would take a push and a pop, which show in the timeline and
/// whose answers differ between tools.
#[inline]
pub(super) fn is_attached() -> bool {
    static TOOL: OnceLock<Option<Library>> = OnceLock::new();
    TOOL.get_or_init(load).is_some()
}

fn load() -> Option<Library> {
    let path = std::env::var_os("NVTX_INJECTION64_PATH").filter(|path| !path.is_empty())?;
    // SAFETY: NVTX loads the same library on its first call, and it is never unloaded once it is accepted.
    let library = unsafe { Library::new(&path) }.ok()?;
    // SAFETY: the symbol is not used.
    unsafe { library.get::<*const ()>("InitializeInjectionNvtx2") }.ok()?;
    Some(library)
}

/// Text that NVTX can take: bounded, and with no NUL.
#[derive(Clone, Debug)]
pub(super) enum Text {
    /// The name of a span, as it stands in the program.
    Name(&'static str),
    Formatted(Arc<str>),
}

impl Text {
    pub(super) fn name(name: &'static str) -> Self {
        if name.len() <= MAX_TEXT && !name.contains('\0') { Self::Name(name) } else { Self::format(name) }
    }

    pub(super) fn format(text: impl Display) -> Self {
        Self::Formatted(escape_nul(&text::bounded(text)).into())
    }

    pub(super) fn as_str(&self) -> &str {
        match self {
            Self::Name(name) => name,
            Self::Formatted(text) => text,
        }
    }
}

fn escape_nul(text: &str) -> Cow<'_, str> {
    if text.contains('\0') { text.replace('\0', "\\0").into() } else { text.into() }
}

/// A number shown beside a range or mark.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "nvtx-domains"), expect(dead_code, reason = "only a domain reads it"))]
pub(super) enum Payload {
    Unsigned(u64),
    Signed(i64),
    Float(f64),
}

/// Gives the tool the thread's whole name; the system keeps only 15 bytes of it.
pub(super) fn name_this_thread() {
    if let Some(name) = std::thread::current().name() {
        nvtx::name_thread!("{}", Text::format(name).as_str());
    }
}
