//! What tells a job from another that meets in the same place: its name, and its scheduler's id.

use allfold_transport_core::JobKey;

use super::codec::to_hex;
use super::job::{Place, Served, parse_count};
use crate::options::{Environment, Settings};

pub(super) const MAX_IDENTITY_BYTES: usize = 256;

/// Each has one value throughout a job of its scheduler, on every host.
const SCHEDULERS: [&str; 4] = ["PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX", "FLUX_JOB_ID"];

pub(super) struct Identity<'a> {
    name: &'a str,
    /// Such as `SLURM_JOB_ID=7 SLURM_STEP_ID=0`. It may be empty.
    id: String,
}

impl<'a> Identity<'a> {
    pub(super) fn new(job: &Served, settings: &'a Settings) -> Self {
        let given = settings.given.id.as_deref().map(str::as_bytes);
        let id = match (given.or(settings.environment.bytes("ALLFOLD_JOB_ID")), &job.place) {
            (Some(id), _) => format!("ALLFOLD_JOB_ID={}", id.escape_ascii()),
            // These services are the job's own.
            (None, Place::Pmi(_) | Place::Pmix) => String::new(),
            (None, _) => scheduler_id(&settings.environment, job.size as usize),
        };
        Self { name: &settings.name, id }
    }

    /// What ranks compare, and errors show.
    pub(super) fn text(&self) -> String {
        let Self { name, id } = self;
        let text = format!("group {name:?} with {}", if id.is_empty() { "no job id" } else { id });
        if text.len() <= MAX_IDENTITY_BYTES {
            return text;
        }
        let start: String = text.chars().take(MAX_IDENTITY_BYTES / 5).collect();
        format!("{start}... ({})", digest(&text))
    }

    /// A short form of the id alone, if there is one.
    pub(super) fn id_digest(&self) -> Option<String> {
        (!self.id.is_empty()).then(|| digest(&self.id))
    }
}

fn digest(text: &str) -> String {
    to_hex(&JobKey::derive(&[text.as_bytes()]).0[..8])
}

/// The variables that name the job and that all of its `size` ranks should share.
fn scheduler_id(environment: &Environment, size: usize) -> String {
    let count = |name| environment.parse(name, parse_count).ok().flatten();
    // Whether a launcher that started so many processes started all the ranks, or their torchruns.
    let is_whole = |processes| processes == size || Some(processes) == count("GROUP_WORLD_SIZE");
    let variable = |name| (name, environment.bytes(name));

    let mut parts = vec![variable("TORCHELASTIC_RUN_ID")];
    if count("OMPI_COMM_WORLD_SIZE").is_some_and(is_whole) && environment.has("PMIX_NAMESPACE") {
        // mpirun may reach hosts by ssh, where the scheduler's variables are missing.
        parts.push(variable("PMIX_NAMESPACE"));
    } else {
        parts.push(("SLURM_JOB_ID", slurm_job(environment)));
        if count("SLURM_STEP_NUM_TASKS").is_none_or(is_whole) {
            parts.push(variable("SLURM_STEP_ID"));
        }
        parts.extend(SCHEDULERS.map(variable));
        // Only under Grid Engine does so common a name mean that.
        if environment.has("SGE_TASK_ID") {
            parts.extend(["JOB_ID", "SGE_TASK_ID"].map(variable));
        }
    }
    let word =
        |(name, value): (&str, Option<&[u8]>)| Some(format!("{name}={}", value?.escape_ascii()));
    parts.into_iter().filter_map(word).collect::<Vec<_>>().join(" ")
}

/// The components of a heterogeneous job have ids of their own, and go by that of the first.
fn slurm_job(environment: &Environment) -> Option<&[u8]> {
    let own = environment.bytes("SLURM_JOB_ID")?;
    let component = |number| environment.bytes(&format!("SLURM_JOB_ID_HET_GROUP_{number}"));
    // A job that such a job has submitted inherits the list, and is not on it.
    if (0..).map_while(component).any(|id| id == own) { component(0) } else { Some(own) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn are_one_job(common: &str, first: &str, second: &str) -> bool {
        let id = |own| scheduler_id(&Environment::of_line(&format!("{common} {own}")), 4);
        id(first) == id(second)
    }

    const HETEROGENEOUS: &str = "SLURM_JOB_ID_HET_GROUP_0=7 SLURM_JOB_ID_HET_GROUP_1=8";

    #[test]
    fn the_jobs_of_every_scheduler_differ() {
        for (common, name) in [
            ("", "SLURM_JOB_ID"),
            (HETEROGENEOUS, "SLURM_JOB_ID"),
            ("TORCHELASTIC_RUN_ID=none", "SLURM_JOB_ID"),
            ("SLURM_JOB_ID=7", "SLURM_STEP_ID"),
            ("SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=4", "SLURM_STEP_ID"),
            ("SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2 GROUP_WORLD_SIZE=2", "SLURM_STEP_ID"),
            ("SLURM_JOB_ID=7", "TORCHELASTIC_RUN_ID"),
            ("SLURM_JOB_ID=7 OMPI_COMM_WORLD_SIZE=4", "PMIX_NAMESPACE"),
            ("", "PBS_JOBID"),
            ("", "LSB_JOBID"),
            ("LSB_JOBID=7", "LSB_JOBINDEX"),
            ("", "FLUX_JOB_ID"),
            ("SGE_TASK_ID=undefined", "JOB_ID"),
            ("JOB_ID=7", "SGE_TASK_ID"),
        ] {
            assert!(!are_one_job(common, &format!("{name}=1"), &format!("{name}=2")), "{name}");
        }
    }

    #[test]
    fn the_parts_of_one_job_agree() {
        for (common, first, second) in [
            ("SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_ID=0", "SLURM_STEP_ID=1"),
            ("SLURM_JOB_ID=7", "", "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3"),
            ("SLURM_STEP_NUM_TASKS=1 GROUP_WORLD_SIZE=2", "SLURM_STEP_ID=0", "SLURM_STEP_ID=1"),
            (HETEROGENEOUS, "SLURM_JOB_ID=7", "SLURM_JOB_ID=8"),
            ("OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=9", "PBS_JOBID=7", ""),
            ("", "JOB_ID=1", "JOB_ID=2"),
        ] {
            assert!(are_one_job(common, first, second), "{common}: {first}");
        }
    }

    #[test]
    fn long_identities_fit_and_still_differ() {
        let name = "𝄞".repeat(999);
        let [a, b] = ["a", "b"].map(|id| Identity { name: &name, id: id.into() }.text());
        assert!(a != b && a.len() <= MAX_IDENTITY_BYTES);
    }
}
