//! The buffers of a scenario's calls. They hold 32-bit words, which a call sees as integers or floats.

use std::fmt;
use std::marker::PhantomData;
use std::ops::DerefMut;

use allfold::{Buffer, Element};

/// Fills a buffer as soon as its call has ended. No peer may read or change it after that.
pub const POISON: u32 = 0xdead_beef;

pub struct Memory<T = u32>(pub Box<dyn DerefMut<Target = [u32]> + Send>, PhantomData<T>);

impl<T> Memory<T> {
    pub fn new(words: impl DerefMut<Target = [u32]> + Send + 'static) -> Self {
        Self(Box::new(words), PhantomData)
    }

    pub fn cast<U>(self) -> Memory<U> {
        Memory(self.0, PhantomData)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: Element> Buffer for Memory<T> {
    type Element = T;

    fn elements(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    fn elements_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
