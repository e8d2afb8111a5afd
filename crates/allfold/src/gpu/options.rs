//! How ranks use their GPUs.

use std::time::Duration;

use allfold_bootstrap::{Environment, invalid, parse_timeout};
use allfold_gpu_core::device::Rings;
use allfold_transport_core::Result;

const SLOT_BYTES: std::ops::RangeInclusive<usize> = 4 << 10..=4 << 30;
const DEFAULT_ERROR_GRACE: Duration = Duration::from_secs(5);

/// How ranks use their GPUs. What one rank turns off is off for all.
///
/// An option that is not set is read from its variable, except in a simulation.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct GpuOptions {
    peer_memory: Option<bool>,
    shared_launch: Option<bool>,
    gpu_direct: Option<bool>,
    slot_bytes: Option<usize>,
    error_grace: Option<Duration>,
    max_blocks: Option<u32>,
}

impl GpuOptions {
    /// Whether the GPUs of one host write to each other's memory, where they can. Otherwise their
    /// data passes through pinned host memory. On by default. `ALLFOLD_GPU_PEER_MEMORY`.
    pub fn peer_memory(self, peer_memory: bool) -> Self {
        Self { peer_memory: Some(peer_memory), ..self }
    }

    /// Whether, in a call that works straight in the ranks' buffers, one rank's kernel does the work
    /// of all that share its GPU. Otherwise each does its own, as on separate GPUs. On by default.
    /// `ALLFOLD_GPU_SHARED_LAUNCH`.
    pub fn shared_launch(self, shared_launch: bool) -> Self {
        Self { shared_launch: Some(shared_launch), ..self }
    }

    /// Whether the network reaches GPU memory, where it can on all ranks. Otherwise data between
    /// hosts passes through pinned host memory. On by default. `ALLFOLD_GPU_DIRECT`.
    pub fn gpu_direct(self, gpu_direct: bool) -> Self {
        Self { gpu_direct: Some(gpu_direct), ..self }
    }

    /// The most device memory, and the most pinned memory, that one call uses for data in transit:
    /// from 4 KiB to 4 GiB. The least that any rank sets holds for all. It is 64 MiB by default, or
    /// 128 MiB where processes share a GPU. `ALLFOLD_GPU_SLOT_BYTES`, which also takes `K`, `M` or `G`.
    pub fn slot_bytes(self, bytes: usize) -> Self {
        Self { slot_bytes: Some(bytes), ..self }
    }

    /// How long a failed call may hold its stream for this rank to take the error. After that, the
    /// error is printed and the process is aborted. It is 5 s by default. `ALLFOLD_GPU_ERROR_GRACE`.
    pub fn error_grace(self, grace: Duration) -> Self {
        Self { error_grace: Some(grace), ..self }
    }

    /// The most thread blocks that a call's kernel has, from 1 to 128. Each has 512 threads. The least
    /// that any rank sets holds for all. It is a quarter of the GPU's multiprocessors by default, and at
    /// most 32. `ALLFOLD_GPU_MAX_BLOCKS`.
    pub fn max_blocks(self, blocks: u32) -> Self {
        Self { max_blocks: Some(blocks), ..self }
    }

    pub(super) fn resolve(&self, environment: &Environment) -> Result<GpuSettings> {
        let switch = |option, name| {
            environment.unless(option, name, parse_switch).map(|set| set.unwrap_or(true))
        };
        let slot_bytes = self.slot_bytes.map(usable).transpose()?;
        let max_blocks = self.max_blocks.map(usable_blocks).transpose()?;
        let error_grace =
            environment.unless(self.error_grace, "ALLFOLD_GPU_ERROR_GRACE", parse_timeout)?;
        if error_grace.is_some_and(|grace| grace.is_zero()) {
            return Err(invalid("error_grace is zero, so no error could be taken in time"));
        }
        Ok(GpuSettings {
            peer_memory: switch(self.peer_memory, "ALLFOLD_GPU_PEER_MEMORY")?,
            shared_launch: switch(self.shared_launch, "ALLFOLD_GPU_SHARED_LAUNCH")?,
            gpu_direct: switch(self.gpu_direct, "ALLFOLD_GPU_DIRECT")?,
            slot_bytes: environment.unless(slot_bytes, "ALLFOLD_GPU_SLOT_BYTES", parse_size)?,
            error_grace: error_grace.unwrap_or(DEFAULT_ERROR_GRACE),
            max_blocks: environment.unless(max_blocks, "ALLFOLD_GPU_MAX_BLOCKS", parse_blocks)?,
        })
    }
}

