//! Tells a silent network from a rank that is only stopped or slow, whose kernel still answers
//! keep-alives (RFC 1122, section 4.2.3.6).
//!
//! `TCP_USER_TIMEOUT` cannot: it also ends a connection whose peer answers with a closed window.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::net::sockopt;

/// How often the links are looked at.
pub(crate) const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// A connection is stalled once the peer's host has answered nothing for this long.
const SILENCE_LIMIT: Duration = Duration::from_secs(1);
/// A closed window is probed ever more rarely, so a long silence alone proves nothing.
const UNANSWERED_TRIES: u8 = 3;

/// When the kernel probes a quiet connection, and when it gives up.
#[derive(Clone, Copy)]
pub(crate) struct KeepAlive {
    idle_seconds: u64,
    interval_seconds: u64,
    probes: u32,
}

impl KeepAlive {
    /// A handshake waits for a rank for ever, but for a silent host only a few seconds.
    pub const HANDSHAKE: Self = Self { idle_seconds: 1, interval_seconds: 1, probes: 2 };
    /// An idle link is stalled after about 15 s of silence, and its connection fails after 30 s.
    pub const DATA: Self = Self { idle_seconds: 10, interval_seconds: 2, probes: 10 };
    /// A lifeline keeps its place in a firewall's table, and outlasts an hour of silence. Linux
    /// allows no more probes than these.
    pub const LIFELINE: Self = Self { idle_seconds: 30, interval_seconds: 30, probes: 127 };
    /// The same with a probe at once, which a host that has forgotten it answers with a reset.
    pub const DOUBTED_LIFELINE: Self = Self { idle_seconds: 1, ..Self::LIFELINE };

    pub fn apply(self, socket: impl AsFd) -> rustix::io::Result<()> {
        sockopt::set_tcp_keepcnt(&socket, self.probes)?;
        sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(self.interval_seconds))?;
        sockopt::set_tcp_keepidle(&socket, Duration::from_secs(self.idle_seconds))?;
        sockopt::set_socket_keepalive(&socket, true)
    }
}

/// Whether the kernel tries in vain to reach the peer's host. Its tries get rarer, up to two
/// minutes apart, so a new connection will notice the end of the outage sooner.
///
/// If it `was_stalled`, only an answer ends that. Packets may still arrive in the other direction.
pub(crate) fn is_stalled(socket: impl AsFd, was_stalled: bool) -> bool {
    let (socket, mut len) = (socket.as_fd(), size_of::<libc::tcp_info>() as libc::socklen_t);
    // SAFETY: the structure holds only integers, and the kernel writes at most `len` bytes of it.
    // After a failure it is all zeroes, which is a live link.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let into = (&raw mut info).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len);
        info
    };
    info.tcpi_retransmits.max(info.tcpi_probes) >= UNANSWERED_TRIES
        && (was_stalled || Duration::from_millis(info.tcpi_last_ack_recv.into()) >= SILENCE_LIMIT)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_quiet_connection_is_probed_and_is_not_stalled() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        KeepAlive::DATA.apply(&socket).unwrap();
        assert!(sockopt::socket_keepalive(&socket).unwrap());
        assert_eq!(sockopt::tcp_keepidle(&socket), Ok(Duration::from_secs(10)));
        std::thread::sleep(SILENCE_LIMIT * 11 / 10);
        assert!(!is_stalled(&socket, false) && !is_stalled(&socket, true));
    }
}
