//! CPU time and peak memory.

use std::env;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Cost {
    pub seconds: f64,
    pub peak_bytes: f64,
    /// Of the table, to show that both sides did the same work.
    pub digest: String,
}

impl Cost {
    pub fn of<T>(work: impl FnOnce() -> T) -> (T, Self) {
        let before = Self::used_by(libc::RUSAGE_SELF);
        let result = work();
        let after = Self::used_by(libc::RUSAGE_SELF);
        (result, Self { seconds: after.seconds - before.seconds, ..after })
    }

    pub fn used_by(who: libc::c_int) -> Self {
        // SAFETY: zeros are a valid `rusage`, and the call writes only to it.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(who, &mut usage);
            usage
        };
        let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        let peak_bytes = usage.ru_maxrss as f64 * if cfg!(target_os = "macos") { 1.0 } else { 1024.0 };
        Self { seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime), peak_bytes, digest: String::new() }
    }

    /// The median of `runs` runs.
    pub fn of_command(command: &mut Command, runs: usize) -> Self {
        let mut run = || {
            let output = command.stderr(Stdio::inherit()).output().unwrap();
            assert!(output.status.success(), "a measurement failed");
            serde_json::from_slice::<Self>(&output.stdout).unwrap()
        };
        let mut costs: Vec<_> = (0..runs).map(|_| run()).collect();
        costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        costs.remove(runs / 2)
    }

    pub fn of_child(args: &[&str], runs: usize) -> Self {
        Self::of_command(Command::new(env::current_exe().unwrap()).arg("child").args(args), runs)
    }

    /// What another program used, with its output as the digest. The peak is the highest of all programs run so far.
    pub fn of_program(command: &mut Command) -> Self {
        let before = Self::used_by(libc::RUSAGE_CHILDREN);
        let output = command.stderr(Stdio::inherit()).output().unwrap();
        assert!(output.status.success(), "{command:?} failed");
        let after = Self::used_by(libc::RUSAGE_CHILDREN);
        let digest = String::from_utf8_lossy(&output.stdout).into_owned();
        Self { seconds: after.seconds - before.seconds, digest, ..after }
    }

    pub fn mebibytes(&self) -> f64 {
        self.peak_bytes / f64::from(1 << 20)
    }
}
