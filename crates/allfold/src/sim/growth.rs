//! Growth in a simulation. The members' collectives, the order and the plan are the real ones, and
//! the `lobby` stands in for the sockets of admission and start-up.

use std::future::ready;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use allfold_backend_sim::{block_on, spawn_task};
use allfold_bootstrap::growth::{ARRIVAL_TIMEOUT, Order, Plan, Position};
use allfold_bootstrap::{Options, Settings, invalid};
use allfold_collectives::GroupSpec;
use allfold_transport_core::{Error, ErrorKind, Result, wording};
use rustix_futex_sync::Mutex;

use super::job::Job;
use super::lobby::{GroupName, Lobby, NewJob};
use super::switch;
use crate::communicator::Communicator;
use crate::communicator::origin::{JobOrigin, Members, Origin, StartUp};

/// How one process came into one job.
pub(super) struct SimOrigin {
    pub lobby: Weak<Lobby>,
    pub job: Arc<Job>,
    pub rank: usize,
    pub launch_rank: Option<u32>,
    pub settings: Arc<Settings>,
}

impl SimOrigin {
    pub fn communicator(self, newcomers: &[usize]) -> Result<Communicator> {
        let (job, rank, settings) = (self.job.clone(), self.rank, self.settings.clone());
        let origin = JobOrigin { origin: Arc::new(self), newcomers: newcomers.into() };
        job.communicator(rank, &settings, origin)
    }
}

impl Origin for SimOrigin {
    fn prepare(
        &self,
        group: &GroupSpec,
        options: &Options,
        is_blocking: bool,
    ) -> Result<Box<dyn StartUp>> {
        let mut settings = options.resolve_over(&self.settings, group)?;
        settings.name = options.name_or(&group.name);
        let members = if group.rank == 0 { group.job_ranks() } else { Vec::new() };
        Ok(Box::new(SimStartUp {
            lobby: self.lobby.upgrade().ok_or_else(|| invalid("its simulation has ended"))?,
            old_job: self.job.clone(),
            group: (Arc::as_ptr(&self.job).addr(), group.key),
            members: members.into_iter().map(|rank| self.job.ranks.process(rank)).collect(),
            launch_rank: self.launch_rank,
            settings: Arc::new(settings),
            is_blocking,
            admission: Admission::None,
            starting: None,
        }))
    }

    fn simulated_process(&self) -> Option<usize> {
        Some(self.job.ranks.process(self.rank))
    }
}

struct SimStartUp {
    lobby: Arc<Lobby>,
    old_job: Arc<Job>,
    group: GroupName,
    /// On rank 0, their processes.
    members: Vec<usize>,
    launch_rank: Option<u32>,
    settings: Arc<Settings>,
    is_blocking: bool,
    admission: Admission,
    /// With this rank's communicator, and when it gives up on the others.
    starting: Option<Result<(Arc<NewJob>, Communicator, Duration)>>,
}

enum Admission {
    None,
    Waiting { members: Members, count: usize, deadline: Duration },
    Invited { plan: Plan, job: Arc<NewJob>, newcomers: Vec<Newcomer> },
}

struct Newcomer {
    process: usize,
    position: Position,
    /// Once it has arrived in the new job.
    comm: Option<Communicator>,
}

impl SimStartUp {
    fn invite(&self, members: &Members, newcomers: &[usize]) -> (Plan, Admission) {
        let world = &self.old_job.world;
        let launch_ranks: Vec<_> =
            newcomers.iter().map(|&process| Some(world.first_rank(process) as u32)).collect();
        let (order, positions) = Order::new(&members.launch_ranks, &launch_ranks);
        let mut processes = vec![0; order.size];
        order.members().zip(&self.members).for_each(|(rank, &it)| processes[rank] = it);
        positions.iter().zip(newcomers).for_each(|(position, &it)| processes[position.rank] = it);

        let job = Arc::new(self.old_job.of_processes(processes));
        if let Some(serve) = switch::server(world, &job.ranks) {
            spawn_task(world.ranks(), serve);
        }
        let job = Arc::new(NewJob { job, missing: Mutex::new((0..order.size).collect()) });
        self.lobby.invite(self.group, &job, newcomers);
        let newcomer = |(&process, position)| Newcomer { process, position, comm: None };
        let newcomers = newcomers.iter().zip(positions).map(newcomer).collect();
        let plan = Plan::new(order, &self.settings.name, &self.settings);
        (plan.clone(), Admission::Invited { plan, job, newcomers })
    }
}

