//! The links of this process, which later connections find and share.
//!
//! A link lasts until its sender has closed its last connection. The receiver's end waits for that,
//! since another connection may be on its way.

use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};

use allfold::{Backend, Error, ErrorKind, Result};
use allfold_backend_tcp::{OUTAGE_LIMIT, TcpEndpoint, TcpTransport};
use allfold_transport_core::{JobKey, Peer, Transport};
use bytemuck::{Pod, Zeroable};
use rustix_futex_sync::Mutex;

use super::handle::Handle;
use crate::contact::Contact;
use crate::device::Device;
use crate::net::link::{Channel, Link, RECEIVER, SENDER};

/// What the receiver needs to open its end of a link.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct LinkAddress {
    /// Of the TCP connection that is the link, or else is the side channel of verbs or UCX.
    contact: Contact,
    is_tcp: u32,
    endpoint_info: u64,
}

impl LinkAddress {
    /// Hides the link's secret under that of one `listener`, or reveals it again.
    pub fn masked(mut self, listener: &Contact) -> Self {
        let mask = JobKey(listener.secret).prove(&[b"link"]);
        self.contact.secret.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
        self
    }

    pub fn backend(&self, device: &Device) -> Backend {
        if self.is_tcp != 0 { Backend::Tcp } else { device.backend }
    }
}

struct Outgoing {
    /// The receiver's process and endpoint info, and the back end.
    key: (u64, u64, Backend),
    address: LinkAddress,
    link: Weak<Mutex<Link>>,
}

static OUTGOING: Mutex<Vec<Outgoing>> = Mutex::new(Vec::new());
static INCOMING: Mutex<Vec<(LinkAddress, Arc<Mutex<Link>>)>> = Mutex::new(Vec::new());

/// A new channel to the process of `handle`.
pub(super) fn channel_to(
    device: &Device,
    handle: &Handle,
    backend: Backend,
) -> Result<(Channel, LinkAddress)> {
    let (mut links, key) = (OUTGOING.lock(), (handle.process, handle.endpoint_info, backend));
    links.retain(|it| it.link.strong_count() > 0);
    for known in links.iter().filter(|it| it.key == key) {
        if let Some(link) = known.link.upgrade().filter(|link| link.lock().is_open().is_ok()) {
            return Ok((Channel::open(link), known.address));
        }
    }
    let (tcp, contact) = listen(device, SENDER)?;
    let (link, endpoint_info) = open(device, backend, SENDER, handle.endpoint_info, tcp)?;
    let address = LinkAddress { contact, is_tcp: (backend == Backend::Tcp).into(), endpoint_info };
    links.push(Outgoing { key, address, link: Arc::downgrade(&link) });
    Ok((Channel::open(link), address))
}

/// The other end of such a channel.
pub(super) fn channel_from(device: &Device, address: LinkAddress, number: u32) -> Result<Channel> {
    let backend = address.backend(device);
    if backend == Backend::Tcp && !device.allows_tcp() {
        return Err(Error::new(ErrorKind::Protocol, "it chose a back end that was not offered"));
    }
    let mut links = INCOMING.lock();
    if let Some((_, link)) = links.iter().find(|(known, _)| *known == address) {
        return Channel::accept(link.clone(), number);
    }
    let tcp = dial(device, &address.contact, SENDER)?;
    let (link, _) = open(device, backend, RECEIVER, address.endpoint_info, tcp)?;
    links.push((address, link.clone()));
    Channel::accept(link, number)
}

/// Frees the links whose senders have gone.
pub(in crate::net) fn drop_closed_links() {
    INCOMING
        .lock()
        .retain(|(_, link)| Arc::strong_count(link) > 1 || link.lock().is_open().is_ok());
}

/// Rank `me` of a TCP transport of two ranks, and the contact with which the other can [`dial`] it.
pub(super) fn listen(device: &Device, me: Peer) -> Result<(TcpTransport, Contact)> {
    let (endpoint, secret) = (TcpEndpoint::bind(device.network.bound)?, JobKey::random());
    let contact = Contact::new(&device.network.addresses, endpoint.port(), secret);
    let transport = endpoint.into_transport(me, 2, secret, Box::new(|_| Vec::new()))?;
    Ok((transport.limiting_outages(OUTAGE_LIMIT), contact))
}

/// The other rank of that transport, which connects to `peer` when it first sends.
pub(super) fn dial(device: &Device, contact: &Contact, peer: Peer) -> Result<TcpTransport> {
    let (me, route) = (Peer(1 - peer.0), contact.route(&device.network));
    let endpoint = TcpEndpoint::bind(Ipv4Addr::LOCALHOST.into())?;
    let addresses = Box::new(move |_| route.clone());
    Ok(endpoint
        .into_transport(me, 2, JobKey(contact.secret), addresses)?
        .limiting_outages(OUTAGE_LIMIT))
}

/// One end of a link, and the info of its endpoint.
fn open(
    device: &Device,
    backend: Backend,
    me: Peer,
    their_info: u64,
    tcp: TcpTransport,
) -> Result<(Arc<Mutex<Link>>, u64)> {
    let mut infos = [their_info; 2];
    let mut transport: Box<dyn Transport> = Box::new(tcp);
    if backend != Backend::Tcp {
        let endpoint = device.network.open()?;
        infos[me.index()] = endpoint.capabilities();
        transport = endpoint.into_transport(me, &infos, transport)?;
    }
    Ok((Arc::new(Mutex::new(Link::new(transport, me))), infos[me.index()]))
}
