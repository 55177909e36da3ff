//! The functions that the build script of cubecl-llvm names. With `DOCS_RS=1`, it calls none of them.

pub mod config {
    use std::{ffi::OsString, io::Result, path::PathBuf};
    pub fn llvm_path() -> Result<PathBuf> { unreachable!("set DOCS_RS=1") }
    pub fn get_cxxflags_args(_: Option<&OsString>) -> Result<Vec<String>> { unreachable!() }
}
pub mod llvm_sys {
    pub fn link() -> std::io::Result<()> { unreachable!() }
}
