//! Messages on a connection's own TCP stream: a head, and then the bytes.
//!
//! The kernel copies them from and to NCCL's buffers. Nothing travels the other way, so a send is
//! done once the kernel has it: that arrives even if its process ends.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use allfold::{Error, ErrorKind, Result};
use allfold_backend_tcp::stream::Stream;
use bytemuck::{Pod, Zeroable};

use super::carrier::{Buffer, ById, Carrier, Id, Lens};
use super::matching::{Matcher, Place};

/// Up to this many bytes are copied beside their head, which is cheaper than a system call.
const BATCH_LEN: usize = 2048;
const HEAD_LEN: usize = size_of::<Head>();

/// NCCL's kernels watch a buffer for lines of 16 bytes as they land, so heads keep that grain. They
/// fill a cache line for the same reason as the TCP back end's: the kernel copies faster.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Head {
    len: u64,
    tag: i64,
    zeros: [u64; 6],
}

struct Unsent {
    id: Id,
    buffer: Buffer,
    /// Of its head and its bytes together.
    written: usize,
}

pub(super) struct Sender {
    stream: Stream,
    unsent: VecDeque<Unsent>,
    sent: ById<usize>,
    batch: Vec<u8>,
}

impl Sender {
    pub fn new(stream: Stream) -> Self {
        Self { stream, unsent: VecDeque::new(), sent: ById::default(), batch: Vec::new() }
    }

    /// Returns whether the oldest unsent message is now sent.
    fn push(&mut self) -> Result<bool> {
        let Some(Unsent { id, buffer, written }) = self.unsent.front_mut() else {
            return Ok(false);
        };
        let head = Head { len: buffer.len as u64, tag: buffer.tag.into(), zeros: [0; 6] };
        let head = bytemuck::bytes_of(&head).get(*written..).unwrap_or_default();
        let bytes = &buffer.bytes()[written.saturating_sub(HEAD_LEN)..];
        *written += if head.len() + bytes.len() <= BATCH_LEN {
            self.batch.clear();
            self.batch.extend_from_slice(head);
            self.batch.extend_from_slice(bytes);
            self.stream.write(&[IoSlice::new(&self.batch)])?
        } else {
            self.stream.write(&[head, bytes].map(IoSlice::new))?
        };
        if *written < HEAD_LEN + buffer.len {
            return Ok(false);
        }
        *self.sent.slot(*id) = Some(buffer.len);
        self.unsent.pop_front();
        Ok(true)
    }
}

impl Carrier for Sender {
    fn start(&mut self, id: Id, group: &[Buffer]) {
        self.unsent.push_back(Unsent { id, buffer: group[0], written: 0 });
        if self.unsent.len() == 1 {
            // A stream that has failed fails again, in `test`.
            let _ = self.push();
        }
    }

    fn test(&mut self, id: Id) -> Result<Option<Lens>> {
        while self.sent.slot(id).is_none() && self.push()? {}
        Ok(self.sent.slot(id).take().map(|len| Lens::from_iter([len])))
    }
}

/// Where the next bytes of the stream belong.
enum Reading {
    Head,
    Place(Place),
    /// A message that is in the way of a posted receive's own.
    Early {
        tag: i32,
        bytes: Vec<u8>,
        filled: usize,
    },
}

pub(super) struct Receiver {
    input: Input,
    reading: Reading,
    matcher: Matcher<Vec<u8>>,
}

/// The stream, and what was read of it together with a head.
struct Input {
    stream: Stream,
    batch: Box<[u8; BATCH_LEN]>,
    held: Range<usize>,
}

impl Input {
    /// The next head, which stays until it is skipped.
    fn head(&mut self) -> Result<Option<Head>> {
        if self.held.len() < HEAD_LEN {
            self.batch.copy_within(self.held.clone(), 0);
            self.held = 0..self.held.len();
            self.held.end += self.stream.read(&mut self.batch[self.held.end..])?;
        }
        Ok(self.batch[self.held.clone()].get(..HEAD_LEN).map(bytemuck::pod_read_unaligned))
    }

    /// Fills the start of `into` with what has arrived.
    fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        let (from_batch, rest) = into.split_at_mut(self.held.len().min(into.len()));
        from_batch.copy_from_slice(&self.batch[self.held.start..][..from_batch.len()]);
        let from_stream = if rest.is_empty() { 0 } else { self.stream.read(rest)? };
        self.held.start += from_batch.len();
        Ok(from_batch.len() + from_stream)
    }
}

impl Receiver {
    pub fn new(stream: Stream) -> Self {
        let input = Input { stream, batch: Box::new([0; BATCH_LEN]), held: 0..0 };
        Self { input, reading: Reading::Head, matcher: Matcher::default() }
    }

    /// Takes one step, and returns whether the stream may have more.
    fn step(&mut self) -> Result<bool> {
        if let Some((mut place, bytes)) = self.matcher.match_early()? {
            place.buffer.fill(&bytes);
            self.matcher.finish(&place);
            return Ok(true);
        }
        self.reading = match &mut self.reading {
            Reading::Head => {
                let Some(head) = self.input.head()? else { return Ok(false) };
                let (tag, len) = (head.tag as i32, head.len as usize);
                let reading = match self.matcher.place(tag, len)? {
                    Some(place) => Reading::Place(place),
                    None => Reading::Early { tag, bytes: room_for(len)?, filled: 0 },
                };
                self.input.held.start += HEAD_LEN;
                reading
            }
            Reading::Place(place) => {
                let count = self.input.read(place.buffer.bytes_mut())?;
                place.buffer.skip(count);
                if place.buffer.len > 0 {
                    return Ok(false);
                }
                self.matcher.finish(place);
                Reading::Head
            }
            Reading::Early { tag, bytes, filled } => {
                *filled += self.input.read(&mut bytes[*filled..])?;
                if *filled < bytes.len() {
                    return Ok(false);
                }
                self.matcher.keep(*tag, *filled, std::mem::take(bytes));
                Reading::Head
            }
        };
        Ok(true)
    }
}

fn room_for(len: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        let message = format!("there is no memory for {len} bytes that came before their receive");
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

impl Carrier for Receiver {
    fn start(&mut self, id: Id, group: &[Buffer]) {
        self.matcher.post(id, group);
    }

    fn test(&mut self, id: Id) -> Result<Option<Lens>> {
        while !self.matcher.is_done(id) && self.step()? {}
        Ok(self.matcher.take(id))
    }
}