/// Takes one process into the new job.
fn arrive(
    (lobby, job): (&Arc<Lobby>, &NewJob),
    plan: &Plan,
    Position { rank, launch_rank }: Position,
    settings: Arc<Settings>,
) -> Result<Communicator> {
    let lobby = Arc::downgrade(lobby);
    let origin = SimOrigin { lobby, job: job.job.clone(), rank, launch_rank, settings };
    let comm = origin.communicator(&plan.order.newcomers)?;
    job.missing.lock().remove(&rank);
    Ok(comm)
}

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Startup, message)
}

impl StartUp for SimStartUp {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn launch_rank(&self) -> Option<u32> {
        self.launch_rank
    }

    fn host(&self) -> u64 {
        0
    }

    fn admit(&mut self, members: Members, count: usize) {
        let deadline = self.old_job.world.now() + self.settings.timeout;
        self.admission = Admission::Waiting { members, count, deadline };
    }

    fn poll_admission(&mut self) -> Result<Option<Plan>> {
        let world = &self.old_job.world;
        match &mut self.admission {
            Admission::None => {}
            &mut Admission::Waiting { count, deadline, .. } => {
                let applicants = self.lobby.applicants(self.members[0]);
                if let (Some(newcomers), Admission::Waiting { members, .. }) =
                    (applicants.get(..count), &self.admission)
                {
                    let plan;
                    (plan, self.admission) = self.invite(members, newcomers);
                    return Ok(Some(plan));
                }
                if world.now() >= deadline {
                    return Err(failure(format!(
                        "{} of {count} newcomers came before the timeout. In a simulation, a \
                         newcomer is a rank whose crash has a duration, from Fault::lasting.",
                        applicants.len()
                    )));
                }
            }
            Admission::Invited { plan, job, newcomers } => {
                for Newcomer { process, position, comm } in newcomers {
                    if world.has_crashed(*process) {
                        return Err(failure("a newcomer left during start-up"));
                    }
                    if comm.is_none() && world.answers(*process, self.members[0]) {
                        let mut settings = Settings::clone(&self.lobby.settings);
                        settings.name = plan.impose(&mut settings)?;
                        *comm = Some(arrive((&self.lobby, job), plan, *position, settings.into())?);
                    }
                }
            }
        }
        Ok(None)
    }

    fn start(&mut self, plan: Plan, rank: usize) {
        let deadline = self.old_job.world.now() + self.settings.timeout.min(ARRIVAL_TIMEOUT);
        let position = Position { rank, launch_rank: self.launch_rank };
        let job =
            self.lobby.new_job(self.group).ok_or_else(|| failure("rank 0 left during start-up"));
        self.starting = Some(job.and_then(|job| {
            let comm = arrive((&self.lobby, &job), &plan, position, self.settings.clone())?;
            Ok((job, comm, deadline))
        }));
    }

    fn poll_start(&mut self) -> Result<Option<Communicator>> {
        let Some((job, comm, deadline)) = self.starting.take().transpose()? else {
            return Ok(None);
        };
        let missing = Vec::from_iter(job.missing.lock().iter().copied());
        if missing.is_empty() {
            return Ok(Some(comm));
        }
        if self.old_job.world.now() >= deadline {
            let who = wording::ranks(&missing);
            return Err(
                failure(format!("{who} did not arrive before the timeout")).blaming(missing)
            );
        }
        self.starting = Some(Ok((job, comm, deadline)));
        Ok(None)
    }

    fn confirm(&mut self) {
        // A process that crashes in the middle of a poll finishes it, but tells nobody anything.
        let Admission::Invited { newcomers, .. } = &mut self.admission else { return };
        if !self.old_job.world.has_crashed(self.members[0]) {
            let arrived = newcomers.iter_mut().filter_map(|it| Some((it.process, it.comm.take()?)));
            arrived.for_each(|(process, comm)| self.lobby.admit(process, comm));
        }
    }

    fn pause(&mut self, duration: Duration) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        let sleep = self.old_job.world.sleep_until(self.old_job.world.now() + duration);
        if self.is_blocking {
            block_on(sleep);
            return Box::pin(ready(()));
        }
        Box::pin(sleep)
    }
}

impl Drop for SimStartUp {
    fn drop(&mut self) {
        if let Admission::Invited { newcomers, .. } = &self.admission {
            newcomers.iter().for_each(|newcomer| self.lobby.release(newcomer.process));
        }
    }
}
