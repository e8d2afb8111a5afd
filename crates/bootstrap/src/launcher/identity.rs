//! What tells a job from another that meets in the same place: its name, and its scheduler's id.

use super::job::{Job, RendezvousMethod};
use super::variables::parse_count;
use crate::options::{Environment, Settings};
use crate::support::text::{digest, shorten};

pub(crate) const MAX_IDENTITY_BYTES: usize = 256;

/// Each has one value throughout a job of its scheduler, on every host.
const SCHEDULERS: [&str; 4] = ["PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX", "FLUX_JOB_ID"];

/// Comes before the part of an identity that only some ranks know. No id can hold it.
const BEFORE_PARTIAL: &str = " in \"";

pub(crate) struct Identity<'a> {
    name: &'a str,
    id: Id,
}

/// Each part is a list such as `SLURM_JOB_ID=7 SLURM_STEP_ID=0`, and may be empty.
#[derive(Default)]
struct Id {
    /// What every rank knows.
    common: String,
    /// What some ranks may lack. Those that have it must agree.
    partial: String,
}

impl<'a> Identity<'a> {
    /// That of a grown job's start-up, which only those who have been told its secret can join.
    pub(crate) const OF_GROWTH: Self =
        Self { name: "grown", id: Id { common: String::new(), partial: String::new() } };

    pub(crate) fn new(job: &Job, settings: &'a Settings) -> Self {
        use RendezvousMethod::{Address, Pmi, Pmix, Torchrun};
        let environment = &*settings.environment;
        let given = settings.given.id.as_deref().map(str::as_bytes);
        let id = match (given.or(environment.bytes("ALLFOLD_JOB_ID")), &job.method) {
            (Some(id), _) => Id { common: list([("ALLFOLD_JOB_ID", Some(id))]), ..Id::default() },
            // These services are the job's own.
            (None, Pmi(_) | Pmix | Torchrun(..)) => Id::default(),
            (None, method) => {
                let is_loopback = matches!(method, Address(at) if at.loopback().is_some());
                let (size, is_local) = (job.size as usize, job.is_local || is_loopback);
                LaunchVariables { environment, size, is_local }.id()
            }
        };
        Self { name: &settings.name, id }
    }

    /// What ranks compare with [`is_one_job`], and errors show.
    pub(crate) fn text(&self) -> String {
        let Self { name, id: Id { common, partial } } = self;
        let common = if common.is_empty() { "no job id" } else { common };
        let text = shorten(format!("group {name:?} with {common}"), MAX_IDENTITY_BYTES * 5 / 8);
        match shorten(partial.clone(), MAX_IDENTITY_BYTES / 3) {
            partial if partial.is_empty() => text,
            partial => format!("{text}{BEFORE_PARTIAL}{partial}\""),
        }
    }

    /// A short form of the id that every rank knows, if there is one.
    pub(crate) fn id_digest(&self) -> Option<String> {
        (!self.id.common.is_empty()).then(|| digest(&self.id.common))
    }
}

/// Whether two identities are equal, but for a part that one of them lacks.
pub(crate) fn is_one_job(first: &str, second: &str) -> bool {
    let extends = |long: &str, short| {
        long.strip_prefix(short).is_some_and(|rest| rest.starts_with(BEFORE_PARTIAL))
    };
    first == second || extends(first, second) || extends(second, first)
}

/// A name, and its value if it is set.
type Variable<'a> = (&'a str, Option<&'a [u8]>);

fn list<'a>(variables: impl IntoIterator<Item = Variable<'a>>) -> String {
    let word = |(name, value): Variable<'_>| Some(format!("{name}={}", value?.escape_ascii()));
    variables.into_iter().filter_map(word).collect::<Vec<_>>().join(" ")
}

/// What one rank can see of how its job was started.
struct LaunchVariables<'a> {
    environment: &'a Environment,
    size: usize,
    /// Whether the launcher or the address says that all ranks are on this host.
    is_local: bool,
}

