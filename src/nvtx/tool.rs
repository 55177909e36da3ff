//! Finding the NVTX tool, and the calls that reach it.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use libloading::Library;

#[cfg(feature = "nvtx-domains")]
use super::domain::{Domain, Style};
use super::options::Options;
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

/// Where a layer's annotations go.
#[derive(Debug)]
pub(super) enum Target {
    Default,
    #[cfg(feature = "nvtx-domains")]
    Domain(Domain),
}

#[cfg_attr(not(feature = "nvtx-domains"), expect(unused_variables, reason = "only a domain reads them"))]
impl Target {
    pub(super) fn new(options: &Options) -> Self {
        #[cfg(feature = "nvtx-domains")]
        if let Some(name) = &options.domain {
            return Self::Domain(Domain::new(name));
        }
        Self::Default
    }

    /// `name` picks the colour, so that it does not change with the fields in `text`.
    #[inline]
    pub(super) fn label(&self, name: &str, text: Text, payload: Option<Payload>) -> Label {
        match self {
            Self::Default => Label::plain(text),
            #[cfg(feature = "nvtx-domains")]
            Self::Domain(domain) => Label { style: Some(domain.style(name, &text, payload)), text },
        }
    }
}

/// All that the tool is told about one range or mark.
#[derive(Clone, Debug)]
pub(super) struct Label {
    text: Text,
    #[cfg(feature = "nvtx-domains")]
    style: Option<Style>,
}

// What push and pop return is ignored: under Nsight Systems it is an error code although they worked.
impl Label {
    pub(super) fn plain(text: Text) -> Self {
        Self {
            text,
            #[cfg(feature = "nvtx-domains")]
            style: None,
        }
    }

    /// Tells domains apart, since each has its own stack of ranges. `None` is the default one.
    pub(super) fn domain(&self) -> Option<u64> {
        #[cfg(feature = "nvtx-domains")]
        if let Some(style) = &self.style {
            return Some(style.domain_key());
        }
        None
    }

    pub(super) fn push(&self) {
        #[cfg(feature = "nvtx-domains")]
        if let Some(style) = &self.style {
            return style.push(&self.text);
        }
        nvtx::range_push!("{}", self.text.as_str());
    }

    pub(super) fn pop(&self) {
        #[cfg(feature = "nvtx-domains")]
        if let Some(style) = &self.style {
            return style.pop();
        }
        nvtx::range_pop!();
    }

    pub(super) fn mark(&self) {
        #[cfg(feature = "nvtx-domains")]
        if let Some(style) = &self.style {
            return style.mark(&self.text);
        }
        nvtx::mark!("{}", self.text.as_str());
    }

    /// Starts a range that any thread may end.
    pub(super) fn start(&self) -> Started {
        #[cfg(feature = "nvtx-domains")]
        if let Some(style) = self.style {
            return Started::Domain(style, style.start(&self.text));
        }
        Started::Default(nvtx::range_start!("{}", self.text.as_str()))
    }
}

/// A start/end range that is still open.
#[derive(Debug)]
pub(super) enum Started {
    Default(i32),
    #[cfg(feature = "nvtx-domains")]
    Domain(Style, u64),
}

impl Started {
    pub(super) fn end(self) {
        match self {
            Self::Default(id) => _ = nvtx::range_end!(id),
            #[cfg(feature = "nvtx-domains")]
            Self::Domain(style, id) => style.end(id),
        }
    }
}

/// Gives the tool the thread's whole name; the system keeps only 15 bytes of it.
pub(super) fn name_this_thread() {
    if let Some(name) = std::thread::current().name() {
        nvtx::name_thread!("{}", Text::format(name).as_str());
    }
}
