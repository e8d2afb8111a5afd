//! Runs the actions of all ranks, waiting where the executor would.

use std::collections::{BTreeMap, VecDeque};

use allfold_reduce::MAX_OPERANDS;
use arrayvec::ArrayVec;

use super::aggregator::{Aggregator, Declared};
use super::clock::{Clock, Event};
use super::instance::Instance;
use super::memory::{Access, Memory, Value};
use super::network::{Frame, Network};
use super::trees::Trees;
use super::{Fault, FaultKind};
use crate::call::Collective;
use crate::schedule::phases::{Phase, peers_among as peers, phases};
use crate::schedule::{Action, ActionKind, Arg, Batch, Buffer, Cursor, Location, Operand, Step};

/// A deadlock's message follows this many waits.
const WAITS_SHOWN: usize = 6;

/// The sources and the destinations of an action.
type Args<'a> = (&'a [Arg], &'a [Arg]);

/// What a rank needs before its next action.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Wait {
    FrameFrom(usize),
    RoomTo(usize),
}

#[derive(Default)]
struct Rank {
    cursor: Cursor,
    batch: Batch,
    next_in_batch: usize,
    actions_done: usize,
    wait: Option<Wait>,
    clock: Option<Clock>,
    /// The phases that it has yet to end, if it has any.
    phases: VecDeque<Phase>,
    /// The frames of the current phase, and whom they are for.
    unsignalled: Vec<(usize, Frame, Vec<Value>)>,
}

impl Rank {
    fn new(instance: &Instance, rank: usize, clock: Option<Clock>) -> Self {
        let phases = instance.is_phased.then(|| phases(&instance.programs[rank].lower_all()));
        Self { clock, phases: phases.unwrap_or_default().into(), ..Self::default() }
    }
}

struct Run<'a, 't> {
    instance: &'a Instance<'a>,
    trees: &'t mut Trees,
    memory: Memory<'a>,
    /// Its last end is the aggregator's.
    network: Network,
    aggregator: Aggregator<'a>,
    ranks: Vec<Rank>,
    ready: VecDeque<usize>,
    /// For each owner and each rank that has awaited its windows, that rank's last use of them.
    windows: BTreeMap<(usize, usize), Option<Event>>,
    /// The results of the fragment that is running. No rank waits between its segments.
    results: Vec<Value>,
}

/// Runs an instance to its end, and returns what the buffers then hold.
pub fn run<'a>(instance: &'a Instance<'a>, trees: &mut Trees) -> Result<Memory<'a>, Fault> {
    let ranks = instance.check.ranks;
    let steps = instance.programs.iter().flat_map(|program| program.schedule.steps());
    let needs_clocks = instance.check.collective == Collective::Barrier
        || steps.flat_map(Step::operands).any(|operand| matches!(operand, Operand::Window(..)));
    let clock = needs_clocks.then(|| Clock::new(ranks));
    let mut run = Run {
        instance,
        trees,
        memory: Memory::new(instance),
        network: Network::new(ranks + 1, instance.credits),
        aggregator: Aggregator::new(instance),
        ranks: (0..ranks).map(|rank| Rank::new(instance, rank, clock.clone())).collect(),
        ready: (0..ranks).collect(),
        windows: BTreeMap::new(),
        results: Vec::new(),
    };
    while let Some(rank) = run.ready.pop_front() {
        run.advance(rank).map_err(|fault| fault.at(instance.site(run.event(rank))))?;
    }
    run.check_end()?;
    Ok(run.memory)
}

/// What `rank` lacks, if it cannot yet receive from some ranks and send to others.
#[inline]
fn wait(
    network: &Network,
    rank: usize,
    mut from: impl Iterator<Item = usize>,
    mut to: impl Iterator<Item = usize>,
) -> Option<Wait> {
    let silent = from.find(|&peer| network.peek(peer, rank).is_none()).map(Wait::FrameFrom);
    silent.or_else(|| to.find(|&peer| !network.has_room(rank, peer)).map(Wait::RoomTo))
}

/// Whose memory an operand of `rank` is, and where.
#[inline]
fn memory_of(rank: usize, arg: &Arg) -> Option<(usize, Location)> {
    match *arg {
        Arg::Local(at) => Some((rank, at)),
        Arg::Window { rank, buffer, offset } => Some((rank as usize, Location { buffer, offset })),
        Arg::Peer { .. } => None,
    }
}

