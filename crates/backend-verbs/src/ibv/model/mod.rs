//! Stands in for the binding in unit tests and under the fuzzer: NICs that work only when told to.
//!
//! What a peer gets wrong fails a request, as on a NIC. What this side gets wrong panics.

mod fabric;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use allfold_transport_core::{DmaBufExport, Result};
use rustix::event::{EventfdFlags, eventfd};

pub(crate) use self::fabric::Fabric;
use self::fabric::{Nic, Pair, Region};
use super::{Completion, Fault, Gid, GidKind, Inventory, MAX_BATCH, Path, Port, Request, Rights};

const MAX_INLINE: usize = 128;

/// Two NICs. The second has the needs of Soft-RoCE.
pub(crate) fn inventory() -> Result<Inventory> {
    let port = |(device, is_soft_roce): (&str, _)| Port {
        device: device.to_owned(),
        number: 1,
        is_active: true,
        mtu: 4096,
        megabits_per_second: 100_000,
        max_message_bytes: 1 << 30,
        gids: vec![Gid { index: 0, kind: GidKind::RoceV2, address: 1.into() }],
        has_atomics: true,
        max_reads_in: 16,
        max_reads_out: 16,
        is_soft_roce,
        max_completions: 1 << 16,
        ..Port::default()
    };
    Ok(Inventory { ports: [("nic", false), ("soft", true)].map(port).into(), refusals: Vec::new() })
}

pub(crate) struct Device(pub u32, [OwnedFd; 2]);
pub(crate) struct MemoryRegion(u32);
pub(crate) struct CompletionQueue(u32);
pub(crate) struct QueuePair(u32);

impl Device {
    pub fn open(_: &str) -> io::Result<Self> {
        let signal = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let device = Self(Fabric::with(Fabric::next_number), [signal()?, signal()?]);
        let nic = Nic {
            is_down: false,
            is_cut: false,
            refusals: 0,
            unreachable_gids: 0,
            gid_index: 0,
            faults: VecDeque::new(),
            fault_signal: device.1[1].try_clone()?,
        };
        Fabric::with(|fabric| fabric.nics.insert(device.0, nic));
        Ok(device)
    }

    pub fn query_port(&self, port: &Port) -> io::Result<Port> {
        Fabric::with(|fabric| {
            let nic = fabric.nic(self.0);
            let gids = vec![Gid { index: nic.gid_index, ..port.gids[0] }];
            Ok(Port { is_active: !nic.is_down, gids, ..port.clone() })
        })
    }

    pub unsafe fn register(
        &self,
        start: usize,
        len: usize,
        rights: Rights,
        _: Option<&DmaBufExport>,
    ) -> io::Result<MemoryRegion> {
        let key = Fabric::with(Fabric::next_number);
        let region = Region { device: self.0, start: start as u64, len: len as u64, rights };
        Fabric::with(|fabric| fabric.regions.insert(key, region));
        Ok(MemoryRegion(key))
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.1.each_ref().map(AsFd::as_fd)
    }

    pub fn take_wake_ups(&self) {}

    pub fn next_fault(&self) -> Option<Fault> {
        _ = rustix::io::read(&self.1[1], &mut [0; 8]);
        Fabric::with(|fabric| fabric.nic(self.0).faults.pop_front())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        Fabric::with(|fabric| fabric.nics.remove(&self.0));
    }
}

impl MemoryRegion {
    pub fn keys(&self) -> [u32; 2] {
        [self.0; 2]
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        Fabric::with(|fabric| fabric.regions.remove(&self.0));
    }
}

impl CompletionQueue {
    pub fn new(_: &Device, capacity: usize) -> io::Result<Self> {
        let number = Fabric::with(Fabric::next_number);
        Fabric::with(|fabric| fabric.queues.insert(number, (Vec::new(), capacity)));
        Ok(Self(number))
    }

