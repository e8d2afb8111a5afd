//! Times the kernels on one core: `cargo bench -p allfold-reduce`. Rates count one buffer's bytes.

use std::hint::black_box;
use std::num::NonZeroU32;
use std::time::Instant;

use allfold_reduce::DataType::{BF16, F8E4M3, F16, F32};
use allfold_reduce::{
    Compute, Conversion, DataType, Finish, HostCompute, Isa, Kernel, Operands, Operator,
};

const SIZES: [usize; 5] = [8, 64, 1000, 8 << 10, 64 << 10];

/// Prints the best time of many short runs, which other processes disturb the least.
fn row(name: &str, source_count: usize, destination_count: usize, call: impl Fn(&Operands<'_>)) {
    // Odd multiples of a line apart, so that the buffers use different cache sets.
    let stride = 2 * SIZES[SIZES.len() - 1] + 9 * 64;
    let mut memory = vec![0x3cu8; stride * (source_count + destination_count + 1)];
    let base = memory.as_mut_ptr();
    let buffer = |i| base.wrapping_add(base.align_offset(64) + i * stride);
    let destinations: Vec<_> = (0..destination_count).map(buffer).collect();
    let sources: Vec<_> =
        (0..source_count).map(|i| buffer(destination_count + i).cast_const()).collect();

    print!("{name:26}");
    let mut best_ns = 0.0;
    for bytes in SIZES {
        let operands = Operands::new(&sources, &destinations, bytes);
        let calls = (1 << 19) / (bytes + 256);
        let run = |_| {
            let start = Instant::now();
            (0..calls).for_each(|_| call(black_box(&operands)));
            start.elapsed().as_nanos() as f64 / calls as f64
        };
        best_ns = (0..50).map(run).fold(f64::INFINITY, f64::min);
        print!("{best_ns:10.1}");
    }
    println!("{:8.1}", SIZES[SIZES.len() - 1] as f64 / best_ns);
}

fn reduce(data_type: DataType, operator: Operator, shape: (usize, usize), divisor: u32) {
    let kernel = Kernel::new(data_type, operator).unwrap();
    let finish = Finish { divisor: NonZeroU32::new(divisor) };
    let divided = if divisor == 0 { "" } else { ", divided" };
    let name = format!("{data_type} {operator} {} to {}{divided}", shape.0, shape.1);
    // SAFETY: `row` lends separate buffers, and every size is a whole number of elements.
    row(&name, shape.0, shape.1, |operands| unsafe {
        HostCompute.reduce(kernel, operands, finish)
    });
}

fn main() {
    let sizes = SIZES.map(|bytes| format!("{bytes:8} B")).concat();
    println!("{:26}{sizes}    GB/s", format!("ns per call, {}", Isa::best()));

    for data_type in DataType::ALL {
        reduce(data_type, Operator::Sum, (2, 1), 0);
        reduce(data_type, Operator::Max, (2, 1), 0);
    }
    for data_type in [F32, F16, BF16, F8E4M3] {
        for shape in [(2, 2), (4, 1), (8, 1)] {
            reduce(data_type, Operator::Sum, shape, 0);
        }
        reduce(data_type, Operator::Sum, (2, 1), 3);
    }
    for destination_count in [1, 2] {
        // SAFETY: `row` lends separate buffers.
        row(&format!("copy 1 to {destination_count}"), 1, destination_count, |operands| unsafe {
            HostCompute.copy(operands);
        });
    }
    let both_ways = [F16, BF16, F8E4M3].into_iter().flat_map(|it| [(it, F32), (F32, it)]);
    for (from, to) in [(F32, F32)].into_iter().chain(both_ways) {
        let conversion = Conversion::Scale { from, to, factor: 0.5 };
        row(&format!("convert {from} to {to}"), 1, 1, |operands| {
            let (source, destination) = (operands.sources[0], operands.destinations[0]);
            // SAFETY: `row` lends separate buffers, and neither type is wider than four bytes.
            unsafe { HostCompute.convert(&conversion, source, destination, operands.bytes / 4) }
        });
    }
}
