//! Lowering: a schedule and a layout become a stream of actions on byte ranges.
//!
//! The stream is made a batch at a time, so its memory does not grow with the data or the ranks.

use std::sync::Arc;

use super::{Buffer, Layout, Offloaded, Operand, Schedule, Step, StepKind};

/// A batch ends with the first whole fragment past this many actions.
const BATCH_ACTIONS: usize = 48;
/// Input is fetched at most this many actions early, so that it is still cached when it is read.
const LOOK_AHEAD: usize = 6;

/// An argument of an action: a step's operand, resolved to a byte offset or a route.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arg {
    /// This rank's memory.
    Local(Location),
    /// `channel` is whatever the lowering's caller made of the peer's rank.
    Peer { channel: u32 },
    /// The memory of another rank.
    Window { rank: u32, buffer: Buffer, offset: usize },
}

/// A byte offset in one of this rank's buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Location {
    pub buffer: Buffer,
    pub offset: usize,
}

/// The commonest shapes carry their operands, so that the executor need not walk the arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum ActionKind {
    /// A `Combine` of local memory, or of nothing, into one whole message.
    Send { channel: u32, from: Location },
    /// A `Combine` of local memory and one whole message into local memory.
    ReceiveAndReduce { channel: u32, with: Location, to: Location, message_is_first: bool },
    /// A `Combine` of local memory into one whole message and into local memory.
    SendAndKeep { channel: u32, from: Location, to: Location },
    /// A `Combine` of one whole message into local memory.
    Receive { channel: u32, to: Location },
    /// A `Combine` of local memory into local memory.
    Copy { from: Location, to: Location },
    /// Any other mix of sources and destinations.
    Combine,
    /// Changes the type of elements, into the staging buffer or out of it.
    Convert { from: Location, to: Location },
    /// Offers this rank's windows to a peer.
    Publish,
    /// Waits for the windows of `rank`.
    AwaitWindow { rank: u32 },
    /// Tells the aggregator of a call. Its `step_bytes` is the length of a contribution.
    Declare(Offloaded),
    /// Sends data to the aggregator.
    Contribute,
}

/// A step's work on one contiguous segment of one fragment.
#[derive(Debug, Clone, Copy)]
pub struct Action {
    pub kind: ActionKind,
    pub bytes: usize,
    /// Where the segment starts in the fragment's messages. The last segment sends them.
    pub at: usize,
    pub message_bytes: usize,
    /// The whole step's length, which both ends of a message must agree on.
    pub step_bytes: usize,
    pub finishes: bool,
    first_arg: u32,
    sources: u8,
    destinations: u8,
    /// How far past its first argument lies the input to fetch meanwhile, or 0.
    upcoming: u8,
}

#[derive(Debug, Default)]
pub struct Batch {
    pub actions: Vec<Action>,
    args: Vec<Arg>,
}

impl Batch {
    /// The sources and the destinations of `action`.
    #[inline]
    pub fn args(&self, action: &Action) -> (&[Arg], &[Arg]) {
        let count = usize::from(action.sources) + usize::from(action.destinations);
        self.args[action.first_arg as usize..][..count].split_at(action.sources.into())
    }

    /// Adds the actions of `other`.
    pub fn append(&mut self, other: &Self) {
        let shifted =
            |it: &Action| Action { first_arg: it.first_arg + self.args.len() as u32, ..*it };
        self.actions.extend(other.actions.iter().map(shifted));
        self.args.extend_from_slice(&other.args);
    }

    /// The input of a later action, which `action` should fetch.
    #[inline(always)]
    pub fn upcoming(&self, action: &Action) -> Option<Location> {
        if action.upcoming == 0 {
            return None;
        }
        match self.args[action.first_arg as usize + usize::from(action.upcoming)] {
            Arg::Local(location) => Some(location),
            _ => None,
        }
    }

    /// For a call past the cache's size: has each action that writes output fetch the next input
    /// that nobody fetches yet. Memory then reads and writes at once, instead of alternately.
    pub fn look_ahead(&mut self) {
        let is = |buffer| move |it: &Arg| matches!(it, Arg::Local(at) if at.buffer == buffer);
        let mut unfetched = 0;
        for index in 0..self.actions.len() {
            let action = self.actions[index];
            if !self.args(&action).1.iter().any(is(Buffer::Output)) {
                continue;
            }
            let near = self.actions.iter().enumerate().take(index + 1 + LOOK_AHEAD);
            let reader = near.skip(unfetched.max(index + 1)).find_map(|(at, reader)| {
                let source = self.args(reader).0.iter().position(is(Buffer::Input))?;
                Some((at, (reader.first_arg - action.first_arg) as usize + source))
            });
            if let Some((at, distance)) = reader {
                self.actions[index].upcoming = distance.try_into().unwrap_or(0);
                unfetched = at + 1;
            }
        }
    }
}

/// How a group cuts up its data. Every rank has the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Chunking {
    pub fragment_bytes: usize,
    /// How many fragments a step handles before the next step runs.
    pub burst: usize,
    pub stripe_bytes: usize,
}

