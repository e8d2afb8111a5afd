//! Who gets a link, over which address, and what is said when nobody does.

mod common;

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::time::Duration;

use allfold_backend_tcp::handshake::{Hello, Purpose};
use allfold_backend_tcp::{TcpEndpoint, TcpTransport};
use allfold_transport_core::{Event, JobKey, Peer, Transport, WIRE_VERSION};
use common::*;
use rustix::net::{self, AddressFamily, SocketType};

/// A port that the test holds without listening on it.
fn closed_port() -> (OwnedFd, SocketAddr) {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &SocketAddr::new(LOOPBACK, 0)).unwrap();
    let address = net::getsockname(&socket).unwrap().try_into().unwrap();
    (socket, address)
}

/// Has rank 0 dial rank 1, and gives the cause of its loss or refusal.
fn failure(zero: &mut TcpTransport, mut meanwhile: impl FnMut()) -> String {
    until(|| {
        assert!(!send(zero, 1, b""));
        meanwhile();
        news(zero).into_iter().find_map(|event| match event {
            Event::Lost { cause, hung_up: false, .. } => Some(cause),
            Event::Interrupted { cause, is_refused, .. } => is_refused.then_some(cause),
            event => panic!("{event:?}"),
        })
    })
}

fn hello_of_next_version() -> Vec<u8> {
    let mut hello = Hello { from: Peer(0), to: Peer(1), nonce: [0; 32] }.encode();
    hello[8..12].copy_from_slice(&(WIRE_VERSION + 1).to_le_bytes());
    hello
}

#[test]
fn ipv6_works_and_its_listeners_take_ipv4() {
    if TcpEndpoint::bind(Ipv6Addr::LOCALHOST.into()).is_err() {
        return allfold_test_support::skip("loopback has no IPv6");
    }
    let mapped = Ipv4Addr::LOCALHOST.to_ipv6_mapped();
    for listens in [Ipv6Addr::LOCALHOST, mapped] {
        let (endpoint, address) = bind(listens.into());
        let mut one = endpoint.into_transport(Peer(1), 2, KEY, Box::new(|_| Vec::new())).unwrap();
        let address = SocketAddr::new(listens.to_canonical(), address.port());
        deliver(&mut rank(0, KEY, &[address]).0, &mut one);
    }
}

#[test]
fn dead_addresses_are_passed_over_by_a_rank_that_sleeps() {
    let (_closed, refusing) = closed_port();
    let mute = TcpListener::bind((LOOPBACK, 0)).unwrap();
    // A listener whose queue is full drops SYNs, as a firewall does.
    let (full, dropping) = closed_port();
    net::listen(&full, 0).unwrap();
    let _queued = call(dropping);
    let (mut one, alive) = rank(1, KEY, &[]);
    let (mut zero, _) = rank(0, KEY, &[dropping, refusing, mute.local_addr().unwrap(), alive]);
    let sleeper = std::thread::spawn(move || {
        while !send(&mut zero, 1, b"hello") {
            assert!(sleep(&mut zero, Duration::from_secs(10)), "nothing woke the dialler");
            assert_eq!(poll(&mut zero), None);
        }
        zero
    });
    until(|| {
        assert_eq!(poll(&mut one), None);
        sleeper.is_finished().then_some(())
    });
    let _zero = sleeper.join().unwrap();
    assert_eq!(until(|| take(&mut one, 0)), b"hello");
}

#[test]
fn two_addresses_of_a_late_rank_make_one_link() {
    let (mut one, address) = rank(1, KEY, &[]);
    let (mut zero, _) = rank(0, KEY, &[address, address]);
    assert!(!send(&mut zero, 1, b""));
    std::thread::sleep(Duration::from_millis(300));
    deliver(&mut zero, &mut one);
    deliver(&mut zero, &mut one);
}

#[test]
fn crossing_dials_make_one_link_in_every_order() {
    for order in 0..256 {
        let (mut ranks, _) = job(LOOPBACK, 2);
        let mut is_sent = [false; 2];
        let mut turns = (0..8).map(|bit| order >> bit & 1).chain([0, 1].into_iter().cycle());
        until(|| {
            let me = turns.next()?;
            is_sent[me] = is_sent[me] || send(&mut ranks[me], 1 - me as u32, &[me as u8]);
            (is_sent == [true; 2]).then_some(())
        });
        for me in [0, 1] {
            assert_eq!(until(|| take(&mut ranks[me], 1 - me as u32)), [1 - me as u8]);
            assert_eq!(news(&mut ranks[me]), [], "order {order:08b}");
        }
    }
}

