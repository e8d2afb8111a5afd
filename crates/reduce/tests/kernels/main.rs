//! Every instruction set of this CPU against a scalar reference, bit for bit.

mod arena;
mod reference;

use std::io::Write;
use std::num::NonZeroU32;

use allfold_reduce::DataType::{BF16, F16, F32};
use allfold_reduce::{
    Compute, Conversion, DataType, Finish, HostCompute, Isa, Kernel, MAX_OPERANDS, Operator,
};
use arena::{Arena, Layout, Place, edges, elements, layout, misalignment};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn for_cases<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let mut config = Config { cases, failure_persistence: None, ..Config::default() };
    // PROPTEST_RNG_SEED still chooses other cases.
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let outcome = TestRunner::new(config).run(&strategy, |case| {
        test(case);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

fn finish() -> impl Strategy<Value = Finish> {
    prop_oneof![4 => Just(0), 2 => 1..17u32, 1 => 250..70_000u32, 1 => any::<u32>()]
        .prop_map(|divisor| Finish { divisor: NonZeroU32::new(divisor) })
}

fn length_bytes() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 0..80usize, 4 => 0..700usize, 1 => 4000..5000usize]
}

fn kernels() -> impl Iterator<Item = Kernel> {
    DataType::ALL.into_iter().flat_map(|data_type| {
        Operator::ALL.into_iter().filter_map(move |operator| Kernel::new(data_type, operator))
    })
}

fn check_reduce(kernel: Kernel, layout: &Layout, count: usize, finish: Finish, seed: u64) {
    let all = elements(kernel.data_type(), count * layout.sources.len(), seed);
    check_reduce_of(kernel, layout, &all, finish);
}

/// `all` holds the sources one after another.
fn check_reduce_of(kernel: Kernel, layout: &Layout, all: &[u8], finish: Finish) {
    let (data_type, operator) = (kernel.data_type(), kernel.operator());
    let bytes = all.len() / layout.sources.len();
    let inputs: Vec<_> = (0..layout.sources.len()).map(|i| &all[i * bytes..][..bytes]).collect();
    let expected = reference::reduce(data_type, operator, &inputs, finish);
    for isa in Isa::available() {
        let kernel = Kernel::with_isa(data_type, operator, isa).unwrap();
        println!("{kernel:?} on {bytes} bytes");
        Arena::new(layout, &inputs, bytes).check(&expected, |operands| {
            // SAFETY: the arena lends valid operands.
            unsafe { HostCompute.reduce(kernel, operands, finish) }
        });
    }
}

fn check_convert(conversion: &Conversion, input: &[u8], source: usize, destination: Place) {
    let layout = Layout { sources: vec![source], destinations: vec![destination], streamed: 0 };
    let expected = reference::convert(conversion, input);
    let count = input.len() / conversion.from.size();
    for isa in Isa::available() {
        println!("{conversion:?} with {isa}");
        Arena::new(&layout, &[input], 2 * input.len()).check(&expected, |operands| {
            let (source, destination) = (operands.sources[0], operands.destinations[0]);
            // SAFETY: the arena lends both buffers, with room for either type.
            unsafe { conversion.run_with_isa(isa, source, destination, count) }
        });
    }
}

#[test]
fn absent_instruction_sets_are_refused_and_named() {
    for isa in Isa::ALL.into_iter().filter(|isa| !isa.is_available()) {
        assert!(Kernel::with_isa(F32, Operator::Sum, isa).is_none());
        // Unlike `eprintln!`, this is shown even though the test passes.
        writeln!(std::io::stderr(), "skipped: {isa} kernels, which this CPU cannot run").unwrap();
    }
    assert_eq!(Isa::available().last(), Some(&Isa::best()));
}

#[test]
fn only_bitwise_operators_on_floats_have_no_kernel() {
    for data_type in DataType::ALL {
        for operator in Operator::ALL {
            let is_bitwise = matches!(operator, Operator::And | Operator::Or | Operator::Xor);
            let kernel = Kernel::new(data_type, operator);
            assert_eq!(kernel.is_none(), is_bitwise && data_type.is_float());
        }
    }
}

#[test]
fn reductions_match_the_reference() {
    for kernel in kernels() {
        let sources = prop_oneof![Just(2), 1..=MAX_OPERANDS];
        let cases = (layout(sources), length_bytes(), finish(), any::<u64>());
        for_cases(96, cases, |(layout, bytes, finish, seed)| {
            check_reduce(kernel, &layout, bytes / kernel.data_type().size(), finish, seed);
        });
    }
}

