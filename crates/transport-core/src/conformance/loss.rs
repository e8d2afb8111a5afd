//! Links end once, visibly, and without taking delivered frames with them.

use super::Fixture;
use super::endpoint::{Via, peer, verify};
use super::job::Job;

/// Waits for the loss, then demands that the link stays ended. The endpoint catches a second report.
fn expect_loss(job: &mut Job, rank: usize, other: usize) {
    job.until("a Lost event", |job| job[rank].lost[other].is_some());
    job[rank].drain(other);
    let taken = job[rank].received[other];
    for via in [Via::Send, Via::Claim] {
        assert!(!job[rank].post(other, 8, via), "a lost link accepted a frame");
        job.settle();
    }
    assert_eq!(job[rank].drain(other), taken, "a frame arrived after the loss");
}

pub fn a_drained_peer_leaves_its_frames(fixture: &mut dyn Fixture) {
    // A socket that closes with unread input is reset, which can discard its output.
    for leaves_input_unread in [false, true] {
        let mut job = Job::warm(fixture, 3);
        if leaves_input_unread {
            job.post(0, 1, 8, Via::Send);
        }
        let len = job.sizes()[1];
        job.post(1, 0, len, Via::Send);
        for number in 0..8 {
            job[1].post(0, len, Via::mixed(number));
        }
        job.until("is_drained", |job| job[1].transport.is_drained());
        let sent = job[1].sent[0];
        job.end(1);
        expect_loss(&mut job, 0, 1);
        assert_eq!(job[0].received[1], sent, "a drained peer's frames were lost");
        job.deliver(0, 2, 8);
    }
}

pub fn abort_ends_one_link_at_both_ends(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 3);
    // What the link holds must not stay taken from the others.
    job.fill(0, 1, job.link(0, 1).max_payload, Via::Send);
    job[0].transport.abort(peer(1), "on purpose");
    job[0].transport.abort(peer(1), "a second time");
    expect_loss(&mut job, 0, 1);
    expect_loss(&mut job, 1, 0);
    assert_eq!(job[0].lost[1].as_deref(), Some("on purpose"));
    for (from, to) in [(0, 2), (2, 0), (1, 2)] {
        job.stream(from, to, &[job.link(from, to).max_payload; 10], Via::mixed);
    }
}

pub fn a_lent_frame_outlives_its_link(fixture: &mut dyn Fixture) {
    for aborts in [false, true] {
        let mut job = Job::warm(fixture, 2);
        job.post(1, 0, job.link(1, 0).max_payload, Via::Claim);
        let frame = job.peek(1, 0);
        if aborts {
            job[0].transport.abort(peer(1), "on purpose");
        }
        job.end(1);
        job.until("a Lost event", |job| job[0].lost[1].is_some());
        // SAFETY: the frame is released only below.
        unsafe { verify(&frame) };
        job[0].release(1);
    }
}
