//! The executor: it runs the actions of one call for as long as none has to wait.

mod combine;
mod offload;
mod windows;

use std::ops::Range;
use std::ptr::NonNull;

use allfold_reduce::{Compute, Conversion, Finish, Operands};
use allfold_transport_core::{Channel, Channels, Error, Message, Peer, Post, Span, Ticket};

use self::windows::Windows;
use crate::lower::{Action, ActionKind, Batch, Place, Spot};
use crate::op::Op;
use crate::plan::Plan;
use crate::schedule::Buffer;

/// An odd constant that spreads a step's length over the whole stamp.
const LENGTH_FACTOR: u64 = 0xd6e8_feb8_6659_fd93;

/// Why an action did not run.
pub(crate) enum Halt {
    /// It needs a frame from this channel, or room on it.
    Waiting(Channel),
    /// It would overwrite memory that is still being sent on this channel.
    SourceInUse(Channel),
    /// This channel's frame belongs to a different call.
    Mismatch(Channel),
    /// A peer's buffers are not shared, so the call must start over on its ordinary course.
    WindowsDeclined,
    Failed(Error),
}

struct PendingSend {
    ticket: Ticket,
    channel: Channel,
    addresses: Range<usize>,
}

/// The executor's state for the call that a group is running.
pub(crate) struct Execution {
    /// The stamp of the call's empty messages.
    stamp: u64,
    buffers: [*mut u8; Buffer::COUNT],
    /// The call's operator, if it has data of its own.
    pub op: Option<Op>,
    /// Whether output is written past the cache.
    pub streams_output: bool,
    pending_sends: Vec<PendingSend>,
    /// This rank's windows, from when it may have published them.
    published: Option<Windows>,
    /// The peers' windows, by rank.
    windows: Vec<(Peer, Windows)>,
    declined: bool,
    /// How many frames the group has sent to its aggregator.
    offloaded: u64,
}

// SAFETY: the pointers are those of a `Request`, which is `Send`, and of the group's own scratch.
unsafe impl Send for Execution {}

/// What actions run on.
pub(crate) struct Machine {
    pub channels: Channels,
    pub compute: Box<dyn Compute>,
    /// How many more times a receive looks for its frame before it gives up its turn.
    pub spins: u32,
    /// The regions that calls in flight have published. A failed call revokes whole regions, so
    /// no two calls may publish the same.
    pub published: Vec<[u64; 2]>,
}

impl Execution {
    pub fn new() -> Self {
        Self {
            stamp: 0,
            buffers: [std::ptr::null_mut(); Buffer::COUNT],
            op: None,
            streams_output: false,
            pending_sends: Vec::new(),
            published: None,
            windows: Vec::new(),
            declined: false,
            offloaded: 0,
        }
    }

    /// Starts a call. `chain` is a hash of it and of all the group's earlier calls.
    ///
    /// # Safety
    ///
    /// Until the call ends, each buffer is valid for what the plan does with it, and nothing else
    /// uses it. Only actions of that plan are run.
    #[inline]
    pub unsafe fn begin(&mut self, chain: u64, buffers: [*mut u8; Buffer::COUNT]) {
        self.stamp = chain;
        self.buffers = buffers;
    }

