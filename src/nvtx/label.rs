//! The calls that reach the NVTX tool, in the default domain or a named one.

#[cfg(feature = "nvtx-domains")]
use super::domain::{Domain, DomainStyle};
use super::options::NvtxOptions;
use super::tool::{Payload, Text};

/// Where a layer's annotations go.
#[derive(Debug)]
pub(super) enum Target {
    Default,
    #[cfg(feature = "nvtx-domains")]
    Domain(Domain),
}

#[cfg_attr(not(feature = "nvtx-domains"), expect(unused_variables, reason = "only a domain reads them"))]
impl Target {
    pub(super) fn new(options: &NvtxOptions) -> Self {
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
    style: Option<DomainStyle>,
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
    Domain(DomainStyle, u64),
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
