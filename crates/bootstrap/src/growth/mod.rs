//! Growth: a running group and some newcomers start a new job.
//!
//! Each rank keeps the `origin` of its job, which says where newcomers will look for it. The group's
//! rank 0 runs the `admission` there, puts the ranks in `order`, and makes a `plan`. The `newcomer`s
//! get that from rank 0, and the members through a collective. All then go through the ordinary
//! start-up. The members' collectives are in the `allfold` crate, and wait with a `timer`.

mod admission;
mod newcomer;
mod order;
mod origin;
mod plan;
mod timer;

use allfold_transport_core::{Error, Result};

pub use self::admission::Admission;
pub use self::newcomer::join_as_newcomer;
pub use self::order::{Order, Position};
pub use self::origin::Origin;
pub use self::plan::{ARRIVAL_TIMEOUT, Plan, Started};
pub use self::timer::Timer;
use crate::launcher::variables::MAX_RANKS;
use crate::support::error::{failure, invalid};
use crate::support::wire::{self, WireError};

/// Refuses a number of newcomers that a group of `size` cannot take.
pub fn check_count(size: usize, newcomers: usize) -> Result<()> {
    let most = MAX_RANKS.saturating_sub(size);
    if !(1..=most).contains(&newcomers) {
        return Err(invalid(format!("it can take 1 to {most} newcomers, not {newcomers}")));
    }
    Ok(())
}

/// An error, for the other members.
pub fn encode_error(error: &Error) -> Vec<u8> {
    wire::encode(&WireError::from(error))
}

pub fn decode_error(bytes: &[u8]) -> Error {
    wire::decode::<WireError>(bytes).map_or_else(|| failure("its error is malformed"), Error::from)
}
