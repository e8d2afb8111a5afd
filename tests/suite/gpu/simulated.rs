//! Results and stream order on simulated GPUs.

use std::rc::Rc;
use std::time::Duration;

use allfold::gpu::GpuOptions;
use allfold::sim::{self, Gpu, GpuBuffer, Simulation, Stream};
use allfold::{Algorithm, Collective, Communicator, DataType, Op, Options};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::rig::{Rig, check};
use crate::cases::{Case, Mode, Operator, Reference, Setting, cases};
use crate::harness::{for_cases, options, samples};

/// More pieces than a pipeline has slots or turns.
const MANY_PIECES_BYTES: usize = 22_000_000;

#[derive(Debug, Clone, Copy)]
pub struct Cluster {
    pub ranks: usize,
    pub per_node: usize,
    pub gpus_per_node: usize,
    pub shared_launch: bool,
    pub peer_memory: bool,
}

impl Cluster {
    /// One of each way that a call can take.
    pub fn each_way(ranks: usize) -> [Self; 4] {
        let (per_node, shared_launch, peer_memory) = (ranks, true, true);
        let shared = Self { ranks, per_node, gpus_per_node: 1, shared_launch, peer_memory };
        [
            shared,
            Self { shared_launch: false, ..shared },
            Self { gpus_per_node: ranks, ..shared },
            Self { per_node: 1, ..shared },
        ]
    }

    pub fn simulation(self, seed: u64) -> Simulation {
        Simulation::new(self.ranks).ranks_per_node(self.per_node).seed(seed).options(options())
    }

    pub async fn attach(self, comm: &Communicator) -> (Gpu, Stream) {
        let gpu = Gpu::open(comm, comm.rank() % self.gpus_per_node);
        let options = GpuOptions::default().shared_launch(self.shared_launch);
        comm.attach_gpu_async(&gpu, &options.peer_memory(self.peer_memory)).await.unwrap();
        let stream = gpu.stream();
        (gpu, stream)
    }

    /// Runs `rank_code` on attached GPUs.
    pub fn run<F: Future + 'static>(
        self,
        simulation: Simulation,
        rank_code: impl Fn(Communicator, Gpu, Stream) -> F + 'static,
    ) -> Vec<F::Output> {
        let rank_code = Rc::new(rank_code);
        let report = simulation.run(|comm| {
            let rank_code = rank_code.clone();
            async move {
                let (gpu, stream) = self.attach(&comm).await;
                rank_code(comm, gpu, stream).await
            }
        });
        report.unwrap_or_else(|error| panic!("{self:?}: {error}")).results
    }
}

fn clusters() -> impl Strategy<Value = Cluster> {
    let ranks = prop_oneof![8 => 1..7usize, 1 => 15..19usize];
    let per_node = prop_oneof![Just(1), Just(2), Just(64), Just(64), Just(64)];
    (ranks, per_node, select(vec![1, 2, 64]), any::<bool>(), 0..8).prop_map(
        |(ranks, per_node, gpus_per_node, shared_launch, peer_memory)| Cluster {
            ranks,
            per_node,
            gpus_per_node,
            shared_launch,
            peer_memory: peer_memory > 0,
        },
    )
}

impl Rig for (Gpu, Stream) {
    type Stream = Stream;
    type Memory = GpuBuffer<u8>;

    fn stream(&self) -> &Stream {
        &self.1
    }

    fn upload(&self, bytes: &[u8], choice: usize) -> (GpuBuffer<u8>, *mut u8) {
        let mut memory = match choice % 4 {
            0 => self.0.allocate_managed(bytes.len()).unwrap(),
            _ => self.0.allocate(bytes.len()).unwrap(),
        };
        self.1.write(&mut memory, bytes);
        let start = memory.address();
        (memory, start)
    }

    async fn download(&self, memory: &GpuBuffer<u8>) -> Vec<u8> {
        self.1.read(memory).await
    }
}

/// Returns the algorithm of the last case.
fn simulate(cluster: Cluster, setting: Setting, cases: &[Case]) -> Option<Algorithm> {
    let references: Rc<[_]> =
        cases.iter().map(|&case| Reference::new(case, setting.mode, cluster.ranks)).collect();
    let simulation = cluster.simulation(cases[0].seed).options(setting.options());
    cluster.run(simulation, move |comm, gpu, stream| {
        let references = references.clone();
        async move {
            check(&comm, &(gpu, stream), &references).await;
            comm.last_algorithm()
        }
    })[0]
}

#[test]
fn every_collective_equals_its_reference() {
    let strategy =
        (clusters(), select(Setting::forcing(None)), vec(cases(Collective::ALL, 3000), 1..5));
    for_cases(400, "gpu", strategy, |(cluster, setting, cases)| {
        simulate(cluster, setting, &cases);
    });
}

#[test]
fn long_calls_are_staged_in_pieces() {
    let setting = Setting { algorithm: None, mode: Mode::Plain };
    let cluster = Cluster::each_way(3)[3];
    for &collective in Collective::ALL {
        for (nth, case) in samples(cases(&[collective], 100), 2, collective).into_iter().enumerate()
        {
            let uneven = nth == 1 && crate::cases::has_blocks(collective);
            let (data_type, operator) = (DataType::U64, Operator::Sum);
            let case = Case { data_type, operator, uneven, len: MANY_PIECES_BYTES / 8, ..case };
            simulate(cluster, setting, &[case]);
        }
    }
}

