//! An NVTX injection library that writes down what it is told, and the means to run a test under it.
//!
//! NVTX picks its tool once for a process, so [`capture`] runs the test again in a process of its own.

mod injection;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs};

/// Names the file that the tool logs to. Without it the tool's calls return at once.
const LOG: &str = "NVTX_TOOL_LOG";

/// The built library, for `NVTX_INJECTION64_PATH`. Cargo puts it beside tests and benchmarks.
pub fn path() -> PathBuf {
    let name = format!("{DLL_PREFIX}tracing_cuda_nvtx_tool{DLL_SUFFIX}");
    env::current_exe().expect("the path of this program").with_file_name(name)
}

/// Runs `body` under the tool; a test may do so once. Returns one line for each call that the tool got, such as
/// `push decode`. A `pop` or `end` names the range that it closed.
pub fn capture(body: impl FnOnce()) -> Vec<String> {
    capture_with(Some(&path()), body)
}

/// As [`capture`], with another library as the tool, or none.
pub fn capture_with(tool: Option<&Path>, body: impl FnOnce()) -> Vec<String> {
    const FINISHED: i32 = 42;
    static CAPTURES: AtomicU32 = AtomicU32::new(0);

    if env::var_os(LOG).is_some() {
        body();
        process::exit(FINISHED);
    }
    let thread = std::thread::current();
    let test = thread.name().expect("a test's thread, which has the test's name");
    let log = format!("nvtx-tool-{}-{}", process::id(), CAPTURES.fetch_add(1, Ordering::Relaxed));
    let log = env::temp_dir().join(log);
    fs::write(&log, "").expect("an empty log");

    let mut command = Command::new(env::current_exe().expect("the path of this program"));
    command.args(["--exact", test, "--nocapture"]).env(LOG, &log).env_remove("NVTX_INJECTION64_PATH");
    command.envs(tool.map(|tool| ("NVTX_INJECTION64_PATH", tool)));
    let output = command.output().expect("the test's own process");
    let calls = fs::read_to_string(&log).expect("the log, in UTF-8");
    fs::remove_file(&log).expect("a log to remove");
    assert_eq!(output.status.code(), Some(FINISHED), "{}", String::from_utf8_lossy(&output.stderr));
    calls.split_terminator('\0').map(String::from).collect()
}
