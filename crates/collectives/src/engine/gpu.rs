//! The engine's part in calls on GPU memory. A GPU rings no doorbell, so it must keep looking.

use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind, Result};

use super::{Engine, GroupId};
use crate::call::Completion;
use crate::gpu::{GpuCall, LONGEST_PAUSE, next_look};
use crate::group::GpuWait;
use crate::request::Request;

impl Engine {
    /// Queues all the calls, or none.
    ///
    /// # Safety
    ///
    /// Each call was prepared for its request.
    pub unsafe fn submit_on_gpu(
        &mut self,
        calls: Vec<(GroupId, Request, GpuCall)>,
        completion: &Arc<dyn Completion>,
    ) -> Result<()> {
        for (id, request, _) in &calls {
            self.inherit_failure(*id);
            self.admit_on_gpu(*id, request)?;
        }
        self.expects_gpu = true;
        for (id, request, call) in calls {
            // SAFETY: the engine itself touches only the buffers of the call's exchanges.
            unsafe { self.submit(id, request, Some(completion.clone())) }?;
            self.groups[id].group.put_last_on_gpu(call);
        }
        Ok(())
    }

    /// Refuses a call on a group that has failed.
    pub fn admit_on_gpu(&self, id: GroupId, request: &Request) -> Result<()> {
        self.group(id).admit(&request.signature).map(drop)
    }

    /// Fails the group of a pair of ranks if the group that it serves has failed.
    pub(super) fn inherit_failure(&mut self, id: GroupId) {
        let spec = &self.group(id).spec;
        let served = spec.serves.and_then(|key| self.groups.find(key));
        if let Some(error) = served.and_then(|served| self.group(served).failure()) {
            self.fail(id, spec.renumber(error.clone()));
        }
    }

    /// For a call that waits for its own GPU. Returns when to come back.
    pub(super) fn check_gpu_wait(&mut self, id: GroupId, now: Duration) -> Duration {
        let group = &mut self.groups[id].group;
        let since = *group.stalled_since.get_or_insert(now);
        let spec = &group.spec;
        if now < since + spec.timeout {
            return next_look(since, now);
        }
        let (who, timeout) = (self.host.describe(spec, spec.rank), spec.timeout);
        let message = match group.gpu_wait {
            Some(GpuWait::Stream) => format!(
                "after {timeout:?}, the stream of {who} has not reached the call: what is ahead \
                 of it is slow or stuck, or its GPU has failed."
            ),
            _ => format!("after {timeout:?}, the GPU of {who} has not run the call's kernel."),
        };
        let error = spec.blame(Error::new(ErrorKind::Deadline, message), [spec.rank]);
        self.fail(id, error);
        now
    }

    /// Returns when to come back.
    pub(super) fn check_retiring(&mut self, now: Duration) -> Option<Duration> {
        let (channels, before) = (&mut self.machine.channels, self.finished.len());
        for mut retired in self.retiring.extract_if(.., |it| it.is_over(channels, now)) {
            let report = retired.report.take();
            self.finished.extend(report.map(|(completion, error)| (completion, Err(error))));
        }
        match self.finished.len() > before {
            true => Some(now),
            false => (!self.retiring.is_empty()).then_some(now + LONGEST_PAUSE),
        }
    }
}
