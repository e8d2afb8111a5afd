//! What a listener tells its caller, through NCCL's own bootstrap network.

use std::net::IpAddr;
use std::sync::LazyLock;

use allfold::{Backend, Error, ErrorKind, Result};
use allfold_nccl_abi::HANDLE_BYTES;
use allfold_transport_core::JobKey;
use bytemuck::{Pod, Zeroable};

use crate::boundary::invalid;
use crate::device::Device;

/// Its last byte is the version of all that the plugin's two ends say to each other.
const MAGIC: [u8; 2] = [0xAF, 1];
const BACKENDS: [Backend; 3] = [Backend::Tcp, Backend::Verbs, Backend::Ucx];
const ADDRESS_BYTES: usize = 72;

/// Tells this process from all others. Two containers may agree in host name and pid.
static PROCESS: LazyLock<u64> =
    LazyLock::new(|| bytemuck::pod_read_unaligned(&JobKey::random().0[..8]));

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::net) struct Handle {
    magic: [u8; 2],
    backend: u8,
    allows_tcp: u8,
    is_v6: u8,
    address_count: u8,
    pub port: u16,
    pub process: u64,
    pub offer: u64,
    pub secret: [u8; 32],
    addresses: [u8; ADDRESS_BYTES],
}

const _: () = assert!(size_of::<Handle>() == HANDLE_BYTES);

impl Handle {
    pub(super) fn new(device: &Device, port: u16, secret: JobKey) -> Self {
        let ips = &device.network.addresses;
        let is_v6 = ips[0].is_ipv6();
        let mut octets = ips.iter().flat_map(|ip| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        });
        Self {
            magic: MAGIC,
            backend: BACKENDS.iter().position(|&it| it == device.backend).unwrap_or(0) as u8,
            allows_tcp: device.allows_tcp().into(),
            is_v6: is_v6.into(),
            address_count: ips.len() as u8,
            port,
            // A forked child has its parent's number.
            process: *PROCESS ^ u64::from(std::process::id()),
            offer: device.offer,
            secret: secret.0,
            addresses: std::array::from_fn(|_| octets.next().unwrap_or(0)),
        }
    }

    /// As many of the listener's addresses as there was room for.
    pub(super) fn ips(&self) -> Vec<IpAddr> {
        let count = self.address_count.into();
        match self.is_v6 {
            0 => {
                self.addresses.as_chunks::<4>().0.iter().take(count).map(|&it| it.into()).collect()
            }
            _ => {
                self.addresses.as_chunks::<16>().0.iter().take(count).map(|&it| it.into()).collect()
            }
        }
    }

    /// Whether both ends let TCP carry the connection.
    pub(super) fn allows_tcp(&self, device: &Device) -> bool {
        self.allows_tcp != 0 && device.allows_tcp()
    }

    /// What the listener and `device` should try first.
    pub(super) fn agree(&self, device: &Device) -> Result<Backend> {
        match BACKENDS.get(usize::from(self.backend)).filter(|_| self.magic == MAGIC) {
            Some(&theirs) if theirs == device.backend => Ok(theirs),
            Some(_) if self.allows_tcp(device) => Ok(Backend::Tcp),
            Some(theirs) => {
                let message = format!(
                    "this rank uses {} and its peer uses {theirs}; give all ranks the same \
                     ALLFOLD_BACKEND",
                    device.backend
                );
                Err(Error::new(ErrorKind::Mismatch, message))
            }
            None => Err(invalid(
                "the handle is from another plugin or version; give all ranks the same NCCL_NET \
                 and the same library",
            )),
        }
    }
}
