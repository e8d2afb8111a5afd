//! Which ports to use, and with which GID and MTU.

use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind, Result, wording};

use crate::ibv::{Gid, GidKind, Inventory, Port};
use crate::{MAX_RAILS, VerbsConfig};

/// No transfer is split finer, so an aligned word is never split.
pub(crate) const MIN_MESSAGE_BYTES: usize = 256;

/// Long enough for a congested fabric. It is rounded down to 1.07 s.
const ACK_TIMEOUT: Duration = Duration::from_millis(1100);

/// A port as this rank uses it.
#[derive(Debug, Clone)]
pub(crate) struct SelectedPort {
    pub port: Port,
    pub gid: Gid,
    pub mtu: u32,
    pub max_message_bytes: usize,
    pub ack_timeout: Duration,
    is_gid_named: bool,
}

impl SelectedPort {
    /// Takes the addresses of `port`, which is this one as it is now. Returns whether it is usable.
    ///
    /// An interface that comes back may have its GID at another index, or have another address.
    /// For a while it may have only GIDs of a kind that the peers do not use.
    pub fn follow(&mut self, port: Port) -> bool {
        let (old, gids) = (self.gid, || port.gids.iter().copied());
        let same = gids().find(|gid| (gid.kind, gid.address) == (old.kind, old.address));
        let gid = same.or_else(|| match self.is_gid_named {
            true => gids().find(|gid| gid.index == old.index),
            false => gids().find(|gid| demerit(gid) == demerit(&old)),
        });
        let Some(gid) = gid.filter(|_| port.is_active && port.mtu >= self.mtu) else {
            return false;
        };
        (self.port, self.gid) = (port, gid);
        true
    }
}

pub(crate) fn select_ports(
    inventory: &Inventory,
    config: &VerbsConfig,
) -> Result<Vec<SelectedPort>> {
    if let Some(mtu) = config.mtu.filter(|it| !it.is_power_of_two() || !(256..=4096).contains(it)) {
        return Err(invalid(format!("{mtu} is no verbs MTU: use 256, 512, 1024, 2048 or 4096")));
    }
    if config.max_message_bytes.is_some_and(|bytes| bytes < MIN_MESSAGE_BYTES) {
        return Err(invalid(format!("max_message_bytes must be at least {MIN_MESSAGE_BYTES}")));
    }
    let ports = match &config.ports {
        Some(names) if !inventory.ports.is_empty() => named(inventory, names)?,
        _ => best(inventory)?,
    };
    ports.into_iter().map(|port| configure(port, config)).collect()
}

fn is_usable(port: &Port) -> bool {
    port.is_active && !port.gids.is_empty()
}

/// The fastest usable ports. A slower one is usually for management or storage.
fn best(inventory: &Inventory) -> Result<Vec<&Port>> {
    let merit = |port: &Port| {
        let is_routable = port.is_infiniband || port.gids.iter().any(is_routable);
        (is_routable, port.megabits_per_second, port.is_infiniband)
    };
    let mut ports: Vec<_> = inventory.ports.iter().filter(|port| is_usable(port)).collect();
    let Some(top) = ports.iter().map(|port| merit(port)).max() else {
        return Err(unavailable("no RDMA port is usable", inventory));
    };
    ports.retain(|port| merit(port) == top);
    // The same order on every host, with mlx5_2 before mlx5_10.
    ports.sort_by_key(|&port| (port.device.len(), &port.device, port.number));
    ports.truncate(MAX_RAILS);
    Ok(ports)
}

