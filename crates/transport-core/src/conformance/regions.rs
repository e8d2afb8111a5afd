//! Memory that peers map, on links that say they can.

use std::ptr::NonNull;

use super::Fixture;
use super::endpoint::peer;
use super::job::Job;
use crate::{Region, RemoteSpan, Span};

const LEN: usize = 10_000;
const OFFSET: usize = 4100;

/// A region of rank 0, of which rank 1 has been told the part from `OFFSET` on.
struct Shared {
    region: Box<dyn Region>,
    remote: RemoteSpan,
}

impl Shared {
    fn new(job: &mut Job) -> Self {
        let region = job[0].transport.allocate(LEN).expect("maps_regions promises regions");
        let region = region.expect("allocating a small region");
        let mut shared = Self { region, remote: RemoteSpan::default() };
        shared.remote = job[0].transport.export(shared.span()).expect("exporting a live region");
        // A key always travels in a frame, which a transport may rely on.
        job.deliver(0, 1, size_of::<RemoteSpan>());
        shared
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.region.bytes().cast::<u8>().as_ptr().wrapping_add(offset)
    }

    fn span(&self) -> Span {
        Span::host(self.at(OFFSET), LEN - OFFSET)
    }

    fn read(&self, offset: usize) -> u8 {
        assert!(offset < self.region.bytes().len());
        // SAFETY: the byte lies within the region, which `self` keeps alive.
        unsafe { self.at(offset).read_volatile() }
    }

    fn write(&self, offset: usize, value: u8) {
        assert!(offset < self.region.bytes().len());
        // SAFETY: the byte lies within the region, which `self` keeps alive.
        unsafe { self.at(offset).write_volatile(value) }
    }

    fn view(&self, job: &mut Job) -> NonNull<u8> {
        job[1].transport.view(peer(0), &self.remote).expect("viewing an exported span")
    }
}

fn job_that_maps<'a>(fixture: &'a mut dyn Fixture, check: &str) -> Option<Job<'a>> {
    let mut job = Job::warm(fixture, 2);
    let facts = job.link(0, 1);
    if !facts.maps_regions {
        job.skip(check, "maps no regions");
    }
    facts.maps_regions.then_some(job)
}

pub fn regions_are_shared_with_peers(fixture: &mut dyn Fixture) {
    let Some(mut job) = job_that_maps(fixture, "regions_are_shared_with_peers") else { return };
    let mut keys = Vec::new();
    // A region that reuses another's address must not reuse its key, contents or mapping.
    for mark in 1..=3 {
        let shared = Shared::new(&mut job);
        assert!(shared.at(0).addr().is_multiple_of(64), "a region is misaligned");
        assert!((0..LEN).all(|offset| shared.read(offset) == 0), "a region is not zeroed");
        assert_eq!(
            (shared.remote.offset, shared.remote.len),
            (OFFSET as u64, (LEN - OFFSET) as u64)
        );
        assert!(!keys.contains(&shared.remote.key), "a key was used twice");
        keys.push(shared.remote.key);
        shared.write(OFFSET, mark);
        let view = shared.view(&mut job);
        // SAFETY: the view covers `LEN - OFFSET` bytes until rank 1 polls.
        unsafe {
            assert_eq!(view.read_volatile(), mark, "the peer misses the owner's write");
            view.add(LEN - OFFSET - 1).write_volatile(mark);
        }
        assert_eq!(shared.read(LEN - 1), mark, "the owner misses the peer's write");
    }
    let shared = Shared::new(&mut job);
    shared.write(0, 7);
    drop(job);
    assert_eq!(shared.read(0), 7, "a region did not outlive its transport");
}

pub fn views_stay_within_their_region(fixture: &mut dyn Fixture) {
    let Some(mut job) = job_that_maps(fixture, "views_stay_within_their_region") else { return };
    let shared = Shared::new(&mut job);
    let (span, remote) = (shared.span(), shared.remote);
    for outside in [Span::from(&[0u8; 64][..]), Span::host(span.start, 1 << 30)] {
        assert_eq!(job[0].transport.export(outside), None, "exported {outside:?}");
    }
    for outside in [RemoteSpan { len: 1 << 30, ..remote }, RemoteSpan { offset: !0, ..remote }] {
        assert!(job[1].transport.view(peer(0), &outside).is_err(), "viewed {outside:?}");
    }
    let view = shared.view(&mut job);
    drop(shared);
    // SAFETY: a view lasts until its own rank polls, whatever the owner does.
    unsafe { view.write_volatile(1) };
    assert_eq!(job[0].transport.export(span), None, "exported a dropped region");
}

pub fn revoke_cuts_peers_off(fixture: &mut dyn Fixture) {
    let Some(mut job) = job_that_maps(fixture, "revoke_cuts_peers_off") else { return };
    let shared = Shared::new(&mut job);
    let bytes = shared.region.bytes();
    shared.write(0, 1);
    shared.write(OFFSET, 2);
    let stale = shared.view(&mut job);
    job[0].transport.revoke(&shared.remote);
    let late = job[1].transport.view(peer(0), &shared.remote).ok();
    for view in late.into_iter().chain([stale]) {
        // SAFETY: rank 1 has not polled since it took the view.
        unsafe { assert_eq!(view.read_volatile(), 2, "revoking a region changed a view") };
    }
    for view in late.into_iter().chain([stale]) {
        // SAFETY: as above.
        unsafe { view.write_volatile(3) };
    }
    assert_eq!(shared.region.bytes(), bytes, "a revoked region moved");
    assert_eq!([shared.read(0), shared.read(OFFSET)], [1, 2], "a revoked region changed");
    assert_eq!(job[0].transport.export(shared.span()), None, "exported a revoked region");
    drop(shared);
    // SAFETY: as above.
    assert_eq!(unsafe { stale.read_volatile() }, 3, "dropping a revoked region changed a view");
}