impl Run<'_, '_> {
    /// The action that `rank` is at.
    fn event(&self, rank: usize) -> Event {
        Event::new(rank, self.ranks[rank].actions_done)
    }

    fn is_after(&self, rank: usize, event: Event) -> bool {
        self.ranks[rank].clock.as_ref().is_some_and(|clock| clock.is_after(rank, event))
    }

    fn wake(&mut self, rank: usize, met: Wait) {
        if self.ranks.get_mut(rank).and_then(|it| it.wait.take_if(|wait| *wait == met)).is_some() {
            self.ready.push_back(rank);
        }
    }

    /// Runs `rank` until it waits or ends.
    fn advance(&mut self, rank: usize) -> Result<(), Fault> {
        let mut batch = std::mem::take(&mut self.ranks[rank].batch);
        loop {
            let state = &mut self.ranks[rank];
            if state.next_in_batch == batch.actions.len() {
                let program = &self.instance.programs[rank];
                program.lower(&mut state.cursor, &mut batch, &mut |peer| peer as u32);
                state.next_in_batch = 0;
            }
            let Some(action) = batch.actions.get(state.next_in_batch) else { return Ok(()) };
            let args @ (sources, destinations) = batch.args(action);
            if action.at == 0 {
                state.wait = match state.phases.front() {
                    Some(Phase { receives, sends, .. }) => {
                        wait(&self.network, rank, receives.iter().copied(), sends.iter().copied())
                    }
                    None => wait(&self.network, rank, peers(sources), peers(destinations)),
                }
                .filter(|_| {
                    state.phases.front().is_none_or(|it| it.actions.start == state.actions_done)
                });
                if state.wait.is_some() {
                    state.batch = batch;
                    return Ok(());
                }
                self.begin_fragment(rank, action, args)?;
            }
            if action.bytes > 0 {
                self.check_ranges(rank, action.bytes, args)?;
                self.compute(rank, action, args)?;
            }
            if let ActionKind::Declare(call) = action.kind {
                let declared = Declared { call, len: action.step_bytes, finishes: action.finishes };
                self.aggregator.declare(declared, self.event(rank));
            } else if action.at + action.bytes == action.message_bytes {
                self.end_fragment(rank, action, args);
            }
            if peers(sources).chain(peers(destinations)).any(|peer| peer == self.ranks.len()) {
                self.aggregate(rank)?;
            }
            let state = &mut self.ranks[rank];
            state.next_in_batch += 1;
            state.actions_done += 1;
            if state.phases.front().is_some_and(|it| it.actions.end == state.actions_done) {
                self.end_phase(rank);
            }
        }
    }

    fn end_phase(&mut self, rank: usize) {
        let state = &mut self.ranks[rank];
        let phase = state.phases.pop_front().expect("it is in one");
        for (peer, frame, values) in std::mem::take(&mut state.unsignalled) {
            self.network.send(rank, peer, frame, &values);
            self.wake(peer, Wait::FrameFrom(rank));
        }
        for peer in phase.receives {
            self.network.release(peer, rank, phase.returns.contains(&peer));
            self.wake(peer, Wait::RoomTo(rank));
        }
    }

    /// Runs the aggregator for the shard of `rank`, until it waits.
    fn aggregate(&mut self, rank: usize) -> Result<(), Fault> {
        let aggregator = self.ranks.len();
        while let Some(shard) = self.aggregator.step(rank, &mut self.network, self.trees)? {
            for member in shard {
                self.wake(member, Wait::FrameFrom(aggregator));
                self.wake(member, Wait::RoomTo(aggregator));
            }
        }
        Ok(())
    }

