//! Jobs of real processes on UCX: on the transports of `UCX_TLS` if that is set, and otherwise on
//! shared memory and then on TCP.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::{Duration, Instant};

use allfold::{Collective, Communicator, ErrorKind, Op, Options};
use allfold_test_support::skip;
use futures_lite::future::block_on;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use crate::cases::{Mode, Reference, cases, check};
use crate::harness::{TIMEOUT, cpu_time, is_full, options, peak_resident_bytes, samples};
use crate::heap::make_every_call;
use crate::job::{Job, free_port, listen, say, supervise};
use crate::messages::{pass_every_length_around, pattern};

const ON_UCX: (&str, &str) = ("ALLFOLD_BACKEND", "ucx");
/// The sender itself then copies a long message to the receiver's queue.
const ALWAYS_COPY: (&str, &str) = ("UCX_RNDV_THRESH", "inf");
/// A message so long goes to UCX as it is, where that is safe.
const LONG: usize = 1 << 20;

pub fn is_installed() -> bool {
    let linker = std::process::Command::new("/sbin/ldconfig").arg("-p").output();
    std::env::var_os("ALLFOLD_UCX_LIBRARY").is_some()
        || linker.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains("libucp.so.0"))
}

/// Starts a job of `size` ranks on each kind of transport in turn, and gives it to `supervisor`.
fn on_each_transport(size: usize, rank_code: impl FnOnce(), supervisor: impl Fn(Job)) {
    on_each_transport_with(ON_UCX, size, rank_code, supervisor);
}

fn on_each_transport_with(
    setting: (&str, &str),
    size: usize,
    rank_code: impl FnOnce(),
    supervisor: impl Fn(Job),
) {
    supervise(rank_code, || {
        if std::env::var_os("UCX_TLS").is_some() {
            return supervisor(Job::local(size, &[ON_UCX, setting]));
        }
        if !is_installed() {
            return skip("UCX is not installed");
        }
        for (transports, devices) in [("sm", "all"), ("tcp", "lo")] {
            println!("on {transports}");
            let variables =
                [ON_UCX, setting, ("UCX_TLS", transports), ("UCX_NET_DEVICES", devices)];
            supervisor(Job::local(size, &variables));
        }
    });
}

fn on_ranks(size: usize, rank_code: impl FnOnce()) {
    on_each_transport(size, rank_code, |job| job.finish(0..size));
}

fn join() -> Communicator {
    let comm = Communicator::join(&options()).unwrap();
    assert_eq!(comm.backend(), "ucx");
    comm
}

#[test]
fn collectives_messages_and_one_sided_calls_are_exact() {
    on_ranks(3, || {
        let comm = join();
        for &collective in Collective::ALL {
            let count = if is_full() { 40 } else { 4 };
            for case in samples(cases(&[collective], 30_000), count, collective) {
                block_on(check(&comm, &Reference::new(case, Mode::Plain, comm.size()))).unwrap();
            }
        }
        pass_every_length_around(&comm);
        block_on(make_every_call(comm));
    });
}

