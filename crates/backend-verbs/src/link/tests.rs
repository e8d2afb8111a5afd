//! A link on a model of a NIC, whose peer breaks the protocol.

use super::*;
use crate::ibv::inventory;
use crate::rail::Rail;
use crate::wire::{Message, Offer};
use crate::{VerbsConfig, select};

/// A link that is connected to what its own offer becomes.
fn open(port: &str, alter: impl FnOnce(&mut Offer)) -> (Link, Resources) {
    let config = VerbsConfig { ports: Some(port.to_owned()), ..VerbsConfig::default() };
    let choices = select::select_ports(&inventory().unwrap(), &config).unwrap();
    let rails = choices.into_iter().map(|selected| Rail::open(selected).unwrap());
    let (mut link, mut shared) = (Link::new(Peer(1)), Resources::new(rails.collect(), 2).unwrap());
    link.start(&shared, 1, false);
    link.offer(&mut shared, 0).unwrap();
    let Some((_, _, Message::Offer(mut offer))) = shared.messages.pop() else { panic!("no offer") };
    alter(&mut offer);
    link.handle_offer(&mut shared, 0, &offer).unwrap();
    (link, shared)
}

#[test]
fn a_peer_cannot_have_reads_cut_into_endless_pieces() {
    for mtu in [0, 1, 256] {
        let (link, _shared) = open("soft", |offer| offer.limits.mtu = mtu);
        assert_eq!(link.max_read_bytes, 256);
    }
}

#[test]
fn a_peer_that_takes_no_answers_cannot_ask_for_ever() {
    let (mut link, mut shared) = open("nic", |_| {});
    let mut far = Sequence::default();
    let mut ask = || link.handle_immediate(&mut shared, 0, far.number(Immediate::Rts(0)));
    let failure = (0..1000).find_map(|_| ask().err());
    assert!(failure.unwrap().contains("without taking answers"));
}
