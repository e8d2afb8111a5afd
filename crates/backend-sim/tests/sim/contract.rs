//! A caller's mistakes show, as wrong data or as a panic.

use allfold_backend_sim::Noise;
use allfold_transport_core::{Claim, Event, Peer, Post, Span, Transport};

use crate::support::{HEADER, claim, events, pair, send, settle, take};

fn only(set: impl FnOnce(&mut Noise)) -> Noise {
    let mut noise = Noise::NONE;
    set(&mut noise);
    noise
}

#[test]
fn a_source_that_is_reused_early_sends_wrong_data() {
    let mut byte = 1u8;
    let source = &raw mut byte;
    let (world, mut a, mut b) = pair(only(|noise| noise.pending_chance = 1.0));
    // SAFETY: `byte` outlives the transport. The simulator only copies it, so it may change.
    let post = unsafe { a.send(Peer(1), &HEADER, Span::host(source, 1)) };
    let Post::Pending(ticket) = post else { panic!("{post:?}") };
    // SAFETY: `byte` is ours, and nothing runs meanwhile.
    unsafe { source.write(2) };
    assert!(!a.is_drained());
    settle(&world);
    assert_eq!(events(&mut a), [Event::SourceFree(ticket)]);
    assert_eq!(take(&mut b, 0), Some(vec![2]));
}

#[test]
fn leaving_undrained_loses_frames() {
    for noise in [only(|noise| noise.pending_chance = 1.0), only(|noise| noise.hold_chance = 1.0)] {
        let (world, mut a, mut b) = pair(noise);
        assert_ne!(send(&mut a, 1, b"late"), Post::TryAgain);
        drop(a);
        settle(&world);
        assert!(matches!(events(&mut b)[..], [Event::Lost { peer: Peer(0), .. }]));
        assert_eq!(take(&mut b, 0), None);
    }
}

#[test]
fn unwritten_slots_and_released_frames_are_poisoned() {
    let (world, mut a, mut b) = pair(Noise::NONE);
    claim(&mut a, 1, 1, Claim::Fresh);
    a.commit(Peer(1), &HEADER);
    settle(&world);
    let frame = b.peek(Peer(0), 0).unwrap();
    assert_eq!(take(&mut b, 0), Some(vec![0xCD]));
    // SAFETY: the simulator frees no payload while its world lives.
    assert_eq!(unsafe { frame.payload.read() }, 0xDD);
}

#[test]
fn a_reply_is_sometimes_the_peeked_frame() {
    let (world, mut a, mut b) = pair(only(|noise| noise.in_place_chance = 0.5));
    assert_eq!(send(&mut a, 1, b"ask"), Post::Done);
    settle(&world);
    let payload = b.peek(Peer(0), 0).unwrap().payload.as_ptr();
    let in_place = (0..40).filter(|_| {
        events(&mut b);
        claim(&mut b, 0, 3, Claim::Reply) == payload
    });
    assert!((1..40).contains(&in_place.count()));
}

#[test]
#[should_panic(expected = "rank 0 committed without a claim for rank 1, or after it lapsed")]
fn committing_a_lapsed_claim_panics() {
    let (_world, mut a, _b) = pair(Noise::NONE);
    claim(&mut a, 1, 8, Claim::Fresh);
    events(&mut a);
    a.commit(Peer(1), &HEADER);
}

#[test]
#[should_panic(expected = "over the link's max_payload")]
fn an_overlong_payload_panics() {
    _ = send(&mut pair(Noise::NONE).1, 1, &[0; (64 << 10) + 1]);
}

#[test]
#[should_panic(expected = "rank 0 has no link to itself")]
fn a_link_to_oneself_panics() {
    pair(Noise::NONE).1.peek(Peer(0), 0);
}

#[test]
#[should_panic(expected = "released without a peek")]
fn releasing_without_a_peek_panics() {
    pair(Noise::NONE).1.release(Peer(1));
}

#[test]
#[should_panic(expected = "claimed a reply without a peeked frame")]
fn replying_to_nothing_panics() {
    claim(&mut pair(Noise::NONE).1, 1, 8, Claim::Reply);
}
