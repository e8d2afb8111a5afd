//! The collective calls.

use allfold::{Op, RawBuffer};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::array::{Access, Array, Kind};
use crate::call::{Value, then};
use crate::caller::Reply;
use crate::error::{OrRaise, invalid};
use crate::group::Group;
use crate::integer::{Integer, number, numbers};
use crate::options::duration;
use crate::stream::Stream;
use crate::{Object, interrupt};

/// Modes of `Group.call`, and the number of a collective, as in `_collectives.py`.
const RUN: u8 = 0;
const CHECK: u8 = 2;
const BARRIER: u8 = 8;

/// Evaluates `$call` with `$buffers` as one buffer or as two.
macro_rules! either {
    ($raw:expr, |$buffers:ident| $call:expr) => {
        match $raw {
            (None, $buffers) => $call,
            (Some(input), output) => {
                let $buffers = (input, output);
                $call
            }
        }
    };
}

#[pymethods]
#[expect(clippy::too_many_arguments, reason = "positional arguments are the cheapest to pass")]
impl Group {
    /// Runs, starts or only checks a collective, as `mode` says. Only a start gives a `Call`.
    #[pyo3(signature = (
        mode, collective, array, out, stream, op, root,
        counts = None, receive_counts = None, timeout = None,
    ))]
    fn call<'py>(
        &self,
        mode: u8,
        collective: u8,
        array: Object<'_, 'py>,
        out: Option<Object<'_, 'py>>,
        stream: Option<Object<'_, 'py>>,
        op: Option<Object<'_, 'py>>,
        root: Integer,
        counts: Option<Object<'_, 'py>>,
        receive_counts: Option<Object<'_, 'py>>,
        timeout: Option<f64>,
    ) -> Reply {
        let caller = self.caller(array.py(), mode == RUN)?;
        let (rank, named) = (&caller.rank, Stream::named(stream)?);
        let given = (collective, array, out, op, root, counts, receive_counts, timeout);
        let (call, input, output) = parse(given, named, rank.size())?;
        let stream = Stream::choose(named, &output, input.as_ref())?;
        if let Some(stream) = stream {
            rank.attach_for(array.py(), stream, input.iter().chain([&output]))?;
        }
        // SAFETY: the output is writable, and the arrays are kept until the call ends.
        let raw = unsafe { (input.as_ref().map(|input| input.raw()), output.raw()) };
        let arrays = input.into_iter().chain([output]);
        either!(raw, |buffers| match stream {
            _ if mode == CHECK => rank.check(&call, buffers).or_raise().map(|()| caller.py.None()),
            Some(stream) => caller.perform_on(stream, arrays, Value::Nothing, |rank, on| {
                rank.enqueue(on, &call, buffers)
            }),
            None => caller.perform(
                arrays,
                |rank| rank.run(&call, buffers).map(|()| Value::Nothing),
                |rank| then(rank.start(&call, buffers), |_| Value::Nothing),
            ),
        })
    }

    /// A blocking all-reduce in place, with none of the work of finding an array's memory. It is
    /// for an adapter that vouches for the memory, as with `Raw`.
    fn all_reduce_at(&self, address: usize, len: usize, dtype: &str, op: Object) -> PyResult<()> {
        let (rank, kind) = (self.open()?, Kind::named(dtype)?);
        let call = allfold::Call::all_reduce(kind.lower(operator(Some(op))?)?);
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: `len` elements of `kind` lie at `address` in host memory. The adapter keeps them
        // writable and alive while it blocks in this call.
        let buffer =
            unsafe { RawBuffer::new(start, len.saturating_mul(kind.parts()), kind.wire_type()) };
        interrupt::block(op.py(), rank.clone(), || rank.run(&call, buffer))
    }
}

