//! Write a schedule for a collective, and check it.
//!
//! A [`Schedule`] says what one rank does, whatever the sizes. Buffers are cut into *blocks*. A
//! [`Step`] combines its sources, in order, and writes the result to each of its destinations. A
//! source that is a peer is a receive, and a destination that is a peer is a send.
//!
//! Steps too long for one frame run in *fragments*. [`Round`]s run one after another. Within a
//! round, the first fragment passes through every step in order, then the second, and so on.
//! A send waits once a few of its fragments are unread, so its receiver must keep up with it.
//!
//! A [`Check`] runs all ranks' schedules on symbols, and returns the first [`Fault`]. Every
//! [`Algorithm`](crate::Algorithm) of this library is such a schedule, and passes the same check.
//! A schedule of your own can be checked, but not run: a group runs only the library's algorithms.
//!
//! ```
//! use allfold::Collective;
//! use allfold::schedule::Buffer::{Input, Output};
//! use allfold::schedule::{Check, FaultKind, Operand, Schedule, Step};
//!
//! // A reduce along a chain: each rank adds its input and passes the sum on, towards rank 0.
//! fn chain(rank: usize, ranks: usize) -> Schedule {
//!     let mut sources = vec![Input.block(0).into()];
//!     if rank + 1 < ranks {
//!         sources.push(Operand::peer(rank + 1));
//!     }
//!     let to = if rank == 0 { Output.block(0).into() } else { Operand::peer(rank - 1) };
//!     let mut schedule = Schedule::new(1);
//!     schedule.round().step(Step::combine(sources, [to]).finishing(rank == 0));
//!     schedule
//! }
//!
//! let check = Check::new(Collective::Reduce, 4);
//! check.run(|rank| chain(rank, 4))?;
//!
//! // It is right, but it does not add in the order of a reproducible group.
//! let fault = check.fixed_tree().run(|rank| chain(rank, 4)).unwrap_err();
//! assert_eq!(fault.kind(), FaultKind::Order);
//! assert_eq!(
//!     fault.to_string(),
//!     "rank 0, round 0, step 0 (Input block 0): its result in rank 0's Output block 0 \
//!      is added as 0 + (1 + (2 + 3)), but the fixed tree is (0 + 1) + (2 + 3)"
//! );
//! # Ok::<(), allfold::schedule::Fault>(())
//! ```

pub use allfold_collectives::schedule::{Blocks, Buffer, Index, Operand, Round, Schedule, Step};
pub use allfold_collectives::{Check, Fault, FaultKind};