    /// Checks that the frames which have come are the ones that `action` expects.
    fn begin_fragment(&mut self, rank: usize, action: &Action, args: Args) -> Result<(), Fault> {
        self.results.clear();
        let awaits = matches!(action.kind, ActionKind::AwaitWindow { .. });
        for peer in peers(args.0) {
            let frame = self.network.peek(peer, rank).expect("the rank has waited for it");
            let expected = (awaits, action.message_bytes, action.step_bytes);
            let found = (frame.is_publish, frame.values.len(), frame.step_len);
            if found != expected {
                let [expected, found] = [expected, found].map(|message| match message {
                    (true, ..) => "windows".into(),
                    (_, _, 0) => "an empty message".into(),
                    (_, len, step_len) => format!("{len} of {step_len} elements"),
                });
                let site = self.instance.site(frame.sent);
                let message = format!("it expects {expected}, but gets {found} from {site}");
                return Err(Fault::new(FaultKind::Message, message));
            }
            if let (Some(own), Some(theirs)) = (&mut self.ranks[rank].clock, &frame.clock) {
                own.merge(frame.sent, theirs);
            }
            if awaits {
                self.windows.entry((peer, rank)).or_default();
            }
        }
        Ok(())
    }

    fn end_fragment(&mut self, rank: usize, action: &Action, args: Args) {
        let (sources, destinations) = args;
        for peer in peers(destinations) {
            let frame = Frame {
                values: Vec::new(),
                step_len: action.step_bytes,
                is_publish: matches!(action.kind, ActionKind::Publish),
                sent: self.event(rank),
                clock: self.ranks[rank].clock.clone(),
            };
            if self.instance.is_phased {
                self.ranks[rank].unsignalled.push((peer, frame, self.results.clone()));
                continue;
            }
            self.network.send(rank, peer, frame, &self.results);
            self.wake(peer, Wait::FrameFrom(rank));
        }
        for peer in peers(sources).filter(|_| !self.instance.is_phased) {
            self.network.release(peer, rank, true);
            self.wake(peer, Wait::RoomTo(rank));
        }
    }

    /// Checks that an action's windows are open, and that what it writes overlaps nothing partly.
    fn check_ranges(&mut self, rank: usize, len: usize, args: Args) -> Result<(), Fault> {
        let (sources, destinations) = args;
        let (instance, event) = (self.instance, self.event(rank));
        for (position, arg) in sources.iter().chain(destinations).enumerate() {
            let Some((owner, at)) = memory_of(rank, arg) else { continue };
            if owner != rank {
                let Some(last_use) = self.windows.get_mut(&(owner, rank)) else {
                    let message = format!("it uses rank {owner}'s window without awaiting it");
                    return Err(Fault::new(FaultKind::Window, message));
                };
                *last_use = Some(event);
                if at.offset + len > instance.programs[owner].layout.buffer_len(at.buffer) {
                    let message = format!("it reaches past rank {owner}'s {:?}", at.buffer);
                    return Err(Fault::new(FaultKind::Window, message));
                }
            }
            let Some(written) = position.checked_sub(sources.len()).filter(|_| len > 1) else {
                continue;
            };
            for other in sources.iter().chain(&destinations[..written]) {
                if let Some((other_owner, other)) = memory_of(rank, other)
                    && other_owner == owner
                    && self.memory.overlap_partly(owner, at, other, len)
                {
                    let when = if at.buffer == other.buffer { "" } else { "in place, " };
                    let [a, b] = [other, at].map(|at| instance.block_of(owner, at));
                    let message =
                        format!("{when}the operands from {a} and from {b} overlap partly");
                    return Err(Fault::new(FaultKind::Overlap, message));
                }
            }
        }
        Ok(())
    }

