//! A buffer of any type, between guard elements.

use std::ops::{DerefMut, Range};

use allfold::{Communicator, DataType, RawBuffer};

/// What every byte holds at first.
const UNTOUCHED: u8 = 0xa5;
const TRAILING_GUARD_BYTES: usize = 128;

pub struct Memory {
    words: Box<dyn DerefMut<Target = [u64]>>,
    /// Taken once, so that no later borrow of `words` ends a buffer's right to them.
    base: *mut u8,
    data_type: DataType,
    /// The guard elements before the first, which also set the alignment.
    guards: usize,
    len: usize,
}

impl Memory {
    /// `len` elements after `guards` more. With `sharer`, its peers can map them.
    pub fn new(
        data_type: DataType,
        len: usize,
        guards: usize,
        sharer: Option<&Communicator>,
    ) -> Self {
        let count = ((guards + len) * data_type.size() + TRAILING_GUARD_BYTES).div_ceil(8);
        let mut words: Box<dyn DerefMut<Target = [u64]>> = match sharer {
            Some(comm) => Box::new(comm.allocate(count).unwrap()),
            None => Box::new(vec![0; count]),
        };
        words.fill(u64::from_ne_bytes([UNTOUCHED; 8]));
        Self { base: words.as_mut_ptr().cast(), words, data_type, guards, len }
    }

    fn offset(&self, element: usize) -> usize {
        assert!(element <= self.len);
        (self.guards + element) * self.data_type.size()
    }

    /// Every byte, with the guards.
    fn all(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    pub fn read(&self, part: Range<usize>) -> &[u8] {
        &self.all()[self.offset(part.start)..self.offset(part.end)]
    }

    pub fn write(&mut self, first: usize, bytes: &[u8]) {
        assert!(self.offset(first) + bytes.len() <= self.offset(self.len));
        // SAFETY: the bytes are ours, and within the elements.
        unsafe { self.base.add(self.offset(first)).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// # Safety
    ///
    /// `self` stays alive and unused until the call that takes the buffer has ended.
    pub unsafe fn raw(&self, part: Range<usize>) -> RawBuffer {
        assert!(part.end <= self.len);
        let start = self.base.wrapping_add(self.offset(part.start));
        // SAFETY: the elements are ours and aligned, and the caller keeps them so.
        unsafe { RawBuffer::new(start, part.len(), self.data_type) }
    }

    pub fn whole(&self) -> Range<usize> {
        0..self.len
    }

    /// A private copy, to describe what a call should leave.
    pub fn copy(&self) -> Self {
        let mut copy = Self::new(self.data_type, self.len, self.guards, None);
        copy.write(0, self.read(self.whole()));
        copy
    }

    /// Describes the first element or guard that is not as in `expected`.
    pub fn difference(&self, expected: &Self) -> Option<String> {
        if self.all() == expected.all() {
            return None;
        }
        let size = self.data_type.size();
        let pairs = self.all().chunks(size).zip(expected.all().chunks(size));
        let (at, (got, wanted)) = pairs.enumerate().find(|(_, (a, b))| a != b)?;
        let (index, len) = (at as isize - self.guards as isize, self.len);
        Some(format!("element {index} of {len} has bytes {got:02x?}, not {wanted:02x?}"))
    }
}
