//! A container's limits change neither the results nor the logs.

use std::io::{Error, Read};

use allfold::Op;
use allfold_test_support::keep_to_cores;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

use super::{BACKENDS, join, reduce};
use crate::harness::is_full;
use crate::hosts::Hosts;
use crate::job::{Job, supervise};

/// Binds this thread and those that it starts, as a container's default profile does.
fn deny_cross_memory_attach() {
    let step = |code: u32, k, jt| sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_readv as u32, 2),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_writev as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program during the call, and the read is of no bytes.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        let none = std::ptr::null();
        assert_eq!(libc::process_vm_readv(libc::getpid(), none, 0, none, 0, 0), -1);
    }
    assert_eq!(Error::last_os_error().raw_os_error(), Some(libc::EPERM));
}

#[test]
fn eight_ranks_reduce_on_one_core_with_a_small_dev_shm_and_no_cross_memory_attach() {
    let rank_code = || {
        deny_cross_memory_attach();
        keep_to_cores(1);
        let comm = join();
        reduce(&comm, if is_full() { 256 << 20 } else { 8 << 20 } / size_of::<u32>()).unwrap();
        let mut shared = comm.allocate::<u32>(1 << 20).unwrap();
        shared.fill(3);
        comm.all_reduce(&mut shared, Op::Sum).unwrap();
        assert!(shared.iter().all(|&sum| sum == 24));
    };
    supervise(rank_code, || {
        for backend in BACKENDS {
            let Some(hosts) = Hosts::new(&["eth0"]) else { return };
            hosts.run(0, "mount -t tmpfs -o size=1m tmpfs /dev/shm");
            let (mut logs, writer) = std::io::pipe().unwrap();
            let job = Job::start((0..8).map(|rank| {
                let mut command = hosts.rank(0, rank, 8);
                command.env("ALLFOLD_BACKEND", backend).stderr(writer.try_clone().unwrap());
                command
            }));
            drop(writer);
            let mut text = String::new();
            logs.read_to_string(&mut text).unwrap();
            assert_eq!(text, "");
            job.finish(0..8);
        }
    });
}
