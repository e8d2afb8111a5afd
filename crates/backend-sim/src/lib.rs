//! A seeded discrete-event fabric for allfold.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! A [`World`] carries real payloads between [`SimTransport`]s in virtual time, and a [`Runner`]
//! runs the ranks' tasks on one thread. [`Noise`] makes the links do the awkward things that
//! `Transport` allows, and a [`Fault`] stops ranks and links. The same seed
//! gives the same run, and a call that breaks the trait's contract panics.
//!
//! `network` holds the state of links and faults, `fabric` describes the cluster and its timing,
//! `region` is a node's shared memory, `gpu` simulates GPUs, and `trace` records what happened.
//! `threads` runs blocking code on coroutines, `time` has virtual time, and `rng` the seeded choices.
//! A `job` other than the first has grown out of it.
//!
//! ```
//! use std::time::Duration;
//!
//! use allfold_backend_sim::{Fabric, Noise, Outcome, Runner, World};
//!
//! let world = World::new(2, Fabric::default(), Noise::default(), 7);
//! let mut runner = Runner::new(&world);
//! runner.spawn(0, world.sleep_until(Duration::from_secs(60)));
//! assert_eq!(runner.run(), Outcome::Done);
//! assert_eq!(world.now(), Duration::from_secs(60));
//! ```

mod buffer;
mod fabric;
mod fault;
mod gpu;
mod job;
mod network;
mod noise;
mod region;
mod rng;
mod runner;
mod threads;
mod time;
mod trace;
mod transport;
mod world;

pub use fabric::{
    Fabric, FatTree, Field, Key, Library, LibraryKind, LinkModel, Protocol, SwitchModel, Wires,
};
pub use fault::Fault;
pub use gpu::{AlignedBytes, Fifo, Gpus, Graph, SimGpu, SimLaunch, Step};
pub use job::Job;
pub use noise::Noise;
pub use rng::Rng;
pub use runner::{Outcome, Runner};
pub use threads::{block_on, spawn_task, spawn_thread};
pub use trace::{TraceEvent, TraceKind, Traffic};
pub use transport::{SimTransport, Transports};
pub use world::World;

/// One thread runs a simulation, so its locks are taken very often, and are hardly ever contended.
type Mutex<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;
