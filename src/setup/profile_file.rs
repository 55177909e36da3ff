//! Keeps the file that `TRACING_CUDA_PROFILE` names up to date, so that a job that is killed still leaves a profile.
//!
//! A thread saves the recording again and again. Each save replaces the file whole, by a rename.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::warning::warn;
use crate::profile::Process;
use crate::{Error, ErrorKind, Profile, Recording, Result, Untimed};

/// How often the thread looks whether a save is due, or a schedule has all its steps.
const LOOK_EVERY: Duration = Duration::from_millis(50);
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// A pause is this many times as long as the save before it, so that saving takes 4% of one core.
const PAUSE_PER_SAVE: u32 = 24;
/// How long a schedule whose entries have all finished waits for the records of their kernels.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(2);
const UNFINISHED: &str =
    "This profile was saved while the program was still running, so it may lack the end of the run.";

pub(crate) struct ProfileFile {
    /// Ends the recording. It sends when that was asked, and how long from then to wait for the GPU.
    end: Sender<(Instant, Duration)>,
    thread: JoinHandle<Result<()>>,
}

impl ProfileFile {
    pub(crate) fn start(recording: Recording, path: PathBuf) -> Result<Self> {
        let (end, ended) = mpsc::channel();
        let thread = std::thread::Builder::new().name("profile-saver".into());
        let thread = thread.spawn(move || keep_saving(recording, &path, &ended));
        Ok(Self {
            end,
            thread: thread.map_err(|error| Error::io("cannot start a thread for the profile", error))?,
        })
    }

    /// Ends the recording, waits up to `timeout` for the GPU, and saves the profile for the last time.
    pub(super) fn finish(self, timeout: Duration) -> Result<()> {
        // The thread has already ended if its schedule did.
        let _ = self.end.send((Instant::now(), timeout));
        self.thread.join().unwrap_or_else(|_| Err(Error::new(ErrorKind::Io, "saving the profile panicked")))
    }
}

fn keep_saving(recording: Recording, path: &Path, ended: &Receiver<(Instant, Duration)>) -> Result<()> {
    // A pipe or a device cannot be replaced, so it gets only the finished profile.
    let is_replaceable = Process::current().expand_path(path).metadata().map_or(true, |file| file.is_file());
    let started = Instant::now();
    let mut due = started + SHORTEST_PAUSE;
    let (mut was_complete, mut has_warned, mut saved) = (false, false, None);
    loop {
        match ended.recv_timeout(LOOK_EVERY) {
            Ok((asked_at, timeout)) => {
                return recording
                    .finish_within(timeout.saturating_sub(asked_at.elapsed()))
                    .export_chrome_trace(path);
            }
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {}
        }
        let (is_complete, now) = (recording.is_complete(), Instant::now());
        let is_due = now >= due && (is_replaceable || is_complete);
        if !is_due && is_complete == was_complete {
            continue;
        }
        was_complete = is_complete;

        let mut profile = recording.snapshot();
        let counts = (profile.entries().len(), count_pending(&profile));
        if is_complete && counts.1 == 0 {
            drop(profile);
            return recording.finish_within(KERNEL_TIMEOUT).export_chrome_trace(path);
        }
        if is_replaceable && saved != Some(counts) {
            profile.add_note(UNFINISHED.into());
            match profile.export_chrome_trace(path) {
                Ok(()) => saved = Some(counts),
                Err(error) if !std::mem::replace(&mut has_warned, true) => warn(error),
                Err(_) => {}
            }
        }
        due = Instant::now() + pause(now.elapsed(), started.elapsed());
    }
}

fn count_pending(profile: &Profile) -> usize {
    profile.entries().iter().filter(|entry| entry.untimed() == Some(Untimed::Pending)).count()
}

/// How long to wait after a save that `took` so long. A recording can grow so fast that saving it is never cheap. The
/// pause is then half the run so far, so that the file has most of the run and the saves stay few.
fn pause(took: Duration, run: Duration) -> Duration {
    (took * PAUSE_PER_SAVE).min(run / 2).max(SHORTEST_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of an hour that goes on saving, and the least share of the run so far that the file has after the
    /// first few seconds. A save takes 3 us for each of the first million entries.
    fn simulate(entries_a_second: f64) -> (f64, f64) {
        let (mut now, mut saving, mut in_file, mut least) = (0.5, 0.0, 0.0, 1.0_f64);
        while now < 3600.0 {
            let took = (now * entries_a_second).min(1e6) * 3e-6;
            if now > 3.0 {
                least = least.min(in_file / (now + took));
            }
            (in_file, saving) = (now, saving + took);
            now += took
                + pause(Duration::from_secs_f64(took), Duration::from_secs_f64(now + took)).as_secs_f64();
        }
        (saving / now, least)
    }

    #[test]
    fn saving_takes_a_small_share_and_the_file_has_most_of_the_run() {
        for entries_a_second in [10.0, 1e3, 1e4, 4e4] {
            let (cost, in_file) = simulate(entries_a_second);
            assert!(cost < 0.045 && in_file > 0.5, "{entries_a_second}: {cost}, {in_file}");
        }
    }
}
