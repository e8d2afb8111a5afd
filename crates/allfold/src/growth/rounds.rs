//! The collectives by which the members of a growing group stay in step.
//!
//! While they wait for anything, they make a short round of all-reduce now and then. So the engine
//! finds a lost member as in any call, and what one member learns ends the wait on all. The rounds
//! have a group of their own, which a member that cancels can abort without harm to the old one.

use std::sync::atomic::Ordering;
use std::time::Duration;

use allfold_bootstrap::Options;
use allfold_bootstrap::growth::{decode_error, encode_error};
use allfold_collectives::{Call, Offload, Op};
use allfold_transport_core::{Error, ErrorKind, Result, wording};

use crate::call_mode::CallMode;
use crate::communicator::Communicator;
use crate::communicator::origin::{IN_DOUBT, StartUp};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(40);
/// A plan lists the newcomers, who may be almost all the ranks of the largest job.
const MAX_SHARED_BYTES: u64 = 8 << 20;
/// The members learn of a failed round together, so all that are well come within this time.
const ROLL_CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it cancels the growth on the other members, unless all are known to stop.
pub(super) struct Rounds<'a> {
    old: &'a Communicator,
    group: Communicator,
    mode: CallMode,
    calls: u64,
    stops_together: bool,
}

impl<'a> Rounds<'a> {
    /// Nothing is sent, and nobody is waited for.
    pub fn open(old: &'a Communicator, mode: CallMode) -> Result<Self> {
        // No subset has the empty list of ranks.
        let (mut spec, namespace) = (old.spec.clone(), old.spec.namespace_of([]));
        spec.set_key(namespace, old.subgroup_counter.next_of(namespace));
        spec.name += "/grow";
        (spec.timeout, spec.algorithm, spec.offload) = (old.timeout(), None, Offload::Off);
        let group = old.inherited_state().open(spec)?;
        Ok(Self { old, group, mode, calls: 0, stops_together: false })
    }

    pub fn mode(&self) -> CallMode {
        self.mode
    }

    /// Notes that every member is about to stop at this point.
    pub fn stop_together(&mut self) {
        self.stops_together = true;
    }

    /// Waits until `poll` has given a value on every member. An error of it, or of `check`, on one
    /// member ends the wait on all.
    pub async fn until_all<T>(
        &mut self,
        start_up: &mut dyn StartUp,
        poll: impl Fn(&mut dyn StartUp) -> Result<Option<T>>,
        check: impl Fn(&mut dyn StartUp) -> Result<()>,
    ) -> Result<T> {
        let (mut value, mut pause) = (None, FIRST_PAUSE);
        loop {
            self.old.driver.failure(self.old.group).map_or(Ok(()), Err)?;
            let polled = if value.is_none() { poll(start_up).map(|it| value = it) } else { Ok(()) };
            let own_error = polled.and_then(|()| check(start_up)).err();
            let failed = if own_error.is_some() { self.group.rank() as u64 } else { u64::MAX };
            let round = self.group.all_reduce_async([failed, value.is_some().into()], Op::Min);
            self.calls += 1;
            let [failed, have_all] = self.mode.finish(round).await?;
            if failed != u64::MAX {
                return Err(self.share_error(own_error, failed as usize).await?);
            }
            if let Some(value) = value.take_if(|_| have_all == 1) {
                return Ok(value);
            }
            start_up.pause(pause).await;
            pause = LONGEST_PAUSE.min(pause + pause / 4);
        }
    }

    /// The error of the member `failed`, on every member.
    async fn share_error(&mut self, own: Option<Error>, failed: usize) -> Result<Error> {
        let bytes = self.share(own.as_ref().map(encode_error).unwrap_or_default(), failed).await?;
        self.stop_together();
        Ok(own.filter(|_| failed == self.group.rank()).unwrap_or_else(|| {
            let error = decode_error(&bytes);
            let blamed = error.blamed().iter().copied().filter(|&rank| rank < self.group.size());
            self.group.spec.blame(error.clone(), blamed)
        }))
    }

