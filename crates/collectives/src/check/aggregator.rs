//! The aggregator, for schedules that offload. It buffers nothing, which is the worst case.

use std::collections::VecDeque;

use allfold_in_network::Pattern;

use super::clock::{Clock, Event};
use super::instance::Instance;
use super::memory::Value;
use super::network::{Frame, Network};
use super::trees::Trees;
use super::{Fault, FaultKind};
use crate::schedule::Offloaded;

/// A call of a shard, as one rank has declared it.
#[derive(Clone, Copy, PartialEq)]
pub struct Declared {
    pub call: Offloaded,
    pub len: usize,
    pub finishes: bool,
}

pub struct Aggregator<'a> {
    instance: &'a Instance<'a>,
    /// For each rank, its calls that have not ended.
    declared: Vec<VecDeque<(Declared, Event)>>,
    /// For each shard, how much of its call has been combined, and what has yet to be sent of that.
    progress: Vec<(usize, Vec<Value>)>,
}

impl<'a> Aggregator<'a> {
    pub fn new(instance: &'a Instance<'a>) -> Self {
        let ranks = instance.check.ranks;
        let (declared, progress) = (vec![VecDeque::new(); ranks], vec![(0, Vec::new()); ranks]);
        Self { instance, declared, progress }
    }

    pub fn declare(&mut self, declared: Declared, event: Event) {
        self.declared[event.rank()].push_back((declared, event));
    }

    /// A call header whose call has not ended.
    pub fn left_over(&self) -> Option<Event> {
        self.declared.iter().find_map(|calls| Some(calls.front()?.1))
    }

    /// Combines one fragment of the shard of `rank` if it can, and then returns that shard's ranks.
    pub fn step(
        &mut self,
        rank: usize,
        network: &mut Network,
        trees: &mut Trees,
    ) -> Result<Option<Vec<usize>>, Fault> {
        let Some(&(declared, sent)) = self.declared[rank].front() else { return Ok(None) };
        let Declared { call: Offloaded { pattern, members, root }, len, finishes } = declared;
        let (own, fragment) =
            (self.instance.check.ranks, self.instance.programs[rank].chunking.fragment_bytes);
        let shards = own / members as usize;
        let (shard, root) = (rank % shards, rank % shards + root as usize * shards);
        let ranks: Vec<_> = (shard..own).step_by(shards).collect();
        for &other in &ranks {
            match self.declared[other].front() {
                None => return Ok(None),
                Some(&(theirs, event)) if theirs != declared => {
                    let message =
                        format!("it offloads another call than {}", self.instance.site(event));
                    return Err(Fault::new(FaultKind::Message, message));
                }
                Some(_) => {}
            }
        }
        let sends = |&&rank: &&usize| pattern != Pattern::Broadcast || rank == root;
        let gets = |&&rank: &&usize| match pattern {
            Pattern::AllReduce => true,
            Pattern::Reduce => rank == root,
            Pattern::Broadcast => rank != root,
            Pattern::ReduceScatter => false,
        };
        let frames: Option<Vec<_>> =
            ranks.iter().filter(sends).map(|&it| network.peek(it, own)).collect();
        let Some(frames) =
            frames.filter(|_| ranks.iter().filter(gets).all(|&it| network.has_room(own, it)))
        else {
            return Ok(None);
        };

        let (combined, results) = &mut self.progress[shard];
        let expected = fragment.min(len - *combined);
        for at in 0..expected {
            let terms: Option<Vec<_>> = frames.iter().map(|frame| frame.values.get(at)).collect();
            let terms = terms.filter(|terms| terms.iter().all(|it| it.element == terms[0].element));
            let terms = terms.ok_or_else(|| {
                Fault::new(FaultKind::Misplaced, "its shard offloads elements that lie apart")
            })?;
            let sum = trees.sum(&Vec::from_iter(terms.iter().map(|term| term.tree)));
            results
                .push(Value { tree: if finishes { trees.finish(sum) } else { sum }, ..*terms[0] });
        }
        let mut clock = frames[0].clock.as_ref().map(|_| Clock::new(own));
        for frame in &frames {
            if let (Some(own), Some(theirs)) = (&mut clock, &frame.clock) {
                own.merge(frame.sent, theirs);
            }
        }
        ranks.iter().filter(sends).for_each(|&rank| network.release(rank, own, true));
        *combined += expected;

        let step_len = pattern.result_bytes(len, ranks.len());
        let mut send = |to, values: &[Value]| {
            let frame = Frame {
                values: Vec::new(),
                step_len,
                is_publish: false,
                sent,
                clock: clock.clone(),
            };
            network.send(own, to, frame, values);
        };
        if pattern != Pattern::ReduceScatter {
            ranks.iter().filter(gets).for_each(|&rank| send(rank, results));
            results.clear();
        }
        if *combined == len {
            for (member, &rank) in ranks.iter().enumerate() {
                self.declared[rank].pop_front();
                if pattern == Pattern::ReduceScatter {
                    let block = &results[member * step_len..][..step_len];
                    block
                        .chunks(fragment)
                        .chain(block.is_empty().then_some(block))
                        .for_each(|part| send(rank, part));
                }
            }
            self.progress[shard] = (0, Vec::new());
        }
        Ok(Some(ranks))
    }
}
