//! This host, and the cores that this process may use.

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Such as "Linux 6.1.0, x86_64".
pub fn system() -> String {
    let system = rustix::system::uname();
    format!("Linux {}, {}", system.release().to_string_lossy(), system.machine().to_string_lossy())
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