fn named<'a>(inventory: &'a Inventory, names: &str) -> Result<Vec<&'a Port>> {
    let mut ports: Vec<&Port> = Vec::new();
    for name in names.split(',').map(str::trim) {
        let is_meant = |port: &&Port| port.device == name || port.to_string() == name;
        let mut meant =
            inventory.ports.iter().filter(is_meant).filter(|it| is_usable(it)).peekable();
        if meant.peek().is_none() {
            return Err(unavailable(&format!("{name:?} names no usable RDMA port"), inventory));
        }
        for port in meant {
            if ports.iter().any(|&earlier| std::ptr::eq(earlier, port)) {
                return Err(invalid(format!("the verbs ports {names:?} name {port} twice")));
            }
            ports.push(port);
        }
    }
    if ports.len() > MAX_RAILS {
        return Err(invalid(format!("the verbs ports {names:?} are more than {MAX_RAILS}")));
    }
    Ok(ports)
}

fn configure(port: &Port, config: &VerbsConfig) -> Result<SelectedPort> {
    let gid = match config.gid_index {
        Some(index) => *port.gids.iter().find(|gid| gid.index == index).ok_or_else(|| {
            let valid = wording::list(&port.gids);
            invalid(format!("{port} has no GID at index {index}: the valid ones are {valid}"))
        })?,
        None => *port
            .gids
            .iter()
            .min_by_key(|gid| (demerit(gid), gid.index))
            .expect("the port is usable"),
    };
    let mtu = config.mtu.unwrap_or(port.mtu);
    if mtu > port.mtu {
        return Err(invalid(format!("{port} has an MTU of {}, which is below {mtu}", port.mtu)));
    }
    let max_message_bytes =
        config.max_message_bytes.unwrap_or(usize::MAX).min(port.max_message_bytes);
    let ack_timeout = config.ack_timeout.unwrap_or(ACK_TIMEOUT);
    let is_gid_named = config.gid_index.is_some();
    Ok(SelectedPort { port: port.clone(), gid, mtu, max_message_bytes, ack_timeout, is_gid_named })
}

fn is_routable(gid: &Gid) -> bool {
    let is_link_local = match gid.address.to_ipv4_mapped() {
        Some(address) => address.is_link_local(),
        None => gid.address.is_unicast_link_local(),
    };
    gid.kind == GidKind::RoceV2 && !is_link_local
}

