//! One-sided calls on a symmetric heap: one `Heap` for a group of its own. Puts, signals, fence and
//! quiet follow the OpenSHMEM Application Programming Interface, version 1.5, 2020.
//!
//! A call reaches its target by the best *path*: through a mapping, through the network's own
//! transfers, or in frames that the target's engine serves. It is cut into *parts*, and has taken
//! effect once they all have. A put's signal is sent only then.
//!
//! - `request` has the calls, `memory` the heap's bytes, and `layout` its arrays.
//! - `peers` chooses paths, `issuing` sends along them, and `serving` answers each `frame`.
//! - `waiting` has waits, quiets and deadlines, and `gpu` the calls on streams.
//! - `table` holds every group's heap.

mod frame;
mod gpu;
mod issuing;
mod layout;
mod memory;
mod peers;
mod request;
mod serving;
mod table;
mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allfold_collectives::GroupSpec;
use allfold_transport_core::{Error, RdmaCaps, Result, Ticket};
use rustc_hash::FxHashMap;

use self::gpu::Issued;
pub(crate) use self::gpu::{
    Deferred, Holding, OpId, OpTracker, PIECE_BYTES, SLOTS, SavedOp, Staged, StreamOpKind,
    StreamOps,
};
pub(crate) use self::layout::Layout;
pub(crate) use self::memory::DeviceMemory;
pub use self::memory::ExportedMemory;
use self::peers::{Path, PeerState};
pub use self::request::{Atomic, HeapDescriptor, OneSided, Signal, Until};
pub(crate) use self::table::Heaps;
use crate::completion::Completion;
use crate::context::{Context, has_network};
use crate::stream::StreamHold;

/// Memory that the network cannot use goes through these slots, which follow the heap's bytes.
const STAGING_SLOTS: usize = 32;
const SLOT_BYTES: usize = 32 << 10;
/// The most transfers in flight.
const MAX_TRANSFERS: usize = 64;

/// A piece of a call, in flight.
struct Part {
    call: u64,
    /// Where its bytes go, if any come back.
    destination: *mut u8,
    len: usize,
}

/// A part that the network carries out.
struct Transfer {
    ticket: Ticket,
    part: Part,
    /// `None` if it uses the caller's memory.
    slot: Option<usize>,
}

struct Call {
    request: OneSided,
    peer: usize,
    /// The bytes, or for a word the 8 bytes, that have been issued.
    issued: usize,
    parts_in_flight: usize,
    /// A transfer uses the caller's memory.
    is_lent: bool,
    follows_fence: bool,
    /// `None` once the caller has been told that it has ended.
    handle: Option<CallHandle>,
}

struct CallHandle {
    id: u64,
    /// `None` if a thread blocks on the call.
    completion: Option<Arc<dyn Completion>>,
}

/// A wait or a quiet.
struct SyncCall {
    request: OneSided,
    handle: CallHandle,
    /// The calls on streams that came before it.
    issued: Issued,
    since: Option<Duration>,
}

pub(crate) struct Heap {
    pub memory: ExportedMemory,
    bytes: usize,
    pub layout: Layout,
    /// By rank. Empty until all ranks have told theirs.
    descriptors: Vec<HeapDescriptor>,
    /// The network makes all atomic changes. Otherwise CPUs do; the two do not exclude each other.
    has_network_atomics: bool,
    /// Peers' calls may need this rank's engine.
    pub is_rma_target: bool,
    peers: Vec<PeerState>,
    index_of: FxHashMap<usize, usize>,
    /// The peers with unfinished calls or with answers due.
    active: Vec<usize>,
    calls: BTreeMap<u64, Call>,
    calls_made: u64,
    /// How many calls need more polls: all but the puts that only have yet to be confirmed.
    polled_calls: usize,
    transfers: Vec<Transfer>,
    free_slots: Vec<usize>,
    sync_calls: Vec<SyncCall>,
    streams: StreamOps,
    /// How the calls ended whose threads have yet to take the result.
    outcomes: BTreeMap<u64, Result<()>>,
    /// The rank that the longest wait is for, and the error to give if that wait times out.
    pub diagnosis: Option<(usize, Error)>,
    /// A neighbour whose link has ended, until it is known why.
    lost_neighbour: Option<usize>,
    /// What has gone wrong, for the engine to fail the group with.
    pub fault: Option<Error>,
    failure: Option<Error>,
    /// Every rank has said that it will touch this heap no more.
    pub is_released: bool,
}