    /// Runs the batch's actions from `next` on.
    #[inline(always)]
    pub fn run(
        &mut self,
        machine: &mut Machine,
        plan: &Plan,
        batch: &Batch,
        next: &mut usize,
    ) -> Result<(), Halt> {
        while let Some(action) = batch.actions.get(*next) {
            if self.declined || !self.pending_sends.is_empty() {
                self.clear_the_way(&machine.channels, batch, *next)?;
            }
            match action.kind {
                ActionKind::Send { route, from } => self.send(
                    &mut machine.channels,
                    action,
                    (Channel::from_bits(route), self.stamp_of(action)),
                    from,
                )?,
                ActionKind::ReceiveAndReduce { route, with, to, message_is_first } => {
                    let (channel, own) =
                        (Channel::from_bits(route), self.address(with).cast_const());
                    let destinations = &[self.address(to)];
                    let theirs = self.receive(machine, channel, action)?;
                    let sources = &if message_is_first { [theirs, own] } else { [own, theirs] };
                    let operands = Operands {
                        sources,
                        destinations,
                        bytes: action.bytes,
                        streamed: self.streams(to.buffer),
                        upcoming: self.upcoming(batch, action),
                    };
                    // SAFETY: the local ranges are the plan's, and the frame has their length.
                    unsafe { self.reduce(&mut *machine.compute, plan, action, &operands) }?;
                    machine.channels.release(channel, action.bytes);
                }
                ActionKind::SendAndKeep { route, from, to } => {
                    let channel = Channel::from_bits(route);
                    self.send(
                        &mut machine.channels,
                        action,
                        (channel, self.stamp_of(action)),
                        from,
                    )?;
                    // SAFETY: the range is the plan's.
                    unsafe { self.copy(machine, batch, action, self.address(from), to) };
                }
                ActionKind::Receive { route, to } => {
                    let channel = Channel::from_bits(route);
                    let theirs = self.receive(machine, channel, action)?;
                    // SAFETY: the frame has the action's length.
                    unsafe { self.copy(machine, batch, action, theirs, to) };
                    machine.channels.release(channel, action.bytes);
                }
                ActionKind::Copy { from, to } => {
                    // SAFETY: the range is the plan's.
                    unsafe { self.copy(machine, batch, action, self.address(from), to) }
                }
                _ => self.run_in_general(machine, plan, batch, action)?,
            }
            *next += 1;
        }
        Ok(())
    }

    #[inline(never)]
    fn run_in_general(
        &mut self,
        machine: &mut Machine,
        plan: &Plan,
        batch: &Batch,
        action: &Action,
    ) -> Result<(), Halt> {
        let (sources, destinations) = batch.places(action);
        match action.kind {
            ActionKind::Publish => self.publish(&mut machine.channels, destinations),
            ActionKind::AwaitWindow { rank } => self.await_window(machine, rank as usize, sources),
            ActionKind::Declare(call) => {
                self.declare(&mut machine.channels, plan, action, call, channel_of(destinations))
            }
            ActionKind::Contribute => {
                self.contribute(machine, action, sources, channel_of(destinations))
            }
            ActionKind::Convert { from, to } => {
                self.convert(&mut *machine.compute, plan, action, from, to);
                Ok(())
            }
            _ => self.combine(machine, plan, batch, action),
        }
    }

    /// Ends the call, once no send reads its buffers.
    #[inline]
    pub fn finish(&mut self, machine: &mut Machine) -> Result<(), Halt> {
        while let Some(send) = self.pending_sends.last() {
            if machine.channels.is_pending(send.ticket) {
                return Err(Halt::SourceInUse(send.channel));
            }
            self.pending_sends.pop();
        }
        self.op = None;
        self.unpublish(machine);
        Ok(())
    }

    /// Ends a failed call: after this, neither the transport nor a peer can touch its buffers.
    pub fn quiesce(&mut self, machine: &mut Machine) {
        self.op = None;
        for send in self.pending_sends.drain(..) {
            machine.channels.quiesce(send.ticket);
        }
        for window in self.unpublish(machine).iter().flatten() {
            machine.channels.transport().revoke(window);
        }
    }

    #[inline]
    fn stamp_of(&self, action: &Action) -> u64 {
        self.stamp.wrapping_add((action.step_bytes as u64).wrapping_mul(LENGTH_FACTOR))
    }

    #[inline]
    fn address(&self, spot: Spot) -> *mut u8 {
        self.buffers[spot.buffer as usize].wrapping_add(spot.offset)
    }

    /// 1 if stores to `buffer` go past the cache.
    #[inline]
    fn streams(&self, buffer: Buffer) -> u32 {
        (self.streams_output && buffer == Buffer::Output).into()
    }

    #[inline(always)]
    fn upcoming(&self, batch: &Batch, action: &Action) -> Option<NonNull<u8>> {
        NonNull::new(self.address(batch.upcoming(action)?))
    }