#[test]
fn peer_memory_is_used_unless_something_forbids_it() {
    let ran = |cluster, algorithm, operator| {
        let case = Case::plain(Collective::AllReduce, DataType::I32, operator, 100);
        simulate(cluster, Setting { algorithm, mode: Mode::Plain }, &[case]).unwrap()
    };
    let [shared, forced, separate, remote] = Cluster::each_way(4);
    for cluster in [shared, forced, separate] {
        assert_eq!(ran(cluster, None, Operator::Sum), Algorithm::SharedWindow);
    }
    assert_eq!(ran(shared, Some(Algorithm::Ring), Operator::Sum), Algorithm::Ring);
    assert_ne!(ran(shared, None, Operator::Custom), Algorithm::SharedWindow);
    for cluster in [remote, Cluster { peer_memory: false, ..shared }] {
        assert_ne!(ran(cluster, None, Operator::Sum), Algorithm::SharedWindow);
    }
}

fn on_each_way<F: Future<Output = ()> + 'static>(
    ranks: usize,
    rank_code: impl Fn(Communicator, Gpu, Stream) -> F + Copy + 'static,
) {
    for (seed, cluster) in (0..24).zip(Cluster::each_way(ranks).into_iter().cycle()) {
        cluster.run(cluster.simulation(seed), rank_code);
    }
}

#[test]
fn a_slow_fill_is_sent_whole_and_blocks_nothing_else() {
    const FILL: Duration = Duration::from_millis(200);
    on_each_way(2, |comm, gpu, side| async move {
        let (other, began) = (gpu.stream(), sim::now());
        let mut data = gpu.allocate::<u32>(1000).unwrap();
        if comm.rank() == 0 {
            side.delay(FILL);
            side.write(&mut data, &[7; 1000]);
            comm.send_on(&side, &data, 1).unwrap();
            side.write(&mut data, &[8; 1000]);
        } else {
            comm.receive_on(&side, &mut data, 0).unwrap();
        }
        other.synchronize().await;
        comm.barrier_async().await.unwrap();
        assert!(sim::now() - began < FILL / 10);
        assert_eq!(side.read(&data).await, [8 - comm.rank() as u32; 1000]);
        assert!(sim::now() - began >= FILL);
    });
}

#[test]
fn calls_chain_on_their_stream_and_their_buffers_may_be_dropped() {
    on_each_way(3, |comm, gpu, stream| async move {
        let mut data = gpu.allocate::<u64>(300).unwrap();
        stream.write(&mut data, &[1; 300]);
        for _ in 0..5 {
            let mut sums = gpu.allocate(300).unwrap();
            comm.all_reduce_on(&stream, (&data, &mut sums), Op::Sum).unwrap();
            data = sums;
        }
        assert_eq!(stream.read(&data).await, [243; 300]);
    });
}

#[test]
fn calls_on_two_streams_and_on_the_host_keep_the_order_of_the_group() {
    on_each_way(3, |comm, gpu, first| async move {
        let (second, rank) = (gpu.stream(), comm.rank() as u32);
        let [mut one, mut two] = [(); 2].map(|()| gpu.allocate::<u32>(1).unwrap());
        [&first, &second][comm.rank() % 2].delay(Duration::from_millis(3));
        first.write(&mut one, &[rank]);
        second.write(&mut two, &[10 * rank]);
        comm.all_reduce_on(&first, &mut one, Op::Sum).unwrap();
        let on_host = comm.all_reduce_async([100 * rank], Op::Sum);
        comm.all_reduce_on(&second, &mut two, Op::Sum).unwrap();
        assert_eq!(second.read(&two).await, [30]);
        assert_eq!(first.read(&one).await, [3]);
        assert_eq!(on_host.await.unwrap(), [300]);
    });
}

#[test]
fn a_barrier_holds_every_stream_for_the_slowest() {
    const LATE: Duration = Duration::from_millis(50);
    on_each_way(4, |comm, _, stream| async move {
        stream.delay(LATE * u32::from(comm.rank() == 2));
        comm.barrier_on(&stream).unwrap();
        stream.synchronize().await;
        assert!(sim::now() >= LATE);
    });
}

#[test]
fn a_ring_of_long_messages_does_not_wait_for_itself() {
    const LEN: usize = MANY_PIECES_BYTES / 8;
    let mixed = Cluster { per_node: 2, ..Cluster::each_way(3)[0] };
    let alone = Cluster::each_way(1)[0];
    for cluster in Cluster::each_way(2).into_iter().chain([mixed, alone]) {
        cluster.run(cluster.simulation(1), |comm, gpu, stream| async move {
            let (rank, size) = (comm.rank(), comm.size());
            let (to, from) = ((rank + 1) % size, (rank + size - 1) % size);
            let of = |rank: usize| Vec::from_iter((0..LEN).map(|at| (at * 4 + rank) as u64));
            let [mut data, mut buffer] = [(); 2].map(|()| gpu.allocate(LEN).unwrap());
            stream.write(&mut data, &of(rank));
            comm.send_receive_on(&stream, &data, to, &mut buffer, from).unwrap().await.unwrap();
            assert!(stream.read(&buffer).await == of(from));
        });
    }
}

#[test]
fn subgroups_have_their_parents_gpus() {
    let cluster = Cluster { per_node: 2, ..Cluster::each_way(4)[0] };
    cluster.run(cluster.simulation(0), |comm, gpu, stream| async move {
        let node = Some(comm.rank() as u64 / 2);
        let pair = comm.split_async(node, 0, &Options::default()).await.unwrap().unwrap();
        let mut data = gpu.allocate::<u8>(1).unwrap();
        stream.write(&mut data, &[comm.rank() as u8]);
        pair.all_reduce_on(&stream, &mut data, Op::Max).unwrap().await.unwrap();
        assert_eq!(stream.read(&data).await, [comm.rank() as u8 | 1]);
        assert_eq!(pair.last_algorithm(), Some(Algorithm::SharedWindow));
    });
}
