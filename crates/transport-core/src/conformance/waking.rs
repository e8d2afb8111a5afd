//! A rank that waits is told of everything that it waits for, and can otherwise sleep.

use std::os::fd::AsRawFd;

use super::Fixture;
use super::endpoint::{Via, peer};
use super::job::Job;
use crate::Arm;

pub fn unpeeked_frames_are_reported(fixture: &mut dyn Fixture) {
    let mut job = Job::cold(fixture, 3);
    // Rank 0 peeks only where it is told to, and takes one frame each time, so a link must be
    // reported again for a frame that arrived behind another.
    job.until("a Readable event for each frame", |job| {
        for from in [1, 2] {
            while job[from].sent[0] < 30 && job[from].post(0, 64, Via::Send) {}
            if job[0].readable.contains(&from) {
                job[0].take(from);
            }
        }
        job[0].received == [0, 30, 30]
    });
    job.post(1, 0, 8, Via::Claim);
    job.settle();
    job.until("an ignored frame to be reported again", |job| job[0].readable.contains(&1));
}

pub fn a_frame_wakes_the_receiver(fixture: &mut dyn Fixture) {
    // The first frame comes from a peer that the sleeper has never heard of.
    let mut job = Job::cold(fixture, 2);
    let descriptor = |job: &Job| job[0].transport.descriptor().map(|it| it.as_raw_fd());
    let first = descriptor(&job);
    for (number, len) in job.sizes().repeat(4).into_iter().enumerate() {
        job.sleep_until(
            0,
            "a frame",
            |sleeper| sleeper.readable.contains(&1) && sleeper.take(1),
            |job| _ = job[1].sent[0] == number && job[1].post(0, len, Via::mixed(number)),
        );
        assert_eq!(descriptor(&job), first, "the descriptor changed");
    }
}

pub fn no_wake_up_is_lost(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    // The frame lands between the receiver's last look and its arming, or a little later.
    for delay in 0..20 {
        job[0].poll();
        assert!(!job[0].take(1), "a frame arrived that was never sent");
        job.post(1, 0, 8, Via::mixed(delay));
        job.until("flush to finish", |job| job[1].transport.flush());
        let mut rounds = 0..delay;
        job.until_unpolled("the delay", |_| rounds.next().is_none());
        if job[0].arm() == Arm::Armed {
            job.until_unpolled("a wake-up for a frame sent before arm", |job| job[0].is_woken());
        }
        job.drain(1, 0);
    }
}

pub fn room_wakes_the_sender(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    let [_, middling, full] = job.sizes();
    for (len, via) in [(full, Via::Send), (full, Via::Claim), (middling, Via::Claim)] {
        job.fill(0, 1, len, via);
        job.sleep_until(0, "room", |sleeper| sleeper.post(1, len, via), |job| _ = job[1].drain(0));
        job.drain(0, 1);
    }
}

pub fn a_freed_source_wakes_the_sender(fixture: &mut dyn Fixture) {
    // From cold, so the work of connecting must wake the sender too.
    let mut job = Job::cold(fixture, 2);
    let len = job.link(0, 1).max_payload;
    job.sleep_until(
        0,
        "room, and then every source",
        |sleeper| {
            while sleeper.sent[1] < 200 && sleeper.post(1, len, Via::Send) {}
            sleeper.sent[1] == 200 && sleeper.pending.is_empty() && sleeper.transport.flush()
        },
        |job| _ = job[1].drain(0),
    );
    job.drain(0, 1);
}

pub fn a_loss_wakes_the_survivor(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 3);
    job.sleep_until(0, "a peer's end", |sleeper| sleeper.lost[1].is_some(), |job| job.end(1));
    let mut cause = Some("on purpose");
    job.sleep_until(
        0,
        "a peer's abort",
        |sleeper| sleeper.lost[2].is_some(),
        |job| cause.take().into_iter().for_each(|cause| job[2].transport.abort(peer(0), cause)),
    );
    job.fall_asleep(0);
}

pub fn a_peeked_link_stays_quiet(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    job.fall_asleep(0);
    job[0].poll();
    job.post(1, 0, 8, Via::Send);
    job.peek(1, 0);
    job.fill(1, 0, job.link(1, 0).max_payload, Via::Send);
    job.fall_asleep(0);
    // Once the frame is released, those behind it count again.
    job[0].release(1);
    let sent = job[1].sent[0];
    job.sleep_until(0, "the frames behind", |sleeper| sleeper.drain(1) == sent, |_| {});
}