impl<'a> LaunchVariables<'a> {
    fn id(&self) -> Id {
        let (mut common, mut partial) = (vec![self.variable("TORCHELASTIC_RUN_ID")], Vec::new());
        let torchruns = self.count("GROUP_WORLD_SIZE");
        let is_whole = |&processes: &usize| processes == self.size || Some(processes) == torchruns;
        let mpirun = self.count("OMPI_COMM_WORLD_SIZE").filter(is_whole);
        let mpirun = mpirun.filter(|_| self.environment.has("PMIX_NAMESPACE"));
        // The namespace alone is not enough: it comes from a pid, and containers repeat those.
        common.extend(mpirun.map(|_| self.variable("PMIX_NAMESPACE")));

        if mpirun.is_some() && mpirun == self.count("OMPI_COMM_WORLD_LOCAL_SIZE") {
            common.extend(self.scheduler().into_iter().chain([self.step()]));
        } else if mpirun.is_some() {
            // mpirun may reach hosts by ssh, where the scheduler's variables are missing.
            partial = self.scheduler();
        } else if torchruns.is_some_and(|torchruns| torchruns > 1) {
            common.extend(self.scheduler().into_iter().chain([self.variable("MASTER_PORT")]));
            // A node that fails is replaced by a step of its own.
            partial.extend((self.count("SLURM_STEP_NUM_TASKS") == torchruns).then(|| self.step()));
        } else {
            common.extend(self.scheduler());
            common.extend((!self.may_span_steps()).then(|| self.step()));
        }
        Id { common: list(common), partial: list(partial) }
    }

