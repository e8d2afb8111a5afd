//! Every instruction set of this CPU against a scalar reference, bit for bit.

mod arena;
mod fp8_table;
mod reference;

use std::io::Write;
use std::num::NonZeroU32;

use allfold_reduce::DataType::{BF16, F8E4M3, F8E5M2, F16, F32};
use allfold_reduce::{
    Average, Compute, Conversion, DataType, Finish, HostCompute, Isa, Kernel, MAX_OPERANDS,
    Operands, Operator, f8e4m3, f8e5m2,
};
use arena::{Arena, Layout, Place, edges, elements, layout, misalignment};
use fp8_table::Table;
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

/// Slowest first.
fn available_isas() -> Vec<Isa> {
    Isa::ALL.into_iter().filter(|isa| isa.is_available()).collect()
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
    for isa in available_isas() {
        let kernel = Kernel::with_isa(data_type, operator, isa).unwrap();
        println!("{kernel:?} on {bytes} bytes");
        Arena::new(layout, &inputs, bytes).check(&expected, |operands| {
            // SAFETY: the arena lends valid operands.
            unsafe { HostCompute.reduce(kernel, operands, finish) }
        });
    }
}

fn check_convert(
    (from, to, factor): (DataType, DataType, f64),
    input: &[u8],
    source: usize,
    destination: Place,
) {
    let conversion = Conversion::Scale { from, to, factor };
    let layout = Layout { sources: vec![source], destinations: vec![destination], streamed: 0 };
    let expected = reference::convert(from, to, factor, input);
    let count = input.len() / from.size();
    for isa in available_isas() {
        println!("{conversion:?} with {isa}");
        Arena::new(&layout, &[input], 4 * input.len()).check(&expected, |operands| {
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
    assert_eq!(available_isas().last(), Some(&Isa::best()));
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
    let short = DataType::ALL.into_iter().filter(|it| it.is_short_float());
    for (from, to) in same.into_iter().chain(short.flat_map(|it| [(it, F32), (F32, it)])) {
        let scale = prop_oneof![Just(1.0), -300.0..300.0, any::<f64>()];
        let places = (misalignment(), misalignment(), any::<bool>());
        let cases = (scale, 0..200usize, places, any::<u64>());
        for_cases(128, cases, |(scale, count, (source, destination, in_place), seed)| {
            let place =
                if in_place && from == to { Place::Source(0) } else { Place::Apart(destination) };
            check_convert((from, to, scale), &elements(from, count, seed), source, place);
        });
    }
}

fn converted(conversion: Conversion, source: &[u8]) -> Vec<u8> {
    let [from, to] = conversion.sizes();
    let mut result = vec![0; source.len() / from * to];
    // SAFETY: both buffers are ours, and hold as many elements.
    unsafe {
        HostCompute.convert(&conversion, source.as_ptr(), result.as_mut_ptr(), source.len() / from)
    };
    result
}

fn add(lane: DataType, terms: &[&[u8]]) -> Vec<u8> {
    let mut sums = vec![0; terms[0].len()];
    let sources = Vec::from_iter(terms.iter().map(|term| term.as_ptr()));
    let (destinations, sum) = ([sums.as_mut_ptr()], Kernel::new(lane, Operator::Sum).unwrap());
    let operands = Operands::new(&sources, &destinations, sums.len());
    // SAFETY: all buffers are ours, and equally long.
    unsafe { HostCompute.reduce(sum, &operands, Finish::default()) };
    sums
}

#[test]
fn an_average_through_partial_sums_has_the_bits_of_one_step() {
    for data_type in DataType::ALL {
        for_cases(200, (1..=MAX_OPERANDS, 1..100usize, any::<u64>()), |(count, len, seed)| {
            let all = elements(data_type, count * len, seed);
            let inputs = Vec::from_iter(all.chunks(len * data_type.size()));
            let average = Average { data_type, count: NonZeroU32::new(count as u32).unwrap() };
            let terms = converted(Conversion::StartAverage(average), &all);
            let sums =
                add(average.partial_type(), &Vec::from_iter(terms.chunks(terms.len() / count)));
            let finish = Finish { divisor: Some(average.count) };
            assert_eq!(
                converted(Conversion::EndAverage(average), &sums),
                reference::reduce(data_type, Operator::Sum, &inputs, finish)
            );
        });
    }
}

#[test]
fn the_average_of_equal_edge_values_is_that_value_on_any_power_of_two() {
    for data_type in DataType::ALL {
        let size = data_type.size();
        let all = Vec::from_iter(
            edges(data_type).iter().flat_map(|it| it.to_le_bytes()[..size].to_vec()),
        );
        let all = reference::convert(data_type, data_type, 1.0, &all);
        // From there on, an f32 has too few places for the least bf16.
        for doublings in 0..=if data_type == BF16 { 16 } else { 20 } {
            let average = Average { data_type, count: NonZeroU32::new(1 << doublings).unwrap() };
            let mut sums = converted(Conversion::StartAverage(average), &all);
            for _ in 0..doublings {
                sums = add(average.partial_type(), &[&sums, &sums]);
            }
            assert_eq!(converted(Conversion::EndAverage(average), &sums), all, "{average:?}");
        }
    }
}

#[test]
fn every_half_widens_and_every_tie_rounds_to_even() {
    let halves: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    // Every f32 that could be a tie of either type, and its two neighbours.
    let ties: Vec<_> = (0..1u32 << 20)
        .flat_map(|high| [u32::MAX, 0, 1].map(|nudge| (high << 12).wrapping_add(nudge)))
        .flat_map(u32::to_le_bytes)
        .collect();
    for half in [F16, BF16] {
        check_convert((half, F32, 1.0), &halves, 0, Place::Apart(0));
        check_convert((F32, half, 1.0), &ties, 0, Place::Apart(0));
    }
}

#[test]
fn every_pair_of_8_bit_floats_matches_the_reference() {
    let pairs = (0..=u16::MAX).map(u16::to_le_bytes);
    let all = Vec::from_iter([0, 1].into_iter().flat_map(|i| pairs.clone().map(move |it| it[i])));
    let layout = Layout { sources: vec![0, 0], destinations: vec![Place::Apart(0)], streamed: 0 };
    for kernel in kernels().filter(|it| [F8E4M3, F8E5M2].contains(&it.data_type())) {
        for divisor in [0, 2, 3].map(NonZeroU32::new) {
            check_reduce_of(kernel, &layout, &all, Finish { divisor });
        }
    }
}

/// Every f32 that could be a tie of an 8-bit float, and its two neighbours.
fn ties_of_8_bit_floats() -> impl Iterator<Item = f32> {
    (0..1u32 << 13)
        .flat_map(|high| [u32::MAX, 0, 1].map(|nudge| (high << 19).wrapping_add(nudge)))
        .map(f32::from_bits)
}

#[test]
fn every_8_bit_float_widens_and_every_tie_rounds_to_even() {
    let ties = Vec::from_iter(ties_of_8_bit_floats().flat_map(f32::to_le_bytes));
    for fp8 in [F8E4M3, F8E5M2] {
        check_convert((fp8, F32, 1.0), &Vec::from_iter(0..=u8::MAX), 0, Place::Apart(0));
        check_convert((F32, fp8, 1.0), &ties, 0, Place::Apart(0));
    }
}

#[test]
fn single_8_bit_floats_convert_as_the_kernels_do() {
    let (e4m3, e5m2) = (Table::of(F8E4M3), Table::of(F8E5M2));
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    for bits in 0..=u8::MAX {
        assert!(same(f8e4m3::from_bits(bits).to_f32(), e4m3.value(bits)), "{bits:#x}");
        assert!(same(f8e5m2::from_bits(bits).to_f32(), e5m2.value(bits)), "{bits:#x}");
    }
    for value in ties_of_8_bit_floats() {
        assert_eq!(f8e4m3::from_f32(value).to_bits(), e4m3.nearest(value), "{value}");
        assert_eq!(f8e5m2::from_f32(value).to_bits(), e5m2.nearest(value), "{value}");
    }
}

#[test]
fn the_8_bit_floats_have_the_limits_of_the_standard_and_do_not_saturate() {
    let e4m3 = [f8e4m3::MIN, f8e4m3::ZERO, f8e4m3::from_bits(1), f8e4m3::ONE, f8e4m3::MAX];
    assert_eq!(e4m3.map(f32::from), [-448.0, 0.0, 1.0 / 512.0, 1.0, 448.0]);
    let e5m2 = [f8e5m2::MIN, f8e5m2::ZERO, f8e5m2::from_bits(1), f8e5m2::ONE, f8e5m2::MAX];
    assert_eq!(e5m2.map(f32::from), [-57344.0, 0.0, 1.0 / 65536.0, 1.0, 57344.0]);

    assert_eq!(f8e4m3::from_f32(464.0), f8e4m3::MAX);
    assert_eq!(f8e4m3::from_f32(-465.0).to_bits(), f8e4m3::NAN.to_bits());
    assert_eq!(f8e5m2::from_f32(61439.0), f8e5m2::MAX);
    assert_eq!(f8e5m2::from_f32(61440.0), f8e5m2::INFINITY);
    assert_eq!(f8e5m2::from_f32(-1e9), f8e5m2::NEG_INFINITY);
}

#[test]
#[should_panic(expected = "cannot convert f16 to bf16")]
fn an_unsupported_conversion_panics() {
    let conversion = Conversion::Scale { from: F16, to: BF16, factor: 1.0 };
    // SAFETY: no element is touched.
    unsafe { HostCompute.convert(&conversion, [].as_ptr(), [].as_mut_ptr(), 0) }
}
