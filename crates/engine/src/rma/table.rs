//! The heaps of all of a rank's groups, and which of them need progress calls.

use allfold_transport_core::{Region, Result, Transport};

use super::{ExportedMemory, Heap};
use crate::context::Context;
use crate::group_id::{GroupId, PerGroup};
use crate::services::Services;

#[derive(Default)]
pub(crate) struct Heaps {
    all: PerGroup<Box<Heap>>,
    open: Vec<GroupId>,
    busy: Vec<GroupId>,
    is_rma_target: bool,
    /// The memory of closed heaps that peers may still touch. It is kept until the transport has gone.
    quarantine: Vec<ExportedMemory>,
    has_warned_of_staging: bool,
}

impl Heaps {
    pub fn ids(&self) -> Vec<GroupId> {
        self.open.clone()
    }

    pub fn with_lost_neighbours(&self) -> Vec<GroupId> {
        let has_one =
            |&id: &GroupId| self.get(id).is_some_and(|heap| heap.lost_neighbour.is_some());
        self.open.iter().copied().filter(has_one).collect()
    }

    #[inline]
    pub fn busy(&self) -> &[GroupId] {
        &self.busy
    }

    /// Whether peers' one-sided calls may need this rank's engine at any moment.
    #[inline]
    pub fn is_rma_target(&self) -> bool {
        self.is_rma_target
    }

    #[inline]
    pub fn get(&self, id: GroupId) -> Option<&Heap> {
        self.all.get(id).map(|heap| &**heap)
    }

    /// For changes that cannot make it busy or idle.
    pub fn get_mut(&mut self, id: GroupId) -> Option<&mut Heap> {
        self.all.get_mut(id).map(|heap| &mut **heap)
    }

    /// Memory for buffers or a heap. The first refusal to register any is logged.
    pub fn expose(
        &mut self,
        services: &mut Services,
        bytes: usize,
        given: Option<Box<dyn Region>>,
    ) -> Result<ExportedMemory> {
        services.env.has_regions = true;
        let (memory, refusal) =
            ExportedMemory::new(services.datapath.channels.transport(), bytes, given)?;
        if let Some(refusal) =
            refusal.filter(|_| !std::mem::replace(&mut self.has_warned_of_staging, true))
        {
            let own = services.own().0;
            services.warn(format!(
                "rank {own}: some transfers will be staged, which is slower: {refusal}"
            ));
        }
        Ok(memory)
    }

    pub fn insert(&mut self, id: GroupId, heap: Heap) {
        self.all.get_or_insert_with(id, || Box::new(heap));
        self.open.push(id);
    }

    /// Lets `work` use the heap of a group, which may be closing.
    #[inline(always)]
    pub fn with<T>(
        &mut self,
        (id, is_closing): (GroupId, bool),
        context: &mut Context<'_>,
        work: impl FnOnce(&mut Heap, &mut Context<'_>) -> T,
    ) -> T {
        let heap = self.all.get_mut(id).expect("the group has a heap");
        let result = work(heap, context);
        // Nobody else will confirm the last puts of a heap that is closing.
        let is_busy = if is_closing { heap.has_calls() } else { heap.is_busy() };
        if is_busy != self.busy.contains(&id) {
            self.busy.retain(|&other| other != id);
            self.busy.extend(is_busy.then_some(id));
        }
        result
    }

    pub fn update_is_rma_target(&mut self) {
        self.is_rma_target =
            self.open.iter().any(|&id| self.get(id).is_some_and(|heap| heap.is_rma_target));
    }

    pub fn remove(&mut self, id: GroupId, context: &mut Context<'_>) {
        let Some(heap) = self.all.take(id) else { return };
        self.quarantine.extend(heap.close(context));
        self.open.retain(|&other| other != id);
        self.busy.retain(|&other| other != id);
        self.update_is_rma_target();
    }

    /// For a rank that ends. A peer that maps a closed heap must go on reading what it held, not zeros.
    pub fn revoke_closed(&self, transport: &mut dyn Transport) {
        for window in self.quarantine.iter().filter_map(|memory| memory.descriptor.window) {
            transport.revoke(&window);
        }
    }
}
