//! Setting up from the environment, so that an operator needs no rebuild.
//!
//! [`Builder::build_from_env`](crate::Builder::build_from_env) reads these variables, and each that is set overrides the builder:
//!
//! | Variable | Values |
//! | --- | --- |
//! | `TRACING_CUDA_ENABLED` | `true`, `on`, `yes`, `1`, or their opposites |
//! | `TRACING_CUDA_BUDGET` | `1%` or `0.01`; `100%` times every entry |
//! | `TRACING_CUDA_STREAM` | The default stream: `per-thread`, `legacy` or `none` |
//! | `TRACING_CUDA_FILTER` | The spans to see, such as `info,candle_transformers=trace` |
//! | `TRACING_CUDA_ATTRIBUTES` | Span fields for the metrics, such as `model,phase`, or `none` |
//! | `TRACING_CUDA_PROFILE` | A file for a recording of the whole run, such as `profile-%p.json`. It is kept up to date while the program runs |
//! | `TRACING_CUDA_SCHEDULE` | The steps of that recording: `wait,warmup,active` or `wait,warmup,active,repeat` |
//! | `TRACING_CUDA_KERNELS` | With the feature `cupti`: `profile` for that recording, `sampled` or `always` for the metric, or `off` |
//! | `TRACING_CUDA_LISTEN` | With the feature `serve`, where to serve the endpoints: `9400`, `0.0.0.0:9400+rank` |
//! | `TRACING_CUDA_EXPOSE_PROFILES` | Whether an address other than loopback serves more than `/metrics` |

pub(crate) mod environment;
mod guard;
#[cfg(feature = "otlp")]
mod otlp;
mod profile_file;
#[cfg(feature = "serve")]
mod serve;
mod variables;
mod warning;

pub use self::guard::Guard;
#[cfg(feature = "otlp")]
pub(crate) use self::otlp::OtlpExporter;
pub(crate) use self::profile_file::ProfileFile;
#[cfg(feature = "serve")]
pub(crate) use self::serve::ServeOptions;
pub(crate) use self::variables::Variables;
#[cfg(feature = "serve")]
pub(crate) use self::warning::warn;
