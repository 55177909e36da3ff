//! PyTorch's buffer helpers over cudarc's slices: turn many small copies into a few large ones.
//!
//! The functions take cudarc's slices and views, pinned slices, and `Vec`s and slices on the host. [`Shaped`] gives
//! a buffer dimensions, and [`Sparse`] pairs indices with values. Flattened and moved buffers land on the device of
//! the cudarc stream that the call is given.
//!
//! ```no_run
//! use tracing_cuda::buffers::{flatten_dense, take_buckets, unflatten_dense};
//!
//! let stream = cudarc::driver::CudaContext::new(0)?.default_stream();
//! let weights = vec![vec![0.5f32; 64]; 1000];
//!
//! let buckets = take_buckets(&weights, 64 << 10);
//! let flats = buckets.iter().map(|bucket| flatten_dense(&stream, bucket)).collect::<Result<Vec<_>, _>>()?;
//! let mut views = Vec::new();
//! for (flat, bucket) in flats.iter().zip(&buckets) {
//!     views.extend(unflatten_dense(flat, bucket)?);
//! }
//! assert_eq!(views.len(), weights.len());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod buckets;
mod buffer;
mod flatten;
mod shaped;

pub use buckets::{accumulate, reorder_as, take_buckets};
pub use buffer::{Buffer, Dense, Element, Kind, Memory, OnDevice};
pub use flatten::{flatten_dense, flatten_sparse, to_device, unflatten_dense, unflatten_sparse};
pub use shaped::{Shaped, Sparse};
