//! Running part of a test in a process of its own.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::library::{LIBRARY_VARIABLE, library_path};
use crate::driver::symbols::SYMBOLS;

/// In a child: which closure it is for, as one ordinal for each level of nesting, each followed by `/`.
const TARGET: &str = "CUDA_SIM_SUBPROCESS";
/// In a child: a file to create on reaching that closure.
const REACHED: &str = "CUDA_SIM_REACHED";
const PATIENCE: Duration = Duration::from_secs(120);
const LIBRARY_NAMES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];

thread_local! {
    /// The closures that this test is inside, spelt as in `TARGET`, and how many it has passed in the innermost.
    static POSITION: RefCell<(String, usize)> = const { RefCell::new((String::new(), 0)) };
}

/// The `libcuda` that a process finds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    /// Whatever the machine has, or the simulated one once the process calls [`Sim::start`](crate::Sim::start).
    Default,
    /// None that loads, even on a machine with a GPU.
    Missing,
    /// Like the toolkit's stub: every call gives `CUDA_ERROR_STUB_LIBRARY`.
    Stub,
    /// The simulated one without these symbols, like an old driver. `Sim::start` works as usual.
    Lacking(&'static [&'static str]),
}

impl Driver {
    /// Makes `command`, which may be any program, find this driver. Its files go in `folder`.
    pub fn provide(self, command: &mut Command, folder: &Path) {
        let library = folder.join(LIBRARY_NAMES[0]);
        match self {
            Self::Default => return,
            // The loader stops at a file of the right name, even if it cannot load it.
            Self::Missing => fs::write(&library, "").expect("the folder is writable"),
            Self::Stub => compile_stub(&library),
            Self::Lacking(symbols) => {
                copy_without(symbols, &library);
                command.env(LIBRARY_VARIABLE, &library);
            }
        }
        std::os::unix::fs::symlink(&library, folder.join(LIBRARY_NAMES[1])).expect("the folder is writable");
        let inherited = std::env::var_os("LD_LIBRARY_PATH");
        let folders = [folder.to_owned()].into_iter().chain(inherited.iter().flat_map(std::env::split_paths));
        command.env("LD_LIBRARY_PATH", std::env::join_paths(folders).expect("no colon in the folder's name"));
    }
}

fn compile_stub(library: &Path) {
    let source = library.with_extension("c");
    let functions: String =
        SYMBOLS.iter().map(|name| format!("int {name}(void) {{ return 34; }}\n")).collect();
    fs::write(&source, functions).expect("the folder is writable");
    let status = Command::new("cc")
        .args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"])
        .args([library, &source])
        .status();
    assert!(status.expect("a C compiler is installed").success(), "the stub driver did not compile");
}

/// Copies the simulated driver, with the symbols misspelt in its string tables.
fn copy_without(symbols: &[&str], library: &Path) {
    let mut bytes = fs::read(library_path().expect("the simulated driver is built")).expect("it is readable");
    for symbol in symbols {
        assert!(SYMBOLS.contains(symbol), "the simulated driver has no symbol named {symbol}");
        for name in bytes.split_mut(|&byte| byte == 0).filter(|name| *name == symbol.as_bytes()) {
            name[0] = b'_';
        }
    }
    fs::write(library, bytes).expect("the folder is writable");
}

/// Runs a closure in a fresh process, by running the current `#[test]` again there.
///
/// The child runs the test from its top, skips other subprocesses' closures, and exits after its own. So keep
/// what comes before free of side effects, and call this on the test's own thread. A child that takes two
/// minutes is killed.
///
/// ```no_run
/// # use tracing_cuda_sim::{Driver, Sim, Subprocess};
/// Subprocess::new().driver(Driver::Missing).run(|| { /* assertions */ });
///
/// let Some(outcome) = Subprocess::new().output(|| std::process::exit(7)) else { return };
/// assert_eq!(outcome.status.code(), Some(7));
/// ```
#[must_use]
pub struct Subprocess {
    driver: Driver,
    variables: Vec<(OsString, OsString)>,
}

/// How a subprocess ended.
#[derive(Debug)]
pub struct Outcome {
    /// Zero if the closure returned, 101 if it panicked.
    pub status: ExitStatus,
    /// What it printed, after the test runner's heading.
    pub stdout: String,
    /// What it printed as errors.
    pub stderr: String,
}

impl Default for Subprocess {
    fn default() -> Self {
        Self::new()
    }
}

impl Subprocess {
    /// A process with this one's environment.
    pub fn new() -> Self {
        Self { driver: Driver::Default, variables: Vec::new() }
    }

    /// Chooses the driver that it finds.
    pub fn driver(self, driver: Driver) -> Self {
        Self { driver, ..self }
    }

    /// Sets an environment variable in it.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Runs `body` there, and panics with its output unless it exits with zero.
    pub fn run(self, body: impl FnOnce()) {
        if let Some(Outcome { status, stdout, stderr }) = self.output(body) {
            assert!(status.success(), "the subprocess ended with {status}\n{stdout}{stderr}");
        }
    }

    /// Runs `body` there and says how it ended. Gives `None` in a child that is meant for another closure.
    pub fn output(self, body: impl FnOnce()) -> Option<Outcome> {
        let (outer, here) = POSITION.with_borrow_mut(|(outer, passed)| {
            *passed += 1;
            (outer.clone(), format!("{outer}{passed}/"))
        });
        let target = std::env::var(TARGET).unwrap_or_default();
        if target == outer {
            return Some(self.spawn(&here));
        }
        if !target.starts_with(&here) {
            return None;
        }
        if target == here {
            File::create(std::env::var_os(REACHED).expect("set by the parent"))
                .expect("the folder is writable");
        }
        POSITION.set((here, 0));
        body();
        std::process::exit(0)
    }

    fn spawn(self, target: &str) -> Outcome {
        let thread = std::thread::current();
        let test = thread.name().expect("a subprocess is started from a test's own thread");
        let folder = tempfile::tempdir().expect("a temporary folder");
        let [stdout, stderr, reached] = ["stdout", "stderr", "reached"].map(|name| folder.path().join(name));
        let create = |path| File::create(path).expect("the folder is writable");

        let mut command = Command::new(std::env::current_exe().expect("the test's own path"));
        command.args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
        command.env(TARGET, target).env(REACHED, &reached).envs(self.variables);
        command.stdin(Stdio::null()).stdout(create(&stdout)).stderr(create(&stderr));
        self.driver.provide(&mut command, folder.path());
        let status = wait(command.spawn().expect("the test starts again"));

        let read = |path| String::from_utf8_lossy(&fs::read(path).expect("it was created")).into_owned();
        let (stdout, stderr) = (read(&stdout), read(&stderr));
        let status = status.unwrap_or_else(|| panic!("the subprocess hung\n{stdout}{stderr}"));
        assert!(reached.exists(), "the subprocess for `{test}` never reached its closure\n{stdout}{stderr}");
        let stdout = stdout.strip_prefix("\nrunning 1 test\n").unwrap_or(&stdout).to_owned();
        Outcome { status, stdout, stderr }
    }
}

/// `None` if it had to be killed.
fn wait(mut child: Child) -> Option<ExitStatus> {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait().expect("it is our child") {
            return Some(status);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    child.kill().and_then(|()| child.wait()).expect("it is our child");
    None
}
