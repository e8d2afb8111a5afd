//! Windows in GPU memory: kernels work straight in the peers' buffers.
//!
//! A mapping keeps freed memory alive, so another process sees only buffers that were
//! [registered](super::registered). Every rank tells every other where its buffers are, or that it
//! declines, and so all decide alike.

use std::sync::Arc;

use allfold_collectives::schedule::Buffer::{self, Input, Output};
use allfold_collectives::{Collective, GroupSpec, Halt, Request};
use allfold_gpu_core::device::Offer;
use allfold_gpu_core::{Address, Scope};
use allfold_transport_core::{Error, ErrorKind, Result, Transport};

use super::AttachedGpus;
use super::access::{AccessFlags, Area, RemoteAccess};
use super::link::{Io, WindowInfo};
use super::registry::Entry;

#[derive(Default)]
pub(super) struct Windows {
    own: Option<WindowInfo>,
    entries: Vec<Arc<Entry>>,
    /// By rank, each with this rank's access once it has begun.
    theirs: Vec<(WindowInfo, Option<RemoteAccess>)>,
    /// The peers' kernels may enter this rank's buffers.
    pub is_exposed: bool,
}

impl AttachedGpus {
    /// Refuses a call whose buffers its kernel could not use.
    pub fn check_buffers(&self, group: &GroupSpec, request: &Request) -> Result<()> {
        Windows::new(self, group, request, false).map(drop)
    }
}

impl Windows {
    /// Checks the buffers of `request`, and makes them windows if its plan `has_windows` and they
    /// can be.
    pub fn new(
        gpus: &AttachedGpus,
        spec: &GroupSpec,
        request: &Request,
        has_windows: bool,
    ) -> Result<Self> {
        let mut buffers = [None, None];
        for (buffer, name) in [(Input, "the input"), (Output, "the output")] {
            let (start, bytes) =
                (request.addresses()[buffer as usize], request.used_bytes(buffer, spec));
            if bytes > 0 {
                let allocation = gpus.gpu().describe(start, bytes).map_err(|it| it.within(name))?;
                buffers[buffer as usize] = Some((allocation, start..start + bytes as u64));
            }
        }
        let is_in_place = request.input == request.output;
        if !has_windows || is_in_place && request.signature.collective == Collective::AllToAll {
            return Ok(Self::default());
        }
        if request.keeps_input(spec) {
            buffers[1] = buffers[0].clone();
        }

        let entries = match Self::need_no_mapping(gpus, spec) {
            true => Vec::new(),
            false => gpus.registry.lock().iter().filter(|it| it.covers(spec)).cloned().collect(),
        };
        let hash = entries.iter().fold(0, |all, it| all ^ it.number);
        let mut info = WindowInfo { entries: hash, ..WindowInfo::default() };
        let (own, kernel_owners) = (gpus.gpu().identity(), spec.topology.kernel_owners.as_deref());
        for (published, buffer) in info.buffers.iter_mut().zip(buffers) {
            let Some((allocation, bytes)) = buffer else { continue };
            let entry = entries.iter().find(|entry| entry.holds(allocation.number, &bytes));
            let is_reached_by = |&kernel_owner: &usize| match gpus.identity(spec, kernel_owner) {
                theirs if theirs.process != own.process => entry.is_some(),
                theirs => theirs == own || allocation.scope == Scope::Host,
            };
            if !kernel_owners.unwrap_or_default().iter().all(is_reached_by) {
                return Ok(Self::default());
            }
            *published = (bytes.start, entry.map(|entry| entry.number));
        }
        Ok(Self { own: Some(info), entries, ..Self::default() })
    }

    /// As it was before its call began.
    pub fn unused(&self) -> Self {
        Self { own: self.own, entries: self.entries.clone(), ..Self::default() }
    }

    /// What the kernel of a device-driven call tells its peers.
    pub fn offer(&self, gpus: &AttachedGpus, spec: &GroupSpec) -> Offer {
        let Some(own) = self.own else { return Offer::default() };
        let shifts = |rank| {
            let is_ours = gpus.identity(spec, rank).process == gpus.gpu().identity().process;
            own.buffers.map(|(_, number)| {
                let entry = self.entries.iter().find(|it| Some(it.number) == number && !is_ours);
                entry.map_or(0, |entry| entry.shift_for(spec.peer(rank)))
            })
        };
        let ranks = if self.entries.is_empty() { 0 } else { spec.topology.ranks };
        Offer { token: own.entries | 1, shifts: (0..ranks).map(shifts).collect() }
    }

    /// Whether all the group's ranks are threads in one context.
    pub fn need_no_mapping(gpus: &AttachedGpus, spec: &GroupSpec) -> bool {
        (0..spec.topology.ranks).all(|rank| gpus.identity(spec, rank) == gpus.gpu().identity())
    }

    pub fn is_usable(&self) -> bool {
        self.own.is_some()
    }

    /// Whether the buffers in its windows are all registered, and so kept by their mappings.
    pub fn is_registered(&self) -> bool {
        let mut buffers = self.own.iter().flat_map(|it| it.buffers);
        buffers.all(|(start, entry)| start == 0 || entry.is_some())
    }

    /// What to tell a peer.
    pub fn publish(&mut self, io: &mut Io<'_>) -> Result<Option<WindowInfo>, Halt> {
        let Some(info) = self.own else { return Ok(None) };
        let flags = AccessFlags::words(io.flags, io.datapath).map_err(Halt::Failed)?;
        self.is_exposed = true;
        Ok(Some(WindowInfo { flags, ..info }))
    }

    /// Returns whether the call can go on with what `rank` has published.
    pub fn accept(&mut self, rank: usize, info: Option<WindowInfo>) -> bool {
        let Some(info) = info.filter(|it| self.own.is_some_and(|own| own.entries == it.entries))
        else {
            self.is_exposed = false;
            return false;
        };
        self.theirs.resize_with(self.theirs.len().max(rank + 1), Default::default);
        self.theirs[rank].0 = info;
        true
    }

    /// Where this rank's kernels find a buffer of `rank`.
    pub fn view(&mut self, io: &mut Io<'_>, rank: usize, buffer: Buffer) -> Result<Address> {
        let (info, access) = &mut self.theirs[rank];
        if access.is_none() {
            *access =
                Some(RemoteAccess::begin(io.datapath, (io.spec, rank), info.flags, Area::Windows)?);
        }
        let (start, entry) = info.buffers[buffer as usize];
        if start == 0 || io.gpus.identity(io.spec, rank).process == io.gpus.gpu().identity().process
        {
            return Ok(start);
        }
        let entry = self.entries.iter().find(|it| Some(it.number) == entry);
        entry.and_then(|entry| entry.locate(io.spec.peer(rank), start)).ok_or_else(|| {
            let message = format!("rank {rank} offered a buffer that it has not registered");
            Error::new(ErrorKind::Protocol, message)
        })
    }

    /// No command may be running, nor follow.
    pub fn leave(&mut self, transport: &mut dyn Transport) {
        self.theirs.drain(..).filter_map(|it| it.1).for_each(|access| access.end(transport));
    }
}
