//! Non-blocking sockets and the epoll sets that watch them.

use std::ffi::c_int;
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::process::CloseOnFork;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::ioctl::{self, Getter, Opcode};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt,
};

use crate::connection::{Connection, Hangup};

type Result<T, E = Errno> = std::result::Result<T, E>;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// A socket of the family of `address`. Sockets accepted from it inherit `TCP_NODELAY`.
pub(crate) fn open(address: IpAddr) -> Result<CloseOnFork> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = CloseOnFork::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    if address.is_loopback() {
        // Nothing can congest there, and a default such as BBR paces bursts by timers.
        let _ = sockopt::set_tcp_congestion(&socket, "reno");
    }
    Ok(socket)
}

/// Starts to connect. Until that ends a write takes nothing, and a failure is the write's error.
pub(crate) fn dial(address: SocketAddr) -> Result<CloseOnFork> {
    let socket = open(address.ip())?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
        Err(error) => Err(error),
    }
}

pub(crate) fn accept(listener: impl AsFd) -> Result<CloseOnFork> {
    CloseOnFork::open(|| retry_on_intr(|| net::accept_with(&listener, FLAGS)))
}

/// A level-triggered epoll set.
#[derive(Clone)]
pub(crate) struct Poller(Arc<CloseOnFork>);

impl Poller {
    pub fn new() -> Result<Self> {
        Ok(Self(Arc::new(CloseOnFork::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?)))
    }

    /// Adds a descriptor that lives as long as the set.
    pub fn add(&self, source: impl AsFd, token: u64) -> Result<()> {
        epoll::add(self, source, EventData::new_u64(token), EventFlags::IN)
    }

    /// Replaces the contents of `ready` with what is ready now, up to its capacity.
    pub fn collect(&self, ready: &mut Vec<epoll::Event>) {
        ready.clear();
        // A wait of no time is never interrupted, and its other errors are for bad arguments.
        let _ = epoll::wait(self, spare_capacity(ready), Some(&Timespec::default()));
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A socket, and its place in an epoll set.
pub(crate) struct Socket {
    fd: CloseOnFork,
    poller: Poller,
    token: u64,
    interest: EventFlags,
}

impl Socket {
    pub fn new(fd: CloseOnFork, poller: &Poller, token: u64) -> Result<Self> {
        poller.add(&fd, token)?;
        Ok(Self { fd, poller: poller.clone(), token, interest: EventFlags::IN })
    }

    /// Leaves the present set for `poller`.
    pub fn move_to(&mut self, poller: &Poller, token: u64) -> Result<()> {
        epoll::delete(&self.poller, &self.fd)?;
        (self.poller, self.token) = (poller.clone(), token);
        epoll::add(poller, &self.fd, EventData::new_u64(token), self.interest)
    }

    pub fn interest(&self) -> EventFlags {
        self.interest
    }

    /// Sets what the socket is watched for, with a system call only if that changes.
    pub fn watch(&mut self, interest: EventFlags) -> Result<()> {
        if interest != self.interest {
            epoll::modify(&self.poller, &self.fd, EventData::new_u64(self.token), interest)?;
            self.interest = interest;
        }
        Ok(())
    }

    pub fn local_port(&self) -> Result<u16> {
        Ok(SocketAddr::try_from(net::getsockname(&self.fd)?)?.port())
    }

    /// Fails once the connection has been reset.
    pub fn peer_port(&self) -> Result<u16> {
        Ok(SocketAddr::try_from(net::getpeername(&self.fd)?.ok_or(Errno::NOTCONN)?)?.port())
    }

    /// Why epoll reported a hang-up.
    pub fn hangup(&self) -> Hangup {
        match sockopt::socket_error(&self.fd) {
            Ok(Ok(())) => Hangup::Closed,
            Ok(Err(error)) | Err(error) => error.into(),
        }
    }

    /// Sends the acknowledgement that the kernel is holding back for a reply to carry.
    pub fn acknowledge(&self) {
        // Only the peer's wait is at stake.
        let _ = sockopt::set_tcp_quickack(&self.fd, true);
    }
}

impl Connection for Socket {
    #[inline]
    fn read(&self, into: &mut [u8]) -> Result<usize, Hangup> {
        match retry_on_intr(|| net::recv(&self.fd, &mut *into, RecvFlags::empty())) {
            Ok((0, _)) => Err(Hangup::Closed),
            outcome => progress(outcome.map(|(count, _)| count)),
        }
    }

    #[inline]
    fn write(&self, bytes: &[u8]) -> Result<usize, Hangup> {
        progress(retry_on_intr(|| net::send(&self.fd, bytes, SendFlags::NOSIGNAL)))
    }

    fn write_parts(&self, parts: &[IoSlice<'_>]) -> Result<usize, Hangup> {
        let mut control = net::SendAncillaryBuffer::default();
        progress(retry_on_intr(|| net::sendmsg(&self.fd, parts, &mut control, SendFlags::NOSIGNAL)))
    }

    fn unacknowledged(&self) -> u64 {
        const SIOCOUTQ: Opcode = libc::TIOCOUTQ as Opcode;
        // SAFETY: on a socket, SIOCOUTQ writes one `int`, which the getter owns during the call.
        let queued = unsafe { ioctl::ioctl(&self.fd, Getter::<SIOCOUTQ, c_int>::new()) };
        // Where the kernel does not say, nothing is kept, and a reset that loses bytes ends the link.
        queued.map_or(0, |bytes| bytes as u64)
    }

    // Linux answers data for a socket that is shut both ways with a reset, not an acknowledgement.
    fn shut(&self) {
        let _ = net::shutdown(&self.fd, Shutdown::Both);
    }

    fn reset(&self) {
        let _ = sockopt::set_socket_linger(&self.fd, Some(Duration::ZERO));
        // Closing alone tells the peer nothing while a child that has yet to exec holds a copy.
        let _ = net::connect_unspec(&self.fd);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing leaves the socket in the set while a child that has yet to exec holds a copy.
        let _ = epoll::delete(&self.poller, &self.fd);
    }
}

#[inline]
fn progress(outcome: Result<usize>) -> Result<usize, Hangup> {
    match outcome {
        Err(Errno::AGAIN) => Ok(0),
        outcome => Ok(outcome?),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn accepted_sockets_send_without_delay() {
        let listener =
            TcpListener::from(open(Ipv4Addr::LOCALHOST.into()).unwrap().try_clone().unwrap());
        net::bind(&listener, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        net::listen(&listener, 1).unwrap();
        listener.set_nonblocking(false).unwrap();
        let _caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert_eq!(sockopt::tcp_nodelay(accept(&listener).unwrap()), Ok(true));
    }
}