/// The arguments of `Group.call`, but for its mode and its stream.
pub type Arguments<'a, 'py> = (
    u8,
    Object<'a, 'py>,
    Option<Object<'a, 'py>>,
    Option<Object<'a, 'py>>,
    Integer,
    Option<Object<'a, 'py>>,
    Option<Object<'a, 'py>>,
    Option<f64>,
);

/// A collective in a group of `ranks`, its input unless it works in place, and its output.
#[inline(always)]
pub fn parse(
    (collective, array, out, op, root, counts, receive_counts, timeout): Arguments,
    named: Option<Stream>,
    ranks: usize,
) -> PyResult<(allfold::Call, Option<Array>, Array)> {
    let (mut input, mut output) = match out {
        Some(out) => Array::pair(array, out, named).map(|(input, out)| (Some(input), out))?,
        None if collective == BARRIER => (None, Array::of(array, Access::Read, named)?),
        None => (None, Array::of(array, Access::Write, named)?),
    };
    match &mut input {
        Some(input) if input.kind == output.kind => {}
        // Beside a root, it may stand for an array that this rank does not use.
        Some(input) if input.wire_len() == 0 => input.kind = output.kind,
        Some(input) if output.wire_len() == 0 => output.kind = input.kind,
        Some(_) => return Err(invalid("`array` and `out` have different types")),
        None => {}
    }
    let kind = output.kind;

    let (op, root) = (|| kind.lower(operator(op)?), number("the root", root)?);
    let mut call = match collective {
        0 => allfold::Call::all_reduce(op()?),
        1 => allfold::Call::reduce(op()?, root),
        2 => allfold::Call::reduce_scatter(op()?),
        3 => allfold::Call::all_gather(),
        4 => allfold::Call::gather(root),
        5 => allfold::Call::scatter(root),
        6 => allfold::Call::broadcast(root),
        7 => allfold::Call::all_to_all(),
        _ => allfold::Call::barrier(),
    };
    if let Some(counts) = counts {
        call = call.counts(&wire_counts(counts, kind, ranks)?);
    }
    if let Some(counts) = receive_counts {
        call = call.receive_counts(&wire_counts(counts, kind, ranks)?);
    }
    if let Some(seconds) = timeout {
        call = call.timeout(duration("the timeout", seconds)?);
    }
    Ok((call, input, output))
}

fn wire_counts(counts: Object, kind: Kind, ranks: usize) -> PyResult<Vec<usize>> {
    // SAFETY: the object is alive.
    if unsafe { pyo3::ffi::PySequence_Check(counts.as_ptr()) } == 0 {
        return Err(PyTypeError::new_err("counts must be a sequence, with one for each rank"));
    }
    let mut counts = numbers::<usize>("a count", counts, ranks)?;
    if counts.len() > ranks {
        return Err(invalid(format_args!("there are more than {ranks} counts for {ranks} ranks")));
    }
    counts.iter_mut().for_each(|count| *count = count.saturating_mul(kind.parts()));
    Ok(counts)
}

#[inline]
fn operator(op: Option<Object<'_, '_>>) -> PyResult<Op> {
    let name =
        op.and_then(|op| op.cast::<PyString>().ok()).map(|name| name.to_str()).transpose()?;
    Ok(match name {
        Some("sum") => Op::Sum,
        Some("product" | "prod") => Op::Product,
        Some("min") => Op::Min,
        Some("max") => Op::Max,
        Some("average" | "avg") => Op::Average,
        Some("and") => Op::And,
        Some("or") => Op::Or,
        Some("xor") => Op::Xor,
        _ => match op.map(|op| op.getattr("factor")) {
            Some(Ok(factor)) => Op::ScaledSum(factor.extract()?),
            _ => {
                let given = op.map(|op| op.repr()).transpose()?;
                return Err(invalid(format_args!(
                    "the operator is {}; use sum, product, min, max, average, and, or, xor, or a \
                     ScaledSum",
                    given.map_or("None".into(), |text| text.to_string()),
                )));
            }
        },
    })
}
