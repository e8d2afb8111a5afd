//! The action with any number of sources and destinations, each local, a frame or a window.

use allfold_reduce::{MAX_OPERANDS, Operands};
use allfold_transport_core::{Channel, Claim};
use arrayvec::ArrayVec;

use super::{Execution, Halt, Machine};
use crate::lower::{Action, Batch, Place};
use crate::plan::Plan;

impl Execution {
    #[inline]
    pub(super) fn combine(
        &mut self,
        machine: &mut Machine,
        plan: &Plan,
        batch: &Batch,
        action: &Action,
    ) -> Result<(), Halt> {
        let (sources, destinations) = batch.places(action);
        let mut reads = ArrayVec::<_, MAX_OPERANDS>::new();
        for place in sources {
            reads.push(match *place {
                Place::Local(spot) => self.address(spot).cast_const(),
                Place::Peer { route } => self
                    .receive(machine, Channel::from_bits(route), action)?
                    .wrapping_add(action.at),
                Place::Window { rank, buffer, offset } => {
                    self.view(&mut machine.channels, rank, buffer, offset..offset + action.bytes)?
                }
            });
        }
        let Machine { channels, compute, .. } = machine;
        let mut writes = ArrayVec::<_, MAX_OPERANDS>::new();
        let mut streamed = 0;
        for (index, place) in destinations.iter().enumerate() {
            let (address, buffer) = match *place {
                Place::Local(spot) => (self.address(spot), Some(spot.buffer)),
                Place::Peer { route } => {
                    let channel = Channel::from_bits(route);
                    let replies = sources.contains(place);
                    let claim = if replies { Claim::Reply } else { Claim::Fresh };
                    let slot = channels.claim(channel, action.message_bytes, claim);
                    (slot.ok_or(Halt::Waiting(channel))?.as_ptr().wrapping_add(action.at), None)
                }
                Place::Window { rank, buffer, offset } => (
                    self.view(channels, rank, buffer, offset..offset + action.bytes)?,
                    Some(buffer),
                ),
            };
            streamed |= buffer.map_or(0, |buffer| self.streams(buffer)) << index;
            writes.push(address);
        }

        if action.bytes > 0 {
            let (sources, destinations) = (reads.as_slice(), writes.as_slice());
            let (bytes, upcoming) = (action.bytes, self.upcoming(batch, action));
            let operands = Operands { sources, destinations, bytes, streamed, upcoming };
            // SAFETY: local ranges are the plan's, frames and slots are lent at the message's
            // length, and views were checked. A schedule's operands are equal or do not overlap.
            unsafe {
                match sources.len() > 1 || action.finishes {
                    true => self.reduce(&mut **compute, plan, action, &operands)?,
                    false => compute.copy(&operands),
                }
            }
        }

        if action.at + action.bytes == action.message_bytes {
            for place in destinations {
                if let &Place::Peer { route } = place {
                    let stamp = self.stamp_of(action);
                    channels.commit(Channel::from_bits(route), stamp, action.message_bytes);
                }
            }
            for place in sources {
                if let &Place::Peer { route } = place {
                    channels.release(Channel::from_bits(route), action.message_bytes);
                }
            }
        }
        Ok(())
    }
}
