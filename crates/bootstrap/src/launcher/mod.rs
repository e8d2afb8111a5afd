//! What launchers tell a process, and their services.
//!
//! This file reads the rank and the size, with the help of `variables`. `job` adds the user's options
//! and chooses a rendezvous method, and `identity` tells one job from another. `pmi` and `pmix` are
//! clients of launchers' key-value services, and `slurm` derives an address where there is none.
//! `notify` reports to `allfold run`.

#[cfg(fuzzing)]
pub(super) mod fuzzing;
pub(super) mod identity;
pub(super) mod job;
pub(super) mod notify;
pub(super) mod pmi;
pub(super) mod pmix;
pub(super) mod slurm;
pub(super) mod variables;

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use allfold_transport_core::{Error, Result};

use self::variables::{both, check_rank, parse_count};
use crate::options::Environment;
use crate::support::error::failure;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Launcher {
    /// Also `allfold run`, and any script that sets the same variables.
    Torchrun,
    OpenMpi,
    /// MPICH's and Intel's mpiexec, and `srun --mpi=pmi2`.
    Pmi,
    Slurm,
}

/// Each launcher's names for the rank and the size, then for both on this host. Launchers nest and
/// pass the outer one's variables on, so the usual inner ones come first.
const VARIABLES: [(Launcher, [&str; 2], [&str; 2]); 4] = [
    (Launcher::Torchrun, ["RANK", "WORLD_SIZE"], ["LOCAL_RANK", "LOCAL_WORLD_SIZE"]),
    (
        Launcher::OpenMpi,
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ),
    (Launcher::Pmi, ["PMI_RANK", "PMI_SIZE"], ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"]),
    (Launcher::Slurm, ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"], ["SLURM_LOCALID", ""]),
];

/// This process's place in the job that a launcher started. It is known before joining, in time to
/// choose a core or a device.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// This process's number among the ranks on its host, if the launcher says.
    pub local_rank: Option<usize>,
    /// The number of ranks on this host, if the launcher says.
    pub local_size: Option<usize>,
    pub(super) launcher: Launcher,
}

impl Launch {
    /// What torchrun, mpirun, mpiexec or srun has told this process. `None` outside a job.
    pub fn from_env() -> Result<Option<Self>> {
        Self::find(&Environment::of_process())
    }

    pub(super) fn find(environment: &Environment) -> Result<Option<Self>> {
        for (mut launcher, [rank, size], [local_rank, local_size]) in VARIABLES {
            let found = match launcher {
                // A batch script has a rank too, but is no step.
                Launcher::Slurm if !environment.has(size) => None,
                Launcher::Pmi => match pmi::Endpoint::find(environment)? {
                    Some(port @ pmi::Endpoint::Port { .. }) => port.ask_rank_and_size()?,
                    _ => both(environment, (rank, parse_count), (size, parse_count))?,
                },
                _ => both(environment, (rank, parse_count), (size, parse_count))?,
            };
            let Some((rank, size)) = found else { continue };
            check_rank(rank, size)?;
            let hint = |name| environment.parse(name, parse_count).ok().flatten();
            let mut local = (hint(local_rank), hint(local_size));
            // srun can be what speaks PMI.
            if launcher == Launcher::Slurm || (launcher == Launcher::Pmi && local.0.is_none()) {
                local = slurm::local_rank_and_size(environment, size);
                // Its plugin for Cray systems sets PMI's variables, and offers no such service.
                if local.0.is_some() && pmi::Endpoint::find(environment)?.is_none() {
                    launcher = Launcher::Slurm;
                }
            }
            let (local_rank, local_size) = local;
            return Ok(Some(Self { rank, size, local_rank, local_size, launcher }));
        }
        Ok(None)
    }

    /// Whether the launcher says that every rank is on this host.
    pub fn is_local(&self) -> bool {
        self.local_size == Some(self.size)
    }
}

/// A new key for each start-up, since launchers keep the first value of a key.
fn next_key() -> String {
    static STARTUPS: AtomicU32 = AtomicU32::new(0);
    format!("allfold-{}", STARTUPS.fetch_add(1, Ordering::Relaxed))
}

fn barrier_timed_out(timeout: Duration) -> Error {
    failure(format!(
        "some rank did not reach the launcher's barrier in {timeout:.1?}, and the launcher does \
         not say which. Every rank must join. With MASTER_ADDR and MASTER_PORT set, this error \
         lists the missing ranks."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_with_pmi_variables_but_no_service_meets_as_any_other_step() {
        let launcher = |more: &str| {
            let line = format!("PMI_RANK=1 PMI_SIZE=2 SLURM_PROCID=1 SLURM_LOCALID=0 {more}");
            Launch::find(&Environment::of_line(&line)).unwrap().unwrap().launcher
        };
        assert_eq!(launcher("SLURM_STEP_NUM_TASKS=2"), Launcher::Slurm);
        assert_eq!(launcher("SLURM_STEP_NUM_TASKS=2 PMI_FD=9"), Launcher::Pmi);
        assert_eq!(launcher("SLURM_STEP_NUM_TASKS=1"), Launcher::Pmi);
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let layers = [
            "SLURM_PROCID=0 SLURM_NTASKS=9",
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2",
            "PMI_RANK=2 PMI_SIZE=3 PMI_FD=9 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1",
            "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4",
            "RANK=4 WORLD_SIZE=5 LOCAL_WORLD_SIZE=5",
        ];
        let found = [1, 2, 3, 4, 5].map(|depth| {
            let launch = Launch::find(&Environment::of_line(&layers[..depth].join(" "))).unwrap();
            launch.map(|launch| (launch.rank, launch.size, launch.is_local()))
        });
        let jobs = [(1, 2, true), (2, 3, false), (3, 4, false), (4, 5, true)];
        assert_eq!((found[0], &found[1..]), (None, &jobs.map(Some)[..]));
    }
}
