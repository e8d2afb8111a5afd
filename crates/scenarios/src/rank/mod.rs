//! The program that each rank runs: its steps, and its recovery. `calls.rs` makes the calls.

mod calls;

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use allfold::sim::{Gpu, inject, now, sleep};
use allfold::{Collective, Communicator, ErrorKind, Options};
use futures_lite::FutureExt;

use self::calls::PendingCall;
use crate::history::{History, Shrink, Successor};
use crate::scenario::{Action, CallSpec, Cause, FaultPlan, Group, Moment, Reaction, Scenario};

/// Each fault may cost a successor, and an attempt without a quorum.
const MOST_SHRINKS: usize = 7;

/// The faults that have been set off, in that order, by their numbers. An abort has its time.
pub type Injected = Rc<RefCell<Vec<(usize, Option<Duration>)>>>;

#[derive(Clone)]
pub struct Rank {
    pub scenario: Rc<Scenario>,
    pub rank: usize,
    pub history: Rc<RefCell<History>>,
    pub injected: Injected,
    pub gpu: Option<Gpu>,
}

impl Group {
    pub fn options(&self, number: usize) -> Options {
        let options = Options::default().name(format!("g{number}")).strict(self.is_strict);
        self.algorithm.into_iter().fold(options, Options::algorithm)
    }
}

impl Rank {
    pub async fn run(mut self, job: Communicator) {
        if let Some(gpus) = self.scenario.gpus {
            self.gpu = Some(gpus.attach(&job, self.scenario.time_limit()).await);
        }
        let scenario = &*self.scenario;
        // No group is made from another, whose algorithm it would inherit.
        let join = |(number, group): (usize, &Group)| {
            let made = || job.subset(&group.members, &group.options(number));
            group
                .members
                .contains(&self.rank)
                .then(|| Rc::new(made().expect("the group is well-formed")))
        };
        let mut groups: Vec<_> = scenario.groups.iter().enumerate().map(join).collect();
        if !self.run_steps(&groups).await {
            match scenario.reaction {
                Reaction::Leave => {}
                Reaction::Stay => sleep(8 * scenario.timeout).await,
                Reaction::Shrink => {
                    groups.truncate(1);
                    self.recover(groups.remove(0).expect("it has every rank")).await;
                }
            }
        }
        self.history.borrow_mut().finished_at = Some(now());
    }

    fn faults_at(&self, moment: Moment) -> impl Iterator<Item = (usize, &FaultPlan)> {
        let faults = self.scenario.faults.iter().enumerate();
        faults.filter(move |(_, it)| (it.rank, it.moment) == (self.rank, moment))
    }

    async fn inject_faults(&self, moment: Moment) {
        for (number, plan) in self.faults_at(moment) {
            if let Some(fault) = plan.fault() {
                self.injected.borrow_mut().push((number, None));
                inject(fault).await;
            }
        }
    }

    /// Returns whether all succeeded.
    async fn run_steps(&self, groups: &[Option<Rc<Communicator>>]) -> bool {
        let mut in_flight = Vec::new();
        for (number, step) in self.scenario.steps.iter().enumerate() {
            let Some(comm) = &groups[step.group] else { continue };
            if let Some((_, pause)) = step.pause.filter(|&(late, _)| late == self.rank) {
                sleep(pause).await;
            }
            let moment = Moment::Step(number);
            self.inject_faults(moment).await;
            let other_call = self.faults_at(moment).find_map(|(_, plan)| match plan.cause {
                Cause::Disagreement(spec) => Some(Action::Collective(spec)),
                _ => None,
            });
            match other_call.unwrap_or(step.action) {
                Action::Collective(spec) => in_flight.push(self.start(comm, Some(number), spec)),
                Action::Messages(spec) => in_flight.extend(self.exchange(comm, number, spec)),
                Action::Heap { len } => in_flight.push(self.use_heap(comm, number, len)),
                Action::Split => in_flight.push(self.split(comm, number)),
            }
            for (fault, plan) in
                self.faults_at(moment).filter(|it| matches!(it.1.cause, Cause::Abort))
            {
                sleep(Duration::from_micros(plan.depth)).await;
                self.injected.borrow_mut().push((fault, Some(now())));
                comm.abort("the scenario says so");
            }
            if !step.stays_in_flight {
                if !await_all(std::mem::take(&mut in_flight)).await {
                    return false;
                }
                self.history.borrow_mut().algorithms.extend(comm.last_algorithm());
            }
        }
        true
    }

    /// Shrinks until a successor has made two calls, or this rank is left out.
    async fn recover(&self, first: Rc<Communicator>) {
        let (mut failed, mut generation) = (first.clone(), 0);
        // Others may need a timeout for each fault to get out of their calls.
        let options = Options::default().timeout(self.scenario.shrink_timeout());
        for attempt in 0..MOST_SHRINKS {
            self.inject_faults(Moment::Shrink(attempt)).await;
            let calls = failed.counters().collectives;
            self.history.borrow_mut().shrinks.push(Shrink {
                generation,
                calls,
                began: now(),
                ended: None,
            });
            // Shrinking the first group again must be the same as shrinking its failed successor.
            let shrunk = [&failed, &first][self.rank % 2].shrink_async(&options).await;
            let successor = shrunk.as_ref().map_err(Clone::clone).map(|comm| Successor {
                members: comm.job_ranks(),
                last_common_call: comm.last_common_call(),
            });
            self.history.borrow_mut().shrinks[attempt].ended = Some((now(), successor));
            match shrunk {
                Ok(comm) => (failed, generation) = (Rc::new(comm), generation + 1),
                Err(error) if error.kind() == ErrorKind::PeerLost && attempt < 2 => continue,
                Err(_) => return,
            }
            let call =
                |collective, len| self.start(&failed, None, CallSpec::plain(collective, len));
            if call(Collective::AllReduce, 100).await && call(Collective::Barrier, 0).await {
                return;
            }
        }
    }
}

/// A message's timeout starts only when it is polled, and each call's end should be seen at once.
async fn await_all(mut calls: Vec<PendingCall>) -> bool {
    let mut have_succeeded = true;
    poll_fn(|context| {
        calls.retain_mut(|call| call.poll(context).map(|it| have_succeeded &= it).is_pending());
        if calls.is_empty() { Poll::Ready(have_succeeded) } else { Poll::Pending }
    })
    .await
}
