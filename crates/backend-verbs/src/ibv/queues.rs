//! Completion queues and reliable queue pairs.
//!
//! Posting and polling go past `sideway`, whose builders allocate for each call.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use rdma_mummy_sys::{self as sys, ibv_send_flags as Flags, ibv_wr_opcode as opcode};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{BasicCompletionQueue, CompletionQueue as _};
use sideway::ibverbs::device_context::Mtu;
use sideway::ibverbs::queue_pair::{
    BasicQueuePair, QueuePair as _, QueuePairAttribute, QueuePairAttributeMask, QueuePairState,
};

use super::device::{Device, Owned, cause, check, static_text};
use super::{Completion, MAX_BATCH, Operation, Path, Port, Request, Status};

/// Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;
/// Credits rule out a receiver that is not ready, so one is a bug that must show.
const NOT_READY_RETRIES: u8 = 0;
/// A queue pair waits this long for an answer, times a power of two.
const TIMEOUT_UNIT_NANOS: u128 = 4096;

pub(crate) struct CompletionQueue(Owned<Arc<BasicCompletionQueue>>);

impl CompletionQueue {
    pub fn new(device: &Device, entries: usize) -> io::Result<Self> {
        let mut builder = device.context.create_cq_builder();
        builder.setup_cqe(entries as u32).setup_comp_channel(&device.channel, 0);
        Ok(Self(device.health.own(builder.build().map_err(cause)?)))
    }

    /// Appends all that the queue holds.
    #[inline]
    pub fn drain(&self, completions: &mut Vec<Completion>) -> io::Result<()> {
        const AT_ONCE: usize = 16;
        let mut entries = MaybeUninit::<[sys::ibv_wc; AT_ONCE]>::uninit();
        let entries = entries.as_mut_ptr().cast::<sys::ibv_wc>();
        loop {
            // SAFETY: the queue is alive, and there is room for this many entries.
            let count = unsafe { sys::ibv_poll_cq(self.0.cq().as_ptr(), AT_ONCE as i32, entries) };
            let count = usize::try_from(count).map_err(|_| io::Error::other("polling failed"))?;
            // SAFETY: the provider has set each entry's id and status, and the rest as its flags say.
            completions.extend((0..count).map(|index| unsafe {
                let entry = entries.add(index);
                let outcome = match (*entry).status {
                    sys::ibv_wc_status::IBV_WC_SUCCESS => {
                        let has_word =
                            (*entry).wc_flags & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
                        let word = &raw const (*entry).imm_data_invalidated_rkey_union.imm_data;
                        Ok(if has_word { u32::from_be(*word) } else { 0 })
                    }
                    status => Err(classify(status)),
                };
                Completion { id: (*entry).wr_id, outcome }
            }));
            if count < AT_ONCE {
                return Ok(());
            }
        }
    }

    /// Has the next completion make the device's descriptor readable. Those already here do not.
    pub fn request_wake_up(&self) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check(unsafe { sys::ibv_req_notify_cq(self.0.cq().as_ptr(), 0) })
    }
}

/// Dropping it ends all its accesses to memory, and may discard its completions.
pub(crate) struct QueuePair {
    pair: Owned<BasicQueuePair>,
    max_inline: usize,
}

impl QueuePair {
    /// A pair that takes receives, and has no partner yet.
    pub fn new(
        device: &Device,
        port: &Port,
        completions: &CompletionQueue,
        [sends, receives, inline_bytes]: [usize; 3],
    ) -> io::Result<Self> {
        let mut builder = device.domain.create_qp_builder();
        builder.setup_send_cq(Arc::clone(&completions.0)).setup_recv_cq(Arc::clone(&completions.0));
        builder.setup_max_send_wr(sends as u32).setup_max_recv_wr(receives.max(1) as u32);
        // No verb tells how much a device can take inline.
        let mut max_inline = inline_bytes;
        let mut pair = loop {
            match builder.setup_max_inline_data(max_inline as u32).build() {
                Ok(pair) => break pair,
                Err(error) if max_inline == 0 => return Err(cause(error)),
                Err(_) => max_inline /= 2,
            }
        };
        let mut rights = AccessFlags::RemoteWrite | AccessFlags::RemoteRead;
        // Without atomics, mlx5 refuses to connect a pair that has the right.
        if port.has_atomics {
            rights |= AccessFlags::RemoteAtomic;
        }
        let mut attributes = QueuePairAttribute::new();
        attributes
            .setup_state(QueuePairState::Init)
            .setup_pkey_index(port.partition.map_or(0, |(index, _)| index))
            .setup_port(port.number)
            .setup_access_flags(rights);
        pair.modify(&attributes).map_err(cause)?;
        // Where others refuse, hns grants less than it was asked for.
        if let Ok((_, granted)) = pair.query(QueuePairAttributeMask::Capabilities) {
            max_inline = max_inline.min(granted.max_inline_data() as usize);
        }
        Ok(Self { pair: device.health.own(pair), max_inline })
    }

    pub fn number(&self) -> u32 {
        self.pair.qp_number()
    }

    pub fn max_inline(&self) -> usize {
        self.max_inline
    }

