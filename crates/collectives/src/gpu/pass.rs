//! A call among ranks whose kernels can use each other's memory.
//!
//! The ranks gather *cards* that describe their buffers, kernels run the steps of the
//! [shared-window](crate::algorithms::shared_window) algorithm, and a barrier tells each rank that
//! all have left its buffers.

use std::sync::Arc;

use allfold_gpu_core::{Address, Arithmetic, Command, Export};
use allfold_transport_core::{Error, ErrorKind, RemoteSpan, Result, Transport};
use bytemuck::{Pod, Zeroable};

use super::guard::Visit;
use super::station::Sharing;
use super::{Context, Guard, Next, Turns};
use crate::algorithms::shared_window;
use crate::call::Call;
use crate::layout::{Extents, Layout};
use crate::op::{Op, OpKind};
use crate::request::Request;
use crate::schedule::{Buffer, Operand, Schedule, Step};

/// In an uneven call, the block starts of both buffers follow it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    /// The input and the output. One that the call does not use is all zeros.
    buffers: [Export; 2],
    guard: RemoteSpan,
    factor: f64,
}

const CARD_WORDS: usize = size_of::<Card>() / size_of::<u64>();

enum Stage {
    Fresh,
    Met,
    /// These commands have yet to be posted, from the last to the first.
    Working(Vec<Command>),
    Leaving,
    Doubting(usize, Error),
}

pub(super) struct Pass {
    sharing: Arc<Sharing>,
    buffers: [Export; 2],
    stage: Stage,
    cards: Vec<u64>,
    visits: Vec<Visit>,
}

/// Why there are no commands.
enum Hitch {
    Doubt(usize, Error),
    Fault(Error),
}

impl Pass {
    pub fn new(sharing: Arc<Sharing>, buffers: [Export; 2]) -> Self {
        Self { sharing, buffers, stage: Stage::Fresh, cards: Vec::new(), visits: Vec::new() }
    }

    pub fn advance(&mut self, turns: &mut Turns, context: &mut Context<'_>) -> Result<Next> {
        loop {
            match &mut self.stage {
                Stage::Fresh => {
                    self.stage = Stage::Met;
                    return self.meet(context).map(Next::Exchange);
                }
                Stage::Met => {
                    self.stage = match self.plan(context) {
                        Ok(commands) => Stage::Working(commands),
                        Err(Hitch::Doubt(rank, error)) => Stage::Doubting(rank, error),
                        Err(Hitch::Fault(error)) => return Err(error),
                    }
                }
                Stage::Working(commands) => {
                    while let Some(command) = commands.last()
                        // SAFETY: every rank's stream is held at this call, and this rank stays in
                        // their guards until it is idle. The steps of a pass do not overlap.
                        && unsafe { turns.post(command, commands.len() == 1) }
                    {
                        commands.pop();
                    }
                    if !turns.is_idle() || !commands.is_empty() {
                        return Ok(Next::Kernel);
                    }
                    self.leave(context.channels.transport());
                    self.stage = Stage::Leaving;
                    return Request::of_words(&Call::barrier(), &mut [], context.spec)
                        .map(Next::Exchange);
                }
                Stage::Leaving => return Ok(Next::End),
                Stage::Doubting(rank, error) => return Ok(Next::Doubt(*rank, error.clone())),
            }
        }
    }

    /// No command may be running.
    pub fn leave(&mut self, transport: &mut dyn Transport) {
        self.visits.drain(..).for_each(|visit| visit.end(transport));
    }

    fn meet(&mut self, context: &mut Context<'_>) -> Result<Request> {
        let Context { request, spec, channels, guard } = context;
        if guard.is_none() && spec.topology.ranks > 1 {
            **guard = Some(Guard::new(channels.transport())?);
        }
        let card = Card {
            buffers: self.buffers,
            guard: guard.as_ref().map(|guard| guard.span).unwrap_or_default(),
            factor: if let Some(Op::ScaledSum(factor)) = request.op { factor } else { 1.0 },
        };
        let mut own = bytemuck::cast_slice(&[card]).to_vec();
        if let Extents::Uneven { input, output } = request.extents() {
            own.extend(input.iter().chain(&*output).map(|&start| start as u64));
        }
        self.cards = own.repeat(spec.topology.ranks);
        Request::of_words(&Call::all_gather(), &mut self.cards, spec)
    }

    /// The commands for this rank's duties, from the last to the first.
    fn plan(&mut self, context: &mut Context<'_>) -> Result<Vec<Command>, Hitch> {
        let Self { sharing, cards, visits, .. } = self;
        if sharing.duties.is_empty() {
            return Ok(Vec::new());
        }
        let (spec, signature) = (context.spec, context.request.signature);
        let ranks = spec.topology.ranks;
        let schedule = Schedule::new(ranks);
        let open = |(rank, words): (usize, &[u64])| {
            let (card, starts) = words.split_at(CARD_WORDS);
            let extents = extents(signature.count, starts).ok_or_else(|| {
                let message = format!("rank {rank} sent counts that are not valid");
                Hitch::Fault(spec.blame(Error::new(ErrorKind::Protocol, message), [rank]))
            })?;
            let layout = Layout::new(&schedule, signature.collective, &extents, (rank, ranks), 0);
            Ok(Owner { card: bytemuck::cast_slice(card)[0], layout, mapped: None })
        };
        let owners = cards.chunks(cards.len() / ranks).enumerate().map(open);
        let owners = owners.collect::<Result<_, _>>()?;

        let mut binder = Binder { sharing, context, owners, visits };
        let mut commands = Vec::<Command>::new();
        for &rank in &sharing.duties {
            for step in shared_window::pass(&spec.seat(&signature, rank)) {
                let Some(command) = binder.bind(&step, rank)? else { continue };
                match commands.last_mut().filter(|last| is_continued_by(last, &command)) {
                    Some(last) => last.bytes += command.bytes,
                    None => commands.push(command),
                }
            }
        }
        commands.reverse();
        Ok(commands)
    }
}

