//! The layer's NVTX settings.

use tracing::Metadata;
use tracing::level_filters::LevelFilter;

/// What the layer sends to an NVTX tool.
///
/// By default each entry of a span is a range with the span's name, and each event is a mark.
///
/// ```
/// use tracing::Level;
/// use tracing_cuda::nvtx::Options;
///
/// let options = Options::default().fields(true).marks(Level::WARN).lifetimes(|span| span.name() == "request");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct NvtxOptions {
    pub(super) fields: bool,
    pub(super) marks: LevelFilter,
    pub(super) lifetimes: fn(&Metadata<'_>) -> bool,
    pub(super) payload: Option<&'static str>,
    #[cfg(feature = "nvtx-domains")]
    pub(super) domain: Option<String>,
}

impl Default for NvtxOptions {
    fn default() -> Self {
        Self {
            fields: false,
            marks: LevelFilter::TRACE,
            lifetimes: |_| false,
            payload: None,
            #[cfg(feature = "nvtx-domains")]
            domain: None,
        }
    }
}

impl NvtxOptions {
    /// Adds a span's fields to its range's name, as in `decode batch=4`. Nsight's summaries group by the whole
    /// text. A value recorded later shows from the next entry on.
    pub fn fields(self, fields: bool) -> Self {
        Self { fields, ..self }
    }

    /// The most verbose level of event that becomes a mark. [`LevelFilter::OFF`] gives none.
    pub fn marks(self, level: impl Into<LevelFilter>) -> Self {
        Self { marks: level.into(), ..self }
    }

    /// Gives the spans that `select` picks one more range, from their creation until they close. It shows the
    /// whole life of an async span, whose entries are only its polls.
    pub fn lifetimes(self, select: fn(&Metadata<'_>) -> bool) -> Self {
        Self { lifetimes: select, ..self }
    }

    /// Puts the layer's ranges and marks in a domain of their own. There each name keeps one colour from run to
    /// run, and is registered, as `nsys --capture-range=nvtx` needs. A name with [fields](Self::fields) is not
    /// registered.
    #[cfg(feature = "nvtx-domains")]
    pub fn domain(self, name: impl Into<String>) -> Self {
        Self { domain: Some(name.into()), ..self }
    }

    /// Sends the number in this field of a span or event as its payload. A payload needs a
    /// [domain](Self::domain): if none is named, it is `tracing`.
    #[cfg(feature = "nvtx-domains")]
    pub fn payload(self, field: &'static str) -> Self {
        Self { payload: Some(field), domain: self.domain.or_else(|| Some("tracing".into())), ..self }
    }
}