/// A position in the stream. The default is its start.
#[derive(Debug, Clone, Copy, Default)]
pub struct Cursor {
    stripe: usize,
    round: usize,
    /// Counts the passes through the round's steps.
    pass: usize,
    looped: usize,
    iteration: usize,
    step: usize,
    in_burst: usize,
    /// Some step of this pass has fragments left for later ones.
    round_has_more: bool,
}

/// A schedule bound to the sizes of one call.
#[derive(Debug, Clone)]
pub struct Program {
    pub schedule: Arc<Schedule>,
    pub layout: Layout,
    pub chunking: Chunking,
    /// The size of an element in temporary memory. A fragment has as many as fill a message.
    pub element_bytes: usize,
    /// The size of an element in the input and the output.
    pub stored_bytes: usize,
}

impl Program {
    /// One that counts in elements, and sends each step as one message.
    pub fn unfragmented(schedule: Arc<Schedule>, layout: Layout) -> Self {
        let chunking =
            Chunking { fragment_bytes: usize::MAX / 2, burst: 1, stripe_bytes: usize::MAX };
        Self { schedule, layout, chunking, element_bytes: 1, stored_bytes: 1 }
    }

    /// All its actions, with ranks as their channels.
    pub fn lower_all(&self) -> Batch {
        let (mut all, mut batch, mut cursor) = <(Batch, Batch, Cursor)>::default();
        while !self.is_finished(&cursor) {
            self.lower(&mut cursor, &mut batch, &mut |rank| rank as u32);
            all.append(&batch);
        }
        all
    }

    #[inline]
    pub fn is_finished(&self, cursor: &Cursor) -> bool {
        cursor.stripe == self.layout.stripes
    }

    /// The size of an element of `buffer`.
    pub fn bytes_in(&self, buffer: Buffer) -> usize {
        match buffer {
            Buffer::Input | Buffer::Output => self.stored_bytes,
            Buffer::Scratch | Buffer::Staging => self.element_bytes,
        }
    }

    /// The size of an element in the messages and actions of `step`.
    pub fn bytes_of(&self, step: &Step) -> usize {
        match step.blocks() {
            Some(blocks) if step.kind != StepKind::Convert => self.bytes_in(blocks.buffer),
            _ => self.element_bytes,
        }
    }

    /// Replaces `batch` with the actions from `cursor` on, and moves the cursor past them.
    pub fn lower(
        &self,
        cursor: &mut Cursor,
        batch: &mut Batch,
        channel: &mut dyn FnMut(usize) -> u32,
    ) {
        batch.actions.clear();
        batch.args.clear();
        while let Some(step) = self.next_step(cursor) {
            if batch.actions.len() >= BATCH_ACTIONS {
                return;
            }
            let blocks = step.blocks();
            let len =
                blocks.map_or(0, |blocks| self.layout.len(blocks, cursor.iteration, cursor.stripe));
            let fragment_len = self.chunking.fragment_bytes / self.element_bytes;
            // An empty step still has its one message: ranks must hear from each other to disagree.
            let sent = if matches!(step.kind, StepKind::Declare(_)) { 0 } else { len };
            let fragments = sent.div_ceil(fragment_len).max(1);
            let bursts_done = cursor.pass.checked_sub(step.lag);
            let fragment = bursts_done.map(|bursts| bursts * self.chunking.burst + cursor.in_burst);
            if let Some(fragment) = fragment.filter(|&fragment| fragment < fragments) {
                let start = fragment * fragment_len;
                self.emit(
                    step,
                    cursor,
                    (start..sent.min(start + fragment_len), len),
                    batch,
                    channel,
                );
            }
            let has_more = fragment.is_none_or(|fragment| fragment + 1 < fragments);
            cursor.in_burst += 1;
            if !has_more || fragment.is_none() || cursor.in_burst == self.chunking.burst {
                cursor.round_has_more |= has_more;
                (cursor.step, cursor.in_burst) = (cursor.step + 1, 0);
            }
        }
    }

    /// Carries the cursor over the ends of loops, passes, rounds and stripes, to the next step.
    fn next_step(&self, cursor: &mut Cursor) -> Option<&Step> {
        while !self.is_finished(cursor) {
            let Cursor { stripe, round, pass, .. } = *cursor;
            let Some(steps) = self.schedule.rounds.get(round) else {
                *cursor = Cursor { stripe: stripe + 1, ..Cursor::default() };
                continue;
            };
            let Some(looped) = steps.loops.get(cursor.looped) else {
                let (round, pass) =
                    if cursor.round_has_more { (round, pass + 1) } else { (round + 1, 0) };
                *cursor = Cursor { stripe, round, pass, ..Cursor::default() };
                continue;
            };
            if let Some(step) = looped.steps.get(cursor.step) {
                return Some(step);
            }
            (cursor.iteration, cursor.step) = (cursor.iteration + 1, 0);
            if cursor.iteration == looped.iterations {
                (cursor.looped, cursor.iteration) = (cursor.looped + 1, 0);
            }
        }
        None
    }

