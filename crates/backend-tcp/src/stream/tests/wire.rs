//! A model of a TCP connection, whose bytes and acknowledgements travel when the test says.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{IoSlice, Read};
use std::rc::Rc;

use rustix::io::Errno;

use crate::connection::{Connection, Hangup};

/// One end's socket.
#[derive(Default)]
pub struct Kernel {
    capacity: usize,
    /// Written and not acknowledged. The first `delivered` of them have reached the far end.
    sent: VecDeque<u8>,
    delivered: usize,
    pub arrived: VecDeque<u8>,
    is_shut: bool,
    pub is_reset: bool,
    pub writes: usize,
    pub queries: usize,
}

#[derive(Clone)]
pub struct Wire(Rc<RefCell<[Kernel; 2]>>);

impl Wire {
    pub fn new(capacity: usize) -> Self {
        Self(Rc::new(RefCell::new([(); 2].map(|()| Kernel { capacity, ..Kernel::default() }))))
    }

    pub fn end(&self, side: usize) -> End {
        End { wire: self.clone(), side, is_instant: false }
    }

    pub fn kernel<T>(&self, side: usize, look: impl FnOnce(&mut Kernel) -> T) -> T {
        look(&mut self.0.borrow_mut()[side])
    }

    pub fn deliver(&self, from: usize, most: usize) {
        let mut kernels = self.0.borrow_mut();
        let [from, to] = kernels.get_disjoint_mut([from, 1 - from]).unwrap();
        if !to.is_shut && !to.is_reset {
            let room = to.capacity - to.arrived.len();
            let count = most.min(room).min(from.sent.len() - from.delivered);
            to.arrived.extend(&from.sent.make_contiguous()[from.delivered..][..count]);
            from.delivered += count;
        }
    }

    pub fn acknowledge(&self, side: usize, most: usize) {
        self.kernel(side, |kernel| {
            let count = most.min(kernel.delivered);
            kernel.sent.drain(..count);
            kernel.delivered -= count;
        });
    }

    pub fn carry(&self, from: usize, most: usize) {
        self.deliver(from, most);
        self.acknowledge(from, most);
    }
}

pub struct End {
    pub wire: Wire,
    pub side: usize,
    /// Bytes travel during the calls, as they do on loopback.
    pub is_instant: bool,
}

pub const RESET: Hangup = Hangup::Failed(Errno::CONNRESET);

impl Connection for End {
    fn read(&self, into: &mut [u8]) -> Result<usize, Hangup> {
        assert!(!into.is_empty());
        self.wire.kernel(self.side, |kernel| match kernel.arrived.read(into).unwrap() {
            0 if kernel.is_reset => Err(RESET),
            0 if kernel.is_shut => Err(Hangup::Closed),
            count => Ok(count),
        })
    }

    fn write(&self, bytes: &[u8]) -> Result<usize, Hangup> {
        assert!(!bytes.is_empty());
        let count = self.wire.kernel(self.side, |kernel| {
            let count = bytes.len().min(kernel.capacity - kernel.sent.len());
            kernel.writes += 1;
            (!kernel.is_reset).then(|| kernel.sent.extend(&bytes[..count])).map(|()| count)
        });
        if self.is_instant {
            self.wire.carry(self.side, bytes.len() - bytes.len() % 100);
        }
        count.ok_or(RESET)
    }

    fn write_parts(&self, parts: &[IoSlice<'_>]) -> Result<usize, Hangup> {
        self.write(&Vec::from_iter(parts.iter().map(|part| &part[..])).concat())
    }

    fn unacknowledged(&self) -> u64 {
        self.wire.kernel(self.side, |kernel| {
            kernel.queries += 1;
            kernel.sent.len() as u64
        })
    }

    fn shut(&self) {
        self.wire.kernel(self.side, |kernel| kernel.is_shut = true);
    }

    fn reset(&self) {
        // What can still arrive is acknowledged at the worst moment.
        self.wire.carry(1 - self.side, usize::MAX);
        self.wire.kernel(self.side, |kernel| (kernel.is_reset, kernel.arrived) = (true, [].into()));
    }
}
