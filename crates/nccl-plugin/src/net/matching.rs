//! Gives each message the oldest posted buffer with its tag.
//!
//! Ranks that share a connection send under different tags, each at its own pace. So a message may
//! come before the receive that is its own, while an earlier receive still waits for another tag.

use std::collections::VecDeque;

use allfold::{Error, ErrorKind, Result};

use super::carrier::{Buffer, ById, Id, Lens};

/// A posted buffer. Once it is matched, it is as long as what its message still has to bring.
pub(super) struct Place {
    pub buffer: Buffer,
    id: Id,
    index: usize,
}

struct Receive {
    lens: Lens,
    unfinished: usize,
}

/// `Early` is what a carrier keeps of a message that has no place yet.
pub(super) struct Matcher<Early> {
    receives: ById<Receive>,
    unmatched: VecDeque<Place>,
    early: VecDeque<(i32, usize, Early)>,
}

impl<Early> Default for Matcher<Early> {
    fn default() -> Self {
        Self { receives: ById::default(), unmatched: VecDeque::new(), early: VecDeque::new() }
    }
}

impl<Early> Matcher<Early> {
    pub fn post(&mut self, id: Id, group: &[Buffer]) {
        let lens = group.iter().map(|_| 0).collect();
        *self.receives.slot(id) = Some(Receive { lens, unfinished: group.len() });
        let places = group.iter().enumerate().map(|(index, &buffer)| Place { buffer, id, index });
        self.unmatched.extend(places);
    }

    /// The place of a message that has just come. [`match_early`](Self::match_early) goes first.
    pub fn place(&mut self, tag: i32, len: usize) -> Result<Option<Place>> {
        let found = self.unmatched.iter().enumerate().find(|(_, place)| place.buffer.tag == tag);
        let Some((at, &Place { mut buffer, id, index })) = found else { return Ok(None) };
        if len > buffer.len {
            let message = format!(
                "it sent {len} bytes with tag {tag} to a receive of {}; all ranks must make the \
                 same calls, with the same NCCL settings",
                buffer.len
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        self.unmatched.remove(at);
        buffer.len = len;
        self.receive(id).lens[index] = len;
        Ok(Some(Place { buffer, id, index }))
    }

    pub fn keep(&mut self, tag: i32, len: usize, message: Early) {
        self.early.push_back((tag, len, message));
    }

    /// A kept message that has a place by now.
    pub fn match_early(&mut self) -> Result<Option<(Place, Early)>> {
        for at in 0..self.early.len() {
            let (tag, len, _) = self.early[at];
            if let Some(place) = self.place(tag, len)? {
                return Ok(self.early.remove(at).map(|(.., message)| (place, message)));
            }
        }
        Ok(None)
    }

    /// All of the message is in its place.
    pub fn finish(&mut self, place: &Place) {
        self.receive(place.id).unfinished -= 1;
    }

    pub fn is_done(&mut self, id: Id) -> bool {
        self.receive(id).unfinished == 0
    }

    /// Forgets a receive, if it is done.
    pub fn take(&mut self, id: Id) -> Option<Lens> {
        self.receives.slot(id).take_if(|it| it.unfinished == 0).map(|it| it.lens)
    }

    fn receive(&mut self, id: Id) -> &mut Receive {
        self.receives.slot(id).as_mut().expect("it was posted")
    }
}
