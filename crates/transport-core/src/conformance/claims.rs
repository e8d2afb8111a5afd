//! Slots that the transport lends to a sender.

use std::slice;

use super::Fixture;
use super::endpoint::{Endpoint, SCRIBBLE, Via, pattern, peer, verify};
use super::job::Job;
use crate::Claim;

pub fn sixteen_peers_hold_claims_at_once(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 17);
    for limit in [8, 1000, usize::MAX] {
        let claims: Vec<_> =
            (1..=16).map(|to| (to, job.link(0, to).max_payload.min(limit))).collect();
        job.until("16 claims at once", |job| {
            let granted = claims.iter().filter_map(|&(to, len)| job[0].fill(to, len, Claim::Fresh));
            granted.count() == claims.len()
        });
        claims.iter().rev().for_each(|&(to, len)| job[0].commit(to, len));
        claims.iter().for_each(|&(to, _)| job.drain(0, to));
    }
}

pub fn a_repeated_claim_keeps_its_bytes(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 3);
    for len in job.sizes().repeat(4) {
        let mut slot = None;
        job.until("a slot", |job| {
            slot = job[0].fill(1, len, Claim::Fresh);
            slot.is_some()
        });
        // Only posts to the same peer end a claim.
        job[0].post(2, 64, Via::Send);
        job[0].transport.flush();
        let again = job[0].transport.claim(peer(1), len, Claim::Fresh);
        assert_eq!(again, slot, "a repeated claim gave another slot");
        job[0].commit(1, len);
        job.drain(0, 1);
        job.drain(0, 2);
    }
}

pub fn a_lapsed_claim_sends_and_leaks_nothing(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    let sizes = job.sizes();
    // More rounds than a pool has slots.
    for round in 0..600 {
        let junk = vec![SCRIBBLE; sizes[round % 3]];
        job.until("a slot", |job| job[0].claim(1, &junk, Claim::Fresh).is_some());
        match round % 4 {
            0 => job[0].poll(),
            1 => _ = job[0].arm(),
            2 => job.post(0, 1, junk.len(), Via::Send),
            _ => job.post(0, 1, sizes[(round + 1) % 3], Via::Claim),
        }
        job[0].poll();
        job.drain(0, 1);
    }
}

pub fn a_fresh_claim_overlaps_no_lent_frame(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    for len in job.sizes().repeat(4) {
        job.post(0, 1, len, Via::Claim);
        let frame = job.peek(0, 1);
        job.post(1, 0, len, Via::Claim);
        // SAFETY: the frame is released only by the drain below.
        unsafe { verify(&frame) };
        job.drain(0, 1);
        job.drain(1, 0);
    }
}

/// Answers the oldest frame from `other`, if there is one and room for the answer.
fn reply(endpoint: &mut Endpoint, other: usize) -> bool {
    let Some(frame) = endpoint.peek(other) else { return false };
    let Some(slot) = endpoint.transport.claim(peer(other), frame.len, Claim::Reply) else {
        return false;
    };
    // SAFETY: the frame is released only below.
    unsafe { verify(&frame) };
    let answer = pattern(&endpoint.next_header(other, frame.len), frame.len);
    // SAFETY: the slot is ours until the commit, and nothing refers to the frame that it may be.
    unsafe { slice::from_raw_parts_mut(slot.as_ptr(), frame.len) }.copy_from_slice(&answer);
    endpoint.commit(other, frame.len);
    endpoint.release(other);
    true
}

pub fn replies_flow_in_long_pipelines(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    let [short, middling, full] = job.sizes();
    // One direction at a time: two ranks that each hold a frame while they wait for room to answer
    // it may rightly block each other.
    for (asker, answerer) in [(0, 1), (1, 0), (0, 1)] {
        let goal = job[asker].sent[answerer] + 400;
        job.until("every reply", |job| {
            while job[asker].sent[answerer] < goal {
                let number = job[asker].sent[answerer];
                let len = [full, full, short, full, middling][number % 5];
                if !job[asker].post(answerer, len, Via::mixed(number)) {
                    break;
                }
            }
            while reply(&mut job[answerer], asker) {}
            job[asker].drain(answerer) == goal
        });
    }
}

pub fn a_reply_can_be_replied_to(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    for len in job.sizes() {
        job.post(0, 1, len, Via::Claim);
        for (rank, other) in [(1, 0), (0, 1)].repeat(50) {
            job.until("a frame and room to answer it", |job| reply(&mut job[rank], other));
        }
        job.drain(0, 1);
    }
}
