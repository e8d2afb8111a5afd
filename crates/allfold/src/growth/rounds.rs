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
use allfold_transport_core::{Error, ErrorKind, Result};

use super::origin::{IN_DOUBT, StartUp};
use crate::call_mode::CallMode;
use crate::communicator::Communicator;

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

    /// Succeeds if the members go on in the new job, which all of them have by now.
    ///
    /// A collective can succeed on some members and fail on others. So this is Skeen's three-phase
    /// commit ("Nonblocking Commit Protocols", 1981): whoever passes the second barrier knows that all
    /// have passed the first. Those who do not agree on the outcome by a shrink, and go on only if all
    /// of them have passed the first. A member that the shrink leaves out goes on in neither job.
    pub async fn commit(&mut self) -> Result<()> {
        let is_in_doubt = &self.old.growth.is_in_doubt;
        is_in_doubt.store(true, Ordering::Relaxed);
        let mut passed = self.mode.finish(self.group.barrier_async()).await;
        let has_passed_first = passed.is_ok();
        if has_passed_first {
            passed = self.mode.finish(self.group.barrier_async()).await;
        }
        if let Err(error) = passed.clone() {
            let options = Options::default();
            let survivors = match self.mode {
                CallMode::Blocking => self.group.shrink(&options),
                CallMode::Async => self.group.shrink_async(&options).await,
            };
            let survivors = survivors.map_err(|cause| cause.within(IN_DOUBT))?;
            let vote = survivors.all_reduce_async([u8::from(has_passed_first)], Op::Min);
            passed = if self.mode.finish(vote).await? == [1] { Ok(()) } else { Err(error) };
        }
        is_in_doubt.store(false, Ordering::Relaxed);
        self.stop_together();
        passed
    }

    /// Gives the error that the caller should see for `error`.
    ///
    /// If a member is lost or late, this lets the old group find that too. Its shrink would
    /// otherwise wait the whole timeout for one that is frozen.
    pub async fn fail(self, error: Error) -> Error {
        let (old, mode) = (self.old, self.mode);
        let failure = self.group.driver.failure(self.group.group).map(|it| it.kind());
        drop(self);
        if let Some(ErrorKind::PeerLost | ErrorKind::Deadline) = failure {
            let roll_call = Call::barrier().timeout(old.timeout().min(ROLL_CALL_TIMEOUT));
            let _failed = mode.finish(old.start(&roll_call, ())).await;
        }
        // A member that finds the old group failed aborts the rounds, and is not to blame.
        old.driver
            .failure(old.group)
            .filter(|_| error.kind() == ErrorKind::Aborted)
            .unwrap_or(error)
    }
}

impl Drop for Rounds<'_> {
    fn drop(&mut self) {
        if !self.stops_together {
            self.group.abort("its grow was cancelled");
        }
    }
}
