//! An NVTX injection library.