#[test]
fn every_pair_and_triple_of_edge_values_matches_the_reference() {
    for kernel in kernels() {
        let (edges, size) = (edges(kernel.data_type()), kernel.data_type().size());
        for sources in [vec![0, 0], vec![1, 62], vec![0, 8, 33]] {
            let count = edges.len().pow(sources.len() as u32);
            let mut all = Vec::new();
            for source in 0..sources.len() as u32 {
                let edge = |at: usize| edges[at / edges.len().pow(source) % edges.len()];
                (0..count).for_each(|at| all.extend(&edge(at).to_le_bytes()[..size]));
            }
            let destinations = vec![Place::Apart(sources[1])];
            let layout = Layout { sources, destinations, streamed: 0 };
            for divisor in [0, 3].map(NonZeroU32::new) {
                check_reduce_of(kernel, &layout, &all, Finish { divisor });
            }
        }
    }
}

#[test]
fn float_sums_follow_the_tree_for_every_source_count() {
    for data_type in DataType::ALL.into_iter().filter(|data_type| data_type.is_float()) {
        let kernel = Kernel::new(data_type, Operator::Sum).unwrap();
        for count in 1..=MAX_OPERANDS {
            let layout = Layout {
                sources: vec![0; count],
                destinations: vec![Place::Apart(0)],
                streamed: 0,
            };
            check_reduce(kernel, &layout, 255, Finish::default(), 0x1234_5678_9abc_def2);
        }
    }
}

#[test]
fn two_source_sums_are_right_at_every_length() {
    let destinations = vec![Place::Source(1), Place::Apart(3)];
    let layout = Layout { sources: vec![0, 1], destinations, streamed: 0 };
    for kernel in kernels().filter(|kernel| kernel.operator() == Operator::Sum) {
        for count in 0..600 / kernel.data_type().size() {
            check_reduce(kernel, &layout, count, Finish::default(), count as u64);
        }
    }
}

#[test]
fn copies_keep_every_bit() {
    let check = |layout: &Layout, bytes: usize, seed| {
        let input = &elements(F32, bytes.div_ceil(4), seed)[..bytes];
        // SAFETY: the arena lends valid operands with one source.
        Arena::new(layout, &[input], bytes).check(input, |operands| unsafe {
            HostCompute.copy(operands);
        });
    };
    for bytes in 0..130 {
        let layout = Layout { sources: vec![1], destinations: vec![Place::Apart(2)], streamed: 0 };
        check(&layout, bytes, 0);
    }
    let cases = (layout(Just(1)), length_bytes(), any::<u64>());
    for_cases(2000, cases, |(layout, bytes, seed)| check(&layout, bytes, seed));
}

#[test]
fn conversions_match_the_reference() {
    let same = DataType::ALL.map(|data_type| (data_type, data_type));
    for (from, to) in same.into_iter().chain([(F16, F32), (F32, F16), (BF16, F32), (F32, BF16)]) {
        let scale = prop_oneof![Just(None), (-300.0..300.0).prop_map(Some), any::<Option<f64>>()];
        let places = (misalignment(), misalignment(), any::<bool>());
        let cases = (scale, finish(), 0..200usize, places, any::<u64>());
        for_cases(128, cases, |(scale, finish, count, (source, destination, in_place), seed)| {
            let place =
                if in_place && from == to { Place::Source(0) } else { Place::Apart(destination) };
            let conversion = Conversion { from, to, scale, finish };
            check_convert(&conversion, &elements(from, count, seed), source, place);
        });
    }
}

#[test]
fn every_half_widens_and_every_tie_rounds_to_even() {
    let plain = |from, to| Conversion { from, to, scale: None, finish: Finish::default() };
    let halves: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    // Every f32 that could be a tie of either type, and its two neighbours.
    let ties: Vec<_> = (0..1u32 << 20)
        .flat_map(|high| [u32::MAX, 0, 1].map(|nudge| (high << 12).wrapping_add(nudge)))
        .flat_map(u32::to_le_bytes)
        .collect();
    for half in [F16, BF16] {
        check_convert(&plain(half, F32), &halves, 0, Place::Apart(0));
        check_convert(&plain(F32, half), &ties, 0, Place::Apart(0));
    }
}

#[test]
#[should_panic(expected = "cannot convert f16 to bf16")]
fn an_unsupported_conversion_panics() {
    let conversion = Conversion { from: F16, to: BF16, scale: None, finish: Finish::default() };
    assert!(!conversion.is_supported());
    // SAFETY: no element is touched.
    unsafe { HostCompute.convert(&conversion, [].as_ptr(), [].as_mut_ptr(), 0) }
}
