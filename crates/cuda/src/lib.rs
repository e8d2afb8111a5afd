//! CUDA memory, streams and reduction kernels of allfold.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! [`CudaGpu`] implements [`allfold_gpu_core::Gpu`]. The driver is loaded at run time and the
//! kernels ship as PTX, so nothing of CUDA is needed to build, and no toolkit to run.
//!
//! - `gpu` is the entry, and `shared` its state. `device`, `driver` and `module` wrap the driver.
//! - `device_launch` puts device-driven calls on a stream, each with its `program`.
//! - `launch` does so for a proxied call. Its commands (`slot`) pass through a `fifo` to the
//!   `interpreters`. `reservations` bounds the grids of both, and `graph` serves captures.
//! - `rma` and `copy_stream` run one-sided calls.
//! - `pools` and `memory` allocate. `export`, `import`, `mappings` and `dma_buf_export` share
//!   memory with other processes and with NICs.

mod copy_stream;
mod device;
mod device_launch;
mod dma_buf_export;
mod driver;
mod export;
mod fifo;
mod gpu;
mod graph;
mod import;
mod interpreters;
mod launch;
mod mappings;
mod memory;
mod module;
mod pools;
mod program;
mod reservations;
mod rma;
mod shared;
mod slot;

pub use cudarc;
pub use device::{context, devices};
pub use gpu::CudaGpu;
