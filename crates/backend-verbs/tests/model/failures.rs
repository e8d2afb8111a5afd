//! Failures, while both ranks sleep between their wake-ups.

use std::ffi::{c_int, c_void};
use std::task::Waker;

use allfold_backend_verbs::{VerbsConfig, VerbsEndpoint};
use allfold_transport_core::{Arm, Event, Header, Peer, Post, Transport};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

fn set_port(nic: c_int, is_up: bool) {
    // SAFETY: the model is loaded, and that is the type of its function.
    unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY);
        let symbol = libc::dlsym(library, c"nic_set_port".as_ptr());
        let call = std::mem::transmute::<*mut c_void, Option<extern "C" fn(c_int, c_int)>>(symbol);
        call.unwrap()(nic, is_up.into());
    }
}

/// Sleeps until both ranks have reported something, and returns that.
fn next_events(job: &mut [Box<dyn Transport>]) -> [Vec<Event>; 2] {
    let mut events = [Vec::new(), Vec::new()];
    while events.iter().any(Vec::is_empty) {
        if job.iter_mut().all(|rank| rank.arm(Waker::noop()) == Arm::Armed) {
            let descriptors = [0, 1].map(|rank| job[rank].descriptor().unwrap());
            let mut descriptors = descriptors.each_ref().map(|it| PollFd::new(it, PollFlags::IN));
            let ready = poll(&mut descriptors, Some(&Timespec { tv_sec: 60, tv_nsec: 0 }));
            assert_ne!(ready, Ok(0), "no rank was woken: {events:?}");
        }
        job.iter_mut().zip(&mut events).for_each(|(rank, events)| rank.poll(events));
    }
    events
}

fn two_ranks() -> Vec<Box<dyn Transport>> {
    let open = |name: &str| {
        let mut config = VerbsConfig::default();
        config.ports = Some(name.to_owned());
        VerbsEndpoint::open(&config).unwrap()
    };
    crate::common::join(["nic0", "nic1"].map(open).into())
}

fn send(rank: &mut dyn Transport) -> bool {
    // SAFETY: the payload is a constant.
    unsafe { rank.send(Peer(1), &Header::default(), b"payload"[..].into()) == Post::Done }
}

/// It leaves the process unable to pin memory.
pub fn a_memlock_limit_that_is_reached_ends_a_new_link() {
    let mut job = two_ranks();
    let mut rights = capabilities(None).unwrap();
    rights.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, rights).unwrap();
    let limit = Rlimit { current: Some(0), ..getrlimit(Resource::Memlock) };
    setrlimit(Resource::Memlock, limit).unwrap();
    assert!(!send(&mut *job[0]));
    let mut events = Vec::new();
    job[0].poll(&mut events);
    let [Event::Lost { cause, .. }] = &events[..] else { panic!("{events:?}") };
    assert!(cause.contains("memlock limit 0 bytes"), "{cause}");
}

pub fn a_port_comes_back_with_another_lid() {
    let mut job = two_ranks();
    set_port(1, false);
    assert!(!send(&mut *job[0]));
    for events in next_events(&mut job) {
        assert!(matches!(events[..], [Event::Interrupted { .. }]), "{events:?}");
    }
    set_port(1, true);
    assert_eq!(next_events(&mut job), [1, 0].map(|rank| [Event::Resumed(Peer(rank))]));
    assert!(send(&mut *job[0]) && job[0].flush());
    assert_eq!(job[1].peek(Peer(0), 0).map(|frame| frame.len), Some(7));
}
