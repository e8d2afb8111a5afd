//! Tests on the Soft-RoCE machine's devices.
