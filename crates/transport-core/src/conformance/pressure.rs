//! A receiver that releases nothing stops its sender, and loses nothing by it.

use super::Fixture;
use super::endpoint::Via;
use super::job::Job;

pub fn a_slow_receiver_stops_the_sender(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 2);
    let [_, middling, full] = job.sizes();
    for (len, via) in [(full, Via::Send), (full, Via::Claim), (middling, Via::Send)] {
        job.fill(0, 1, len, via);
        // The other direction is not held up.
        job.deliver(1, 0, 8);
        job.stream(0, 1, &[len; 20], Via::mixed);
    }
}

pub fn other_links_outlast_a_full_one(fixture: &mut dyn Fixture) {
    let mut job = Job::warm(fixture, 3);
    job.fill(0, 1, job.link(0, 1).max_payload, Via::Claim);
    job.stream(2, 0, &[job.link(2, 0).max_payload; 20], Via::mixed);
    // Outgoing links may share a pool with the full one, and so wait until it drains.
    let full = job.link(0, 2).max_payload;
    job[0].post(2, full, Via::Claim);
    job.drain(0, 1);
    job.stream(0, 2, &[full; 20], Via::mixed);
}