    pub fn connect(&mut self, path: &Path) -> io::Result<()> {
        let mut address = AddressHandleAttribute::new();
        address.setup_port(path.port).setup_dest_lid(path.lid);
        if let Some((own_index, partner)) = path.route {
            address.setup_grh(&partner.into(), 0, own_index, u8::MAX, 0);
        }
        let mtu = match path.mtu {
            4096.. => Mtu::Mtu4096,
            2048.. => Mtu::Mtu2048,
            1024.. => Mtu::Mtu1024,
            512.. => Mtu::Mtu512,
            _ => Mtu::Mtu256,
        };
        let mut receiving = QueuePairAttribute::new();
        receiving
            .setup_state(QueuePairState::ReadyToReceive)
            .setup_address_vector(&address)
            .setup_path_mtu(mtu)
            .setup_dest_qp_num(path.partner)
            .setup_rq_psn(path.first_received)
            .setup_max_dest_read_atomic(path.reads_in)
            .setup_min_rnr_timer(1);
        self.pair.modify(&receiving).map_err(cause)?;

        // An exponent of 0 would wait for ever.
        let exponent = (path.ack_timeout.as_nanos() / TIMEOUT_UNIT_NANOS).max(2).ilog2().min(31);
        let mut sending = QueuePairAttribute::new();
        sending
            .setup_state(QueuePairState::ReadyToSend)
            .setup_sq_psn(path.first_sent)
            .setup_max_read_atomic(path.reads_out)
            .setup_timeout(exponent as u8)
            .setup_retry_cnt(RETRIES)
            .setup_rnr_retry(NOT_READY_RETRIES);
        self.pair.modify(&sending).map_err(cause)
    }

    /// Takes no more packets, but leaves the completions that it has made.
    pub fn stop(&mut self) {
        _ = self.pair.modify(QueuePairAttribute::new().setup_state(QueuePairState::Error));
    }

    /// Posts at most [`MAX_BATCH`] requests with one doorbell.
    ///
    /// # Safety
    ///
    /// The local memory of each is lent until it or a later one completes, or the pair is dropped.
    /// An inline one needs its memory only during this call.
    #[inline]
    pub unsafe fn post(&mut self, requests: impl Iterator<Item = Request>) -> io::Result<()> {
        let mut storage = MaybeUninit::<[(sys::ibv_send_wr, sys::ibv_sge); MAX_BATCH]>::uninit();
        let storage = storage.as_mut_ptr().cast::<(sys::ibv_send_wr, sys::ibv_sge)>();
        let mut first = null_mut();
        let mut last_link = &raw mut first;
        for (index, request) in requests.enumerate() {
            assert!(index < MAX_BATCH, "a batch is too long");
            // SAFETY: the entry lies within `storage`, and the link in it or in `first`.
            unsafe {
                let entry = storage.add(index);
                let Request { local, len: length, .. } = request;
                let bytes = sys::ibv_sge { addr: local.address, length, lkey: local.key };
                entry.write((translate(&request), bytes));
                (*entry).0.sg_list = &raw mut (*entry).1;
                *last_link = &raw mut (*entry).0;
                last_link = &raw mut (*entry).0.next;
            }
        }
        // SAFETY: the chain lives through the call, and the caller lends what it names.
        check(unsafe { sys::ibv_post_send(self.pair.qp().as_ptr(), first, &mut null_mut()) })
    }

    /// Posts receives without memory, each for one notification.
    pub fn post_receives(&mut self, id: u64, count: usize) -> io::Result<()> {
        let empty =
            sys::ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: null_mut(), num_sge: 0 };
        let mut chain = [empty; MAX_BATCH];
        let chain = chain.as_mut_ptr();
        // SAFETY: every link stays within the chain, which lives through the calls.
        unsafe {
            (1..MAX_BATCH).for_each(|index| (*chain.add(index - 1)).next = chain.add(index));
            for posted in (0..count).step_by(MAX_BATCH) {
                let first = chain.add(MAX_BATCH.saturating_sub(count - posted));
                check(sys::ibv_post_recv(self.pair.qp().as_ptr(), first, &mut null_mut()))?;
            }
        }
        Ok(())
    }
}

#[cold]
fn classify(status: sys::ibv_wc_status::Type) -> Status {
    use sys::ibv_wc_status::*;
    // SAFETY: the library names every status with a constant.
    let what = unsafe { static_text(sys::ibv_wc_status_str(status)) };
    match status {
        IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        // Soft-RoCE gives the last when its interface has no route.
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR | IBV_WC_LOC_QP_OP_ERR => Status::Path(what),
        _ => Status::Fatal(what),
    }
}

fn translate(request: &Request) -> sys::ibv_send_wr {
    // SAFETY: it holds only integers and raw pointers.
    let mut work: sys::ibv_send_wr = unsafe { std::mem::zeroed() };
    let (remote_addr, rkey) = (request.remote.address, request.remote.key);
    let atomic = |compare_add, swap| sys::atomic_t { remote_addr, compare_add, swap, rkey };
    work.wr_id = request.id;
    work.num_sge = 1;
    work.send_flags = if request.is_inline { Flags::IBV_SEND_INLINE.0 } else { 0 }
        | if request.is_signalled { Flags::IBV_SEND_SIGNALED.0 } else { 0 };
    work.wr.rdma = sys::rdma_t { remote_addr, rkey };
    work.opcode = match request.operation {
        Operation::Write | Operation::WriteNotInline => opcode::IBV_WR_RDMA_WRITE,
        Operation::Read => opcode::IBV_WR_RDMA_READ,
        Operation::Notify(word) => {
            work.imm_data_invalidated_rkey_union.imm_data = word.to_be();
            opcode::IBV_WR_RDMA_WRITE_WITH_IMM
        }
        Operation::FetchAdd(amount) => {
            work.wr.atomic = atomic(amount, 0);
            opcode::IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        Operation::CompareSwap { expected, new } => {
            work.wr.atomic = atomic(expected, new);
            opcode::IBV_WR_ATOMIC_CMP_AND_SWP
        }
    };
    work
}