/// A copy of `bytes` in pages that allow only `access`.
fn protected(bytes: &[u8], access: MprotectFlags) -> &'static [u8] {
    let (len, open) = (bytes.len(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new and stays. If it cannot be read, the caller wants the fault.
    unsafe {
        let start = mmap_anonymous(null_mut(), len, open, MapFlags::PRIVATE).unwrap();
        start.copy_from_nonoverlapping(bytes.as_ptr().cast(), len);
        mprotect(start, len, access).unwrap();
        std::slice::from_raw_parts(start.cast(), len)
    }
}

/// UCX would register even a source for writing, which an RDMA device then refuses.
#[test]
fn read_only_memory_is_sent_gathered_and_put() {
    on_ranks(2, || {
        let comm = join();
        let (rank, other) = (comm.rank(), 1 - comm.rank());
        let heap = comm.symmetric_heap(2 << 20).unwrap();
        for len in [5000, 70_000, 1 << 20] {
            let own = protected(&pattern(rank, len), MprotectFlags::READ);
            let (theirs, mut got) = (pattern(other, len), vec![0; len]);
            comm.send_receive(own, other, &mut got, other, 0).unwrap();
            assert!(got == theirs, "a message of {len} bytes");

            let mut all = vec![0; 2 * len];
            comm.all_gather((own, &mut all[..])).unwrap();
            assert!(all[other * len..][..len] == theirs, "a block of {len} bytes");

            let (target, mut back) = (heap.allocate::<u8>(len).unwrap(), vec![0; len]);
            heap.put(own, target, other).unwrap();
            heap.barrier().unwrap();
            heap.get(&mut back, target, other).unwrap();
            assert!(back == own, "a put of {len} bytes");
            heap.barrier().unwrap();
        }
    });
}

#[test]
fn shared_memory_and_the_network_serve_one_job() {
    let rank_code = || {
        let comm = join();
        pass_every_length_around(&comm);
        block_on(make_every_call(comm));
    };
    supervise(rank_code, || {
        if std::env::var_os("UCX_TLS").is_some() {
            return skip("UCX_TLS has chosen the transports");
        }
        if !is_installed() {
            return skip("UCX is not installed");
        }
        // Only the first two have the same kind of shared memory.
        let (transports, port) = (["sm,tcp", "sm,tcp", "sysv,tcp", "tcp"], free_port());
        let job = Job::start(transports.into_iter().enumerate().map(|(rank, transports)| {
            let mut command = Job::local_rank(rank, 4, port);
            command.envs([ON_UCX, ("UCX_TLS", transports), ("UCX_NET_DEVICES", "lo")]);
            command
        }));
        job.finish(0..4);
    });
}

#[test]
fn a_killed_rank_is_named_and_the_survivors_go_on() {
    const SURVIVORS: [usize; 2] = [0, 2];
    let rank_code = || {
        let comm = join();
        let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
        let (sent, mut received) = (vec![0u8; 1 << 20], vec![0u8; 1 << 20]);
        // The death may interrupt frames or a whole buffer.
        let mut work = || {
            comm.all_reduce(&mut vec![1u32; 20_000], Op::Sum)?;
            comm.send_receive(&sent, next, &mut received, previous, 0)
        };
        work().unwrap();
        say("working");
        let error = std::iter::repeat_with(work).find_map(Result::err).unwrap();
        assert_eq!((error.kind(), error.blamed()), (ErrorKind::PeerLost, &[1][..]), "{error}");
        say("named");
        let (survivors, mut count) = (comm.shrink(&Options::default()).unwrap(), [1u32]);
        survivors.all_reduce(&mut count, Op::Sum).unwrap();
        assert_eq!(count, [2]);
    };
    on_each_transport(3, rank_code, |job| {
        job.expect(0..3, "working");
        job.signal(1, Signal::KILL);
        let start = Instant::now();
        job.expect(SURVIVORS, "named");
        println!("named after {:?}", start.elapsed());
        // It is meant to take under a second, and may take ten on a busy machine.
        assert!(start.elapsed() < Duration::from_secs(10));
        job.finish(SURVIVORS);
    });
}

/// On shared memory, it has then claimed a slot in the target's queue, and never fills it.
#[test]
fn a_rank_that_dies_while_ucx_copies_holds_up_no_other() {
    let rank_code = || {
        let comm = join();
        let fate = Some(u64::from(comm.rank() == 1));
        let survivors = comm.split(fate, 0, &options()).unwrap().unwrap();
        comm.barrier().unwrap();
        say("ready");
        if comm.rank() == 1 {
            listen();
            setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
            let sent = comm.send(protected(&vec![0; LONG], MprotectFlags::empty()), 0, 0);
            panic!("the send has outlived its fault: {sent:?}");
        }
        let error = comm.receive(&mut vec![0u8; LONG], 1, 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        let mut count = [1u32];
        survivors.all_reduce(&mut count, Op::Sum).unwrap();
        assert_eq!(count, [2]);

        let (start, used) = (Instant::now(), cpu_time());
        if survivors.rank() == 1 {
            std::thread::sleep(Duration::from_millis(500));
        }
        survivors.barrier().unwrap();
        let waited = start.elapsed().max(Duration::from_millis(500));
        assert!(cpu_time() - used < waited / 2, "a survivor spins while it waits");
    };
    on_each_transport_with(ALWAYS_COPY, 3, rank_code, |job| {
        job.expect(0..3, "ready");
        job.tell([1], "die");
        job.finish([0, 2]);
    });
}

/// `LONG` ones, of which the second half can be read only once the supervisor has said something.
fn stalling_ones() -> &'static [u8] {
    static LATE_HALF: AtomicPtr<u8> = AtomicPtr::new(null_mut());
    fn allow(access: MprotectFlags) {
        // SAFETY: the pages are ours for good, and a fault in them is handled.
        unsafe { mprotect(LATE_HALF.load(Ordering::SeqCst).cast(), LONG / 2, access) }.unwrap();
    }
    extern "C" fn stall(_: libc::c_int) {
        _ = rustix::io::read(std::io::stdin(), &mut [0; 64]);
        allow(MprotectFlags::READ);
    }
    let ones = protected(&vec![1; LONG], MprotectFlags::READ);
    LATE_HALF.store(ones[LONG / 2..].as_ptr().cast_mut(), Ordering::SeqCst);
    allow(MprotectFlags::empty());
    // SAFETY: the handler makes only system calls.
    unsafe { libc::signal(libc::SIGSEGV, stall as *const () as libc::sighandler_t) };
    ones
}

/// On shared memory, UCX then neither sleeps nor ends the receive that it has begun. The pause fails
/// only the group whose timeout it passes.
#[test]
fn a_rank_that_freezes_while_ucx_copies_is_timed_out_and_writes_nothing_later() {
    let rank_code = || {
        let world = join();
        let hasty = options().timeout(Duration::from_millis(500));
        let comm = world.split(Some(0), 0, &hasty).unwrap().unwrap();
        world.barrier().unwrap();
        if comm.rank() == 1 {
            _ = comm.send(stalling_ones(), 0, 0);
            say("woken");
            return world.barrier().unwrap();
        }
        let mut buffer = vec![0u8; LONG];
        let error = comm.receive(&mut buffer, 1, 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Deadline, "{error}");
        buffer.fill(9);
        say("failed");
        listen();
        world.barrier().unwrap();
        drop((comm, world));
        assert!(std::hint::black_box(buffer) == vec![9; LONG], "a returned buffer has changed");
    };
    on_each_transport_with(ALWAYS_COPY, 2, rank_code, |job| {
        job.expect([0], "failed");
        job.tell([1], "wake");
        job.expect([1], "woken");
        job.tell([0], "look");
        job.finish(0..2);
    });
}

/// `rustix` makes direct system calls, which UCX's cache of registrations does not see.
#[test]
fn a_buffer_that_is_remapped_is_used_with_its_new_pages() {
    on_ranks(2, || {
        let comm = join();
        let (rank, other) = (comm.rank(), 1 - comm.rank());
        let heap = comm.symmetric_heap(LONG).unwrap();
        let target = heap.allocate::<u8>(LONG).unwrap();
        let (mut start, mut flags) = (null_mut(), MapFlags::PRIVATE);
        for round in [0, 2, 4] {
            // SAFETY: the mapping is ours, and the last round's slices have gone.
            let (sent, got) = unsafe {
                let open = ProtFlags::READ | ProtFlags::WRITE;
                start = mmap_anonymous(start, 2 * LONG, open, flags).unwrap();
                std::slice::from_raw_parts_mut(start.cast::<u8>(), 2 * LONG).split_at_mut(LONG)
            };
            flags |= MapFlags::FIXED;
            sent.copy_from_slice(&pattern(round + rank, LONG));
            comm.send_receive(&*sent, other, &mut *got, other, 0).unwrap();
            assert!(got == pattern(round + other, LONG), "the message of round {round}");
            heap.put(sent, target, other).unwrap();
            heap.barrier().unwrap();
            heap.get(got, target, other).unwrap();
            assert!(got == sent, "the put and get of round {round}");
        }
        heap.barrier().unwrap();
    });
}

#[test]
fn messages_outlive_a_process_that_exits_after_a_flush() {
    on_ranks(2, || {
        let comm = join();
        if comm.rank() == 0 {
            (0..100).for_each(|n| drop(comm.send_async(pattern(n, 5000), 1, 5)));
            comm.flush().unwrap();
            // No destructor helps the messages out.
            return std::mem::forget(comm);
        }
        assert_eq!(comm.probe(0, 6).unwrap_err().kind(), ErrorKind::PeerLost);
        for n in 0..100 {
            assert_eq!(comm.receive_vec::<u8>(0, 5).unwrap().0, pattern(n, 5000));
        }
    });
}

/// The handler of each standard signal, and then this thread's signal stack.
fn signal_settings() -> Vec<usize> {
    // SAFETY: all zeroes is valid for both structs, and the calls only read the settings.
    unsafe {
        let handlers = (1..32).map(|signal| {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        });
        let mut stack: libc::stack_t = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &mut stack);
        handlers.chain([stack.ss_sp.addr()]).collect()
    }
}