    /// # Safety
    ///
    /// The operands are valid, and hold whole elements at their alignment.
    #[inline(always)]
    unsafe fn reduce(
        &self,
        compute: &mut dyn Compute,
        plan: &Plan,
        action: &Action,
        operands: &Operands<'_>,
    ) -> Result<(), Halt> {
        // SAFETY: the caller's promise covers both.
        unsafe {
            match &self.op {
                Some(Op::Custom(custom)) => custom.reduce(operands).map_err(Halt::Failed)?,
                _ => compute.reduce(plan.kernel, operands, plan.finish_of(action)),
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `source` is readable for the action's length, and is `to` or does not overlap it.
    #[inline(always)]
    unsafe fn copy(
        &self,
        machine: &mut Machine,
        batch: &Batch,
        action: &Action,
        source: *const u8,
        to: Spot,
    ) {
        if action.bytes > 0 {
            let (sources, destinations) = (&[source], &[self.address(to)]);
            let (streamed, upcoming) = (self.streams(to.buffer), self.upcoming(batch, action));
            let operands =
                Operands { sources, destinations, bytes: action.bytes, streamed, upcoming };
            // SAFETY: the caller vouches for the source, and the destination is the plan's.
            unsafe { machine.compute.copy(&operands) };
        }
    }

    fn convert(
        &self,
        compute: &mut dyn Compute,
        plan: &Plan,
        action: &Action,
        from: Spot,
        to: Spot,
    ) {
        let (stored, staged) = (plan.signature.data_type, plan.kernel.data_type());
        let (types, scale) = match (to.buffer, &self.op) {
            (Buffer::Output, _) => ((staged, stored), None),
            (_, &Some(Op::ScaledSum(factor))) => ((stored, staged), Some(factor)),
            _ => ((stored, staged), None),
        };
        let conversion =
            Conversion { from: types.0, to: types.1, scale, finish: Finish::default() };
        let count = action.bytes / staged.size();
        // SAFETY: both ranges are the plan's, and only one is in the staging buffer.
        unsafe { compute.convert(&conversion, self.address(from), self.address(to), count) };
    }

    #[inline(always)]
    fn send(
        &mut self,
        channels: &mut Channels,
        action: &Action,
        (channel, stamp): (Channel, u64),
        from: Spot,
    ) -> Result<(), Halt> {
        let start = self.address(from);
        // SAFETY: the range is the plan's. While the send is pending, actions that would write to
        // it wait, and the call ends only by `finish` or `quiesce`.
        match unsafe { channels.send(channel, stamp, Span::host(start, action.bytes)) } {
            Post::Done => Ok(()),
            Post::TryAgain => Err(Halt::Waiting(channel)),
            Post::Pending(ticket) => {
                let addresses = start as usize..start as usize + action.bytes;
                self.pending_sends.push(PendingSend { ticket, channel, addresses });
                Ok(())
            }
        }
    }

    /// The checks before action `first` that are needed only after a refusal or a pending send.
    #[inline(never)]
    fn clear_the_way(
        &mut self,
        channels: &Channels,
        batch: &Batch,
        first: usize,
    ) -> Result<(), Halt> {
        // Giving up only after the last peer's answer leaves none of their offers unread.
        if self.declined && !matches!(batch.actions[first].kind, ActionKind::AwaitWindow { .. }) {
            return Err(Halt::WindowsDeclined);
        }
        // A fragment's segments are all checked at its first: a wait between would lapse a claim.
        self.pending_sends.retain(|send| channels.is_pending(send.ticket));
        let later_segments = batch.actions[first + 1..].iter().take_while(|action| action.at > 0);
        for action in [&batch.actions[first]].into_iter().chain(later_segments) {
            for place in batch.places(action).1 {
                let &Place::Local(spot) = place else { continue };
                let start = self.address(spot) as usize;
                let overlaps = |send: &&PendingSend| {
                    send.addresses.start < start + action.bytes && start < send.addresses.end
                };
                if let Some(send) = self.pending_sends.iter().find(overlaps) {
                    return Err(Halt::SourceInUse(send.channel));
                }
            }
        }
        Ok(())
    }

    /// The payload of the channel's next frame, checked to be the one that `action` expects.
    #[inline(always)]
    fn receive(
        &self,
        machine: &mut Machine,
        channel: Channel,
        action: &Action,
    ) -> Result<*const u8, Halt> {
        loop {
            let message = machine.channels.peek(channel, action.message_bytes, machine.spins);
            let Message { stamp, payload, len } = message.ok_or(Halt::Waiting(channel))?;
            if stamp == self.stamp_of(action) && len == action.message_bytes {
                return Ok(payload.as_ptr());
            }
            if stamp != self.offer_stamp() {
                return Err(Halt::Mismatch(channel));
            }
            // An offer of windows, which the messages of this course decline.
            machine.channels.release(channel, len);
        }
    }
}

#[inline]
fn channel_of(places: &[Place]) -> Channel {
    match places {
        &[Place::Peer { route }] => Channel::from_bits(route),
        _ => unreachable!("this kind of action has one peer"),
    }
}