// SAFETY: the pointers in its parts are those of calls, which are `Send`.
unsafe impl Send for Heap {}

impl Heap {
    /// The memory that a heap of `bytes` takes.
    pub fn footprint(bytes: usize, group: &GroupSpec) -> usize {
        let staging = if has_network(group) { STAGING_SLOTS * SLOT_BYTES } else { 0 };
        bytes.saturating_add(63 + staging) & !63
    }

    pub fn new(memory: ExportedMemory, bytes: usize, streams: StreamOps) -> Self {
        Self {
            memory,
            bytes,
            layout: Layout::default(),
            descriptors: Vec::new(),
            has_network_atomics: false,
            is_rma_target: false,
            peers: Vec::new(),
            index_of: FxHashMap::default(),
            active: Vec::new(),
            calls: BTreeMap::new(),
            calls_made: 0,
            polled_calls: 0,
            transfers: Vec::new(),
            free_slots: (0..STAGING_SLOTS).collect(),
            sync_calls: Vec::new(),
            streams,
            outcomes: BTreeMap::new(),
            diagnosis: None,
            lost_neighbour: None,
            fault: None,
            failure: None,
            is_released: false,
        }
    }

    /// Takes every rank's heap descriptor. No rank makes a call before all have done this.
    pub fn connect(&mut self, context: &mut Context<'_>, descriptors: Vec<HeapDescriptor>) {
        let topology = &context.group.topology;
        let network = &topology.between_nodes;
        let all_registered = has_network(context.group)
            && descriptors.iter().all(|descriptor| !descriptor.key.is_empty());
        self.has_network_atomics = all_registered && network.has_atomics;
        let all_windows =
            topology.within_node.maps_regions && descriptors.iter().all(|it| it.window.is_some());
        let serves_near = topology.nodes < topology.ranks && !all_windows;
        let is_offloaded = self.has_network_atomics && network.reach == RdmaCaps::Offloaded;
        self.is_rma_target = serves_near || topology.nodes > 1 && !is_offloaded;
        self.descriptors = descriptors;
        self.watch_neighbours(context);
    }

    /// Whether it needs progress calls.
    #[inline]
    pub fn is_busy(&self) -> bool {
        let owes = |&peer: &usize| !self.peers[peer].answers.is_empty();
        self.polled_calls > 0
            || !self.sync_calls.is_empty()
            || self.streams.has_stream_ops()
            || self.active.iter().any(owes)
    }

    /// Whether anything would be lost if the group were freed now.
    pub fn has_calls(&self) -> bool {
        self.is_busy() || !self.calls.is_empty()
    }

    /// Starts a call. Returns its id, or `None` if it has ended already.
    ///
    /// # Safety
    ///
    /// Its memory is valid, and used by nothing else, until it has ended.
    #[inline]
    pub unsafe fn start(
        &mut self,
        context: &mut Context<'_>,
        request: OneSided,
        completion: Option<&Arc<dyn Completion>>,
    ) -> Result<Option<u64>> {
        let refusal = request.check(self.bytes, context.group.topology.ranks).err();
        if let Some(error) = refusal.or_else(|| self.failure.clone()) {
            return Err(explain(error, &request, context.group));
        }
        let peer = request.rank().map(|rank| self.peer(context, rank));
        if peer.is_some_and(|peer| self.try_now(context, peer, &request)) {
            context.finished.extend(completion.map(|completion| (completion.clone(), Ok(()))));
            return Ok(None);
        }
        self.calls_made += 1;
        let id = self.calls_made;
        let handle = CallHandle { id, completion: completion.cloned() };
        match (peer, request) {
            (Some(peer), _) => self.queue(peer, request, id, Some(handle)),
            (None, OneSided::Fence) => {
                std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
                self.active.iter().for_each(|&peer| self.peers[peer].is_fenced = true);
                self.report(context, handle, Ok(()));
            }
            (None, _) => {
                let issued = self.streams.issued();
                self.sync_calls.push(SyncCall { request, handle, issued, since: None });
            }
        }
        self.progress(context);
        Ok(Some(id))
    }

