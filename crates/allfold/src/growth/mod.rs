//! Growth: a group and some newcomers become a new job.
//!
//! The members take every step together, in `rounds` of collectives. What each does by itself is
//! behind the traits in `communicator/origin.rs`, which `processes` and the simulator implement.

mod processes;
mod rounds;

use std::sync::atomic::Ordering;

use allfold_bootstrap::growth::{Plan, check_count};
use allfold_bootstrap::{Options, require_same};
use allfold_engine::SharedOptions;
use allfold_transport_core::{Error, ErrorKind, Result};
use bytemuck::{Pod, Zeroable};

use self::rounds::Rounds;
use crate::call_mode::CallMode;
use crate::communicator::origin::{Members, StartUp};
use crate::communicator::{Communicator, world_of};
use crate::groups::refusal;

/// What each member tells the others first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Proposal {
    newcomers: u64,
    options: u64,
    /// `u64::MAX` if it has none.
    launch_rank: u64,
    host: u64,
}

impl Communicator {
    /// Waits for this many [newcomers](Options::newcomer), and makes a new job of them and this
    /// group's members. Every member must call it, like a collective.
    ///
    /// The members keep their order. A newcomer that has a lost rank's number from the launcher takes
    /// that rank's place, and others go last. The new job has links of its own, and this group's
    /// options unless `options` say otherwise. Their timeout is also how long newcomers are waited for.
    ///
    /// Rank 0 takes the newcomers where the job first met, or at the address or store in `options`.
    /// This group stays usable, also after an error, unless a member was lost.
    ///
    /// ```no_run
    /// use allfold::{Communicator, Options};
    ///
    /// let mut comm = Communicator::from_env()?;
    /// if !comm.is_newcomer() {
    ///     comm = comm.grow(1, &Options::default())?;
    /// }
    /// println!("ranks {:?} of {} are new", comm.newcomers(), comm.size());
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn grow(&self, newcomers: usize, options: &Options) -> Result<Self> {
        CallMode::block(self, self.take_in(newcomers, options, CallMode::Blocking))
    }

    /// The async form of [`grow`](Self::grow). It starts when it is first polled.
    ///
    /// Dropping it after that cancels it: the other members get [`Aborted`](ErrorKind::Aborted), and
    /// the newcomers wait for the next. If the members were just deciding to go on in the new job,
    /// this rank no longer learns whether they did, and cannot shrink this group.
    pub async fn grow_async(&self, newcomers: usize, options: &Options) -> Result<Self> {
        self.take_in(newcomers, options, CallMode::Async).await
    }

    /// The ranks of this group that were new in its job. There are none after an ordinary start.
    pub fn newcomers(&self) -> &[usize] {
        &self.growth.newcomers
    }

    /// Whether this rank is one of the [`newcomers`](Self::newcomers).
    pub fn is_newcomer(&self) -> bool {
        self.newcomers().binary_search(&self.rank()).is_ok()
    }

    async fn take_in(&self, count: usize, options: &Options, mode: CallMode) -> Result<Self> {
        let grow = async {
            self.driver.check_process()?;
            let mut group = self.spec.clone();
            group.timeout = self.timeout();
            let mut start_up = self.growth.job.origin.prepare(
                &group,
                options,
                matches!(mode, CallMode::Blocking),
            )?;
            let mut rounds = Rounds::open(self, mode)?;
            let grown = self.grow_in(&mut rounds, &mut *start_up, count).await;
            // The newcomers need not wait for what follows.
            drop(start_up);
            match grown {
                Err(error) => Err(rounds.fail(error).await),
                grown => grown,
            }
        };
        grow.await.map_err(|error| refusal(error, &self.spec, "grow"))
    }

    async fn grow_in(
        &self,
        rounds: &mut Rounds<'_>,
        start_up: &mut dyn StartUp,
        count: usize,
    ) -> Result<Self> {
        let proposals = rounds.mode().gather(self, self.proposal(start_up, count)).await?;
        // The others are here, so they have not gone on in the job of an earlier growth.
        self.growth.is_in_doubt.store(false, Ordering::Relaxed);
        let members = self.compare(&proposals).inspect_err(|_| rounds.stop_together())?;

        if self.rank() == 0 {
            start_up.admit(members, count);
        }
        let is_host = self.rank() == 0;
        let admitted = |start_up: &mut dyn StartUp| match is_host {
            true => Ok(start_up.poll_admission()?.map(|plan| plan.encode())),
            false => Ok(Some(Vec::new())),
        };
        let plan = rounds.until_all(start_up, admitted, |_| Ok(())).await?;
        let plan = Plan::decode(&rounds.share(plan, 0).await?)?;
        let ranks: Vec<_> = plan.order.members().collect();
        if ranks.len() != self.size() {
            return Err(Error::new(ErrorKind::Protocol, "rank 0 planned for another group"));
        }

        start_up.start(plan, ranks[self.rank()]);
        let started = |start_up: &mut dyn StartUp| {
            start_up.poll_start().map_err(|error| {
                let members = error.blamed().iter().filter_map(|it| ranks.binary_search(it).ok());
                let blamed: Vec<_> = members.collect();
                self.spec.blame(error.within("in the new job"), blamed)
            })
        };
        let has_newcomers = |start_up: &mut dyn StartUp| start_up.poll_admission().map(drop);
        let grown = rounds.until_all(start_up, started, has_newcomers).await?;
        rounds.commit().await?;
        start_up.confirm();
        Ok(grown)
    }

    fn proposal(&self, start_up: &dyn StartUp, count: usize) -> Proposal {
        let group = world_of(start_up.settings(), self.rank(), self.spec.topology.clone());
        Proposal {
            newcomers: count as u64,
            options: SharedOptions::of(&group).0,
            launch_rank: start_up.launch_rank().map_or(u64::MAX, u64::from),
            host: start_up.host(),
        }
    }

    /// Gives the same answer on every member.
    fn compare(&self, proposals: &[Proposal]) -> Result<Members> {
        let by_rank = proposals.iter().enumerate();
        let counts = by_rank.clone().map(|(rank, it)| (rank, it.newcomers));
        require_same(ErrorKind::Mismatch, "number of newcomers", counts)
            .and_then(|()| {
                SharedOptions::require_same(
                    by_rank.map(|(rank, it)| (rank, SharedOptions(it.options))),
                )
            })
            .map_err(|error| self.spec.blame(error.clone(), error.blamed().iter().copied()))?;
        check_count(self.size(), proposals[0].newcomers as usize)?;
        Ok(Members {
            launch_ranks: proposals.iter().map(|it| it.launch_rank.try_into().ok()).collect(),
            share_host: proposals.iter().all(|it| it.host == proposals[0].host),
        })
    }
}
