//! Finds the library, and what its devices offer.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::ops::Range;

use allfold_transport_core::{Error, ErrorKind, Result};
use rdma_mummy_sys as sys;
use sideway::ibverbs::device::{Device, DeviceInfo, DeviceList, TransportType};
use sideway::ibverbs::device_context::DeviceContext;

use super::device::{cause, check};
use super::{Gid, GidKind, Inventory, Port};

/// `IBV_QPF_GRH_REQUIRED`, among a port's flags.
const ROUTE_REQUIRED: u8 = 1;
/// In a partition's key. Two ports that both lack it cannot talk.
const FULL_MEMBER: u16 = 0x8000;
/// `IBV_FORK_DISABLED`.
const FORK_DISABLED: c_int = 0;
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

pub(crate) fn inventory() -> Result<Inventory> {
    let library = load_library()?;
    let devices = DeviceList::new().map_err(cause).map_err(|error| {
        let hint = "is the kernel's ib_uverbs module loaded?";
        let message = format!("libibverbs finds no RDMA device ({error}): {hint}");
        Error::new(ErrorKind::Unavailable, message).with_source(error)
    })?;
    if !devices.is_empty() {
        prepare_for_forks(library);
    }
    let mut inventory = Inventory::default();
    for device in &devices {
        match ports_of(&device) {
            Ok(ports) => inventory.ports.extend(ports),
            Err(error) => {
                inventory.refusals.push(format!("{} is unusable: {error}", device.name()))
            }
        }
    }
    Ok(inventory)
}

/// The binding tried this when the program started, but keeps a failure to itself.
fn load_library() -> Result<*mut c_void> {
    // SAFETY: the name is a C string. After a failure, `dlerror` gives one too.
    unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY);
        if !library.is_null() {
            return Ok(library);
        }
        let reason = CStr::from_ptr(libc::dlerror()).to_string_lossy();
        let message = format!(
            "cannot load libibverbs.so.1 ({reason}): install rdma-core, which on Debian is \
             libibverbs1 and ibverbs-providers"
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}

/// Unless the kernel copies pinned pages, a fork may leave the device with the child's.
fn prepare_for_forks(library: *mut c_void) {
    // SAFETY: the library stays loaded, and where it has this symbol, that is its type.
    let is_safe = unsafe {
        let symbol = libc::dlsym(library, c"ibv_is_fork_initialized".as_ptr());
        std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn() -> c_int>>(symbol)
            .is_some_and(|status| status() != FORK_DISABLED)
    };
    // SAFETY: it takes no arguments.
    if !is_safe && let Err(error) = check(unsafe { sys::ibv_fork_init() }) {
        tracing::warn!(
            "a fork may corrupt RDMA transfers, since ibv_fork_init failed ({error}): \
             set RDMAV_FORK_SAFE=1"
        );
    }
}

fn ports_of(device: &Device<'_>) -> io::Result<Vec<Port>> {
    // RoCE counts as InfiniBand here. iWARP connects only through a connection manager.
    if device.transport_type() != TransportType::InfiniBand {
        return Err(io::Error::other("it is neither InfiniBand nor RoCE"));
    }
    let context = device.open().map_err(cause)?;
    let limits = context.query_device().map_err(cause)?.attr.orig_attr;
    let reads = |limit: c_int| u8::try_from(limit).unwrap_or(u8::MAX);
    let shared = Port {
        device: device.name(),
        has_atomics: limits.atomic_cap != sys::ibv_atomic_cap::IBV_ATOMIC_NONE,
        max_reads_in: reads(limits.max_qp_rd_atom),
        max_reads_out: reads(limits.max_qp_init_rd_atom),
        is_soft_roce: limits.vendor_id == SOFT_ROCE_VENDOR,
        max_queue_pairs: limits.max_qp as usize,
        max_completions: limits.max_cqe as usize,
        max_region_bytes: limits.max_mr_size,
        ..Port::default()
    };
    let port = |number| query_port(&context, Port { number, ..shared.clone() });
    (1..=limits.phys_port_cnt).map(port).collect()
}

impl super::device::Device {
    /// One of its ports as it is now.
    pub fn query_port(&self, port: &Port) -> io::Result<Port> {
        query_port(&self.context, port.clone())
    }
}

/// Fills in all but the number of `port`, and what it shares with its device's other ports.
fn query_port(context: &DeviceContext, port: Port) -> io::Result<Port> {
    let number = port.number;
    // SAFETY: zeroes are valid attributes, which an older library fills only in part.
    let mut attributes: sys::ibv_port_attr = unsafe { std::mem::zeroed() };
    // SAFETY: the context is open.
    check(unsafe { sys::ibv_query_port(context.context().as_ptr(), number, &mut attributes) })?;
    let is_active = attributes.state == sys::ibv_port_state::IBV_PORT_ACTIVE;
    let is_infiniband = attributes.link_layer != sys::IBV_LINK_LAYER_ETHERNET;
    // The binding's query of the whole table overflows on a NIC that shows its switch's ports,
    // of which there can be 255.
    let gids = (0..=u8::MAX).take(if is_active { attributes.gid_tbl_len as usize } else { 0 });
    let partitions = 0..if is_active && is_infiniband { attributes.pkey_tbl_len } else { 0 };
    Ok(Port {
        is_active,
        is_infiniband,
        lid: attributes.lid,
        partition: first_full_partition(context, number, partitions),
        needs_route: attributes.flags & ROUTE_REQUIRED != 0,
        mtu: 128 << attributes.active_mtu.clamp(1, 5),
        megabits_per_second: megabits_per_second(&attributes),
        max_message_bytes: attributes.max_msg_sz as usize,
        gids: gids.filter_map(|index| gid(context, number, index, is_infiniband)).collect(),
        ..port
    })
}

fn gid(context: &DeviceContext, port: u8, index: u8, is_infiniband: bool) -> Option<Gid> {
    let address = context.query_gid(port, index.into()).ok().filter(|it| !it.is_zero())?;
    let kind = match is_infiniband {
        true => GidKind::InfiniBand,
        false => match context.query_gid_type(port, index.into()).ok()? {
            sys::IBV_GID_TYPE_SYSFS_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        },
    };
    Some(Gid { index, kind, address: address.into() })
}

/// On a partitioned fabric, a host is usually a limited member of the first, which is the default.
fn first_full_partition(
    context: &DeviceContext,
    port: u8,
    mut indices: Range<u16>,
) -> Option<(u16, u16)> {
    indices.find_map(|index| {
        let mut key = 0;
        // SAFETY: the context is open, and the call writes one key.
        let status = unsafe {
            sys::ibv_query_pkey(context.context().as_ptr(), port, index.into(), &mut key)
        };
        // The bit alone is an empty entry.
        (status == 0 && u16::from_be(key) > FULL_MEMBER).then_some((index, u16::from_be(key)))
    })
}

fn megabits_per_second(port: &sys::ibv_port_attr) -> u32 {
    let width = match port.active_width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    let each = match port.active_speed_ex.max(port.active_speed.into()) {
        0 | 1 => 2_500,
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        _ => 200_000,
    };
    width * each
}
