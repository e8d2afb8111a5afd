//! Links whose bytes are malformed, cut short or held up.

mod common;

use std::io::Write;

use allfold_backend_tcp::MAX_PAYLOAD;
use allfold_transport_core::{Peer, Transport};
use common::*;

/// A frame that says that it has `len` bytes of payload, and has eight.
fn frame(len: u32) -> Vec<u8> {
    [&len.to_le_bytes()[..], &[0; 60], b"12345678"].concat()
}

#[test]
fn an_oversized_frame_ends_the_link() {
    for len in [MAX_PAYLOAD as u32 + 1, u32::MAX] {
        let (mut one, address) = rank(1, KEY, &[]);
        let [mut zero, _lifeline] = join(&mut one, address);
        zero.write_all(&[frame(8), frame(len), frame(8)].concat()).unwrap();
        assert_eq!(until(|| take(&mut one, 0)), b"12345678");
        let cause = until(|| {
            assert_eq!(take(&mut one, 0), None);
            poll(&mut one)
        });
        assert!(cause.contains(&format!("{len} bytes")), "{cause}");
        assert_eq!(take(&mut one, 0), None);
        until(|| is_closed(&zero).then_some(()));
    }
}

#[test]
fn a_failed_write_keeps_the_whole_frames_that_arrived() {
    let (mut one, address) = rank(1, KEY, &[]);
    let [mut zero, lifeline] = join(&mut one, address);
    until(|| send(&mut one, 0, b"unread").then_some(()));
    zero.write_all(&[frame(8), frame(8), frame(16)].concat()).unwrap();
    drop(zero);
    until(|| (!send(&mut one, 0, b"anyone there?")).then_some(()));
    drop(lifeline);
    assert_eq!(until(|| poll(&mut one)), "its connection closed");
    for expected in [Some(&b"12345678"[..]), Some(b"12345678"), None] {
        assert_eq!(take(&mut one, 0).as_deref(), expected);
    }
}

#[test]
fn peeking_at_one_link_finishes_a_frame_on_another() {
    let (mut ranks, _) = job(LOOPBACK, 3);
    let [zero, one, _] = &mut ranks[..] else { unreachable!() };
    deliver(zero, one);
    let payload: Vec<u8> = (0..MAX_PAYLOAD - 3).map(|at| (at % 251) as u8).collect();
    let sent = (0..).take_while(|_| send(zero, 1, &payload)).count();
    for _ in 0..sent {
        let arrived = until(|| {
            assert!(zero.peek(Peer(2), 0).is_none());
            take(one, 0)
        });
        assert!(arrived == payload);
    }
    assert!(zero.flush());
}