    pub fn drain(&self, completions: &mut Vec<Completion>) -> io::Result<()> {
        Fabric::with(|fabric| {
            fabric
                .queues
                .get_mut(&self.0)
                .map(|it| completions.extend(it.0.drain(..).map(|it| it.1)))
        });
        Ok(())
    }

    pub fn request_wake_up(&self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        Fabric::with(|fabric| fabric.queues.remove(&self.0));
    }
}

impl QueuePair {
    pub fn new(
        device: &Device,
        _: &Port,
        queue: &CompletionQueue,
        capacity: [usize; 3],
    ) -> io::Result<Self> {
        let refusals = Fabric::with(|fabric| fabric.nic(device.0).refusals);
        if let Some(left) = refusals.checked_sub(1) {
            Fabric::with(|fabric| fabric.nic(device.0).refusals = left);
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let number = Fabric::with(Fabric::next_number);
        let pair = Pair { device: device.0, queue: queue.0, capacity, ..Pair::default() };
        Fabric::with(|fabric| fabric.pairs.insert(number, pair));
        Ok(Self(number))
    }

    pub fn number(&self) -> u32 {
        self.0
    }

    pub fn max_inline(&self) -> usize {
        Fabric::with(|fabric| fabric.pair(self.0).capacity[2].min(MAX_INLINE))
    }

    pub fn connect(&mut self, path: &Path) -> io::Result<()> {
        Fabric::with(|fabric| {
            let device = fabric.pair(self.0).device;
            let nic = fabric.nic(device);
            let is_unreachable = nic.unreachable_gids > 0 || nic.is_down;
            nic.unreachable_gids = nic.unreachable_gids.saturating_sub(1);
            if is_unreachable || path.route.is_some_and(|(index, _)| index != nic.gid_index) {
                return Err(io::ErrorKind::NetworkUnreachable.into());
            }
            fabric.pair(self.0).partner = Some(path.partner);
            Ok(())
        })
    }

    pub fn stop(&mut self) {
        Fabric::with(|fabric| fabric.stop(self.0));
    }

    pub unsafe fn post(&mut self, requests: impl Iterator<Item = Request>) -> io::Result<()> {
        let (requests, max_inline) = (Vec::from_iter(requests), self.max_inline());
        assert!(requests.len() <= MAX_BATCH);
        Fabric::with(|fabric| {
            for request @ Request { local, len, is_inline, .. } in requests {
                let device = fabric.pair(self.0).device;
                let is_registered = fabric.rights(device, local, len).is_some();
                assert!(len > 0 && (!is_inline || is_registered && len as usize <= max_inline));
                // SAFETY: inline bytes are registered, and the caller lends them.
                let bytes =
                    || unsafe { std::slice::from_raw_parts(local.address as _, len as usize) };
                let pair = fabric.pair(self.0);
                pair.sends.push_back((request, is_inline.then(|| bytes().to_vec())));
                assert!(pair.partner.is_some() && pair.sends.len() <= pair.capacity[0]);
            }
            if fabric.pair(self.0).is_stopped {
                fabric.stop(self.0);
            }
        });
        Ok(())
    }

    pub fn post_receives(&mut self, id: u64, count: usize) -> io::Result<()> {
        Fabric::with(|fabric| {
            let pair = fabric.pair(self.0);
            pair.receives.extend(std::iter::repeat_n(id, count));
            assert!(pair.receives.len() <= pair.capacity[1]);
            if pair.is_stopped {
                fabric.stop(self.0);
            }
        });
        Ok(())
    }
}

// As with mlx5, a destroyed pair takes its completions with it.
impl Drop for QueuePair {
    fn drop(&mut self) {
        Fabric::with(|fabric| {
            let queue = fabric.pairs.remove(&self.0).map(|pair| pair.queue);
            let completions = queue.and_then(|queue| fabric.queues.get_mut(&queue));
            completions.into_iter().for_each(|it| it.0.retain(|&(pair, _)| pair != self.0));
        });
    }
}
