//! Faults at any point in checked traffic. `VERBS_SEED=n` runs one seed.

use std::panic::catch_unwind;

use allfold_transport_core::{Event, Rdma, Span, Transport};

use super::job::{Job, peer};
use super::traffic::{Flow, Kind};
use crate::MAX_PAYLOAD;
use crate::ibv::model::Fabric;
use crate::ring_pool::RingPool;
use crate::wire::{EAGER_BYTES, SHORT_BYTES};

const STEPS: usize = 2000;
/// Ranks 1 and 2 each talk to rank 0, which also reaches its own memory through its NIC.
const FLOWS: [[usize; 2]; 5] = [[0, 1], [1, 0], [0, 2], [2, 0], [0, 0]];
const KINDS: [Kind; 5] = [Kind::Put, Kind::Get, Kind::Rendezvous, Kind::Signal, Kind::FetchAdd];

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let word = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let word = (word ^ word >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (word ^ word >> 31) as usize % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn len(&mut self) -> usize {
        let most = self.pick(&[8, SHORT_BYTES, SHORT_BYTES, 1000, EAGER_BYTES, MAX_PAYLOAD]);
        if self.below(4) == 0 { most } else { self.below(most) }
    }
}

struct Run {
    job: Job,
    flows: Vec<Flow>,
    random: Random,
    kinds: &'static [Kind],
}

impl Run {
    fn new(seed: u64, kinds: &'static [Kind]) -> Self {
        let mut random = Random(seed);
        let ports = [(); 3].map(|()| random.pick(&["nic", "nic,soft", "nic,soft", "soft,nic"]));
        let mut job = Job::new(&ports, random.pick(&[None, None, Some(5000)]));
        job.ranks[0].transport.shared.ring_pool = RingPool::new(1);
        let flows = FLOWS.map(|ends| Flow::new(&mut job, ends)).into();
        Self { job, flows, random, kinds }
    }

    fn step(&mut self) {
        let Self { job, flows, random, kinds } = self;
        let flow = &mut flows[random.below(FLOWS.len())];
        let [from, to] = flow.ends;
        match random.below(16) {
            0..2 if from != to => {
                (0..random.pick(&[1, 1, 9]))
                    .for_each(|_| flow.send(job, random.len(), random.below(2) == 0));
            }
            2..4 if from != to => _ = (0..=random.below(20)).all(|_| flow.receive(job)),
            4 => flow.start(job, random.pick(kinds), random.pick(&[100, 20_000, 200_000])),
            5 => _ = job.ranks[from].transport.tick(),
            6 => _ = job.ranks[from].transport.is_drained(),
            7..10 => job.ranks[from].poll(),
            10..12 if !job.is_oob_out => {
                let mut network = job.oob.network();
                let stream = network.stream(from, to);
                stream.arrived = stream.frames.len().min(stream.arrived + 1 + random.below(3));
            }
            _ => Fabric::with(|fabric| {
                let busy = fabric.busy_pairs();
                if !busy.is_empty() {
                    let pair = random.pick(&busy);
                    (0..random.pick(&[1, 3, 100])).all(|_| fabric.advance(pair));
                }
            }),
        }
        flows.iter_mut().for_each(|flow| flow.check(job));
    }

    fn inject_or_heal(&mut self) {
        let Self { job, random, .. } = self;
        let [rank, other] = random.pick(&FLOWS);
        let rail = random.below(job.ranks[rank].transport.shared.rails.len());
        match random.below(13) {
            0 => job.set_port(rank, rail, false),
            1 => job.set_cable(rank, rail, false),
            2 => Fabric::with(|fabric| fabric.nic(job.ranks[rank].device(rail)).refusals = 2),
            3 => self.set_oob(false),
            4..7 => self.heal(),
            // This looks at all that is queued, whatever the memory.
            7 => job.ranks[rank].transport.unregister(Span::from(&[0u8][..])),
            _ => {
                let Some(pair) = job.ranks[rank].queue_pair(other, rail) else { return };
                let most = random.pick(&[4, 64]);
                Fabric::with(|fabric| fabric.lose_answers(pair, random.below(most)));
            }
        }
    }