    /// The `bytes` of `root`, on every member.
    pub async fn share(&mut self, mut bytes: Vec<u8>, root: usize) -> Result<Vec<u8>> {
        self.calls += 2;
        let [len] =
            self.mode.finish(self.group.broadcast_async([bytes.len() as u64], root)).await?;
        if len > MAX_SHARED_BYTES {
            return Err(Error::new(ErrorKind::Protocol, format!("rank {root} sent {len} bytes")));
        }
        bytes.resize(len as usize, 0);
        self.mode.finish(self.group.broadcast_async(bytes, root)).await
    }

    /// Succeeds if the members go on in the new job, which the last round has shown that all have.
    ///
    /// A collective can succeed on some members and fail on others, so none can decide this. A shrink
    /// can, because a group has one successor: they go on if that has every member, and each had
    /// finished the last round. A member whose shrink fails goes on in neither job.
    pub async fn commit(&mut self) -> Result<()> {
        let is_in_doubt = &self.old.growth.is_in_doubt;
        is_in_doubt.store(true, Ordering::Relaxed);
        // A shrink fails the calls in flight, and this keeps the last round from being one.
        let barrier = self.mode.finish(self.group.barrier_async()).await;
        let successor = self.shrink(&Options::default()).await;
        self.stops_together = true;
        let successor = successor.map_err(|cause| cause.within(IN_DOUBT))?;
        // A member that has missed the outcome learns it from the others, so they must not leave yet.
        let _has_lost_one = self.mode.finish(successor.barrier_async()).await;
        is_in_doubt.store(false, Ordering::Relaxed);

        let is_missing = |&rank: &usize| successor.spec.find(self.group.spec.peer(rank)).is_none();
        let missing: Vec<_> = (0..self.group.size()).filter(is_missing).collect();
        if missing.is_empty() && successor.last_common_call() >= Some(self.calls) {
            return Ok(());
        }
        // The barrier may have failed only because another member had begun to shrink.
        let cause = barrier.err().filter(|error| missing.is_empty() || error.blamed() == missing);
        Err(cause.unwrap_or_else(|| {
            let who = if missing.is_empty() { "a member".into() } else { wording::ranks(&missing) };
            let message = format!("{who} took no part in the decision to go on in the new job");
            self.group.spec.blame(Error::new(ErrorKind::PeerLost, message), missing)
        }))
    }

    async fn shrink(&self, options: &Options) -> Result<Communicator> {
        match self.mode {
            CallMode::Blocking => self.group.shrink(options),
            CallMode::Async => self.group.shrink_async(options).await,
        }
    }

    /// Ends the rounds after `error`, and gives the error that the caller should see.
    pub async fn fail(self, error: Error) -> Error {
        let (old, mode) = (self.old, self.mode);
        let failure = self.group.driver.failure(self.group.group).map(|it| it.kind());
        if let Some(ErrorKind::PeerLost | ErrorKind::Deadline) = failure {
            let timeout = old.timeout().min(ROLL_CALL_TIMEOUT);
            if !self.stops_together {
                // Others may have reached the commit, and need this rank for their majority.
                let _of_no_use_here = self.shrink(&Options::default().timeout(timeout)).await;
            }
            // Unless the old group finds a frozen member too, its shrink waits the whole timeout.
            let _failed = mode.finish(old.start(&Call::barrier().timeout(timeout), ())).await;
        }
        // A member that finds the old group failed aborts the rounds, and is not to blame.
        let cause = old.driver.failure(old.group);
        cause.filter(|_| error.kind() == ErrorKind::Aborted).unwrap_or(error)
    }
}

impl Drop for Rounds<'_> {
    fn drop(&mut self) {
        if !self.stops_together {
            self.group.abort("its grow was cancelled");
        }
    }
}