    /// Adds the actions of the elements `fragment` of a step that is `step_len` long.
    fn emit(
        &self,
        step: &Step,
        &Cursor { iteration, stripe, .. }: &Cursor,
        (fragment, step_len): (std::ops::Range<usize>, usize),
        batch: &mut Batch,
        channel: &mut dyn FnMut(usize) -> u32,
    ) {
        let (mut position, size) = (fragment.start, self.bytes_of(step));
        loop {
            let first_arg = batch.args.len() as u32;
            let mut segment = fragment.end - position;
            for operand in step.operands() {
                let mut offset = 0;
                if let Some(blocks) = operand.blocks().filter(|_| segment > 0) {
                    let (start, unbroken) = self.layout.locate(blocks, iteration, stripe, position);
                    (offset, segment) =
                        (start * self.bytes_in(blocks.buffer), segment.min(unbroken));
                }
                batch.args.push(match *operand {
                    Operand::Local(blocks) => {
                        Arg::Local(Location { buffer: blocks.buffer, offset })
                    }
                    Operand::Peer(rank) => Arg::Peer { channel: channel(rank.at(iteration)) },
                    Operand::Window(rank, blocks) => Arg::Window {
                        rank: rank.at(iteration) as u32,
                        buffer: blocks.buffer,
                        offset,
                    },
                });
            }
            let whole = segment == fragment.len();
            let (sources, destinations) =
                batch.args[first_arg as usize..].split_at(step.sources.len());
            let kind = match (step.kind, &step.sources[..]) {
                (StepKind::Declare(call), _) => ActionKind::Declare(call),
                (StepKind::Contribute, _) => ActionKind::Contribute,
                (StepKind::Publish, _) => ActionKind::Publish,
                (StepKind::AwaitWindow, [Operand::Peer(rank)]) => {
                    ActionKind::AwaitWindow { rank: rank.at(iteration) as u32 }
                }
                (StepKind::Convert, _) => match (sources, destinations) {
                    (&[Arg::Local(from)], &[Arg::Local(to)]) => ActionKind::Convert { from, to },
                    _ => unreachable!("a conversion is local"),
                },
                _ if whole => shortcut(sources, destinations, step.finishes),
                _ => ActionKind::Combine,
            };
            batch.actions.push(Action {
                kind,
                bytes: segment * size,
                at: (position - fragment.start) * size,
                message_bytes: fragment.len() * size,
                step_bytes: step_len * size,
                finishes: step.finishes,
                first_arg,
                sources: step.sources.len() as u8,
                destinations: step.destinations.len() as u8,
                upcoming: 0,
            });
            position += segment;
            if position == fragment.end {
                return;
            }
        }
    }
}

fn shortcut(sources: &[Arg], destinations: &[Arg], finishes: bool) -> ActionKind {
    use Arg::{Local, Peer};
    match (sources, destinations) {
        ([], &[Peer { channel }]) => {
            ActionKind::Send { channel, from: Location { buffer: Buffer::Output, offset: 0 } }
        }
        (&[Local(from)], &[Peer { channel }]) if !finishes => ActionKind::Send { channel, from },
        (&[Local(from)], &[Peer { channel }, Local(to)]) if !finishes => {
            ActionKind::SendAndKeep { channel, from, to }
        }
        (&[Peer { channel }], &[Local(to)]) if !finishes => ActionKind::Receive { channel, to },
        (&[Peer { channel }], []) => {
            ActionKind::Receive { channel, to: Location { buffer: Buffer::Output, offset: 0 } }
        }
        (&[Local(from)], &[Local(to)]) if !finishes => ActionKind::Copy { from, to },
        (&[Local(with), Peer { channel }] | &[Peer { channel }, Local(with)], &[Local(to)]) => {
            let message_is_first = sources[0] == Peer { channel };
            ActionKind::ReceiveAndReduce { channel, with, to, message_is_first }
        }
        _ => ActionKind::Combine,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_input_is_fetched_once_by_an_earlier_action_that_writes_output() {
        let at = |buffer, offset| Arg::Local(Location { buffer, offset });
        let peer = Arg::Peer { channel: 0 };
        let mut batch = Batch::default();
        // Two passes of an all-reduce: send, reduce, receive.
        for offset in [0, 10] {
            for args in [
                [at(Buffer::Input, offset), peer],
                [at(Buffer::Input, offset + 1), at(Buffer::Output, offset + 1)],
                [peer, at(Buffer::Output, offset)],
            ] {
                batch.actions.push(Action {
                    kind: ActionKind::Combine,
                    bytes: 1,
                    at: 0,
                    message_bytes: 1,
                    step_bytes: 1,
                    finishes: false,
                    first_arg: batch.args.len() as u32,
                    sources: 1,
                    destinations: 1,
                    upcoming: 0,
                });
                batch.args.extend(args);
            }
        }
        batch.look_ahead();
        let fetched = batch.actions.iter().map(|action| Some(batch.upcoming(action)?.offset));
        assert_eq!(fetched.collect::<Vec<_>>(), [None, Some(10), Some(11), None, None, None]);
    }
}
