//! Memory for payloads. It is recycled and never freed while the world lives, so a caller that
//! keeps a pointer too long reads wrong data instead of crashing.

use std::ptr::NonNull;

/// What a slot holds before its sender writes to it.
const UNWRITTEN: u8 = 0xCD;

/// What a payload holds after its release.
const RELEASED: u8 = 0xDD;

/// `len` bytes that stay in place when the buffer moves.
pub struct Buffer {
    words: Vec<u64>,
    len: usize,
}

impl Buffer {
    /// Has a length, and no memory.
    pub fn hollow(len: usize) -> Self {
        Self { words: Vec::new(), len }
    }

    pub fn is_hollow(&self) -> bool {
        self.words.is_empty()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn start(&mut self) -> NonNull<u8> {
        // `as_mut_ptr` makes no reference, so pointers that were lent earlier stay valid.
        NonNull::new(self.words.as_mut_ptr().cast()).expect("a vector is never at null")
    }

    pub fn fill(&mut self, byte: u8) {
        assert!(!self.is_hollow());
        // SAFETY: `words` is ours, and holds at least `len` bytes.
        unsafe { self.start().write_bytes(byte, self.len) };
    }

    /// # Safety
    ///
    /// `source` is readable for the length of this buffer, which is not hollow.
    pub unsafe fn copy_from(&mut self, source: *const u8) {
        // SAFETY: `words` holds at least `len` bytes, and the caller vouches for the source.
        unsafe { self.start().as_ptr().copy_from(source, self.len) };
    }
}

/// Idle buffers, by the power of two of their size.
#[derive(Default)]
pub struct Pool {
    shelves: Vec<Vec<Vec<u64>>>,
    /// In a world without payloads, the zeros that are lent in the place of any.
    blank: Option<Buffer>,
}

impl Pool {
    /// For frames of up to `max_payload` bytes. An earlier blank stays, since it may be lent.
    pub fn make_blank(&mut self, max_payload: usize) {
        let words = max_payload.div_ceil(8);
        self.blank.get_or_insert_with(|| Buffer { words: vec![0; words], len: max_payload });
    }

    pub fn blank(&mut self) -> Option<NonNull<u8>> {
        self.blank.as_mut().map(Buffer::start)
    }

    /// Where to read `payload`.
    pub fn lend(&mut self, payload: &mut Buffer) -> NonNull<u8> {
        match self.blank.as_mut().filter(|_| payload.is_hollow()) {
            Some(blank) => {
                assert!(payload.len <= blank.len);
                blank.start()
            }
            None => payload.start(),
        }
    }

    /// A buffer for a sender to write to.
    pub fn slot(&mut self, len: usize) -> Buffer {
        let mut slot = self.take(len);
        if self.blank.is_none() {
            slot.fill(UNWRITTEN);
        }
        slot
    }

    /// A buffer whose contents are left over from earlier frames.
    pub fn take(&mut self, len: usize) -> Buffer {
        let words = len.div_ceil(8).next_power_of_two();
        Buffer { words: self.shelf(words).pop().unwrap_or_else(|| vec![0; words]), len }
    }

    pub fn give(&mut self, mut buffer: Buffer) {
        if buffer.is_hollow() {
            return;
        }
        if self.blank.is_none() {
            buffer.fill(RELEASED);
        }
        self.shelf(buffer.words.len()).push(buffer.words);
    }

    fn shelf(&mut self, words: usize) -> &mut Vec<Vec<u64>> {
        let class = words.ilog2() as usize;
        if class >= self.shelves.len() {
            self.shelves.resize_with(class + 1, Vec::new);
        }
        &mut self.shelves[class]
    }
}
