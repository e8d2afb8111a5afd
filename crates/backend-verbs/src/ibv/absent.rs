//! Stands in for the binding in a build without it. None of its types has a value.

use std::io;
use std::os::fd::BorrowedFd;

use allfold_transport_core::{DmaBufExport, Error, ErrorKind, Result};

use super::{Completion, Fault, Inventory, Path, Port, Request, Rights};

pub(crate) fn inventory() -> Result<Inventory> {
    let message = "this build lacks verbs: build it with `--features verbs`, which needs cmake \
                   and libclang";
    Err(Error::new(ErrorKind::Unavailable, message))
}

enum Never {}

/// Declares a type without values, and its methods, which therefore never run.
macro_rules! absent {
    ($name:ident { $($($word:ident)+ ($($argument:tt)*) $(-> $result:ty)?;)* }) => {
        pub(crate) struct $name(Never);

        impl $name {
            $(pub $($word)+ ($($argument)*) $(-> $result)? {
                unreachable!("a build without verbs finds no device")
            })*
        }
    };
}

absent!(Device {
    fn open(_: &str) -> io::Result<Self>;
    unsafe fn register(
        &self, _: usize, _: usize, _: Rights, _: Option<&DmaBufExport>
    ) -> io::Result<MemoryRegion>;
    fn descriptors(&self) -> [BorrowedFd<'_>; 2];
    fn query_port(&self, _: &Port) -> io::Result<Port>;
    fn take_wake_ups(&self);
    fn next_fault(&self) -> Option<Fault>;
});

absent!(MemoryRegion {
    fn keys(&self) -> [u32; 2];
});

absent!(CompletionQueue {
    fn new(_: &Device, _: usize) -> io::Result<Self>;
    fn drain(&self, _: &mut Vec<Completion>) -> io::Result<()>;
    fn request_wake_up(&self) -> io::Result<()>;
});

absent!(QueuePair {
    fn new(_: &Device, _: &Port, _: &CompletionQueue, _: [usize; 3]) -> io::Result<Self>;
    fn number(&self) -> u32;
    fn max_inline(&self) -> usize;
    fn connect(&mut self, _: &Path) -> io::Result<()>;
    fn stop(&mut self);
    unsafe fn post(&mut self, _: impl Iterator<Item = Request>) -> io::Result<()>;
    fn post_receives(&mut self, _: u64, _: usize) -> io::Result<()>;
});

// Callers drop the real one for its effect.
impl Drop for QueuePair {
    fn drop(&mut self) {}
}
