//! Numbers a link's immediates, which may overtake each other when they change rails.

use std::collections::VecDeque;

use crate::wire::{Immediate, MAX_IMMEDIATES, NUMBER_SHIFT};

const _: () = assert!(MAX_IMMEDIATES <= u8::MAX as usize / 2, "a late one must not look early");

#[derive(Default)]
pub(crate) struct Sequence {
    sent: u8,
    /// The number of the next one to be handled.
    pub expected: u8,
    /// Those that wait for an earlier one, by their distance from `expected`.
    early: VecDeque<Option<u32>>,
}

impl Sequence {
    /// The word for the next immediate to be sent.
    #[inline]
    pub fn number(&mut self, immediate: Immediate) -> u32 {
        let number = self.sent;
        self.sent = number.wrapping_add(1);
        u32::from(number) << NUMBER_SHIFT | immediate.encode()
    }

    /// Whether `word` is to be handled at once, which it is on a healthy link.
    #[inline]
    pub fn take_in_order(&mut self, word: u32) -> bool {
        let is_next = (word >> NUMBER_SHIFT) as u8 == self.expected && self.early.is_empty();
        self.expected = self.expected.wrapping_add(is_next.into());
        is_next
    }

    /// Keeps `word` for its turn. Returns false if no peer could have sent it now.
    pub fn keep(&mut self, word: u32) -> bool {
        let distance = usize::from(((word >> NUMBER_SHIFT) as u8).wrapping_sub(self.expected));
        if distance >= MAX_IMMEDIATES {
            return false;
        }
        self.early.resize(self.early.len().max(distance + 1), None);
        self.early[distance].replace(word).is_none()
    }

    /// A word that was kept, if its turn has come.
    pub fn next_kept(&mut self) -> Option<u32> {
        let word = (*self.early.front()?)?;
        self.early.pop_front();
        self.expected = self.expected.wrapping_add(1);
        Some(word)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_or_impossible_number_is_refused() {
        let (mut sender, mut receiver) = (Sequence::default(), Sequence::default());
        let words = Vec::from_iter((0..=MAX_IMMEDIATES).map(|_| sender.number(Immediate::Recall)));
        assert!(!receiver.keep(words[MAX_IMMEDIATES]));
        assert!(receiver.take_in_order(words[0]));
        assert!(!receiver.take_in_order(words[0]) && !receiver.keep(words[0]));
        assert!(receiver.keep(words[MAX_IMMEDIATES]) && !receiver.keep(words[MAX_IMMEDIATES]));
        assert_eq!(receiver.next_kept(), None);
    }
}
