//! The actions that send to an aggregator. Its frames are numbered, and their call is declared.

use allfold_in_network::Declaration;
use allfold_reduce::Operands;
use allfold_transport_core::{Channel, Channels, Claim};

use super::{Execution, Halt, Machine};
use crate::lower::{Action, Place, Spot};
use crate::plan::Plan;
use crate::schedule::{Buffer, Offloaded};

impl Execution {
    pub(super) fn declare(
        &mut self,
        channels: &mut Channels,
        plan: &Plan,
        action: &Action,
        Offloaded { pattern, members, root }: Offloaded,
        channel: Channel,
    ) -> Result<(), Halt> {
        let mut result = *action;
        result.step_bytes = pattern.result_bytes(action.step_bytes, members as usize);
        let declaration = Declaration {
            stamp: self.stamp_of(&result),
            bytes: action.step_bytes as u64,
            root,
            divisor: plan.finish_of(action).divisor.map_or(0, u32::from),
            codes: Declaration::codes(
                pattern,
                plan.kernel.data_type(),
                plan.signature.op.operator(),
            ),
        };
        let len = size_of::<Declaration>();
        let slot = channels.claim(channel, len, Claim::Fresh).ok_or(Halt::Waiting(channel))?;
        // SAFETY: the claim lent `len` bytes, until the commit.
        unsafe { slot.cast::<Declaration>().write_unaligned(declaration) };
        channels.commit(channel, self.offloaded, len);
        self.offloaded += 1;
        Ok(())
    }

    pub(super) fn contribute(
        &mut self,
        Machine { channels, compute, .. }: &mut Machine,
        action: &Action,
        sources: &[Place],
        channel: Channel,
    ) -> Result<(), Halt> {
        let from = match sources {
            &[Place::Local(spot)] => spot,
            _ => Spot { buffer: Buffer::Output, offset: 0 },
        };
        if action.bytes == action.message_bytes {
            self.send(channels, action, (channel, self.offloaded), from)?;
        } else {
            let slot = channels.claim(channel, action.message_bytes, Claim::Fresh);
            let to = slot.ok_or(Halt::Waiting(channel))?.as_ptr().wrapping_add(action.at);
            let (sources, destinations) = (&[self.address(from).cast_const()], &[to]);
            // SAFETY: the range is the plan's, and the slot is lent at the message's length.
            unsafe { compute.copy(&Operands::new(sources, destinations, action.bytes)) };
            if action.at + action.bytes < action.message_bytes {
                return Ok(());
            }
            channels.commit(channel, self.offloaded, action.message_bytes);
        }
        self.offloaded += 1;
        Ok(())
    }
}
