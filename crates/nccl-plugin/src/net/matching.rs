//! Gives each message the oldest posted buffer with its tag.
//!
//! Ranks that share a connection send under different tags, each at its own pace. So a message may
//! come before the receive that is its own, while an earlier receive still waits for another tag.

use std::collections::VecDeque;

use allfold::{Error, ErrorKind, Result};
use rustc_hash::FxHashMap;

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
    /// With their lengths, by their tag. No queue is empty.
    early: FxHashMap<i32, VecDeque<(usize, Early)>>,
}

impl<Early> Default for Matcher<Early> {
    fn default() -> Self {
        Self { receives: ById::default(), unmatched: VecDeque::new(), early: FxHashMap::default() }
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
        self.early.entry(tag).or_default().push_back((len, message));
    }

    /// A kept message that has a place by now.
    pub fn match_early(&mut self) -> Result<Option<(Place, Early)>> {
        if self.early.is_empty() {
            return Ok(None);
        }
        let mut tags = self.unmatched.iter().map(|place| place.buffer.tag);
        let Some((tag, len)) = tags.find_map(|tag| Some((tag, self.early.get(&tag)?[0].0))) else {
            return Ok(None);
        };
        let place = self.place(tag, len)?;
        let kept = self.early.get_mut(&tag).expect("it was just found");
        let message = kept.pop_front().map(|(_, message)| message);
        if kept.is_empty() {
            self.early.remove(&tag);
        }
        Ok(place.zip(message))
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
