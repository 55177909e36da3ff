//! NVTX ranges and marks, as `torch.cuda.nvtx` has them.

mod annotator;

pub(crate) use annotator::Annotator;
pub use annotator::Options;
