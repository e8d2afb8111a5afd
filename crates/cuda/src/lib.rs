//! CUDA memory, streams and reduction kernels of allfold.

pub use cudarc;
