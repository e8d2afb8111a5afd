//! Connects a rank to its witnesses over TCP, so that they get proof of its end from the start.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

use allfold_backend_tcp::TcpTransport;
use allfold_transport_core::{Arm, Error, ErrorKind, Event, Peer, Result, Transport};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Every rank is listening by now, so a refusal that lasts this long is a firewall's, or shows
/// that the address leads elsewhere.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// Blocks until the link to each of `witnesses` is up. They must do the same.
pub(super) fn connect(
    transport: &mut TcpTransport,
    witnesses: &[Peer],
    timeout: Duration,
) -> Result<()> {
    let (start, mut events) = (Instant::now(), Vec::new());
    // Why each interrupted link is, and when to give up on it.
    let mut outages = BTreeMap::new();
    witnesses.iter().for_each(|&peer| transport.connect(peer));
    loop {
        transport.poll(&mut events);
        for event in events.drain(..) {
            match event {
                Event::Lost { peer, cause, .. } => return Err(unreachable(peer, &cause)),
                Event::Interrupted { peer, cause, is_refused } => {
                    let limit =
                        if is_refused { start.elapsed() + REFUSAL_TIMEOUT } else { timeout };
                    outages.insert(peer, (limit.min(timeout), cause));
                }
                Event::Resumed(peer) => _ = outages.remove(&peer),
                _ => {}
            }
        }
        let Some(&waited_for) = witnesses.iter().find(|&&peer| !transport.is_connected(peer))
        else {
            return Ok(());
        };
        let (peer, limit, cause) = match outages.iter().min_by_key(|(_, (limit, _))| *limit) {
            Some((&peer, (limit, cause))) => (peer, *limit, cause.as_str()),
            None => (waited_for, timeout, "it has not answered in time"),
        };
        let left = limit.checked_sub(start.elapsed()).ok_or_else(|| unreachable(peer, cause))?;
        sleep(transport, left);
    }
}

fn sleep(transport: &mut TcpTransport, limit: Duration) {
    if transport.arm(Waker::noop()) == Arm::Armed
        && let Some(descriptor) = transport.descriptor()
    {
        let limit = Timespec::try_from(limit).ok();
        let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], limit.as_ref());
    }
}

fn unreachable(peer: Peer, cause: &str) -> Error {
    let message = format!(
        "cannot connect to rank {} over TCP: {cause}. Every rank must be able to reach every \
         other at any port. Check the firewall, or choose another network with ALLFOLD_INTERFACE",
        peer.0
    );
    Error::new(ErrorKind::Unavailable, message).blaming([peer.index()])
}