    /// Starts a call on `rank` that nobody waits for. Returns its id, unless it has taken effect.
    ///
    /// # Safety
    ///
    /// It has been checked, and has bytes or a signal. Its memory is lent until it has completed.
    unsafe fn start_detached(
        &mut self,
        context: &mut Context<'_>,
        rank: usize,
        request: OneSided,
    ) -> Option<u64> {
        let peer = self.peer(context, rank);
        (!self.try_now(context, peer, &request)).then(|| {
            self.calls_made += 1;
            self.queue(peer, request, self.calls_made, None);
            self.calls_made
        })
    }

    fn has_completed(&self, id: u64) -> bool {
        !self.calls.contains_key(&id)
    }

    /// How a call without a completion ended, if it has. It is told once.
    pub fn take_outcome(&mut self, id: u64) -> Option<Result<()>> {
        self.outcomes.remove(&id)
    }

    /// Does what can be done now, and returns whether anything moved.
    pub fn progress(&mut self, context: &mut Context<'_>) -> bool {
        if self.failure.is_some() {
            return false;
        }
        let mut moved = self.reap_transfers(context);
        moved |= self.streams.has_stream_ops() && self.advance_stream_ops(context);
        let mut next = 0;
        while let Some(&peer) = self.active.get(next) {
            moved |=
                self.read(context, peer) | self.answer(context, peer) | self.issue(context, peer);
            let its = &mut self.peers[peer];
            if its.unfinished > 0 || !its.answers.is_empty() {
                next += 1;
            } else {
                (its.is_active, its.is_fenced) = (false, false);
                self.active.swap_remove(next);
            }
        }
        moved | self.end_sync_calls(context)
    }

    /// Serves what has come from `rank`.
    pub fn read_from(&mut self, context: &mut Context<'_>, rank: usize) {
        if !self.descriptors.is_empty() {
            let peer = self.peer(context, rank);
            self.activate(peer);
            self.progress(context);
        }
    }

    fn report(&mut self, context: &mut Context<'_>, handle: CallHandle, result: Result<()>) {
        match handle.completion {
            Some(completion) => context.finished.push((completion, result)),
            None => drop(self.outcomes.insert(handle.id, result)),
        }
    }

    /// Fails every call in flight, and all later ones. Nothing touches their memory after this.
    #[cold]
    pub fn fail(&mut self, context: &mut Context<'_>, failure: &Error) -> Option<StreamHold> {
        self.failure = Some(failure.clone());
        for transfer in self.transfers.drain(..).filter(|transfer| transfer.slot.is_none()) {
            context.datapath.channels.quiesce(transfer.ticket);
        }
        let calls = std::mem::take(&mut self.calls).into_values();
        let calls = calls.filter_map(|call| Some((call.request, call.handle?)));
        let sync_calls = std::mem::take(&mut self.sync_calls).into_iter();
        for (request, handle) in calls.chain(sync_calls.map(|call| (call.request, call.handle))) {
            self.report(context, handle, Err(explain(failure.clone(), &request, context.group)));
        }
        self.active.clear();
        self.polled_calls = 0;
        self.fail_stream_ops(context, failure)
    }

    /// Ends the heap. Returns its memory if a peer or a transfer may still touch that.
    pub fn close(self, context: &mut Context<'_>) -> Option<ExportedMemory> {
        let transport = context.datapath.channels.transport();
        for peer in self.peers.iter().filter(|_| self.failure.is_none()) {
            if let (Path::Network(remote), _) | (_, Path::Network(remote)) =
                (peer.data, peer.atomics)
                && let Some(rdma) = transport.rdma()
            {
                rdma.forget(remote);
            }
        }
        let HeapDescriptor { window, key } = &self.memory.descriptor;
        if self.is_released
            || window.is_none() && key.is_empty()
            || context.group.topology.ranks == 1
        {
            self.memory.unregister(transport);
            return None;
        }
        Some(self.memory)
    }
}

#[cold]
pub(crate) fn explain(error: Error, call: &OneSided, group: &GroupSpec) -> Error {
    group.failed(error, call, None, "on heap")
}
