//! This host, and the memory and the cores that this process may use.

use std::fs;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Such as "Linux 6.1.0, x86_64".
pub fn system() -> String {
    let system = rustix::system::uname();
    format!("Linux {}, {}", system.release().to_string_lossy(), system.machine().to_string_lossy())
}

/// Bytes that can be touched without swapping or meeting a container's limit.
pub fn available_memory() -> u64 {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let available = meminfo.lines().find_map(|line| {
        let kib = line.strip_prefix("MemAvailable:")?.trim().strip_suffix(" kB")?;
        Some(kib.parse::<u64>().ok()? * 1024)
    });
    let installed = || {
        let system = rustix::system::sysinfo();
        system.totalram * u64::from(system.mem_unit)
    };
    available.unwrap_or_else(installed).min(cgroup_memory_limit().unwrap_or(u64::MAX))
}

fn cgroup_memory_limit() -> Option<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let limit = |group| fs::read_to_string(Path::new(mount).join(group).join(file)).ok();
        Path::new(group).ancestors().filter_map(|group| limit(group)?.trim().parse().ok()).min()
    });
    limits.min()
}

/// The CPUs this thread may run on: one of each physical core first, then their siblings.
pub fn cpus() -> Vec<usize> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let mut cores = std::collections::HashSet::new();
    let (mut first, siblings): (Vec<_>, Vec<_>) =
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).partition(|cpu| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            fs::read_to_string(path).map_or(true, |core| cores.insert(core))
        });
    first.extend(siblings);
    first
}

/// Pins this thread, and those it starts later, if each of the `ranks` can have its own CPU.
pub fn pin(rank: usize, ranks: usize) {
    if let Some(&cpu) = cpus().get(..ranks).and_then(|cpus| cpus.get(rank)) {
        let mut only = CpuSet::new();
        only.set(cpu);
        // Where pinning is forbidden, times are noisier but still right.
        let _ = sched_setaffinity(None, &only);
    }
}

/// A byte count for people, such as "512 B" or "1.5 GiB".
pub fn readable(bytes: u128) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = (bytes.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), UNITS[power])
}
