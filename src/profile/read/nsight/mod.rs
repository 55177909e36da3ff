//! Nsight Systems' SQLite exports. NVTX ranges become spans, and the GPU's work goes under the range that launched it.
//!
//! `database` opens the file, `import` turns its rows into slices, and `ranges` deals with what is particular to NVTX.
//! An export also holds the recorded program's command line and environment. Only the tables of ranges, calls, GPU
//! work, threads and devices are read, so none of that can reach an output.

mod database;
mod import;
mod ranges;

pub(super) use import::read;
