//! Which job this process belongs to, according to the user or the launcher.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use allfold_transport_core::Result;

use crate::options::{Environment, invalid};

/// The most ranks that a job may have.
pub(super) const MAX_RANKS: usize = 1 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Job {
    Alone,
    /// Several ranks, which meet at a store that rank 0 serves.
    Served {
        rank: u32,
        size: u32,
        address: Address,
    },
}

impl Job {
    pub(crate) fn find(
        rank_and_size: Option<(usize, usize)>,
        address: Option<&str>,
        environment: &Environment,
    ) -> Result<Self> {
        let rank_and_size = match rank_and_size {
            Some(given) => Some(given),
            None => both(environment, ("RANK", parse_count), ("WORLD_SIZE", parse_count))?,
        };
        let find_address = || match address {
            Some(text) => Address::parse(text).map(Some),
            None => both(environment, ("MASTER_ADDR", parse_host), ("MASTER_PORT", parse_port))
                .map(|found| found.map(|(host, port)| Address { host, port })),
        };
        let Some((rank, size)) = rank_and_size else {
            return match find_address()? {
                None => Ok(Self::Alone),
                Some(address) => Err(invalid(format!(
                    "the job meets at {address}, but this process has no rank; \
                     set RANK and WORLD_SIZE, or call Options::rank"
                ))),
            };
        };
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(invalid(format!("a job has 1 to {MAX_RANKS} ranks, not {size}")));
        }
        if rank >= size {
            return Err(invalid(format!(
                "there is no rank {rank} in a job of size {size}; ranks count from 0"
            )));
        }
        if size == 1 {
            return Ok(Self::Alone);
        }
        let address = find_address()?.ok_or_else(|| {
            invalid(format!(
                "a job of {size} ranks needs a place to meet; \
                 set MASTER_ADDR and MASTER_PORT, or call Options::address"
            ))
        })?;
        Ok(Self::Served { rank: rank as u32, size: size as u32, address })
    }
}

/// Where rank 0 serves the store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
}

impl Address {
    fn parse(text: &str) -> Result<Self> {
        let parts = text.rsplit_once(':').ok_or_else(|| invalid("expected host:port"));
        parts
            .and_then(|(host, port)| Ok(Self { host: parse_host(host)?, port: parse_port(port)? }))
            .map_err(|error| error.within(format_args!("the address {text:?}")))
    }

    /// The loopback address that was written, which means that the job is local.
    ///
    /// What a name resolves to says nothing: Debian maps a host's own name to 127.0.1.1.
    pub(super) fn loopback(&self) -> Option<IpAddr> {
        if self.host.eq_ignore_ascii_case("localhost") {
            return Some(Ipv4Addr::LOCALHOST.into());
        }
        self.host.parse().ok().filter(IpAddr::is_loopback)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Reads two variables that make sense only together.
fn both<A, B>(
    environment: &Environment,
    (first, parse_first): (&str, impl FnOnce(&str) -> Result<A>),
    (second, parse_second): (&str, impl FnOnce(&str) -> Result<B>),
) -> Result<Option<(A, B)>> {
    let half =
        |set, unset| invalid(format!("{set} is set but {unset} is not; set both or neither"));
    match (environment.parse(first, parse_first)?, environment.parse(second, parse_second)?) {
        (Some(_), None) => Err(half(first, second)),
        (None, Some(_)) => Err(half(second, first)),
        (first, second) => Ok(first.zip(second)),
    }
}

fn parse_count(text: &str) -> Result<usize> {
    text.parse().map_err(|_| invalid(format!("expected a whole number from 0 to {MAX_RANKS}")))
}

fn parse_port(text: &str) -> Result<u16> {
    let port = text.parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| invalid("expected a port from 1 to 65535"))
}

fn parse_host(text: &str) -> Result<String> {
    let host = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    if host.parse::<IpAddr>().is_ok() || (is_name && !host.is_empty()) {
        Ok(host.to_owned())
    } else {
        Err(invalid("expected a host name or an IP address"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment(line: &str) -> Environment {
        Environment::new(line.split(' ').filter_map(|pair| pair.split_once('=')))
    }

    #[test]
    fn the_options_and_the_launcher_each_give_a_part() {
        let launcher = environment("RANK=1 WORLD_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=29500");
        let served = |rank, size, host: &str, port| {
            Ok(Job::Served { rank, size, address: Address { host: host.into(), port } })
        };
        assert_eq!(Job::find(None, None, &launcher), served(1, 4, "node0", 29500));
        assert_eq!(Job::find(Some((0, 2)), None, &launcher), served(0, 2, "node0", 29500));
        assert_eq!(Job::find(None, Some("[::1]:7"), &launcher), served(1, 4, "::1", 7));
        assert_eq!(Job::find(Some((0, 1)), None, &launcher), Ok(Job::Alone));
        assert_eq!(Job::find(None, None, &environment("RANK=")), Ok(Job::Alone));
    }

    #[test]
    fn a_partial_or_bad_set_is_explained() {
        for (line, expected) in [
            ("RANK=0", "RANK is set but WORLD_SIZE is not"),
            ("RANK=0 WORLD_SIZE=2", "set MASTER_ADDR and MASTER_PORT"),
            ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "MASTER_PORT is set but MASTER_ADDR is not"),
            ("MASTER_ADDR=a MASTER_PORT=1", "has no rank"),
            ("RANK=-1 WORLD_SIZE=2", "RANK=\"-1\": expected a whole number"),
            ("RANK=2 WORLD_SIZE=2", "no rank 2 in a job of size 2"),
            ("RANK=0 WORLD_SIZE=0", "1 to 1048576 ranks, not 0"),
            ("RANK=0 WORLD_SIZE=1048577", "1 to 1048576 ranks, not 1048577"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=0", "port from 1 to 65535"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a:1 MASTER_PORT=1", "expected a host name"),
        ] {
            let error = Job::find(None, None, &environment(line)).unwrap_err();
            assert!(error.to_string().contains(expected), "{line}: {error}");
        }
    }
}