#[test]
fn ucx_is_loaded_only_when_chosen_and_leaves_signals_and_variables_alone() {
    let is_loaded = || std::fs::read_to_string("/proc/self/maps").unwrap().contains("libucs.so");
    let settings = || (signal_settings(), std::env::vars_os().collect::<Vec<_>>());
    on_ranks(2, || {
        let before = settings();
        Communicator::join(&options().backend(allfold::Backend::Auto)).unwrap().barrier().unwrap();
        assert!(!is_loaded());
        let comm = join();
        comm.barrier().unwrap();
        assert!(is_loaded());
        assert!(settings() == before, "{:?} was {:?}", signal_settings(), before.0);
    });
}

#[test]
fn a_missing_library_is_a_clear_error() {
    const PATH: &str = "/absent/libucp.so.0";
    let rank_code = || {
        let error = Communicator::join(&options()).unwrap_err();
        assert!(error.to_string().contains(&format!("cannot load UCX from {PATH}")), "{error}");
    };
    supervise(rank_code, || Job::local(2, &[ON_UCX, ("ALLFOLD_UCX_LIBRARY", PATH)]).finish(0..2));
}

#[test]
#[ignore = "takes 8 GiB of memory"]
fn a_message_past_four_gibibytes_is_exact() {
    // A prime, so that no offset that has lost its high bits finds the right data.
    const PERIOD: usize = 1_000_003;
    on_ranks(2, || {
        let comm = Communicator::join(&options().timeout(4 * TIMEOUT)).unwrap();
        let (period, mut data) = (pattern(0, PERIOD), vec![0u8; (1 << 32) + 10_001]);
        if comm.rank() == 0 {
            data.chunks_mut(PERIOD).for_each(|it| it.copy_from_slice(&period[..it.len()]));
            comm.send(&data, 1, 0).unwrap();
        } else {
            assert_eq!(comm.receive(&mut data, 0, 0).unwrap().len, data.len());
            assert!(data.chunks(PERIOD).all(|it| period.starts_with(it)));
        }
        let extra = peak_resident_bytes().saturating_sub(data.len());
        assert!(extra < 256 << 20, "it took {extra} bytes more");
    });
}
