//! A middlebox on loopback, which the test's own thread drives.
//!
//! Its kernel acknowledges what it has yet to pass on, as no router does. So bytes are lost only
//! as on a real network if it is idle when it resets, or has been silent since it was. It keeps each
//! dialler's port unless it is told not to, so that the ranks take it for a router.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use allfold_backend_tcp::handshake::{Hello, Purpose};
use rustix::net::{self, AddressFamily, SocketType, sockopt};

use super::LOOPBACK;

/// Has the kernel drop every packet for `socket`, or no longer.
fn deafen(socket: &impl AsRawFd, is_deaf: bool) {
    let mut drop_all = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &raw mut drop_all };
    let option = if is_deaf { libc::SO_ATTACH_FILTER } else { libc::SO_DETACH_FILTER };
    let (value, len) = ((&raw const program).cast(), size_of_val(&program) as libc::socklen_t);
    // SAFETY: the kernel copies the program during the call.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, value, len) };
    assert!(status == 0 || !is_deaf);
}

/// Calls `target` from `port`, on a loopback address that no other relay has.
fn call_from(port: u16, target: SocketAddr) -> TcpStream {
    static CALLS: AtomicU16 = AtomicU16::new(1);
    let [high, low] = CALLS.fetch_add(1, Ordering::Relaxed).to_be_bytes();
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::new(127, 1, high, low), port))).unwrap();
    net::connect(&socket, &target).unwrap();
    socket.into()
}

struct Relay {
    /// To the dialler, and to the listener.
    ends: [TcpStream; 2],
    /// What has come from each end and has not been passed on.
    held: [Vec<u8>; 2],
    /// The dialler's first bytes.
    opening: Vec<u8>,
    is_deaf: bool,
    /// It ends with FINs, not resets.
    is_closing: bool,
}

impl Relay {
    fn purpose(&self) -> Option<Purpose> {
        let flags = self.opening.get(Hello::LEN)?;
        Some(if flags & 2 == 0 { Purpose::Data } else { Purpose::Lifeline })
    }

    /// Returns false once an end has been reset.
    fn pump(&mut self) -> bool {
        [0, 1].into_iter().all(|from| {
            let held = &mut self.held[from];
            let read = self.ends[from].read_to_end(held);
            if from == 0 && self.opening.len() <= Hello::LEN {
                self.opening.extend(&*held);
            }
            let written =
                if held.is_empty() { 0 } else { self.ends[1 - from].write(held).unwrap_or(0) };
            held.drain(..written);
            if read.is_ok() && held.is_empty() {
                let _ = self.ends[1 - from].shutdown(Shutdown::Write);
            }
            !read.is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
        })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        for end in &self.ends {
            sockopt::set_socket_linger(end, (!self.is_closing).then_some(Duration::ZERO)).unwrap();
        }
    }
}

pub struct Proxy {
    listener: TcpListener,
    target: SocketAddr,
    relays: Vec<Relay>,
    /// It resets each new connection.
    pub is_refusing: bool,
    /// It calls from ports of its own, as real proxies do.
    pub changes_ports: bool,
}

impl Proxy {
    pub fn new(target: SocketAddr) -> Self {
        let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { listener, target, relays: Vec::new(), is_refusing: false, changes_ports: false }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.local_addr().unwrap()
    }

    pub fn pump(&mut self) {
        while let Ok((dialler, from)) = self.listener.accept() {
            sockopt::set_socket_linger(&dialler, self.is_refusing.then_some(Duration::ZERO))
                .unwrap();
            if !self.is_refusing {
                // Below the ports that the kernel gives diallers.
                let port = if self.changes_ports { from.port() / 2 } else { from.port() };
                let ends = [dialler, call_from(port, self.target)];
                for end in &ends {
                    end.set_nonblocking(true).unwrap();
                    end.set_nodelay(true).unwrap();
                }
                let (held, opening) = Default::default();
                self.relays.push(Relay { ends, held, opening, is_deaf: false, is_closing: false });
            }
        }
        self.relays.retain_mut(|relay| relay.is_deaf || relay.pump());
    }

    pub fn has(&self, purpose: Purpose) -> bool {
        self.relays.iter().any(|relay| relay.purpose() == Some(purpose))
    }

    pub fn reset(&mut self, purpose: Purpose) {
        self.relays.retain(|relay| relay.purpose() != Some(purpose));
    }

    /// Closes the connections for `purpose` in good order, as after a limit on idle time.
    pub fn close(&mut self, purpose: Purpose) {
        self.relays.retain_mut(|relay| {
            relay.is_closing = relay.purpose() == Some(purpose);
            !relay.is_closing
        });
    }

    /// Drops every packet of the present connections for `purpose`, for good.
    pub fn silence(&mut self, purpose: Purpose) {
        for relay in self.relays.iter_mut().filter(|relay| relay.purpose() == Some(purpose)) {
            relay.ends.iter().for_each(|end| deafen(end, true));
            relay.is_deaf = true;
        }
    }

    /// Drops the packets that ask for a connection, or no longer.
    pub fn ignore_dials(&mut self, ignores: bool) {
        deafen(&self.listener, ignores);
    }
}
