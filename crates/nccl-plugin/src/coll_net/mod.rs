//! NCCL's CollNet interface, over `allfold aggregator`.
//!
//! A group is an ordinary job that requires offload, and so has its checks and its errors.

mod group;
mod meeting;

use std::ffi::c_int;
use std::ptr::null_mut;

use allfold_nccl_abi::{CollNet, DataTypeCode, HOST_MEMORY, Logger, Opaque, OperatorCode, Status};

use self::group::{Group, Request};
use self::meeting::{Handle, Listener};
use crate::boundary::{enter, invalid};
use crate::{device, log};

#[unsafe(no_mangle)]
static ncclCollNetPlugin_v10: CollNet = CollNet {
    name: c"allfold".as_ptr(),
    init: Some(init),
    devices: Some(devices),
    get_properties: Some(device::get_properties),
    listen: Some(listen),
    connect: Some(connect),
    reduce_support: Some(reduce_support),
    register: Some(register),
    register_dma_buf: None,
    deregister: Some(deregister),
    all_reduce: Some(all_reduce),
    all_gather: None,
    reduce_scatter: None,
    flush: Some(flush),
    test: Some(test),
    close: Some(close),
    close_listener: Some(close_listener),
    make_virtual_device: None,
};

fn aggregator() -> Option<String> {
    std::env::var("ALLFOLD_AGGREGATOR").ok().filter(|address| !address.is_empty())
}

unsafe extern "C" fn init(logger: Option<Logger>) -> Status {
    enter("CollNet init", || {
        log::use_logger(logger);
        device::addresses(0).map(drop).or_else(|_| device::init())
    })
}

unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    enter("CollNet devices", || {
        let has_aggregator = aggregator().is_some();
        if !has_aggregator {
            log::info("no CollNet, since ALLFOLD_AGGREGATOR is not set");
        }
        // SAFETY: NCCL lends the place for the answer.
        unsafe { count.write(has_aggregator.into()) };
        Ok(())
    })
}

unsafe extern "C" fn listen(device: c_int, handle: Opaque, listener: *mut Opaque) -> Status {
    enter("CollNet listen", || {
        let opened = Listener::open(&device::addresses(device)?)?;
        // SAFETY: NCCL lends a handle's room, and the place for the answer.
        unsafe {
            handle.cast::<Handle>().write_unaligned(opened.handle);
            listener.write(Box::into_raw(Box::new(opened)).cast());
        }
        Ok(())
    })
}

unsafe extern "C" fn connect(
    handles: *mut Opaque,
    ranks: c_int,
    rank: c_int,
    listener: Opaque,
    comm: *mut Opaque,
) -> Status {
    enter("CollNet connect", || {
        if !(0..ranks).contains(&rank) {
            return Err(invalid(format!("there is no rank {rank} among {ranks}")));
        }
        let aggregator = aggregator().ok_or_else(|| invalid("ALLFOLD_AGGREGATOR is not set"))?;
        // SAFETY: there is a handle for each rank, and the listener is from `listen`.
        let (first, listener) = unsafe {
            (handles.read().cast::<Handle>().read_unaligned(), &*listener.cast::<Listener>())
        };
        let group =
            Group::new(listener.meet(first, (rank as usize, ranks as usize), &aggregator)?);
        // SAFETY: NCCL lends the place for the answer.
        unsafe { comm.write(Box::into_raw(Box::new(group)).cast()) };
        Ok(())
    })
}

unsafe extern "C" fn reduce_support(
    data_type: DataTypeCode,
    operator: OperatorCode,
    is_supported: *mut c_int,
) -> Status {
    let is_known = data_type.data_type().is_some() && operator.operator().is_some();
    // SAFETY: NCCL lends the place for the answer.
    unsafe { is_supported.write(is_known.into()) };
    Status::SUCCESS
}

/// The aggregator is reached by TCP, which needs no registration.
unsafe extern "C" fn register(
    _: Opaque,
    _: Opaque,
    _: usize,
    memory_kind: c_int,
    region: *mut Opaque,
) -> Status {
    enter("CollNet regMr", || {
        // SAFETY: NCCL lends the place for the answer. It takes a null region for a failure.
        unsafe { region.write(std::ptr::dangling_mut()) };
        if memory_kind == HOST_MEMORY { Ok(()) } else { Err(invalid("it takes only host memory")) }
    })
}

unsafe extern "C" fn deregister(_: Opaque, _: Opaque) -> Status {
    Status::SUCCESS
}

unsafe extern "C" fn all_reduce(
    comm: Opaque,
    input: Opaque,
    output: Opaque,
    count: usize,
    data_type: DataTypeCode,
    operator: OperatorCode,
    _: Opaque,
    _: Opaque,
    request: *mut Opaque,
) -> Status {
    enter("CollNet iallreduce", || {
        let (Some(data_type), Some(operator)) = (data_type.data_type(), operator.operator()) else {
            return Err(invalid(format!("it has no {operator:?} for {data_type:?}")));
        };
        // SAFETY: the group is from `connect`. NCCL leaves the buffers alone until the request is
        // done or the group is closed, and lends the place for the answer.
        unsafe {
            let buffers = [input, output]
                .map(|start| allfold::RawBuffer::new(start.cast(), count, data_type));
            let started = (*comm.cast::<Group>()).start(
                buffers,
                operator,
                count.saturating_mul(data_type.size()),
            );
            request
                .write(started.map_or(null_mut(), |it| std::ptr::from_ref(it).cast_mut().cast()));
        }
        Ok(())
    })
}

/// Host memory needs none.
unsafe extern "C" fn flush(
    _: Opaque,
    _: Opaque,
    _: c_int,
    _: Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL lends the place for the answer.
    unsafe { request.write(null_mut()) };
    Status::SUCCESS
}

unsafe extern "C" fn test(request: Opaque, done: *mut c_int, bytes: *mut c_int) -> Status {
    enter("CollNet test", || {
        // SAFETY: the request lives as long as its group, and NCCL lends the places for the answers.
        unsafe {
            done.write(0);
            if let Some(len) = (*request.cast::<Request>()).test()? {
                done.write(1);
                bytes
                    .as_mut()
                    .into_iter()
                    .for_each(|bytes| *bytes = len.try_into().unwrap_or(c_int::MAX));
            }
        }
        Ok(())
    })
}

unsafe extern "C" fn close(comm: Opaque) -> Status {
    // SAFETY: the group is from `connect`, and is closed once.
    let group = unsafe { Box::from_raw(comm.cast::<Group>()) };
    enter("closeColl", || {
        drop(group);
        Ok(())
    })
}

unsafe extern "C" fn close_listener(listener: Opaque) -> Status {
    // SAFETY: the listener is from `listen`, and is closed once.
    drop(unsafe { Box::from_raw(listener.cast::<Listener>()) });
    Status::SUCCESS
}