fn extents(count: usize, starts: &[u64]) -> Option<Extents> {
    if starts.is_empty() {
        return Some(Extents::Even(count));
    }
    let read = |starts: &[u64]| {
        let is_valid = starts.is_sorted() && starts.iter().all(|&start| start < 1 << 60);
        is_valid.then(|| starts.iter().map(|&start| start as usize).collect())
    };
    let (input, output) = starts.split_at(starts.len() / 2);
    Some(Extents::Uneven { input: read(input)?, output: read(output)? })
}

fn is_continued_by(first: &Command, second: &Command) -> bool {
    let follow = |ours: &[Address], theirs: &[Address]| {
        ours.iter().map(|start| start + first.bytes as u64).eq(theirs.iter().copied())
    };
    follow(&first.sources, &second.sources) && follow(&first.destinations, &second.destinations)
}

/// A rank's buffers.
struct Owner {
    card: Card,
    layout: Layout,
    /// Their addresses here, once they have been needed.
    mapped: Option<[Address; 2]>,
}

/// Turns steps into commands.
struct Binder<'a, 'b> {
    sharing: &'a Sharing,
    context: &'a mut Context<'b>,
    owners: Vec<Owner>,
    visits: &'a mut Vec<Visit>,
}

impl Binder<'_, '_> {
    /// `None` if the step, which is that of `rank`, has nothing to do.
    fn bind(&mut self, step: &Step, rank: usize) -> Result<Option<Command>, Hitch> {
        let mut command = Command::default();
        let mut first = None;
        for (at, operand) in step.operands().enumerate() {
            let (owner, blocks) = match operand {
                Operand::Local(blocks) => (rank, blocks),
                Operand::Window(owner, blocks) => (owner.at(0), blocks),
                Operand::Peer(_) => unreachable!("a pass sends no messages"),
            };
            let Owner { card, layout, .. } = &self.owners[owner];
            let len = layout.len(blocks, 0, 0);
            let (first_owner, first_len) = *first.get_or_insert((owner, len));
            if len != first_len {
                return Err(self.disagreement([(first_owner, first_len), (owner, len)]));
            }
            // The root of a broadcast in place has no output.
            if len == 0 || card.buffers[blocks.buffer as usize].address == 0 {
                continue;
            }
            let size = self.context.request.signature.data_type.size();
            let offset = layout.locate(blocks, 0, 0, 0).0 * size;
            let address = self.map(owner, blocks.buffer)? + offset as u64;
            command.bytes = len * size;
            match at < step.sources.len() {
                true => command.sources.push(address),
                false if !step.finishes && command.sources[..] == [address] => {}
                false => command.destinations.push(address),
            }
        }
        command.arithmetic = step.finishes.then(|| self.arithmetic());
        let is_whole = command.sources.len() == step.sources.len();
        Ok((is_whole && !command.destinations.is_empty()).then_some(command))
    }

    fn arithmetic(&self) -> Arithmetic {
        let Context { request, spec, .. } = &self.context;
        let op = request.signature.op;
        let factors = self.owners.iter().map(|owner| owner.card.factor);
        Arithmetic {
            operator: op.operator(),
            divisor: op.divisor(spec.topology.ranks),
            factors: factors.filter(|_| op == OpKind::ScaledSum).collect(),
            wide: spec.wide || spec.reproducible,
        }
    }

    fn map(&mut self, owner: usize, buffer: Buffer) -> Result<Address, Hitch> {
        let mapped = match self.owners[owner].mapped {
            Some(mapped) => mapped,
            None => self.enter(owner).map_err(|error| Hitch::Doubt(owner, error))?,
        };
        Ok(self.owners[owner].mapped.insert(mapped)[buffer as usize])
    }

    fn enter(&mut self, owner: usize) -> Result<[Address; 2]> {
        let (spec, Card { buffers, guard, .. }) = (self.context.spec, &self.owners[owner].card);
        if owner == spec.rank {
            return Ok(buffers.map(|export| export.address));
        }
        let transport = self.context.channels.transport();
        let visit = Visit::begin(transport, (spec.peer(owner), *guard), spec.rank)?;
        self.visits.push(visit.ok_or_else(|| {
            Error::new(ErrorKind::Aborted, format!("rank {owner} has given up the call"))
        })?);
        let import = |export: &Export| match export.address {
            0 => Ok(0),
            _ => {
                self.sharing.gpu.import(&self.sharing.identities[owner], export).map_err(|error| {
                    error.within(format_args!(
                        "rank {} cannot map a buffer of rank {owner}",
                        spec.rank
                    ))
                })
            }
        };
        Ok([import(&buffers[0])?, import(&buffers[1])?])
    }

    #[cold]
    fn disagreement(&self, [(sender, sent), (receiver, expected)]: [(usize, usize); 2]) -> Hitch {
        let message = format!(
            "in {}, rank {sender} and rank {receiver} disagree on the length of a block: the one \
             sends {sent} elements, and the other expects {expected}.",
            self.context.request.signature
        );
        let pair = [sender.min(receiver), sender.max(receiver)];
        Hitch::Fault(self.context.spec.blame(Error::new(ErrorKind::Mismatch, message), pair))
    }
}
