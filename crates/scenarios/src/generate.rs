//! Draws a scenario.

use std::time::Duration;

use allfold::{Algorithm, Collective};

use crate::choices::Choices;
use crate::gpus::Gpus;
use crate::scenario::{
    Action, CallSpec, Cause, FaultPlan, Group, MessageSpec, Moment, Op, Reaction, Scenario, Step,
};

/// Long enough for probes to begin.
const LONG_PAUSE: Duration = Duration::from_millis(120);
/// Above the eager limit, so that the message is a rendezvous transfer.
const LONG_MESSAGE: usize = 66_000;

#[derive(Clone, Copy)]
enum Kind {
    Collective(Collective),
    Messages,
    Heap,
    Split,
}

impl Scenario {
    /// The scenario that belongs to `seed`.
    pub fn from_seed(seed: u64) -> Self {
        Self::draw(&mut Choices::new(&[], seed))
    }

    /// The scenario that a fuzzer's bytes describe. Any bytes do.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self::draw(&mut Choices::new(bytes, 0))
    }

    /// The same job, with its buffers on simulated GPUs.
    #[must_use]
    pub fn on_gpus(mut self) -> Self {
        // This fault refuses only shared host buffers, which GPU calls do not use.
        self.faults.retain(|plan| !matches!(plan.cause, Cause::RefuseMemory));
        for step in &mut self.steps {
            if let Action::Messages(spec) = &mut step.action {
                spec.is_from_any = false;
            }
        }
        let choices = &mut Choices::new(&[], !self.noise_seed);
        let suits_threads = self.faults.iter().all(|plan| {
            matches!(plan.cause, Cause::Slow(_) | Cause::Disagreement(_) | Cause::Abort)
        });
        // Calls on a stream do not block, and a thread that spins for a GPU is slow to simulate.
        self.has_threads &= self.ranks <= 4;
        self.gpus = Some(Gpus {
            per_node: choices.pick(&[1, 2, 32]),
            are_threads: choices.one_in(2) && suits_threads,
            peer_memory: !choices.one_in(6),
            gpu_direct: choices.one_in(2),
            is_ordered: !choices.one_in(3),
            slot_bytes: choices.pick(&[16 << 10, 256 << 10]),
        });
        self
    }

    fn draw(choices: &mut Choices) -> Self {
        let most_ranks = choices.pick(&[4, 6, 8, 8, 12, 16, 32]);
        let ranks = choices.within(2..=most_ranks);
        let mut scenario = Self {
            ranks,
            ranks_per_node: choices.pick(&[1, 2, 3, 4, 8, 32]),
            frame_bytes: choices.pick(&[256, 1024, 4096]),
            noise_seed: choices.word(),
            timeout: Duration::from_secs(choices.pick(&[2, 2, 2, 4, 8, 40])),
            groups: vec![draw_group(choices, (0..ranks).collect())],
            steps: Vec::new(),
            faults: Vec::new(),
            gpus: None,
            has_threads: false,
            reaction: choices.pick(&[
                Reaction::Leave,
                Reaction::Stay,
                Reaction::Shrink,
                Reaction::Shrink,
            ]),
        };
        for _ in 0..choices.within(1..=3) {
            let mut members = choices.shuffled(0..ranks);
            members.truncate(choices.within(2..=ranks));
            scenario.groups.push(draw_group(choices, members));
        }
        let mut kinds = Vec::from_iter(Collective::ALL.iter().copied().map(Kind::Collective));
        for _ in 0..choices.within(1..=4) {
            let all_reduce = Kind::Collective(Collective::AllReduce);
            let others = [
                Kind::Messages,
                Kind::Messages,
                Kind::Messages,
                all_reduce,
                Kind::Heap,
                Kind::Split,
            ];
            kinds.push(choices.pick(&others));
        }
        for kind in choices.shuffled(kinds) {
            let step = scenario.draw_step(choices, kind);
            scenario.steps.push(step);
        }
        let faults = if choices.one_in(20) { 0 } else { choices.pick(&[1, 1, 2, 3]) };
        for _ in 0..faults {
            let plan = scenario.draw_fault(choices);
            scenario.faults.push(plan);
        }
        // Final barriers expose any failure that has gone unnoticed.
        for group in (0..scenario.groups.len()).rev() {
            let action = Action::Collective(CallSpec::plain(Collective::Barrier, 0));
            scenario.steps.push(Step { group, action, stays_in_flight: false, pause: None });
        }
        scenario.has_threads = choices.one_in(3);
        scenario
    }

    fn draw_step(&self, choices: &mut Choices, kind: Kind) -> Step {
        let group = choices.below(self.groups.len());
        let Group { members, algorithm, .. } = &self.groups[group];
        let size = members.len();
        let has_blocks =
            matches!(kind, Kind::Collective(it) if it.has_block_per_rank() != (false, false));
        let longest = choices.pick(&[0, 8, 8, 200, 200, 1500]) / if has_blocks { size } else { 1 };
        let len = choices.within(0..=longest + 1);
        let is_float = choices.one_in(3);
        // Only then is an average exact.
        let average = if is_float && size.is_power_of_two() { Op::Average } else { Op::Sum };
        let action = match kind {
            Kind::Collective(collective) => Action::Collective(CallSpec {
                collective,
                op: choices.pick(&[Op::Sum, Op::Max, average, average]),
                is_float,
                root: choices.below(size),
                len,
                is_uneven: has_blocks && choices.one_in(3),
                is_in_place: choices.one_in(2),
                is_shared: self.ranks_per_node >= self.ranks
                    && (*algorithm == Some(Algorithm::SharedWindow) || choices.one_in(8)),
                salt: choices.word(),
            }),
            Kind::Messages => {
                let is_long = self.frame_bytes == 4096 && size <= 4 && choices.one_in(4);
                let len = if is_long { LONG_MESSAGE } else { len };
                let (distance, is_from_any) = (choices.within(1..=size - 1), choices.one_in(4));
                Action::Messages(MessageSpec { distance, len, is_from_any })
            }
            Kind::Heap => Action::Heap { len },
            Kind::Split => Action::Split,
        };
        let pause = match choices.below(24) {
            0 => Some(LONG_PAUSE),
            1..=4 => Some(Duration::from_micros(choices.within(1..=100) as u64)),
            _ => None,
        };
        let pause = pause.map(|pause| (choices.pick(members), pause));
        // These are sequences of calls, which move only while the rank waits for them.
        let stays_in_flight = choices.one_in(3) && !matches!(kind, Kind::Heap | Kind::Split);
        Step { group, action, stays_in_flight, pause }
    }

    fn draw_fault(&mut self, choices: &mut Choices) -> FaultPlan {
        let is_first = self.faults.is_empty();
        let is_in_recovery = !is_first && self.reaction == Reaction::Shrink && !choices.one_in(3);
        let mut step = if is_in_recovery { 0 } else { choices.below(self.steps.len()) };
        let kind = match choices.below(15) {
            9..=12 if is_in_recovery => 0,
            // Two disagreements could agree.
            10 | 11 if !is_first => 12,
            kind => kind,
        };
        // These need the start of the job, a shared buffer, or a collective.
        let is_fit = |step: &Step| match (kind, step.action) {
            (9, Action::Collective(spec)) => spec.is_shared,
            (10 | 11, Action::Collective(_)) => true,
            _ => !matches!(kind, 9..=11),
        };
        if kind == 7 {
            step = 0;
        } else if !is_fit(&self.steps[step]) {
            step = self.steps.iter().position(is_fit).unwrap_or(step);
        }
        let members = &self.groups[if is_in_recovery { 0 } else { self.steps[step].group }].members;
        // The lowest ranks lead a shrink.
        let rank = if is_in_recovery && choices.one_in(2) {
            choices.below(2)
        } else {
            choices.pick(members)
        };
        let size = members.len();
        let others = choices.shuffled((0..self.ranks).filter(|&other| other != rank));
        let cause = match (kind, &mut self.steps[step].action) {
            (0 | 13, _) => Cause::Crash,
            (1 | 14, _) => Cause::Freeze,
            (2, _) => Cause::Straggler,
            (3, _) => Cause::Slow(self.timeout / choices.within(100..=1000) as u32),
            (4, _) => Cause::Partition([&[rank], &others[..choices.below(others.len())]].concat()),
            (5, _) => Cause::CutLink(others[0]),
            (6, _) => Cause::BreakLink(others[0]),
            (7, _) => Cause::RefuseConnection(others[0]),
            (8, _) => Cause::RefuseSends,
            (9, _) => Cause::RefuseMemory,
            (10 | 11, Action::Collective(spec)) => Cause::Disagreement(vary(choices, spec, size)),
            _ => Cause::Abort,
        };
        let can_heal = matches!(kind, 1 | 2 | 4..=8 | 14);
        let duration = match choices.below(6) {
            0 | 1 if can_heal => Some(self.timeout * choices.within(1..=70) as u32 / 100),
            2 if can_heal => Some(self.timeout * choices.within(150..=400) as u32 / 100),
            // It heals just as the others stop waiting for it.
            3 if can_heal && choices.one_in(2) => Some(
                self.timeout
                    + Duration::from_secs(1)
                    + Duration::from_micros(choices.below(40) as u64),
            ),
            // The first attempts to shrink may find no majority.
            4 if can_heal && choices.one_in(2) => Some(self.shrink_timeout() * 3 / 2),
            _ => None,
        };
        let is_before = matches!(kind, 7 | 9..=11) || choices.one_in(4);
        let frames = if is_in_recovery { 8 * size } else { 2 * size };
        let depth = if is_before { 0 } else { choices.within(1..=frames) as u64 };
        let moment = match is_in_recovery {
            true => Moment::Shrink(choices.below(4) / 3),
            false => Moment::Step(step),
        };
        FaultPlan { rank, moment, cause, depth, duration }
    }
}

fn draw_group(choices: &mut Choices, members: Vec<usize>) -> Group {
    let algorithm = Algorithm::ALL.get(choices.below(Algorithm::ALL.len() + 2)).copied();
    Group { members, algorithm, is_strict: choices.one_in(6) }
}

/// A call that differs from `spec` in one respect, and in all its data.
fn vary(choices: &mut Choices, spec: &mut CallSpec, size: usize) -> CallSpec {
    // Ranks that disagree on uneven counts have no majority.
    spec.is_uneven = false;
    let mut other = CallSpec { salt: !spec.salt, ..*spec };
    match choices.below(4) {
        0 if spec.collective.reduces() => {
            other.op = if spec.op == Op::Max { Op::Sum } else { Op::Max }
        }
        1 if spec.collective.is_rooted() => {
            other.root = (spec.root + choices.within(1..=size - 1)) % size;
        }
        0..=2 if spec.collective != Collective::Barrier => {
            other.len = if spec.len > 0 && choices.one_in(3) { 0 } else { spec.len + 2 };
        }
        _ => {
            let others = Collective::ALL.iter().filter(|&&other| other != spec.collective);
            other.collective = *choices.pick(&others.collect::<Vec<_>>());
        }
    }
    other
}
