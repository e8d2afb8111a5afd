//! An open device: its protection domain, its registrations and its events.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use allfold_transport_core::DmaBufExport;
use allfold_transport_core::process::{CloseOnFork, Origin};
use rdma_mummy_sys::{self as sys, ibv_event_type as EventType};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::completion::CompletionChannel;
use sideway::ibverbs::device::{DeviceInfo, DeviceList};
use sideway::ibverbs::device_context::DeviceContext;
use sideway::ibverbs::protection_domain::ProtectionDomain;

use super::{Fault, Rights, Status};

const PORT_CHANGES: [EventType; 4] = [
    EventType::IBV_EVENT_PORT_ACTIVE,
    EventType::IBV_EVENT_GID_CHANGE,
    EventType::IBV_EVENT_LID_CHANGE,
    EventType::IBV_EVENT_PKEY_CHANGE,
];

/// Whether a device's objects can still be destroyed.
#[derive(Clone)]
pub(super) struct Health {
    origin: Origin,
    has_failed: Arc<AtomicBool>,
}

/// An object that is leaked where destroying it would harm: in a forked child, since it is the
/// parent's, and after its device has failed, since `sideway` panics when the kernel refuses.
pub(super) struct Owned<T>(ManuallyDrop<T>, Health);

impl Health {
    pub fn own<T>(&self, object: T) -> Owned<T> {
        Owned(ManuallyDrop::new(object), self.clone())
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Owned<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.1.origin.is_inherited() && !self.1.has_failed.load(Ordering::Relaxed) {
            // SAFETY: nothing uses the object after this.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

/// One of the library's descriptors, which a later field of [`Device`] keeps open.
type Descriptor = CloseOnFork<BorrowedFd<'static>>;

pub(crate) struct Device {
    wake_ups: Descriptor,
    faults: Descriptor,
    /// A child that held this would keep a dead rank's queue pairs answering.
    _commands: Descriptor,
    pub(super) channel: Owned<Arc<CompletionChannel>>,
    pub(super) domain: Owned<Arc<ProtectionDomain>>,
    pub(super) context: Owned<Arc<DeviceContext>>,
    pub(super) health: Health,
}

/// `ibv_async_event`, with an integer for its type: a newer library has more than the binding knows.
#[repr(C)]
struct AsyncEvent {
    element: sys::ibv_async_event_element_t,
    kind: u32,
}

impl Device {
    pub fn open(name: &str) -> io::Result<Self> {
        let devices = DeviceList::new().map_err(cause)?;
        let device = devices.iter().find(|it| it.name() == name).ok_or(io::ErrorKind::NotFound)?;
        let context = device.open().map_err(cause)?;
        let domain = context.alloc_pd().map_err(cause)?;
        let channel = context.create_comp_channel().map_err(cause)?;
        // SAFETY: the context is open.
        let &sys::ibv_context { async_fd, cmd_fd, .. } = unsafe { context.context().as_ref() };
        // SAFETY: see `Descriptor`.
        let list = |fd| CloseOnFork::open(|| io::Result::Ok(unsafe { BorrowedFd::borrow_raw(fd) }));
        let health = Health { origin: Origin::here(), has_failed: Arc::default() };
        let device = Self {
            wake_ups: list(channel.as_raw_fd())?,
            faults: list(async_fd)?,
            _commands: list(cmd_fd)?,
            channel: health.own(channel),
            domain: health.own(domain),
            context: health.own(context),
            health,
        };
        for descriptor in device.descriptors() {
            rustix::fs::fcntl_setfl(descriptor, rustix::fs::OFlags::NONBLOCK)?;
        }
        Ok(device)
    }

    /// GPU memory comes with its `export`. If the device refuses that as a dma-buf, a plain
    /// registration still works where the nvidia-peermem module is loaded.
    ///
    /// # Safety
    ///
    /// The memory stays mapped for as long as the region lives, and is open to what `rights` allow.
    pub unsafe fn register(
        &self,
        start: usize,
        len: usize,
        rights: Rights,
        export: Option<&DmaBufExport>,
    ) -> io::Result<MemoryRegion> {
        let written = AccessFlags::LocalWrite | AccessFlags::RemoteWrite;
        // Relaxed ordering keeps only one promise: that a completion comes after the data.
        let relaxed = AccessFlags::RelaxedOrdering;
        let choices = match rights {
            Rights::Source => [AccessFlags::RemoteRead | relaxed, AccessFlags::RemoteRead],
            Rights::Destination => [AccessFlags::LocalWrite | relaxed, AccessFlags::LocalWrite],
            Rights::Ring => [written | relaxed, written],
            Rights::Everything => {
                let plain = written | AccessFlags::RemoteRead;
                [plain | AccessFlags::RemoteAtomic, plain]
            }
            Rights::AllButAtomics => [written | AccessFlags::RemoteRead; 2],
        };
        let as_dma_buf = |DmaBufExport { dma_buf, offset, .. }: &DmaBufExport| {
            let (file, flags) = (dma_buf.as_ref()?.as_raw_fd(), choices[0].bits());
            // SAFETY: the caller's promise. The kernel keeps the file for as long as it needs it.
            NonNull::new(unsafe {
                let domain = self.domain.pd().as_ptr();
                sys::ibv_reg_dmabuf_mr(domain, *offset, len, start as u64, file, flags)
            })
        };
        let by_address = |flags: &AccessFlags| {
            // SAFETY: the caller's promise. Only this form of the call takes optional flags.
            NonNull::new(unsafe {
                let (domain, flags) = (self.domain.pd().as_ptr(), flags.bits() as u32);
                sys::ibv_reg_mr_iova2(domain, start as *mut c_void, len, start as u64, flags)
            })
        };
        let region = match export {
            // Nothing else could make the atomic changes to GPU memory.
            Some(export) => as_dma_buf(export).or_else(|| by_address(&choices[0])),
            // An older library refuses relaxed ordering, and a device without atomics may refuse those.
            None => choices.iter().find_map(by_address),
        };
        let region = region.ok_or_else(io::Error::last_os_error)?;
        Ok(MemoryRegion(self.health.own(Registered { region, _domain: Arc::clone(&self.domain) })))
    }

    /// Readable when there is something for `take_wake_ups` or `next_fault`.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.wake_ups.as_fd(), self.faults.as_fd()]
    }

    pub fn take_wake_ups(&self) {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is open, and a queue cannot be destroyed before its events are
        // acknowledged.
        unsafe {
            let channel = self.channel.comp_channel().as_ptr();
            while sys::ibv_get_cq_event(channel, &mut queue, &mut context) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
            }
        }
    }

    pub fn next_fault(&self) -> Option<Fault> {
        loop {
            // SAFETY: the context is open, and the two layouts are the same. Each member of the
            // union is read for the types that set it, and its object lives until the
            // acknowledgement.
            let fault = unsafe {
                let mut event: AsyncEvent = std::mem::zeroed();
                let context = self.context.context().as_ptr();
                if sys::ibv_get_async_event(context, (&raw mut event).cast()) != 0 {
                    return None;
                }
                let is = |kind: EventType| event.kind == kind as u32;
                let of_pair = |what| Some(Fault::QueuePair((*event.element.qp).qp_num, what));
                let fault = if is(EventType::IBV_EVENT_DEVICE_FATAL) {
                    self.health.has_failed.store(true, Ordering::Relaxed);
                    Some(Fault::Device("the device has failed"))
                } else if is(EventType::IBV_EVENT_CQ_ERR) {
                    Some(Fault::Device("a completion queue has failed"))
                } else if is(EventType::IBV_EVENT_PORT_ERR) {
                    Some(Fault::PortDown(event.element.port_num as u8))
                } else if PORT_CHANGES.into_iter().any(is) {
                    Some(Fault::PortChanged(event.element.port_num as u8))
                } else if is(EventType::IBV_EVENT_QP_FATAL) {
                    of_pair(Status::Path("a queue pair has failed"))
                } else if is(EventType::IBV_EVENT_QP_REQ_ERR) {
                    of_pair(Status::Fatal("it made an invalid request"))
                } else if is(EventType::IBV_EVENT_QP_ACCESS_ERR) {
                    of_pair(Status::Fatal("it reached for memory that is not registered"))
                } else {
                    None
                };
                sys::ibv_ack_async_event((&raw mut event).cast());
                fault
            };
            if fault.is_some() {
                return fault;
            }
        }
    }
}

pub(crate) struct MemoryRegion(Owned<Registered>);

struct Registered {
    region: NonNull<sys::ibv_mr>,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: any thread may use or end a registration.
unsafe impl Send for Registered {}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: the registration is ours, and nothing uses it after this.
        unsafe { sys::ibv_dereg_mr(self.region.as_ptr()) };
    }
}

impl MemoryRegion {
    /// The lkey and the rkey.
    pub fn keys(&self) -> [u32; 2] {
        // SAFETY: it lives until the drop.
        let region = unsafe { self.0.region.as_ref() };
        [region.lkey, region.rkey]
    }
}

/// Most verbs return an error's number, and a few its negative.
pub(super) fn check(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.abs())) }
}

/// The innermost reason: `sideway`'s own messages say only which call failed.
pub(super) fn cause(error: impl std::error::Error) -> io::Error {
    let mut innermost: &dyn std::error::Error = &error;
    while let Some(source) = innermost.source() {
        innermost = source;
    }
    io::Error::other(innermost.to_string())
}

/// # Safety
///
/// `text` is null, or a C string that lives for good.
pub(super) unsafe fn static_text(text: *const c_char) -> &'static str {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.and_then(|it| it.to_str().ok()).unwrap_or("an unknown error")
}
