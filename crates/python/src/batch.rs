//! Collectives and messages that are put on a CUDA stream together.

use allfold::RawBuffer;
use pyo3::prelude::*;

use crate::array::{Access, Array};
use crate::call::Value;
use crate::caller::Reply;
use crate::group::Group;
use crate::integer::{Integer, number};
use crate::stream::Stream;
use crate::{Object, collectives};

/// They follow the numbers of the collectives, as in `_collectives.py`.
const SEND: u8 = 9;
const RECEIVE: u8 = 10;

type Optional<'py> = Option<Bound<'py, PyAny>>;

/// The arguments of `Group.call` after its mode. The stream is ignored, and a message's root is its peer.
type Given<'py> = (
    u8,
    Bound<'py, PyAny>,
    Optional<'py>,
    Optional<'py>,
    Optional<'py>,
    Integer,
    Optional<'py>,
    Optional<'py>,
    Option<f64>,
);

enum Entry {
    Collective(allfold::Call, Option<RawBuffer>, RawBuffer),
    Send(RawBuffer, usize),
    Receive(RawBuffer, usize),
}

impl Entry {
    /// It may be used only while the arrays that this adds to `kept` are alive.
    fn parse(
        (kind, array, out, _, op, root, counts, receive_counts, timeout): &Given<'_>,
        (stream, ranks): (Option<Stream>, usize),
        kept: &mut Vec<Array>,
    ) -> PyResult<Self> {
        let mut keep = |array: Array| {
            // SAFETY: it has been opened for the call's access, and is kept until the batch ends.
            let raw = unsafe { array.raw() };
            kept.push(array);
            raw
        };
        let mut message = |access| Array::of(array, access, stream).map(&mut keep);
        Ok(match *kind {
            SEND => Self::Send(message(Access::Read)?, number("the destination", *root)?),
            RECEIVE => Self::Receive(message(Access::Write)?, number("the source", *root)?),
            _ => {
                let [out, op, counts, receive_counts] =
                    [out, op, counts, receive_counts].map(Option::as_ref);
                let given = (*kind, array, out, op, *root, counts, receive_counts, *timeout);
                let (call, input, output) = collectives::parse(given, stream, ranks)?;
                Self::Collective(call, input.map(&mut keep), keep(output))
            }
        })
    }
}

#[pymethods]
impl Group {
    /// Gives a `Call` that ends once all of `calls` have.
    fn batch(&self, py: Python<'_>, calls: Vec<Given<'_>>, stream: Option<Object>) -> Reply {
        let caller = self.caller(py, false)?;
        let ranks = caller.rank.size();
        let (stream, entries, arrays) = Stream::for_batch(stream, &calls, |call, stream, kept| {
            Entry::parse(call, (stream, ranks), kept)
        })?;
        if entries.iter().any(|entry| matches!(entry, Entry::Collective(..))) {
            caller.rank.attach_for(py, stream, &arrays)?;
        }
        caller.perform_on(stream, arrays, Value::Nothing, |rank, on| {
            let mut batch = rank.batch_on(on);
            for entry in entries {
                match entry {
                    Entry::Collective(call, None, buffer) => batch.call(&call, buffer),
                    Entry::Collective(call, Some(input), out) => batch.call(&call, (input, out)),
                    Entry::Send(data, to) => batch.send(data, to),
                    Entry::Receive(buffer, from) => batch.receive(buffer, from),
                };
            }
            batch.enqueue()
        })
    }
}
