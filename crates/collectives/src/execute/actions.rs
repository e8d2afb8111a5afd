//! What each kind of action does.

use allfold_in_network::CallHeader;
use allfold_reduce::{MAX_OPERANDS, Operands};
use allfold_transport_core::Claim;
use arrayvec::ArrayVec;

use super::{Execution, Halt, Medium};
use crate::call::Op;
use crate::plan::Plan;
use crate::schedule::{Action, ActionKind, Arg, Batch, Location, Offloaded};

impl Execution {
    #[inline(never)]
    pub(super) fn perform(
        &mut self,
        medium: &mut impl Medium,
        plan: &Plan,
        batch: &Batch,
        action: &Action,
    ) -> Result<(), Halt> {
        let (sources, destinations) = batch.args(action);
        match action.kind {
            ActionKind::Publish => medium.publish(channel_id_of(destinations), !self.stamp),
            ActionKind::AwaitWindow { rank } => {
                let channel = channel_id_of(sources);
                self.declined |= !medium.await_window(channel, rank as usize, !self.stamp)?;
                Ok(())
            }
            ActionKind::Declare(call) => {
                self.declare(medium, plan, action, call, channel_id_of(destinations))
            }
            ActionKind::Convert { from, to } => self.convert(medium, plan, action, from, to),
            _ => self.combine(medium, plan, batch, action),
        }
    }

    /// Any number of sources and destinations, each local, a message or a window.
    #[inline]
    fn combine(
        &mut self,
        medium: &mut impl Medium,
        plan: &Plan,
        batch: &Batch,
        action: &Action,
    ) -> Result<(), Halt> {
        let (sources, destinations) = batch.args(action);
        let range = |offset| offset..offset + action.bytes;
        let mut reads = ArrayVec::<_, MAX_OPERANDS>::new();
        for arg in sources {
            reads.push(match *arg {
                Arg::Local(location) => self.address(location).cast_const(),
                Arg::Peer { channel } => {
                    medium.receive(channel, self.expected(action))?.wrapping_add(action.at)
                }
                Arg::Window { rank, buffer, offset } => {
                    medium.view(rank as usize, buffer, range(offset))?
                }
            });
        }
        let mut writes = ArrayVec::<_, MAX_OPERANDS>::new();
        let mut streamed = 0;
        for (index, arg) in destinations.iter().enumerate() {
            let (address, buffer) = match *arg {
                Arg::Local(location) => (self.address(location), Some(location.buffer)),
                Arg::Peer { channel } => {
                    let claim = if sources.contains(arg) { Claim::Reply } else { Claim::Fresh };
                    let slot = medium.claim(channel, action.message_bytes, claim)?;
                    (slot.wrapping_add(action.at), None)
                }
                Arg::Window { rank, buffer, offset } => {
                    (medium.view(rank as usize, buffer, range(offset))?, Some(buffer))
                }
            };
            streamed |= buffer.map_or(0, |buffer| self.bypasses_cache(buffer)) << index;
            writes.push(address);
        }

        if action.bytes > 0 {
            let (sources, destinations) = (reads.as_slice(), writes.as_slice());
            let (bytes, upcoming) = (action.bytes, self.upcoming(batch, action));
            let operands = Operands { sources, destinations, bytes, streamed, upcoming };
            // SAFETY: local ranges are the plan's, messages are lent at their whole length, and
            // views were checked. A schedule's operands are equal or do not overlap.
            unsafe {
                match sources.len() > 1 || action.finishes {
                    true => self.reduce(medium, plan, action, &operands)?,
                    false => medium.copy(&operands)?,
                }
            }
        }

        if action.at + action.bytes == action.message_bytes {
            for arg in destinations {
                if let &Arg::Peer { channel } = arg {
                    let stamp = match action.kind {
                        ActionKind::Contribute => self.number(medium.frames_of(action)),
                        _ => self.stamp_of(action),
                    };
                    medium.commit(channel, stamp, action.message_bytes);
                }
            }
            for arg in sources {
                if let &Arg::Peer { channel } = arg {
                    medium.release(channel, action.message_bytes);
                }
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Medium::reduce`].
    #[inline(always)]
    pub(super) unsafe fn reduce(
        &self,
        medium: &mut impl Medium,
        plan: &Plan,
        action: &Action,
        operands: &Operands<'_>,
    ) -> Result<(), Halt> {
        // SAFETY: the caller's promise covers both.
        unsafe {
            match &self.op {
                Some(Op::Custom(custom)) => medium.reduce_by(custom, operands),
                _ => medium.reduce(plan.kernel, operands, plan.finish_of(action)),
            }
        }
    }

    fn convert(
        &self,
        medium: &mut impl Medium,
        plan: &Plan,
        action: &Action,
        from: Location,
        to: Location,
    ) -> Result<(), Halt> {
        let factor = if let Some(Op::ScaledSum(factor)) = self.op { factor } else { 1.0 };
        let conversion = plan.conversion(to.buffer, factor);
        let (sources, destinations) = (&[self.address(from).cast_const()], &[self.address(to)]);
        // SAFETY: both ranges are the plan's, and only one is in the staging buffer.
        unsafe { medium.convert(&conversion, &Operands::new(sources, destinations, action.bytes)) }
    }

    /// An aggregator's frames are stamped with their numbers. This gives the first of the next few.
    pub(super) fn number(&mut self, frames: u64) -> u64 {
        self.offloaded += frames;
        self.offloaded - frames
    }

    fn declare(
        &mut self,
        medium: &mut impl Medium,
        plan: &Plan,
        action: &Action,
        Offloaded { pattern, members, root }: Offloaded,
        channel: u32,
    ) -> Result<(), Halt> {
        let mut result = *action;
        result.step_bytes = pattern.result_bytes(action.step_bytes, members as usize);
        let (data_type, operator) = (plan.kernel.data_type(), plan.signature.op.operator());
        let call_header = CallHeader {
            stamp: self.stamp_of(&result),
            bytes: action.step_bytes as u64,
            root,
            divisor: plan.finish_of(action).divisor.map_or(0, u32::from),
            codes: CallHeader::codes(pattern, data_type, operator),
        };
        let len = size_of::<CallHeader>();
        let slot = medium.claim(channel, len, Claim::Fresh)?;
        // SAFETY: the claim lent `len` bytes of host memory, until the commit.
        unsafe { slot.cast::<CallHeader>().write_unaligned(call_header) };
        medium.commit(channel, self.number(1), len);
        Ok(())
    }
}

#[inline]
fn channel_id_of(args: &[Arg]) -> u32 {
    match args {
        &[Arg::Peer { channel }] => channel,
        _ => unreachable!("this kind of action has one peer"),
    }
}
