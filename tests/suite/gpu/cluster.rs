//! Simulated hosts with GPUs, and the routes between them.

use std::rc::Rc;

use allfold::Communicator;
use allfold::gpu::GpuOptions;
use allfold::sim::{Gpu, GpuBuffer, Simulation, Stream};
use proptest::prelude::*;
use proptest::sample::select;

use super::rig::Rig;
use crate::harness::{options, switched_fabric};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Network {
    WithoutRdma,
    /// Its NICs refuse GPU memory.
    Refusing,
    GpuDirect,
    /// With GPUs that may see a NIC's writes late.
    Unordered,
}

#[derive(Debug, Clone, Copy)]
pub struct Cluster {
    pub ranks: usize,
    pub per_node: usize,
    pub gpus_per_node: usize,
    /// The ranks of a node are threads of one process.
    pub threads: bool,
    pub shared_launch: bool,
    pub peer_memory: bool,
    pub network: Network,
    pub slot_bytes: usize,
    /// The longest frame, and how many can be in flight.
    pub frames: (usize, usize),
}

impl Cluster {
    /// Processes that share one GPU.
    pub fn local(ranks: usize) -> Self {
        Self {
            ranks,
            per_node: ranks,
            gpus_per_node: 1,
            threads: false,
            shared_launch: true,
            peer_memory: true,
            network: Network::WithoutRdma,
            slot_bytes: 1 << 20,
            frames: (65536, 3),
        }
    }

    /// Hosts with a GPU for each rank.
    pub fn hosts(ranks: usize, per_node: usize, network: Network) -> Self {
        Self { per_node, gpus_per_node: per_node, network, ..Self::local(ranks) }
    }

    /// One of each way that a call can take.
    pub fn each_way(ranks: usize) -> [Self; 10] {
        let (processes, threads) =
            (Self::local(ranks), Self { threads: true, ..Self::local(ranks) });
        [
            processes,
            threads,
            Self { shared_launch: false, ..threads },
            Self { gpus_per_node: ranks, ..processes },
            Self { peer_memory: false, ..processes },
            Self::hosts(ranks, 1, Network::WithoutRdma),
            Self::hosts(ranks, 1, Network::GpuDirect),
            Self::hosts(ranks, 1, Network::Unordered),
            Self::hosts(ranks, 2, Network::WithoutRdma),
            Self::hosts(ranks, 2, Network::GpuDirect),
        ]
    }

    /// Whether its kernels do their calls without the host.
    pub fn is_device_driven(self) -> bool {
        let shares_gpus = !self.threads && self.gpus_per_node < self.ranks;
        self.per_node >= self.ranks && (self.ranks == 1 || self.peer_memory && !shares_gpus)
    }

    pub fn simulation(self, seed: u64) -> Simulation {
        let mut fabric = switched_fabric();
        for link in [&mut fabric.within_node, &mut fabric.between_nodes] {
            (link.max_payload, link.frames_in_flight) = self.frames;
        }
        fabric.between_nodes.has_rdma = self.network != Network::WithoutRdma;
        fabric.has_gpu_direct = self.network != Network::Refusing;
        let simulation = Simulation::new(self.ranks).fabric(fabric).ranks_per_node(self.per_node);
        simulation.seed(seed).quiet().options(options())
    }

    pub async fn attach(self, comm: &Communicator) -> (Gpu, Stream) {
        let open = if self.threads { Gpu::open_as_thread } else { Gpu::open };
        let gpu = open(comm, comm.rank() % self.gpus_per_node);
        let gpu = if self.network == Network::Unordered { gpu.unordered() } else { gpu };
        let options = GpuOptions::default().shared_launch(self.shared_launch);
        let options = options.peer_memory(self.peer_memory).slot_bytes(self.slot_bytes);
        comm.attach_gpu_async(&gpu, &options).await.unwrap();
        let stream = gpu.stream();
        (gpu, stream)
    }

    /// Runs `rank_code` on attached GPUs.
    pub fn try_run<F: Future + 'static>(
        self,
        simulation: Simulation,
        rank_code: impl Fn(Communicator, Gpu, Stream) -> F + 'static,
    ) -> allfold::Result<Vec<F::Output>> {
        let rank_code = Rc::new(rank_code);
        let report = simulation.run(|comm| {
            let rank_code = rank_code.clone();
            async move {
                let (gpu, stream) = self.attach(&comm).await;
                rank_code(comm, gpu, stream).await
            }
        });
        Ok(report?.results)
    }

    pub fn run<F: Future + 'static>(
        self,
        simulation: Simulation,
        rank_code: impl Fn(Communicator, Gpu, Stream) -> F + 'static,
    ) -> Vec<F::Output> {
        self.try_run(simulation, rank_code).unwrap_or_else(|error| panic!("{self:?}: {error}"))
    }
}

pub fn clusters() -> impl Strategy<Value = Cluster> {
    use Network::*;
    let ranks = prop_oneof![8 => 1..8usize, 1 => 15..19usize];
    let per_node = select(vec![1, 2, 3, 64, 64]);
    let equal_nodes = (2..4usize, 2..4usize).prop_map(|(nodes, each)| (nodes * each, each));
    let placement = prop_oneof![3 => (ranks, per_node), 1 => equal_nodes];
    let gpus = (select(vec![1, 2, 64]), any::<bool>(), any::<bool>(), 0..8);
    let network = select(vec![WithoutRdma, WithoutRdma, Refusing, GpuDirect, GpuDirect, Unordered]);
    let sizes =
        (select(vec![4 << 10, 32 << 10, 1 << 20]), (select(vec![256, 1024, 65536]), 1..4usize));
    (placement, gpus, network, sizes).prop_map(
        |((ranks, per_node), gpus, network, (slot_bytes, frames))| {
            let (gpus_per_node, threads, shared_launch, peer_memory) = gpus;
            let peer_memory = peer_memory > 0;
            Cluster {
                ranks,
                per_node,
                gpus_per_node,
                threads,
                shared_launch,
                peer_memory,
                network,
                slot_bytes,
                frames,
            }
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
