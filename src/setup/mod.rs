//! Setting up from the environment, so that an operator needs no rebuild.
//!
//! [`Builder::build_from_env`] reads these variables, and each that is set overrides the builder:
//!
//! | Variable | Values |
//! | --- | --- |
//! | `TRACING_CUDA_ENABLED` | `true`, `on`, `yes`, `1`, or their opposites |
//! | `TRACING_CUDA_BUDGET` | `1%` or `0.01`; `100%` times every entry |
//! | `TRACING_CUDA_STREAM` | The default stream: `per-thread`, `legacy` or `none` |
//! | `TRACING_CUDA_FILTER` | The spans to see, such as `info,candle_transformers=trace` |
//! | `TRACING_CUDA_ATTRIBUTES` | Span fields for the metrics, such as `model,phase`, or `none` |
//! | `TRACING_CUDA_PROFILE` | A file for a recording of the whole run, such as `profile-%p.json` |
//! | `TRACING_CUDA_SCHEDULE` | The steps of that recording: `wait,warmup,active` or `wait,warmup,active,repeat` |
//! | `TRACING_CUDA_KERNELS` | With the feature `cupti`: `profile` for that recording, `sampled` or `always` for the metric, or `off` |
//! | `TRACING_CUDA_LISTEN` | With the feature `serve`, where to serve the endpoints: `9400`, `0.0.0.0:9400+rank` |
//! | `TRACING_CUDA_EXPOSE_PROFILES` | Whether an address other than loopback serves more than `/metrics` |

mod exports;
mod guard;
#[cfg(feature = "otlp")]
mod otlp;
mod overrides;
#[cfg(feature = "serve")]
mod serve;
mod variables;

use std::ffi::OsString;

pub(crate) use self::exports::{Exports, Options as ExportOptions};
pub use self::guard::Guard;
use self::overrides::Overrides;
use self::variables::Variables;
use crate::{Builder, CudaLayer, Result};

impl Builder {
    /// Builds the layer with the [`TRACING_CUDA_*` variables](self) applied on top of the builder's settings.
    ///
    /// ```
    /// use tracing_subscriber::prelude::*;
    ///
    /// let (layer, gpu) = tracing_cuda::builder().build_from_env()?;
    /// tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
    /// println!("{}", gpu.status());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If a value is not allowed. The error names the variable, the value and what is allowed. Also if the
    /// address to listen on cannot be used.
    pub fn build_from_env(self) -> Result<(CudaLayer, Guard)> {
        self.build_from_vars(std::env::vars_os())
    }

    /// Like [`build_from_env`](Self::build_from_env), with names and values from elsewhere, such as a file.
    pub fn build_from_vars(
        self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<(CudaLayer, Guard)> {
        Overrides::parse(&Variables::new(variables))?.build(self)
    }

    /// Like [`build_from_env`](Self::build_from_env), and pushes the metrics over OTLP/HTTP as the standard
    /// `OTEL_*` variables say. It needs no async runtime, and may be called inside one.
    ///
    /// ```no_run
    /// use tracing_subscriber::prelude::*;
    ///
    /// let (layer, _guard) = tracing_cuda::builder().build_with_otlp()?;
    /// tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If a value is not allowed or asks for what is not supported, such as gRPC. A backend that is down is no
    /// error: that is logged, and the next export that succeeds makes the totals right.
    #[cfg(feature = "otlp")]
    pub fn build_with_otlp(self) -> Result<(CudaLayer, Guard)> {
        let variables = Variables::new(std::env::vars_os());
        let overrides = Overrides::parse(&variables)?;
        let exporter = otlp::Exporter::start(&variables)?;
        let (layer, mut guard) = overrides.build(self)?;
        guard.exporter = exporter.inspect(|exporter| exporter.attach(&guard));
        Ok((layer, guard))
    }
}
