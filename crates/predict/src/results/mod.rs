//! Measured results.

use allfold_collectives::Collective;

/// The measured time of one collective call.
#[derive(Debug, Clone, PartialEq)]
pub struct Measurement {
    /// What was called.
    pub collective: Collective,
    /// The algorithm that ran, if the results name it.
    pub algorithm: Option<String>,
    /// How many nodes held the ranks.
    pub nodes: usize,
    /// How many ranks took part.
    pub ranks: usize,
    /// The size as nccl-tests counts it: the larger of a rank's two buffers.
    pub bytes: u64,
    /// The time of one call, out of place.
    pub seconds: f64,
}
