//! What a communicator keeps so that it can grow, and what a member does by itself when it does.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allfold_bootstrap::growth::Plan;
use allfold_bootstrap::{Options, Settings};
use allfold_collectives::GroupSpec;
use allfold_transport_core::{Error, ErrorKind, Result};

use super::Communicator;

/// How a rank came into its job.
pub(crate) trait Origin: Send + Sync {
    /// Begins a growth of `group`, unless the `options` are wrong. Nothing is sent yet.
    fn prepare(
        &self,
        group: &GroupSpec,
        options: &Options,
        is_blocking: bool,
    ) -> Result<Box<dyn StartUp>>;

    /// Which process of a simulation this is.
    #[cfg(feature = "sim")]
    fn simulated_process(&self) -> Option<usize> {
        None
    }
}

/// One member's part in starting the new job. No method waits for another process. Dropping it
/// cancels what it has begun, and sends the newcomers away unless they have been confirmed.
pub(crate) trait StartUp: Send {
    /// Those of the new job.
    fn settings(&self) -> &Settings;

    /// The rank from the launcher that this process stands for.
    fn launch_rank(&self) -> Option<u32>;

    /// Equal on the processes of one host.
    fn host(&self) -> u64;

    /// On rank 0, starts to wait for `count` newcomers.
    fn admit(&mut self, members: Members, count: usize);

    /// On rank 0, the plan once all newcomers have come, and later the loss of one.
    fn poll_admission(&mut self) -> Result<Option<Plan>>;

    /// Starts to join the new job as `rank`.
    fn start(&mut self, plan: Plan, rank: usize);

    fn poll_start(&mut self) -> Result<Option<Communicator>>;

    /// On rank 0, tells the newcomers that the members go on in the new job.
    fn confirm(&mut self);

    fn pause(&mut self, duration: Duration) -> Pin<Box<dyn Future<Output = ()> + Send>>;
}

/// What rank 0 must know of the members.
pub(crate) struct Members {
    pub launch_ranks: Vec<Option<u32>>,
    pub share_host: bool,
}

/// What all the groups of one rank in one job share.
#[derive(Clone)]
pub(crate) struct JobOrigin {
    pub origin: Arc<dyn Origin>,
    /// By their ranks in the job.
    pub newcomers: Arc<[usize]>,
}

/// What one group keeps.
pub(crate) struct GrowthState {
    pub job: JobOrigin,
    /// By their ranks in the group, ascending.
    pub newcomers: Vec<usize>,
    /// The other members may have left this group for a new job, and this rank cannot tell.
    pub is_in_doubt: AtomicBool,
}

impl GrowthState {
    pub fn new(job: JobOrigin, group: &GroupSpec) -> Self {
        let mut newcomers: Vec<_> =
            job.newcomers.iter().filter_map(|&rank| group.find_in_job(rank)).collect();
        newcomers.sort_unstable();
        Self { job, newcomers, is_in_doubt: AtomicBool::new(false) }
    }

    /// Members that have gone on in a new job drop this group, and a shrink would take them for lost.
    pub fn check_may_shrink(&self) -> Result<()> {
        if self.is_in_doubt.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::PeerLost, IN_DOUBT));
        }
        Ok(())
    }
}

pub(crate) const IN_DOUBT: &str = "this rank missed the end of a grow, so the others may have gone on \
                                   in a new job. Start it again, as a newcomer.";
