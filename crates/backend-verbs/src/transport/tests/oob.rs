//! An out-of-band transport in memory, which delivers when it is told to.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use allfold_transport_core::{
    Arm, Claim, Event, Frame, Header, LinkFacts, Peer, Post, Span, Transport,
};
use rustix::event::{EventfdFlags, eventfd};

const MAX_PAYLOAD: usize = 256;

/// What one rank has sent another.
#[derive(Default)]
pub struct Stream {
    pub frames: VecDeque<(Header, Vec<u8>)>,
    /// How many of them have arrived.
    pub arrived: usize,
    pub sent: usize,
    is_ended: bool,
}

#[derive(Default)]
pub struct Network {
    /// By sender and receiver.
    pub streams: BTreeMap<(Peer, Peer), Stream>,
    pub events: BTreeMap<Peer, Vec<Event>>,
}

impl Network {
    pub fn stream(&mut self, from: usize, to: usize) -> &mut Stream {
        self.streams.entry((Peer(from as u32), Peer(to as u32))).or_default()
    }

    pub fn tell(&mut self, rank: usize, event: Event) {
        self.events.entry(Peer(rank as u32)).or_default().push(event);
    }

    pub fn deliver_all(&mut self) {
        self.streams.values_mut().for_each(|stream| stream.arrived = stream.frames.len());
    }
}

#[derive(Clone, Default)]
pub struct Oob(Arc<Mutex<Network>>);

impl Oob {
    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.0.lock().unwrap()
    }

    pub fn transport(&self, me: Peer) -> Box<dyn Transport> {
        let silent = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        Box::new(End { me, oob: self.clone(), silent, buffer: [0; MAX_PAYLOAD / 8], claimed: 0 })
    }
}

struct End {
    me: Peer,
    oob: Oob,
    silent: OwnedFd,
    buffer: [u64; MAX_PAYLOAD / 8],
    claimed: usize,
}

// SAFETY: it lends only its buffer, which is aligned and boxed. The out-of-band channel commits or
// releases before it claims or peeks again.
unsafe impl Transport for End {
    fn link(&self, _: Peer) -> LinkFacts {
        LinkFacts::new("memory", MAX_PAYLOAD)
    }

    unsafe fn send(&mut self, _: Peer, _: &Header, _: Span) -> Post {
        unreachable!("the out-of-band channel only claims")
    }

    fn claim(&mut self, peer: Peer, len: usize, _: Claim) -> Option<NonNull<u8>> {
        assert!(len <= MAX_PAYLOAD && peer != self.me);
        self.claimed = len;
        let is_ended = self.oob.network().stream(self.me.index(), peer.index()).is_ended;
        (!is_ended).then(|| NonNull::from(&mut self.buffer).cast())
    }

    fn commit(&mut self, peer: Peer, header: &Header) {
        let mut network = self.oob.network();
        let stream = network.stream(self.me.index(), peer.index());
        let payload = bytemuck::bytes_of(&self.buffer)[..self.claimed].to_vec();
        stream.frames.push_back((*header, payload));
        stream.sent += 1;
    }

    fn peek(&mut self, peer: Peer, _: usize) -> Option<Frame> {
        let mut network = self.oob.network();
        let stream = network.stream(peer.index(), self.me.index());
        let (header, bytes) = stream.frames.front().filter(|_| stream.arrived > 0)?;
        let payload = &mut bytemuck::bytes_of_mut(&mut self.buffer)[..bytes.len()];
        payload.copy_from_slice(bytes);
        Some(Frame { header: *header, payload: NonNull::from(payload).cast(), len: bytes.len() })
    }

    fn release(&mut self, peer: Peer) {
        let mut network = self.oob.network();
        let stream = network.stream(peer.index(), self.me.index());
        stream.frames.pop_front();
        stream.arrived -= 1;
    }

    fn flush(&mut self) -> bool {
        true
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        let mut network = self.oob.network();
        let streams =
            network.streams.iter().filter(|(ends, it)| ends.1 == self.me && it.arrived > 0);
        events.extend(streams.map(|(ends, _)| Event::Readable(ends.0)));
        events.append(network.events.entry(self.me).or_default());
    }

    // Nobody sleeps, so each poll of the transport above looks here.
    fn arm(&mut self, _: &Waker) -> Arm {
        Arm::WorkPending
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.silent.as_fd())
    }

    fn abort(&mut self, peer: Peer, _: &str) {
        self.oob.network().stream(self.me.index(), peer.index()).is_ended = true;
    }
}