/// [`GpuOptions`] with every choice made that one rank can make.
#[derive(Debug, PartialEq)]
pub(super) struct GpuSettings {
    pub peer_memory: bool,
    pub shared_launch: bool,
    pub gpu_direct: bool,
    pub slot_bytes: Option<usize>,
    pub error_grace: Duration,
    pub max_blocks: Option<u32>,
}

fn parse_switch(text: &str) -> Result<bool> {
    match &*text.to_ascii_lowercase() {
        "1" | "on" | "true" | "yes" => Ok(true),
        "0" | "off" | "false" | "no" => Ok(false),
        _ => Err(invalid("expected on or off")),
    }
}

fn parse_size(text: &str) -> Result<usize> {
    let refuse = || invalid("expected a whole number of bytes, or a unit as in 512K, 64M or 1G");
    usable(allfold_transport_core::size::parse_bytes(text).ok_or_else(refuse)? as usize)
}

fn usable(bytes: usize) -> Result<usize> {
    match SLOT_BYTES.contains(&bytes) {
        true => Ok(bytes),
        false => Err(invalid(format!("slot_bytes must be from 4 KiB to 4 GiB, not {bytes}"))),
    }
}

fn parse_blocks(text: &str) -> Result<u32> {
    usable_blocks(text.parse().map_err(|_| invalid("expected a number of blocks from 1 to 128"))?)
}

fn usable_blocks(blocks: u32) -> Result<u32> {
    match blocks {
        1..=Rings::MOST_WORKERS => Ok(blocks),
        _ => Err(invalid(format!("max_blocks must be from 1 to 128, not {blocks}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(options: GpuOptions, line: &str) -> Result<GpuSettings> {
        options.resolve(&Environment::of_line(line))
    }

    #[test]
    fn every_option_has_a_variable_and_wins_over_it() {
        let line = "ALLFOLD_GPU_PEER_MEMORY=0 ALLFOLD_GPU_SHARED_LAUNCH=Off ALLFOLD_GPU_DIRECT=false \
                    ALLFOLD_GPU_SLOT_BYTES=8MiB ALLFOLD_GPU_ERROR_GRACE=2m ALLFOLD_GPU_MAX_BLOCKS=7";
        let none = GpuOptions::default;
        let off = none().peer_memory(false).shared_launch(false).gpu_direct(false);
        let set = off.slot_bytes(8 << 20).error_grace(Duration::from_secs(120)).max_blocks(7);
        assert_eq!(resolve(none(), line), resolve(set.clone(), ""));
        assert_eq!(resolve(set.clone(), &line.replace('=', "=x")), resolve(set, ""));
        assert_ne!(resolve(none(), line), resolve(none(), ""));
    }

    #[test]
    fn bad_values_are_refused_with_their_names() {
        for (line, words) in [
            ("ALLFOLD_GPU_DIRECT=maybe", "ALLFOLD_GPU_DIRECT=\"maybe\": expected on or off"),
            ("ALLFOLD_GPU_SLOT_BYTES=64", "from 4 KiB to 4 GiB, not 64"),
            ("ALLFOLD_GPU_SLOT_BYTES=99999999999G", "from 4 KiB to 4 GiB"),
            ("ALLFOLD_GPU_SLOT_BYTES=-1M", "a whole number of bytes"),
            ("ALLFOLD_GPU_MAX_BLOCKS=0", "from 1 to 128, not 0"),
            ("ALLFOLD_GPU_MAX_BLOCKS=many", "a number of blocks"),
            ("ALLFOLD_GPU_ERROR_GRACE=0", "seconds above zero"),
        ] {
            let error = resolve(GpuOptions::default(), line).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
        assert!(resolve(GpuOptions::default().slot_bytes(0), "").is_err());
        assert!(resolve(GpuOptions::default().error_grace(Duration::ZERO), "").is_err());
    }
}