#[test]
fn a_refusal_lists_every_address_that_was_tried() {
    let (_closed, refusing) = closed_port();
    let (mut namesake, wrong_rank) = rank(0, KEY, &[]);
    let (mut zero, _) = rank(0, KEY, &[refusing, wrong_rank]);
    let cause = failure(&mut zero, || assert_eq!(poll(&mut namesake), None));
    assert!(cause.contains(&format!("{refusing}: Connection refused")), "{cause}");
    assert!(cause.contains(&format!("{wrong_rank}: it is rank 0")), "{cause}");
    assert!(failure(&mut rank(0, KEY, &[]).0, || ()).contains("no address"));
}

#[test]
fn a_wrong_key_is_refused_and_takes_nobodys_place() {
    let (mut one, address) = rank(1, KEY, &[]);
    let (mut outsider, _) = rank(0, JobKey::random(), &[address]);
    let cause = failure(&mut outsider, || assert_eq!(poll(&mut one), None));
    assert!(cause.contains("another job's key"), "{cause}");
    deliver(&mut rank(0, KEY, &[address]).0, &mut one);
}

#[test]
fn a_listener_of_another_version_is_refused_by_name() {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let (mut zero, _) = rank(0, KEY, &[listener.local_addr().unwrap()]);
    assert!(!send(&mut zero, 1, b""));
    let streams = [(); 2].map(|()| listener.accept().unwrap().0);
    streams.iter().for_each(|mut stream| stream.write_all(&hello_of_next_version()).unwrap());
    let cause = failure(&mut zero, || ());
    for version in [WIRE_VERSION, WIRE_VERSION + 1] {
        assert!(cause.contains(&format!("version {version}")), "{cause}");
    }
}

#[test]
fn strangers_are_dropped() {
    let (mut one, address) = rank(1, KEY, &[]);
    let beyond_the_job = Hello { from: Peer(u32::MAX), to: Peer(1), nonce: [0; 32] }.encode();
    for bytes in [b"GET /\r\n".to_vec(), hello_of_next_version(), beyond_the_job] {
        let mut stranger = call(address);
        stranger.write_all(&bytes).unwrap();
        until(|| {
            assert_eq!(poll(&mut one), None);
            is_closed(&stranger).then_some(())
        });
    }
    deliver(&mut rank(0, KEY, &[address]).0, &mut one);
}

#[test]
fn a_silent_crowd_is_bounded_and_a_slow_rank_that_it_displaces_dials_again() {
    let (mut one, address) = rank(1, KEY, &[]);
    let (mut zero, _) = rank(0, KEY, &[address]);
    assert!(!send(&mut zero, 1, b""));
    let crowd: Vec<_> = (0..150).map(|_| call(address)).collect();
    until(|| {
        assert_eq!(poll(&mut one), None);
        crowd[..20].iter().all(is_closed).then_some(())
    });
    deliver(&mut zero, &mut one);
}

#[test]
fn a_link_aborted_before_its_first_use_is_lost_at_both_ends() {
    let (mut one, address) = rank(1, KEY, &[]);
    one.abort(Peer(0), "on purpose");
    assert_eq!(poll(&mut one).as_deref(), Some("on purpose"));
    let cause = failure(&mut rank(0, KEY, &[address]).0, || assert_eq!(poll(&mut one), None));
    assert!(cause.contains("has ended its link"), "{cause}");
}

#[test]
fn the_late_proof_of_an_earlier_dial_replaces_no_connection() {
    let (mut one, address) = rank(1, KEY, &[]);
    let first = prove(&mut one, address, Purpose::Data, 5).unwrap();
    assert!(prove(&mut one, address, Purpose::Data, 4).is_none() && !is_closed(&first));
    let _second = prove(&mut one, address, Purpose::Data, 6).unwrap();
    until(|| is_closed(&first).then_some(()));
}

#[test]
fn with_a_limit_on_outages_a_refused_first_connection_ends_the_link() {
    let (_closed, refusing) = closed_port();
    let mut zero = rank(0, KEY, &[refusing]).0.limiting_outages(Duration::MAX);
    assert!(!send(&mut zero, 1, b""));
    assert!(until(|| poll(&mut zero)).contains("Connection refused"));
}
