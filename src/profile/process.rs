//! The process that a profile came from.

use std::{env, fmt, fs};

use serde::{Deserialize, Serialize};

use crate::profile::text::escape::Printable;

/// Where launchers put a process's rank, the most specific first.
const RANK_VARIABLES: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// The process that a profile came from. It shows as `train (rank 2, pid 4711, on node3)`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub(crate) pid: Option<u32>,
    pub(crate) host: Option<String>,
    pub(crate) program: Option<String>,
    pub(crate) rank: Option<u32>,
}

impl Process {
    pub(crate) fn current() -> Self {
        let host = fs::read_to_string("/proc/sys/kernel/hostname")
            .or_else(|_| env::var("HOSTNAME"))
            .or_else(|_| env::var("COMPUTERNAME"));
        let program = env::current_exe().ok();
        Self {
            pid: Some(std::process::id()),
            host: host.ok().map(|host| host.trim().to_owned()),
            program: program.and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned())),
            rank: RANK_VARIABLES.iter().find_map(|name| env::var(name).ok()?.trim().parse().ok()),
        }
    }

    /// The process id.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    /// The machine's name.
    pub fn host(&self) -> Option<&str> {
        self.host.as_deref()
    }

    /// The executable's file name.
    pub fn program(&self) -> Option<&str> {
        self.program.as_deref()
    }

    /// The rank in a distributed job, as torchrun, MPI or Slurm gave it: the first that is set of `RANK`,
    /// `OMPI_COMM_WORLD_RANK`, `PMIX_RANK`, `PMI_RANK` and `SLURM_PROCID`.
    pub fn rank(&self) -> Option<u32> {
        self.rank
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let details = [
            self.rank.map(|rank| format!("rank {rank}")),
            self.pid.map(|pid| format!("pid {pid}")),
            self.host().map(|host| format!("on {}", Printable(host))),
        ];
        let details: Vec<_> = details.into_iter().flatten().collect();
        write!(f, "{}", Printable(self.program().unwrap_or("process")))?;
        if details.is_empty() { Ok(()) } else { write!(f, " ({})", details.join(", ")) }
    }
}
