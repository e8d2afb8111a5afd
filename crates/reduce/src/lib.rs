//! Element types, operators and vector kernels of allfold.
