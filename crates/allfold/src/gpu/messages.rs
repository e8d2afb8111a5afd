//! Messages on GPU memory. Each is a broadcast in a group of its sender and its receiver.

use allfold_bootstrap::invalid;
use allfold_collectives::{Call, RawBuffers, Request};
use allfold_gpu_core::CheckedStream;
use allfold_transport_core::{Error, Result};

use super::buffers::{suit_graphs, suits_graphs};
use super::launching::Part;
use super::{Destination, Enqueued, Source, Stream};
use crate::communicator::Communicator;

/// A buffer, and the rank at its other end.
type Direction = Option<(RawBuffers, usize)>;

impl Communicator {
    /// Puts a send to rank `to` on a stream, which may then be held until that rank receives it.
    ///
    /// Messages on streams have no tags, and never meet those on host memory. Between two ranks, the
    /// sends and the receives pair up in order, and must have the same type and length. If they do
    /// not, or a call times out, all later ones in that direction fail too.
    pub fn send_on<S: Stream>(
        &self,
        stream: &S,
        data: impl Source<S>,
        to: usize,
    ) -> Result<Enqueued> {
        let on = self.check_stream(stream, suits_graphs(&data))?;
        // SAFETY: the buffer is lent for what is put on this stream.
        data.lend_read_only(stream, |data| unsafe {
            self.enqueue_directions(on, Some((data, to)), None)
        })
    }

    /// Puts the receive for a [`send_on`](Self::send_on) of rank `from` on a stream.
    pub fn receive_on<S: Stream>(
        &self,
        stream: &S,
        buffer: impl Destination<S>,
        from: usize,
    ) -> Result<Enqueued> {
        let on = self.check_stream(stream, suit_graphs(&buffer))?;
        // SAFETY: the buffer is lent for what is put on this stream.
        buffer.lend(stream, |buffer| unsafe {
            self.enqueue_directions(on, None, Some((buffer, from)))
        })
    }

    /// Sends and receives at once, so that streams which all do so cannot wait for each other. If
    /// one direction fails, so does the other.
    pub fn send_receive_on<S: Stream>(
        &self,
        stream: &S,
        data: impl Source<S>,
        to: usize,
        buffer: impl Destination<S>,
        from: usize,
    ) -> Result<Enqueued> {
        let on = self.check_stream(stream, suits_graphs(&data) && suit_graphs(&buffer))?;
        data.lend_read_only(stream, |data| {
            // SAFETY: both buffers are lent for what is put on this stream.
            buffer.lend(stream, |buffer| unsafe {
                self.enqueue_directions(on, Some((data, to)), Some((buffer, from)))
            })
        })
    }

    /// # Safety
    ///
    /// The buffers are valid, and used by nothing else, while the stream is at this call.
    unsafe fn enqueue_directions(
        &self,
        on: CheckedStream,
        send: Direction,
        receive: Direction,
    ) -> Result<Enqueued> {
        let (spec, to, from) = (self.spec.clone(), send.map(|it| it.1), receive.map(|it| it.1));
        let explain = move |error: Error| {
            let send = to.map(|rank| format!("send to rank {rank}"));
            let receive = from.map(|rank| format!("receive from rank {rank}"));
            let call = Vec::from_iter(send.into_iter().chain(receive)).join(" and ");
            // If no culprit is a member, the rank at the other end answers for them.
            let culprits = error.culprits().to_vec();
            let nearest = from.or(to).filter(|_| !culprits.is_empty());
            spec.failed(spec.trace_to(error, culprits, nearest), call, None, "on group")
        };
        let parts = self.pair_requests(send, receive).map_err(&explain)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch(on, parts, explain) }
    }

    /// The broadcasts, each with its sender and its receiver.
    pub(super) fn pair_requests(&self, send: Direction, receive: Direction) -> Result<Vec<Part>> {
        let (own, size, call) = (self.rank(), self.size(), Call::broadcast(0));
        let peers = || [send, receive].into_iter().flatten().map(|(_, peer)| peer);
        if let Some(rank) = peers().find(|&rank| rank >= size) {
            return Err(invalid(format!("there is no rank {rank} in a group of {size}")));
        }
        if let (Some((data, to)), Some((buffer, from))) = (send, receive)
            && (to, from) == (own, own)
        {
            let input = Some((data.output.0.cast_const(), data.output.1));
            let both = RawBuffers { input, unchecked: Some(data.data_type), ..buffer };
            return Ok(vec![(Some((own, own)), Request::new(&call, both, (0, 1))?)]);
        }
        if peers().any(|rank| rank == own) {
            let cause = "a rank can send to itself only if the same call receives from itself";
            return Err(invalid(cause.to_owned()));
        }
        let send = send.map(|(data, to)| Ok((Some((own, to)), Request::new(&call, data, (0, 2))?)));
        let receive = receive
            .map(|(buffer, from)| Ok((Some((from, own)), Request::new(&call, buffer, (1, 2))?)));
        send.into_iter().chain(receive).collect()
    }
}