    fn scheduler(&self) -> Vec<Variable<'a>> {
        let mut parts = Vec::new();
        if let Some(job) = self.slurm_job() {
            parts.extend([("SLURM_JOB_ID", Some(job)), self.variable("SLURM_CLUSTER_NAME")]);
        }
        parts.extend(SCHEDULERS.map(|name| self.variable(name)));
        // Only under Grid Engine does so common a name mean that.
        if self.environment.has("SGE_TASK_ID") {
            parts.extend(["JOB_ID", "SGE_TASK_ID"].map(|name| self.variable(name)));
        }
        parts
    }

    /// The components of a heterogeneous job have ids of their own, and go by that of the first.
    fn slurm_job(&self) -> Option<&'a [u8]> {
        let own =
            self.environment.bytes("SLURM_JOB_ID").or(self.environment.bytes("SLURM_JOBID"))?;
        let component = |at| self.environment.bytes(&format!("SLURM_JOB_ID_HET_GROUP_{at}"));
        // A job that such a job has submitted inherits the list, and is not on it.
        if (0..).map_while(component).any(|id| id == own) { component(0) } else { Some(own) }
    }

    fn step(&self) -> Variable<'a> {
        let bytes = |name| self.environment.bytes(name);
        ("SLURM_STEP_ID", bytes("SLURM_STEP_ID").or(bytes("SLURM_STEPID")))
    }

    /// Whether there is a sign of one srun for each node. Without one, each step is a job.
    fn may_span_steps(&self) -> bool {
        let (local_size, step_nodes) =
            (self.count("LOCAL_WORLD_SIZE"), self.count("SLURM_STEP_NUM_NODES"));
        let is_whole = [self.count("SLURM_STEP_NUM_TASKS"), local_size].contains(&Some(self.size));
        if is_whole || self.is_local || self.count("GROUP_WORLD_SIZE") == Some(1) {
            return false;
        }
        // mpiexec makes steps as it sees fit, and components may have a step each.
        if ["PMI_SIZE", "SLURM_JOB_ID_HET_GROUP_1"].iter().any(|name| self.environment.has(name)) {
            return true;
        }
        let lists = ["SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"].map(|it| self.variable(it).1);
        let has_other_nodes = matches!(lists, [Some(job), Some(step)] if job != step)
            || self.count("SLURM_JOB_NUM_NODES").is_some_and(|nodes| nodes > 1)
            || local_size.is_some();
        has_other_nodes && step_nodes.is_none_or(|nodes| nodes == 1)
    }

    fn variable(&self, name: &'a str) -> Variable<'a> {
        (name, self.environment.bytes(name))
    }

    fn count(&self, name: &str) -> Option<usize> {
        self.environment.parse(name, parse_count).ok().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn are_one_job(common: &str, first: &str, second: &str) -> bool {
        let text = |own| {
            let environment = &Environment::of_line(&format!("{common} {own}"));
            let id = LaunchVariables { environment, size: 4, is_local: false }.id();
            Identity { name: "world", id }.text()
        };
        is_one_job(&text(first), &text(second))
    }

    const HETEROGENEOUS: &str = "SLURM_JOB_ID_HET_GROUP_0=7 SLURM_JOB_ID_HET_GROUP_1=8";
    const ONE_NODE_OF_TWO: &str = "SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1 \
                                   SLURM_JOB_NODELIST=n[1-2] SLURM_STEP_NODELIST=n1";
    const MPIRUN: &str = "OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=9";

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
            (MPIRUN, "SLURM_JOB_ID"),
            (&format!("{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=4"), "SLURM_STEP_ID"),
            ("", "SLURM_JOBID"),
            ("SLURM_JOBID=7", "SLURM_STEPID"),
            ("SLURM_JOB_ID=7", "SLURM_CLUSTER_NAME"),
            ("SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=1", "SLURM_STEP_ID"),
            (&format!("{ONE_NODE_OF_TWO} SLURM_JOB_NODELIST=n1"), "SLURM_STEP_ID"),
            (&format!("{ONE_NODE_OF_TWO} LOCAL_WORLD_SIZE=4"), "SLURM_STEP_ID"),
            ("SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 LOCAL_WORLD_SIZE=2", "SLURM_STEP_ID"),
            ("GROUP_WORLD_SIZE=2", "MASTER_PORT"),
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
            (ONE_NODE_OF_TWO, "SLURM_STEP_ID=0", "SLURM_STEP_ID=1 SLURM_STEP_NODELIST=n2"),
            ("SLURM_STEP_NUM_TASKS=2 LOCAL_WORLD_SIZE=2", "SLURM_STEP_ID=0", "SLURM_STEP_ID=1"),
            ("SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=2", "", ONE_NODE_OF_TWO),
            ("", "SLURM_JOB_ID=7", "SLURM_JOBID=7"),
            ("PMI_SIZE=4 SLURM_STEP_NUM_NODES=2", "SLURM_STEP_ID=0", "SLURM_STEP_ID=1"),
            (
                "GROUP_WORLD_SIZE=2",
                "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2",
                "SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=1",
            ),
            (MPIRUN, "SLURM_JOB_ID=7", "SLURM_JOB_ID=7 SLURM_STEP_ID=0"),
            ("SLURM_STEP_NUM_TASKS=1 GROUP_WORLD_SIZE=2", "SLURM_STEP_ID=0", "SLURM_STEP_ID=1"),
            (HETEROGENEOUS, "SLURM_JOB_ID=7", "SLURM_JOB_ID=8"),
            (MPIRUN, "PBS_JOBID=7", ""),
            ("", "JOB_ID=1", "JOB_ID=2"),
        ] {
            assert!(are_one_job(common, first, second), "{common}: {first}");
        }
    }

    #[test]
    fn long_identities_fit_and_still_differ() {
        let name = "𝄞".repeat(999);
        let id = |end| Id { common: name.clone() + end, partial: name.clone() };
        let [a, b] = ["a", "b"].map(|end| Identity { name: &name, id: id(end) }.text());
        assert!(!is_one_job(&a, &b) && a.len() <= MAX_IDENTITY_BYTES);
    }
}
