//! A rank's input and output, as bytes, so that only the timed call is compiled for each type.

use std::ops::{DerefMut, Range};

use allfold::Communicator;

use super::args::Memory;
use super::part::Part;
use super::types::Type;
use super::window::{Access, Transfer, Window};
use crate::failure::{Failure, Result};

const PAGE_BYTES: usize = 4096;

/// Allocated once; each size uses their beginning.
pub struct Buffers {
    pub element: Type,
    input: Storage,
    output: Storage,
    /// For a one-sided operation. On the rank that is acted on, it stands for both buffers.
    pub window: Option<Window>,
}

/// Memory that is used from its first page boundary on.
pub struct Storage(Box<dyn DerefMut<Target = [u8]>>);

impl Storage {
    pub fn new(comm: &Communicator, memory: Memory, bytes: usize) -> Result<Self> {
        let padded = bytes.saturating_add(PAGE_BYTES);
        Ok(Self(match memory {
            Memory::Shared => Box::new(comm.allocate(padded)?),
            _ => Box::new(
                bytemuck::try_zeroed_vec(padded)
                    .map_err(|()| Failure::Run(format!("cannot allocate {bytes} bytes")))?,
            ),
        }))
    }

    pub fn bytes(&mut self, element: Type, elements: Range<usize>) -> &mut [u8] {
        let padding = self.0.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
        &mut self.0[padding..][elements.start * element.bytes()..elements.end * element.bytes()]
    }
}

impl Buffers {
    /// Buffers with room for `largest` elements each.
    pub fn new(comm: &Communicator, memory: Memory, element: Type, largest: usize) -> Result<Self> {
        let allocate = || Storage::new(comm, memory, largest * element.bytes());
        Ok(Self { element, input: allocate()?, output: allocate()?, window: None })
    }

    /// The input and the output of `part`.
    pub fn pair(&mut self, part: &Part) -> (&mut [u8], &mut [u8]) {
        let input = self.input.bytes(self.element, 0..part.shape.input);
        (input, self.output.bytes(self.element, 0..part.shape.output))
    }

    /// The one-sided call of `part`, if it has one.
    pub fn transfer(&mut self, part: &Part) -> Option<Transfer<'_>> {
        let (access, window) = (part.access?, self.window.as_ref()?);
        let storage = if access == Access::Put { &mut self.input } else { &mut self.output };
        Some(Transfer { access, window, local: storage.bytes(self.element, 0..part.shape.count()) })
    }

    pub fn output(&mut self, elements: &Range<usize>) -> &mut [u8] {
        self.stretch(true, elements.clone())
    }

    /// The elements that this rank contributes.
    pub fn source(&mut self, part: &Part) -> &mut [u8] {
        self.stretch(part.in_place, part.source.elements.clone())
    }

    fn stretch(&mut self, of_output: bool, elements: Range<usize>) -> &mut [u8] {
        let size = self.element.bytes();
        match self.window.as_mut().filter(|window| window.is_target) {
            // SAFETY: a sweep has the ranks meet between its one-sided calls and any use of this.
            Some(window) => unsafe {
                &mut window.own()[elements.start * size..elements.end * size]
            },
            None if of_output => self.output.bytes(self.element, elements),
            None => self.input.bytes(self.element, elements),
        }
    }
}
