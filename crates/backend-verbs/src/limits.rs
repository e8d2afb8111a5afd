//! How much memory this process may pin, and sizes in words.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// The bytes that this process may pin, unless it may pin any number.
pub(crate) fn lock_limit() -> Option<u64> {
    let has_right =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    // Within a user namespace, the right counts for nothing.
    let is_exempt = has_right
        && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|it| it.contains("4294967295"));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
}

/// Whether so little of that is left that it may be why a queue or a ring was refused.
pub(crate) fn is_lock_limit_reached() -> bool {
    /// A completion queue of the greatest size, and a queue pair.
    const MARGIN_BYTES: u64 = 2 << 20;
    let pinned_bytes = || {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
        Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
    };
    lock_limit().is_some_and(|limit| pinned_bytes().unwrap_or(0) + MARGIN_BYTES > limit)
}

pub(crate) fn describe_lock_limit() -> String {
    lock_limit().map_or("unlimited".to_owned(), size)
}

pub(crate) fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|&(shift, _)| bytes > 0 && bytes.trailing_zeros() >= shift) {
        Some((shift, unit)) => format!("{} {unit}", bytes >> shift),
        None => format!("{bytes} bytes"),
    }
}
