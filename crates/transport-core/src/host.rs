//! Telling whether two processes are on one host.

use crate::JobKey;

/// Equal in two processes that can reach each other by shared memory: those under one kernel and
/// in one network namespace, which is the reach of an abstract Unix socket.
#[must_use]
pub fn identity() -> [u8; 32] {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| rustix::system::uname().nodename().to_bytes().to_vec());
    JobKey::derive(&[b"allfold host", &boot, &namespace("net").to_le_bytes()]).0
}

/// The number of this thread's namespace of a kind, such as `pid`, or zero if that is unknown.
#[must_use]
pub fn namespace(kind: &str) -> u64 {
    rustix::fs::stat(format!("/proc/thread-self/ns/{kind}")).map_or(0, |stat| stat.st_ino)
}
