//! Giving each rank of a group its GPU.

use std::sync::{Arc, Mutex};

use allfold_collectives::{GpuGroup, Member, Station};
use allfold_gpu_core::{Export, Gpu, Identity, Memory};
use allfold_transport_core::{Error, ErrorKind, Result, wording};
use bytemuck::{Pod, Zeroable};

use super::buffers::{Device, Stream};
use crate::attachment::Lane;
use crate::communicator::Communicator;
use crate::groups::refusal;
use crate::manner::Manner;
use crate::options::invalid;
use crate::pending::lock;

const PROBE_BYTES: usize = 256;

/// How ranks use their GPUs. What one rank turns off is off for all.
#[derive(Debug, Clone)]
#[must_use]
pub struct GpuOptions {
    peer_memory: bool,
    shared_launch: bool,
    gpu_direct: bool,
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self { peer_memory: true, shared_launch: true, gpu_direct: true }
    }
}

impl GpuOptions {
    /// Whether ranks of one host work in each other's GPU memory, where they can. Otherwise all data
    /// is staged through the host. On by default.
    pub fn peer_memory(self, peer_memory: bool) -> Self {
        Self { peer_memory, ..self }
    }

    /// Whether one rank's kernel does the work of all that share its GPU, which saves the GPU from
    /// switching between processes. Otherwise each does its own, as on separate GPUs. On by default.
    pub fn shared_launch(self, shared_launch: bool) -> Self {
        Self { shared_launch, ..self }
    }

    /// Whether a [`GpuHeap`](super::GpuHeap) lets the network reach GPU memory, where all ranks can
    /// register theirs. Otherwise it lies in pinned host memory between hosts. On by default.
    pub fn gpu_direct(self, gpu_direct: bool) -> Self {
        Self { gpu_direct, ..self }
    }
}

/// What each rank tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    identity: Identity,
    /// Memory for the peers to try to map.
    probe: Export,
    has_gpu: u16,
    peer_memory: u16,
    shared_launch: u32,
}

impl Communicator {
    /// Gives this rank its GPU, for the calls of [`gpu`](crate::gpu). Every rank must call it, like
    /// a collective. Groups that are made from this one afterwards have the same GPUs.
    ///
    /// It loads the kernels, and so may wait for all work on the device.
    pub fn attach_gpu(&self, device: &impl Device, options: &GpuOptions) -> Result<()> {
        Manner::block(self, self.attach(device, options, Manner::Blocking))
    }

    /// The async form of [`attach_gpu`](Self::attach_gpu). It starts when it is first polled.
    pub async fn attach_gpu_async(&self, device: &impl Device, options: &GpuOptions) -> Result<()> {
        self.attach(device, options, Manner::Async).await
    }

    /// Frees the GPU memory that is kept for later calls, and lets go of the peers' memory.
    ///
    /// It waits for all work on the device. While a call is on a stream, it does nothing.
    pub fn trim_gpu(&self) {
        if let Ok(station) = self.station() {
            let groups: Vec<_> = lock(&self.gpu.groups).values().cloned().collect();
            groups.iter().for_each(|group| lock(group).trim());
            station.gpu().trim();
        }
    }

    pub(crate) fn station(&self) -> Result<&Arc<Station>> {
        self.driver.check_process()?;
        self.gpu.station.get().ok_or_else(|| {
            invalid(format!("group {:?} has no GPU; every rank must call attach_gpu", self.name()))
        })
    }

    /// The group of `lane`, which is made when it is first needed.
    pub(super) fn gpu_group(&self, lane: Lane) -> Result<Arc<Mutex<GpuGroup>>> {
        let station = self.station()?;
        let mut groups = lock(&self.gpu.groups);
        if let Some(group) = groups.get(&lane) {
            return Ok(group.clone());
        }
        let group = match lane {
            None => GpuGroup::new(station, self.group, self.spec.clone()),
            Some((from, to)) => {
                let spec = self.spec.pair(from, to)?;
                GpuGroup::new(station, self.driver.open(spec.clone())?, spec)
            }
        };
        Ok(groups.entry(lane).or_insert(Arc::new(Mutex::new(group))).clone())
    }

    /// This comes before the buffers are lent, whose events would spoil a capture.
    pub(crate) fn check_stream(&self, stream: &impl Stream) -> Result<()> {
        self.station()?.gpu().check_stream(stream.handle())
    }

    async fn attach(
        &self,
        device: &impl Device,
        options: &GpuOptions,
        manner: Manner,
    ) -> Result<()> {
        let attach = async {
            self.driver.check_process()?;
            let again = || invalid("it has a GPU already".to_owned());
            if self.gpu.station.get().is_some() {
                return Err(again());
            }
            let station = self.meet_gpus(device.open(), options, manner).await?;
            self.gpu.station.set(Arc::new(station)).map_err(|_| again())
        };
        attach.await.map_err(|error| refusal(error, &self.spec, "attach_gpu"))
    }

    async fn meet_gpus(
        &self,
        gpu: Result<Arc<dyn Gpu>>,
        options: &GpuOptions,
        manner: Manner,
    ) -> Result<Station> {
        let own = gpu.and_then(|gpu| Ok((introduce(&*gpu, options)?, gpu)));
        let card = own.as_ref().map_or(Card::zeroed(), |((card, _), _)| *card);
        let cards = manner.gather(self, card).await?;
        let without: Vec<_> = (0..cards.len()).filter(|&rank| cards[rank].has_gpu == 0).collect();
        let (_probe, gpu) = own.map_err(|error| error.blaming(without.clone()))?;
        if !without.is_empty() {
            let message = format!("{} could not set up a GPU", wording::ranks(&without));
            return Err(Error::new(ErrorKind::Unavailable, message).blaming(without));
        }

        let maps_peers =
            cards.iter().all(|card| card.peer_memory != 0) && self.maps_neighbours(&*gpu, &cards);
        let verdicts = manner.gather(self, u64::from(maps_peers)).await?;
        let members = (cards.iter().zip(verdicts))
            .map(|(card, verdict)| Member { identity: card.identity, maps_peers: verdict != 0 });
        let shared_launch = cards.iter().all(|card| card.shared_launch != 0);
        let mut station = Station::new(gpu, &self.spec, members, shared_launch);
        station.allows_gpu_direct = options.gpu_direct;
        Ok(station)
    }

    /// Whether `gpu` can map the memory of this host's other ranks.
    fn maps_neighbours(&self, gpu: &dyn Gpu, cards: &[Card]) -> bool {
        let node = |rank| self.spec.topology.placement.locate(rank).0;
        let mut neighbours =
            (0..self.size()).filter(|&rank| rank != self.rank() && node(rank) == node(self.rank()));
        neighbours.all(|rank| match gpu.hold(&cards[rank].identity, &cards[rank].probe) {
            Ok(_) => true,
            Err(error) => {
                let own = self.rank();
                self.driver.warn(format!(
                    "rank {own} cannot use the GPU memory of rank {rank}, so calls will be staged \
                     through the host, which is slower: {error}"
                ));
                false
            }
        })
    }
}

fn introduce(gpu: &dyn Gpu, options: &GpuOptions) -> Result<(Card, Box<dyn Memory>)> {
    let probe = gpu.allocate(PROBE_BYTES)?;
    let card = Card {
        identity: gpu.identity(),
        probe: gpu.export(probe.address(), PROBE_BYTES)?.0,
        has_gpu: 1,
        peer_memory: options.peer_memory.into(),
        shared_launch: options.shared_launch.into(),
    };
    Ok((card, probe))
}
