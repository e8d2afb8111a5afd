//! Runs a command with the CPU's kernels.

use allfold_gpu_core::{Arithmetic, Command};
use allfold_reduce::{Compute, Conversion, DataType, Finish, HostCompute, Kernel, Operands};

use super::memory::Heap;

pub(super) fn run(command: &Command, data_type: Option<DataType>, rank: usize, heap: &mut Heap) {
    let read = |&source: &u64| heap.bytes(rank, source, command.bytes).to_vec();
    let mut sources: Vec<_> = command.sources.iter().map(read).collect();
    let result = match &command.arithmetic {
        Some(arithmetic) => reduce(arithmetic, data_type.expect("the launch has a type"), sources),
        None => sources.pop().unwrap_or_default(),
    };
    for &destination in &command.destinations {
        heap.bytes(rank, destination, command.bytes).copy_from_slice(&result);
    }
}

fn reduce(arithmetic: &Arithmetic, stored: DataType, mut sources: Vec<Vec<u8>>) -> Vec<u8> {
    let Arithmetic { operator, divisor, factors, wide } = arithmetic;
    let widens = *wide && !factors.is_empty() && matches!(stored, DataType::F16 | DataType::BF16);
    let staged = if widens { DataType::F32 } else { stored };
    for (source, &factor) in sources.iter_mut().zip(factors) {
        *source = convert(source, (stored, staged), Some(factor));
    }
    let mut result = vec![0; sources[0].len()];
    let starts: Vec<_> = sources.iter().map(|source| source.as_ptr()).collect();
    let (bytes, destinations) = (result.len(), &[result.as_mut_ptr()]);
    let operands = Operands::new(&starts, destinations, bytes);
    let kernel = Kernel::new(staged, *operator).expect("the operator suits the type");
    // SAFETY: all operands are separate vectors of this length.
    unsafe { HostCompute.reduce(kernel, &operands, Finish { divisor: *divisor }) };
    if widens { convert(&result, (staged, stored), None) } else { result }
}

fn convert(source: &[u8], (from, to): (DataType, DataType), scale: Option<f64>) -> Vec<u8> {
    let count = source.len() / from.size();
    let mut result = vec![0; count * to.size()];
    let conversion = Conversion { from, to, scale, finish: Finish::default() };
    // SAFETY: both hold `count` elements.
    unsafe { HostCompute.convert(&conversion, source.as_ptr(), result.as_mut_ptr(), count) };
    result
}
