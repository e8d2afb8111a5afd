//! Frames arrive whole, once and in order, and their sources are given back.

use super::Fixture;
use super::endpoint::{Via, peer, verify};
use super::job::{Job, SETTLE};
use crate::Header;

pub fn both_ends_report_the_same_facts(fixture: &mut dyn Fixture) {
    let mut job = Job::cold(fixture, 3);
    for (a, b) in [(0, 1), (0, 2), (1, 2)] {
        let facts = job.link(a, b);
        assert_eq!(facts, job.link(b, a));
        facts.validate().unwrap_or_else(|error| panic!("{error}"));
        job.deliver(a, b, 8);
        assert_eq!([job.link(a, b), job.link(b, a)], [facts; 2], "connecting changed the facts");
    }
}

fn stream_every_length(fixture: &mut dyn Fixture, via: fn(usize) -> Via) {
    let mut job = Job::cold(fixture, 2);
    let rising = job.lengths();
    // Short frames must not overtake long ones that take another path.
    let zigzag = rising.iter().zip(rising.iter().rev()).flat_map(|(&a, &b)| [a, b]);
    let lengths: Vec<_> = rising.iter().copied().chain(zigzag).collect();
    job.stream(0, 1, &lengths, via);
    job.stream(1, 0, &lengths, via);
    let surplus = job.within(SETTLE, |job| job[0].take(1) || job[1].take(0));
    assert!(!surplus, "a frame arrived that was never sent");
}

pub fn sent_frames_arrive_whole_and_in_order(fixture: &mut dyn Fixture) {
    stream_every_length(fixture, |_| Via::Send);
}

pub fn committed_frames_arrive_whole_and_in_order(fixture: &mut dyn Fixture) {
    stream_every_length(fixture, |_| Via::Claim);
}

pub fn sends_and_commits_share_one_order(fixture: &mut dyn Fixture) {
    stream_every_length(fixture, Via::mixed);
}

pub fn every_header_bit_is_carried(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    let zero = Header::default();
    let ones = Header { channel: u64::MAX, stamp: u64::MAX, flow: u32::MAX };
    let channels = (0..64).map(|bit| Header { channel: 1 << bit, ..zero });
    let stamps = (0..64).map(|bit| Header { stamp: 1 << bit, ..zero });
    let flows = (0..32).map(|bit| Header { flow: 1 << bit, ..zero });
    for header in channels.chain(stamps).chain(flows).chain([zero, ones]) {
        for len in [0, job.sizes()[1]] {
            job.until("room for a frame", |job| job[0].send(1, &header, len));
            job.until("a frame", |job| job[1].transport.peek(peer(0), len).is_some());
            let frame = job[1].transport.peek(peer(0), len).expect("a peeked frame has vanished");
            assert_eq!((frame.header, frame.len), (header, len));
            job[1].release(0);
        }
    }
}

pub fn a_peeked_frame_stays_until_released(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    for len in job.sizes() {
        job.post(0, 1, len, Via::Send);
        let first = job.peek(0, 1);
        // Traffic behind and against the frame tempts the transport to move or reuse its memory.
        job.within(50, |job| {
            job[0].post(1, len, Via::Claim);
            job[1].post(0, len, Via::Send);
            job[0].drain(1);
            // SAFETY: the frame is released only by the drain below.
            unsafe { verify(&first) };
            assert!(job[1].peek(0).is_some(), "a peeked frame has vanished");
            false
        });
        job.drain(0, 1);
        job.drain(1, 0);
    }
}

pub fn flushed_frames_arrive_without_a_poll(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    for len in job.sizes() {
        for via in [Via::Send, Via::Claim] {
            job.post(0, 1, len, via);
            job.until("flush to finish", |job| job[0].transport.flush());
            job.until_unpolled("a flushed frame, by peeking alone", |job| job[1].take(0));
        }
    }
}

pub fn all_ends_can_connect_at_once(fixture: &mut dyn Fixture) {
    const RANKS: usize = 4;
    const FRAMES: usize = 20;
    let mut job = Job::cold(fixture, RANKS);
    let pairs = (0..RANKS).flat_map(|a| (0..RANKS).map(move |b| (a, b))).filter(|(a, b)| a != b);
    job.until("every rank's frames to every other", |job| {
        for (from, to) in pairs.clone() {
            let number = job[from].sent[to];
            if number < FRAMES {
                job[from].post(to, number * 3, Via::mixed(number + from));
            }
        }
        pairs.clone().filter(|&(from, to)| job[to].drain(from) < FRAMES).count() == 0
    });
}

pub fn pending_sources_are_freed(fixture: &mut dyn Fixture) {
    let mut job = Job::cold(fixture, 2);
    // The endpoint scribbles on each source as soon as it is free.
    job.stream(0, 1, &job.sizes().repeat(50), |_| Via::Send);
    job.until("every source to be freed", |job| job[0].pending.is_empty());
}

pub fn quiesce_frees_a_source_at_once(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    let len = job.link(0, 1).max_payload;
    job.post(0, 1, len, Via::Send);
    // Some transports only answer `Pending` once the link is nearly full.
    let mut accepted = true;
    while accepted && job[0].pending.is_empty() && job[0].sent[1] < 1000 {
        accepted = job.within(SETTLE, |job| job[0].post(1, len, Via::Send));
    }
    let tickets: Vec<_> = job[0].pending.keys().copied().collect();
    for ticket in tickets {
        job[0].transport.quiesce(ticket);
        job[0].free_source(ticket);
    }
    job.until("the frames, unharmed, or the end of the link", |job| {
        job[1].drain(0) == job[0].sent[1] || (job[0].lost[1].is_some() && job[1].lost[0].is_some())
    });
}