/// Both ends need the same version of RoCE and of IP, so every host prefers the same.
fn demerit(gid: &Gid) -> [bool; 3] {
    let is_ipv6 = gid.address.to_ipv4_mapped().is_none();
    [!is_routable(gid), gid.kind == GidKind::RoceV1, is_ipv6]
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

fn unavailable(problem: &str, inventory: &Inventory) -> Error {
    let states = inventory.ports.iter().map(|port| match port {
        port if is_usable(port) => format!("{port} is active"),
        port if port.is_active => format!("{port} has no GID"),
        port => format!("{port} is down"),
    });
    let message = match wording::list(states.chain(inventory.refusals.iter().cloned())) {
        none if none.is_empty() => "libibverbs finds no RDMA device: is the NIC's provider \
                                    installed, and is /dev/infiniband visible here?"
            .to_owned(),
        states => format!("{problem}: {states}"),
    };
    Error::new(ErrorKind::Unavailable, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(device: &str, gigabits: u32, gids: &[(GidKind, &str)]) -> Port {
        let gid = |(&(kind, address), index): (&(GidKind, &str), u8)| Gid {
            index,
            kind,
            address: address.parse().unwrap(),
        };
        Port {
            device: device.to_owned(),
            number: 1,
            is_active: true,
            is_infiniband: gids[0].0 == GidKind::InfiniBand,
            mtu: 1024,
            megabits_per_second: 1000 * gigabits,
            gids: gids.iter().zip(0..).map(gid).collect(),
            ..Port::default()
        }
    }

    fn roce(addresses: &[&'static str]) -> Inventory {
        let versions = |&address| [(GidKind::RoceV1, address), (GidKind::RoceV2, address)];
        let gids: Vec<_> = addresses.iter().flat_map(versions).collect();
        Inventory { ports: vec![port("mlx5_0", 100, &gids)], refusals: Vec::new() }
    }

    fn cluster() -> Inventory {
        let infiniband = |name, gigabits| port(name, gigabits, &[(GidKind::InfiniBand, "fe80::1")]);
        let down = Port { is_active: false, ..infiniband("mlx5_3", 400) };
        let fast = [infiniband("mlx5_10", 400), infiniband("mlx5_2", 400), down];
        let mut inventory = roce(&["::ffff:192.0.2.1"]);
        inventory.ports.extend(fast.into_iter().chain([infiniband("mlx5_4", 100)]));
        inventory
    }

    fn ports(names: Option<&str>) -> Result<Vec<String>> {
        let config = VerbsConfig { ports: names.map(str::to_owned), ..VerbsConfig::default() };
        Ok(select_ports(&cluster(), &config)?.iter().map(|it| it.port.to_string()).collect())
    }

    #[test]
    fn each_host_finds_its_routable_gid() {
        let gid =
            |addresses| select_ports(&roce(addresses), &VerbsConfig::default()).unwrap()[0].gid;
        assert_eq!(gid(&["fe80::1", "::ffff:192.0.2.1"]).index, 3);
        let many = ["fe80::2", "::ffff:169.254.0.2", "2001:db8::2", "::ffff:192.0.2.2"];
        assert_eq!(gid(&many).index, 7);
        assert_eq!(gid(&["fe80::1"]).index, 1);
    }

    #[test]
    fn a_port_that_comes_back_is_used_once_it_has_a_gid_like_its_last() {
        const OLD: &str = "::ffff:192.0.2.1";
        const NEW: &str = "::ffff:192.0.2.9";
        let index_after = |gid_index, port: Port| {
            let config = VerbsConfig { gid_index, ..VerbsConfig::default() };
            let mut selected = select_ports(&roce(&[OLD]), &config).unwrap().remove(0);
            selected.follow(port).then_some(selected.gid.index)
        };
        let with = |addresses| roce(addresses).ports.remove(0);
        assert_eq!(index_after(None, with(&["fe80::1", NEW, OLD])), Some(5));
        assert_eq!(index_after(None, with(&["fe80::1", NEW])), Some(3));
        assert_eq!(index_after(None, with(&["fe80::1", "2001:db8::2"])), None);
        assert_eq!(index_after(Some(1), with(&["fe80::1", NEW])), Some(1));
        assert_eq!(index_after(None, Port { mtu: 512, ..with(&[OLD]) }), None);
        assert_eq!(index_after(None, Port { is_active: false, ..with(&[OLD]) }), None);
    }

    #[test]
    fn the_fastest_ports_are_chosen_unless_some_are_named() {
        assert_eq!(ports(None).unwrap(), ["mlx5_2:1", "mlx5_10:1"]);
        assert_eq!(ports(Some("mlx5_4:1, mlx5_2")).unwrap(), ["mlx5_4:1", "mlx5_2:1"]);
    }

    #[test]
    fn a_wrong_override_says_what_is_valid() {
        for name in ["mlx5_3", "mlx5_2:2", "mlx5_1", ""] {
            let error = ports(Some(name)).unwrap_err().to_string();
            assert!(error.contains("mlx5_2:1 is active, mlx5_3:1 is down"), "{error}");
        }
        assert!(ports(Some("mlx5_2,mlx5_2:1")).unwrap_err().to_string().contains("twice"));
        let refusal =
            |config| select_ports(&roce(&["::ffff:192.0.2.1"]), &config).unwrap_err().to_string();
        let gid = refusal(VerbsConfig { gid_index: Some(5), ..VerbsConfig::default() });
        assert!(gid.ends_with("0 (RoCE v1, 192.0.2.1) and 1 (RoCE v2, 192.0.2.1)"), "{gid}");
        for (mtu, words) in [(1500, "use 256, 512"), (4096, "has an MTU of 1024")] {
            assert!(refusal(VerbsConfig { mtu: Some(mtu), ..Default::default() }).contains(words));
        }
    }
}