    fn compute(&mut self, rank: usize, action: &Action, args: Args) -> Result<(), Fault> {
        let (sources, destinations) = args;
        let instance = self.instance;
        let access = Access { event: self.event(rank), clock: self.ranks[rank].clock.as_ref() };
        let input = |value: Value| {
            instance
                .block_of(rank, Location { buffer: Buffer::Input, offset: value.element as usize })
        };
        for index in 0..action.bytes {
            let shifted = |at: Location| Location { offset: at.offset + index, ..at };
            let mut read = |arg: &Arg| match *arg {
                Arg::Peer { channel } => {
                    let frame = self.network.peek(channel as usize, rank);
                    Ok(frame.expect("the rank has waited for it").values[action.at + index])
                }
                _ => {
                    let (owner, at) = memory_of(rank, arg).expect("it is no peer");
                    self.memory.read(owner, shifted(at), access)
                }
            };
            let mut value = read(&sources[0])?;
            if sources.len() > 1 {
                let mut terms = ArrayVec::<_, MAX_OPERANDS>::new();
                terms.push(value.tree);
                for arg in &sources[1..] {
                    let term = read(arg)?;
                    if term.element != value.element {
                        let (a, b) = (input(value), input(term));
                        let message = format!("it adds elements that lie apart, as in {a} and {b}");
                        return Err(Fault::new(FaultKind::Misplaced, message));
                    }
                    terms.push(term.tree);
                }
                value.tree = self.trees.sum(&terms);
            }
            if action.finishes {
                value.tree = self.trees.finish(value.tree);
            }
            for (owner, at) in destinations.iter().filter_map(|arg| memory_of(rank, arg)) {
                let at = shifted(at);
                // Any two blocks of a cut buffer differ in length at some size.
                if instance.check.is_cut()
                    && at.offset != value.element as usize
                    && at.offset != value.element as usize % instance.stripe_len
                {
                    let (from, to) = (input(value), instance.block_of(owner, at));
                    let message = format!("it writes the elements that match {from} to {to}");
                    return Err(Fault::new(FaultKind::Misplaced, message));
                }
                self.memory.write(owner, at, value, access)?;
            }
            self.results.push(value);
        }
        Ok(())
    }

    /// What must hold once no rank can go on.
    fn check_end(&self) -> Result<(), Fault> {
        let instance = self.instance;
        if let Some(rank) = self.ranks.iter().position(|rank| rank.wait.is_some()) {
            return Err(self.deadlock(rank));
        }
        if let Some((frame, to)) = self.network.left_over() {
            let message = format!("rank {to} never receives its message");
            return Err(Fault::new(FaultKind::Message, message).at(instance.site(frame.sent)));
        }
        if let Some(event) = self.aggregator.left_over() {
            let message = "the rest of its shard never offloads this call";
            return Err(Fault::new(FaultKind::Message, message).at(instance.site(event)));
        }
        for (&(owner, _), &last_use) in &self.windows {
            if let Some(event) = last_use.filter(|&event| !self.is_after(owner, event)) {
                let message = format!("rank {owner} can return while this step uses its window");
                return Err(Fault::new(FaultKind::Window, message).at(instance.site(event)));
            }
        }
        if instance.check.collective == Collective::Barrier {
            let ranks = 0..self.ranks.len();
            for rank in ranks.clone() {
                let unheard = |&other: &usize| !self.is_after(rank, Event::new(other, 0));
                if let Some(other) = ranks.clone().find(unheard) {
                    let message = format!("rank {rank} can return before rank {other} has called");
                    return Err(Fault::new(FaultKind::EarlyExit, message));
                }
            }
        }
        Ok(())
    }

    /// Follows the waits from `rank` to their cause: a cycle, or a rank that has ended.
    fn deadlock(&self, mut rank: usize) -> Fault {
        let mut chain = Vec::new();
        while let Some(wait) = self.ranks.get(rank).and_then(|it| it.wait) {
            if let Some(start) = chain.iter().position(|&(earlier, _)| earlier == rank) {
                chain.drain(..start);
                break;
            }
            chain.push((rank, wait));
            let (Wait::FrameFrom(peer) | Wait::RoomTo(peer)) = wait;
            rank = peer;
        }
        let hidden = chain.len().saturating_sub(WAITS_SHOWN);
        let credits = self.instance.credits;
        let waits = chain[hidden..].iter().map(|&(rank, wait)| {
            let site = self.instance.site(self.event(rank));
            match wait {
                Wait::FrameFrom(peer) => format!("{site} waits for a message from rank {peer}"),
                Wait::RoomTo(peer) => {
                    format!("{site} waits for rank {peer} to take one of {credits} frames")
                }
            }
        });
        let mut message = format!("deadlock: {}", waits.collect::<Vec<_>>().join("; "));
        if rank == self.ranks.len() {
            message += &format!("; rank {rank} is the aggregator");
        } else if self.ranks[rank].wait.is_none() {
            message += &format!("; rank {rank} has ended");
        } else if hidden > 0 {
            message += &format!("; and so on, in a cycle of {} ranks", chain.len());
        }
        Fault::new(FaultKind::Deadlock, message)
    }
}
