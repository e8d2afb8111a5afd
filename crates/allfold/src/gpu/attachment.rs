//! Giving each rank of a group its GPU.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use allfold_collectives::{Driver, GpuGroup, Member, Station};
use allfold_gpu_core::{Export, Gpu, Identity, Memory};
use allfold_transport_core::{Error, ErrorKind, Result, wording};
use bytemuck::{Pod, Zeroable};

use super::buffers::{Device, Stream};
use crate::communicator::Communicator;
use crate::groups::refusal;
use crate::manner::Manner;
use crate::options::invalid;

const PROBE_BYTES: usize = 256;

/// How ranks use their GPUs. What one rank turns off is off for all.
#[derive(Debug, Clone)]
#[must_use]
pub struct GpuOptions {
    peer_memory: bool,
    shared_launch: bool,
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self { peer_memory: true, shared_launch: true }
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

/// A communicator's GPU, if it has one.
#[derive(Default)]
pub(crate) struct Attachment {
    pub station: OnceLock<Arc<Station>>,
    /// Its lock also keeps calls in the same order on their streams and in their group.
    groups: Mutex<Groups>,
}

/// Each is made when it is first needed.
#[derive(Default)]
pub(super) struct Groups {
    pub whole: Option<GpuGroup>,
    /// By sender and receiver.
    pub pairs: BTreeMap<(usize, usize), GpuGroup>,
}

impl Attachment {
    /// For a group that is made from the one that has this.
    pub fn inherited(&self) -> Self {
        Self { station: self.station.clone(), groups: Mutex::default() }
    }

    pub(super) fn groups(&self) -> MutexGuard<'_, Groups> {
        self.groups.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn close(&mut self, driver: &Driver) {
        if driver.check_process().is_ok() {
            std::mem::take(&mut self.groups().pairs).values().for_each(|it| driver.close(it.id()));
        }
    }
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
            let Groups { whole, pairs } = &mut *self.gpu.groups();
            whole.iter_mut().chain(pairs.values_mut()).for_each(GpuGroup::trim);
            station.gpu().trim();
        }
    }

    pub(crate) fn station(&self) -> Result<&Arc<Station>> {
        self.driver.check_process()?;
        self.gpu.station.get().ok_or_else(|| {
            invalid(format!("group {:?} has no GPU; every rank must call attach_gpu", self.name()))
        })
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
        Ok(Station::new(gpu, &self.spec, members, shared_launch))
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
