//! What the processes of one simulation share: its jobs, and the newcomers that wait for one.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use allfold_backend_sim::World;
use allfold_bootstrap::Settings;
use rustix_futex_sync::Mutex;

use super::job::Job;
use crate::communicator::Communicator;

/// It holds communicators, so those hold it weakly.
pub(super) struct Lobby {
    world: World,
    /// The simulation's own, with which every process starts.
    pub settings: Arc<Settings>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: Vec<Arc<Job>>,
    /// The processes that have restarted and have yet to be admitted, and when each gives up.
    waiting: Vec<(usize, Duration)>,
    /// Those of them that some group is starting a job with.
    invited: BTreeSet<usize>,
    /// The new job of each group that is starting one.
    starting: Vec<(GroupName, Weak<NewJob>)>,
    /// The processes whose code is to run now.
    admitted: Vec<(usize, Communicator)>,
    /// The first ranks whose code has returned, so that a later crash restarts nothing.
    exited: BTreeSet<usize>,
}

/// The address of a group's job, and the group's key.
pub(super) type GroupName = (usize, u64);

/// A job that is starting.
pub(super) struct NewJob {
    pub job: Arc<Job>,
    /// The ranks that have yet to arrive.
    pub missing: Mutex<BTreeSet<usize>>,
}

impl Lobby {
    pub fn new(first: &Arc<Job>, settings: Settings) -> Arc<Self> {
        let state = Mutex::new(State { jobs: vec![first.clone()], ..State::default() });
        Arc::new(Self { world: first.world.clone(), settings: Arc::new(settings), state })
    }

    pub fn jobs(&self) -> Vec<Arc<Job>> {
        self.state.lock().jobs.clone()
    }

    pub fn note_exit(&self, first_rank: usize) {
        self.state.lock().exited.insert(first_rank);
    }

    /// The newcomers that the process `host` could take now, oldest first.
    pub fn applicants(&self, host: usize) -> Vec<usize> {
        let (world, state) = (&self.world, &mut *self.state.lock());
        let give_up = |(process, at): (usize, Duration)| (process, at + self.settings.timeout);
        state.waiting.extend(world.take_restarts().into_iter().map(give_up));
        state.waiting.retain(|&(process, gives_up_at)| {
            (world.now() < gives_up_at || state.invited.contains(&process))
                && !world.has_crashed(process)
                && !state.exited.contains(&world.first_rank(process))
        });
        let waiting = state.waiting.iter().map(|&(process, _)| process);
        waiting.filter(|it| !state.invited.contains(it) && world.answers(*it, host)).collect()
    }

    /// Notes that `group` starts `job` with these `newcomers`. No other group can take them until
    /// they are [released](Self::release).
    pub fn invite(&self, group: GroupName, job: &Arc<NewJob>, newcomers: &[usize]) {
        let mut state = self.state.lock();
        state.invited.extend(newcomers);
        state.jobs.push(job.job.clone());
        state.starting.retain(|(_, job)| job.strong_count() > 0);
        state.starting.push((group, Arc::downgrade(job)));
    }

    /// The job that `group` is starting, unless all its members have given up.
    pub fn new_job(&self, group: GroupName) -> Option<Arc<NewJob>> {
        self.state.lock().starting.iter().rfind(|(name, _)| *name == group)?.1.upgrade()
    }

    pub fn release(&self, newcomer: usize) {
        self.state.lock().invited.remove(&newcomer);
    }

    pub fn admit(&self, newcomer: usize, comm: Communicator) {
        let mut state = self.state.lock();
        state.waiting.retain(|&(process, _)| process != newcomer);
        state.admitted.push((newcomer, comm));
    }

    pub fn has_admitted(&self) -> bool {
        !self.state.lock().admitted.is_empty()
    }

    pub fn take_admitted(&self) -> Vec<(usize, Communicator)> {
        std::mem::take(&mut self.state.lock().admitted)
    }
}
