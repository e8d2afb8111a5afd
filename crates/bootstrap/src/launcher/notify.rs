//! Tells `allfold run` that a replacement has joined other ranks. It ends one that never does.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::options::Environment;

pub(crate) fn notify_launcher(environment: &Environment) {
    let Some(name) = environment.bytes("ALLFOLD_NOTIFY_SOCKET") else { return };
    // The launcher closes its socket after the first datagram, and a process may join many jobs.
    let _unheard = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to_addr(b"joined", &SocketAddr::from_abstract_name(name)?)
    });
}