    fn set_oob(&mut self, works: bool) {
        if std::mem::replace(&mut self.job.is_oob_out, !works) != works {
            return;
        }
        for [rank, other] in FLOWS.into_iter().filter(|[from, to]| from != to) {
            let (peer, cause, is_refused) = (peer(other), String::new(), self.random.below(2) == 0);
            let outage = Event::Interrupted { peer, cause, is_refused };
            self.job.oob.network().tell(rank, if works { Event::Resumed(peer) } else { outage });
        }
    }

    fn heal(&mut self) {
        self.set_oob(true);
        for rank in 0..self.job.ranks.len() {
            for rail in 0..self.job.ranks[rank].transport.shared.rails.len() {
                self.job.set_port(rank, rail, true);
                self.job.set_cable(rank, rail, true);
            }
        }
    }

    /// Heals all, and demands that all ends. Returns the causes of the links that were lost.
    fn finish(&mut self) -> Vec<String> {
        self.heal();
        let Self { job, flows, .. } = self;
        let is_lost = |job: &Job, [a, b]: [usize; 2]| job.ranks[a].lost.contains_key(&peer(b));
        let mut quiet_rounds = 0;
        let has_ended = (0..3000).any(|_| {
            job.step();
            let mut is_quiet = true;
            for flow in flows.iter_mut() {
                while flow.ends[0] != flow.ends[1] && flow.receive(job) {}
                flow.check(job);
                is_quiet &= flow.is_finished() || is_lost(job, flow.ends);
            }
            for rank in &mut job.ranks {
                is_quiet &= !rank.transport.tick() & rank.transport.is_drained();
            }
            quiet_rounds = if is_quiet { quiet_rounds + 1 } else { 0 };
            quiet_rounds > 8
        });
        assert!(has_ended, "the ranks never came to rest");
        assert!(!Fabric::with(|fabric| fabric.has_lacked_receive));
        let lost = Vec::from_iter(job.ranks.iter().flat_map(|rank| rank.lost.values().cloned()));
        for rank in &job.ranks {
            assert!(rank.freed.is_empty() || !lost.is_empty(), "a ticket ended twice");
            assert!(rank.interrupted.keys().all(|peer| rank.lost.contains_key(peer)));
            assert!(rank.down.is_empty() || !lost.is_empty(), "{:?}", rank.down);
            assert!(
                rank.transport.links.peers().iter().all(|it| rank.has_all_rails_to(it.index()))
            );
            // Only the table of byte values and the sink are left.
            let shared = &rank.transport.shared;
            assert_eq!(
                [shared.outgoing.taken_bytes, shared.incoming.taken_bytes],
                [320, EAGER_BYTES]
            );
        }
        lost
    }
}

/// Returns the causes of the links that were lost, and how many were resumed.
fn run_seeds(kinds: &'static [Kind]) -> (Vec<String>, usize) {
    let count = if std::env::var_os("FULL_TESTS").is_some() { 5000 } else { 200 };
    let only = std::env::var("VERBS_SEED").ok().map(|seed| seed.parse().unwrap());
    let (mut lost, mut resumed) = (Vec::new(), 0);
    for seed in only.map_or(0..count, |seed| seed..seed + 1) {
        let run = catch_unwind(|| {
            let mut run = Run::new(seed, kinds);
            let steps_between_faults = run.random.pick(&[10, 60, 300]);
            for _ in 0..STEPS {
                if run.random.below(steps_between_faults) == 0 {
                    run.inject_or_heal();
                }
                run.step();
            }
            let lost = run.finish();
            let events = run.job.ranks.iter().flat_map(|rank| &rank.events);
            (lost, events.filter(|event| matches!(event, Event::Resumed(_))).count())
        });
        let (its_lost, its_resumed) =
            run.unwrap_or_else(|_| panic!("VERBS_SEED={seed} has failed"));
        assert!(its_lost.iter().all(|it| it.contains("is unknown")), "{seed}: {its_lost:?}");
        lost.extend(its_lost);
        resumed += its_resumed;
    }
    (lost, resumed)
}

#[test]
fn no_fault_of_the_path_loses_doubles_or_reorders_anything() {
    let (lost, resumed) = run_seeds(&KINDS[..3]);
    assert!(lost.is_empty() && resumed > 0, "{lost:?}");
}

#[test]
fn a_signal_or_an_atomic_runs_once_or_else_ends_its_link() {
    let (lost, _) = run_seeds(&KINDS);
    assert!(lost.iter().any(|cause| cause.contains("an atomic operation")));
}
