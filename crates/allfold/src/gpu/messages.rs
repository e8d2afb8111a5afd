//! Messages on GPU memory. Each is a broadcast in a group of its sender and its receiver.

use allfold_bootstrap::invalid;
use allfold_collectives::{Call, RawBuffers, Request};
use allfold_transport_core::{Error, Result};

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
        self.check_stream(stream)?;
        // SAFETY: the buffer is lent for what is put on this stream.
        data.lend_read_only(stream, |data| unsafe {
            self.enqueue_directions(stream.handle(), Some((data, to)), None)
        })
    }

    /// Puts the receive for a [`send_on`](Self::send_on) of rank `from` on a stream.
    pub fn receive_on<S: Stream>(
        &self,
        stream: &S,
        buffer: impl Destination<S>,
        from: usize,
    ) -> Result<Enqueued> {
        self.check_stream(stream)?;
        // SAFETY: the buffer is lent for what is put on this stream.
        buffer.lend(stream, |buffer| unsafe {
            self.enqueue_directions(stream.handle(), None, Some((buffer, from)))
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
        self.check_stream(stream)?;
        data.lend_read_only(stream, |data| {
            // SAFETY: both buffers are lent for what is put on this stream.
            buffer.lend(stream, |buffer| unsafe {
                self.enqueue_directions(stream.handle(), Some((data, to)), Some((buffer, from)))
            })
        })
    }

    /// # Safety
    ///
    /// The buffers are valid, and used by nothing else, while the stream is at this call.
    unsafe fn enqueue_directions(
        &self,
        stream: allfold_gpu_core::Stream,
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
        let mut requests = self.pair_requests(send, receive).map_err(&explain)?;
        // Threads must lock them in one order.
        requests.sort_by_key(|&(pair, _)| pair);
        let groups = requests.iter().map(|&(pair, _)| self.gpu_group(Some(pair)));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        let calls: Vec<_> =
            groups.iter().zip(requests).map(|(group, it)| (group.lock(), it.1)).collect();
        let parts = calls.len();
        // SAFETY: the caller's promise is the driver's.
        let start = |completion: &_| unsafe { self.driver.enqueue(stream, calls, completion) };
        Enqueued::start(self, parts, explain, start)
    }

    /// The broadcasts, each with its sender and its receiver.
    fn pair_requests(
        &self,
        send: Direction,
        receive: Direction,
    ) -> Result<Vec<((usize, usize), Request)>> {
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
            return Ok(vec![((own, own), Request::new(&call, both, (0, 1))?)]);
        }
        if peers().any(|rank| rank == own) {
            let cause = "a rank can send to itself only if the same call receives from itself";
            return Err(invalid(cause.to_owned()));
        }
        let send = send.map(|(data, to)| Ok(((own, to), Request::new(&call, data, (0, 2))?)));
        let receive =
            receive.map(|(buffer, from)| Ok(((from, own), Request::new(&call, buffer, (1, 2))?)));
        send.into_iter().chain(receive).collect()
    }
}
