//! How much memory this process can have.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use crate::{Error, ErrorKind, Result};

/// Shorter lengths are not worth the reading of files.
const ALWAYS_FITS_BYTES: usize = 64 << 20;

/// Refuses a length that could never be filled. The kernel may well grant it, and then kill the
/// process that touches it.
#[inline]
pub fn require(bytes: usize) -> Result<()> {
    if bytes <= ALWAYS_FITS_BYTES { Ok(()) } else { compare_with_capacity(bytes as u64) }
}

#[cold]
fn compare_with_capacity(bytes: u64) -> Result<()> {
    let [installed, swap] = installed_and_swap();
    let limits = [
        (Some(installed.saturating_add(swap)), "this machine has"),
        (cgroup_limit().map(|limit| limit.saturating_add(swap)), "this process's cgroup allows"),
        (getrlimit(Resource::As).current, "`ulimit -v` allows"),
    ];
    let known = limits.into_iter().filter_map(|(limit, setter)| Some((limit?, setter)));
    match known.min().filter(|&(limit, _)| bytes > limit) {
        None => Ok(()),
        Some((limit, setter)) => Err(Error::new(
            ErrorKind::OutOfMemory,
            format!("cannot allocate {bytes} bytes: {setter} {limit} in all"),
        )),
    }
}

/// Bytes that can be touched now without swapping or meeting a container's limit.
#[must_use]
pub fn available() -> u64 {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let available = meminfo.lines().find_map(|line| {
        let kib = line.strip_prefix("MemAvailable:")?.trim().strip_suffix(" kB")?;
        Some(kib.parse::<u64>().ok()? * 1024)
    });
    available.unwrap_or_else(|| installed_and_swap()[0]).min(cgroup_limit().unwrap_or(u64::MAX))
}

fn installed_and_swap() -> [u64; 2] {
    let system = rustix::system::sysinfo();
    [system.totalram, system.totalswap].map(|units| units.saturating_mul(system.mem_unit.into()))
}

fn cgroup_limit() -> Option<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    least_limit(&memberships, |path| fs::read_to_string(path).ok())
}

/// The least limit of the groups in `memberships` and of their ancestors.
fn least_limit(memberships: &str, read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let limit = |group| read(&Path::new(mount).join(group).join(file));
        Path::new(group).ancestors().filter_map(|group| limit(group)?.trim().parse().ok()).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_on_any_ancestor_counts() {
        let read = |path: &Path| match path.to_str()? {
            "/sys/fs/cgroup/job/step/memory.max" => Some("max\n".into()),
            "/sys/fs/cgroup/job/memory.max" => Some("4096\n".into()),
            "/sys/fs/cgroup/memory/memory.limit_in_bytes" => Some("8192\n".into()),
            _ => None,
        };
        assert_eq!(least_limit("0::/job/step\n", read), Some(4096));
        assert_eq!(least_limit("3:cpu:/job\n2:memory:/pod/a\n", read), Some(8192));
        assert_eq!(least_limit("0::/other\n", read), None);
    }
}
