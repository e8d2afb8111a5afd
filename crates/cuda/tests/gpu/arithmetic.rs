//! The kernels give the bits of the CPU, and touch nothing else.

use std::num::NonZeroU32;

use allfold_gpu_core::{Address, Arithmetic, Command, Gpu};
use allfold_reduce::{
    Average, Compute, Conversion, DataType, Finish, HostCompute, Kernel, MAX_OPERANDS, Operands,
    Operator,
};

use crate::fixture::{Fixture, Random, is_small};

const GUARD_BYTES: usize = 32;

/// A command whose addresses are offsets into `arena`.
struct Case {
    arena: Vec<u8>,
    command: Command,
}

impl Case {
    fn new(random: &mut Random, data_type: DataType, sources: usize) -> Self {
        let size = data_type.size();
        let limit = random.pick(&[4, 40, 700, 20_000]);
        let bytes = random.below(limit / size + 2) * size;
        let destinations = 1 + random.pick(&[0, 0, 1, 2, 6, 15]);
        let stride = (bytes + 2 * GUARD_BYTES).next_multiple_of(16);
        let mut arena = random.bytes(stride * (sources + destinations));

        let (shift, unit) = (random.below(16 / size) * size, random.pick(&[1, 2, 4, 8, 16, 16]));
        let mut places: Vec<_> = (0..sources + destinations)
            .map(|i| i * stride + GUARD_BYTES + (shift + random.below(16) * size.max(unit)) % 16)
            .collect();
        if random.below(3) == 0 {
            places[sources] = places[random.below(sources)];
        }
        let rarity = random.pick(&[1, 8, 200]);
        for &place in &places[..sources] {
            for element in arena[place..][..bytes].chunks_mut(size) {
                element.copy_from_slice(&value(random, data_type, rarity).to_le_bytes()[..size]);
            }
        }
        let addresses = |places: &[usize]| places.iter().map(|&it| it as Address).collect();
        let (sources, destinations) =
            (addresses(&places[..sources]), addresses(&places[sources..]));
        Self { arena, command: Command { sources, destinations, bytes, arithmetic: None } }
    }

    fn on_gpu(&self, fixture: &Fixture, base: Address, data_type: Option<DataType>) -> Vec<u8> {
        let mut command = self.command.clone();
        command.sources.iter_mut().chain(&mut command.destinations).for_each(|it| *it += base);
        fixture.write(base, &self.arena);
        fixture.run(&command, data_type);
        fixture.read(base, self.arena.len())
    }

    fn on_cpu(&self, data_type: DataType) -> Vec<u8> {
        let (command, [read, written]) = (&self.command, self.command.lengths());
        let sources: Vec<_> =
            command.sources.iter().map(|&at| self.arena[at as usize..][..read].to_vec()).collect();
        let result = match command.arithmetic {
            Some(Arithmetic::Reduce { operator, divisor }) => {
                reduce(&sources, Kernel::new(data_type, operator).unwrap(), Finish { divisor })
            }
            Some(Arithmetic::Convert(conversion)) => convert(&sources[0], conversion),
            None => sources.concat(),
        };
        let mut arena = self.arena.clone();
        for &at in &command.destinations {
            arena[at as usize..][..written].copy_from_slice(&result);
        }
        arena
    }
}

/// Mostly near one, where the order of operations shows. One in `rarity` is special.
fn value(random: &mut Random, data_type: DataType, rarity: usize) -> u64 {
    let sign = 1 << (8 * data_type.size() - 1);
    let fraction_bits = match data_type {
        DataType::F8E4M3 => 3,
        DataType::F8E5M2 => 2,
        DataType::F16 => 10,
        DataType::BF16 => 7,
        DataType::F32 => 23,
        DataType::F64 => 52,
        _ if random.below(rarity) == 0 => return random.pick(&[0, 1, !0, sign, sign - 1]),
        _ => return random.next(),
    };
    let least_normal: u64 = 1 << fraction_bits;
    let (infinity, fraction) = (sign - least_normal, random.next() % least_normal);
    let magnitude = if random.below(rarity) == 0 {
        let any = random.next() % sign;
        random.pick(&[
            0,
            0,
            1,
            fraction,
            least_normal,
            infinity - 1,
            infinity,
            infinity | fraction,
            any,
        ])
    } else {
        sign / 2 - (1 + random.below(4) as u64) * least_normal + fraction
    };
    magnitude | random.next() & sign
}

fn convert(source: &[u8], conversion: Conversion) -> Vec<u8> {
    let [from, to] = conversion.sizes();
    let count = source.len() / from;
    let mut result = vec![0; count * to];
    // SAFETY: both buffers are ours, and hold `count` elements.
    unsafe { HostCompute.convert(&conversion, source.as_ptr(), result.as_mut_ptr(), count) };
    result
}

fn reduce(sources: &[Vec<u8>], kernel: Kernel, finish: Finish) -> Vec<u8> {
    let mut result = vec![0; sources[0].len()];
    let pointers: Vec<_> = sources.iter().map(|source| source.as_ptr()).collect();
    let (destinations, bytes) = (&[result.as_mut_ptr()], result.len());
    // SAFETY: all buffers are ours, and equally long.
    unsafe { HostCompute.reduce(kernel, &Operands::new(&pointers, destinations, bytes), finish) };
    result
}

#[track_caller]
fn assert_same(seed: u64, case: &Case, gpu: &[u8], cpu: &[u8]) {
    if gpu != cpu {
        let at = gpu.iter().zip(cpu).position(|(gpu, cpu)| gpu != cpu).unwrap();
        let (gpu, cpu) = (&gpu[at..][..8], &cpu[at..][..8]);
        panic!("seed {seed:#x}: byte {at} has {gpu:x?}, not {cpu:x?}, after {:?}", case.command);
    }
}

#[test]
fn every_type_and_operator_gives_the_bits_of_the_cpu() {
    let Some(fixture) = Fixture::new() else { return };
    let arena = fixture.gpu.allocate(1 << 20).unwrap();
    let (rounds, step) = if is_small() { (1, 5) } else { (8, 1) };
    for data_type in DataType::ALL {
        for operator in Operator::ALL.into_iter().filter(|&it| Kernel::new(data_type, it).is_some())
        {
            for index in (0..rounds * MAX_OPERANDS).step_by(step) {
                let seed = (data_type as u64) << 24 | (operator as u64) << 16 | index as u64;
                let (random, sources) = (&mut Random(seed), 1 + index % MAX_OPERANDS);
                let mut case = Case::new(random, data_type, sources);
                let divisor = NonZeroU32::new(random.pick(&[0, 0, 0, 3, 7, 16, 300, u32::MAX]));
                case.command.arithmetic = Some(Arithmetic::Reduce { operator, divisor });
                let gpu = case.on_gpu(&fixture, arena.address(), Some(data_type));
                assert_same(seed, &case, &gpu, &case.on_cpu(data_type));
            }
        }
    }
}

#[test]
fn every_conversion_gives_the_bits_of_the_cpu() {
    use DataType::F32;
    let Some(fixture) = Fixture::new() else { return };
    let arena = fixture.gpu.allocate(1 << 20).unwrap();
    let pairs = DataType::ALL.map(|it| (it, it)).into_iter();
    let short = DataType::ALL.into_iter().filter(|it| it.is_short_float());
    let pairs = pairs.chain(short.flat_map(|it| [(it, F32), (F32, it)])).cycle();
    for (seed, (from, to)) in (0..if is_small() { 44 } else { 2200 }).zip(pairs) {
        let (random, wider) = (&mut Random(seed), if from == to { from } else { F32 });
        let mut case = Case::new(random, from, 1);
        let scales = [1.0, -3.0, 0.1, 1.7, 257.0, 0.0, 1e-6, 5e9];
        let scale = if to == wider { random.pick(&scales) } else { 1.0 };
        let (start, count) = (case.arena.len(), case.command.bytes / from.size());
        case.arena.extend(random.bytes(count * to.size() + 2 * GUARD_BYTES));
        let destination = start + random.below(GUARD_BYTES / to.size()) * to.size();
        let copy = Command::copy(destination as u64, case.command.sources[0], count * wider.size());
        let conversion = Conversion::Scale { from, to, factor: scale };
        case.command = Command { arithmetic: Some(Arithmetic::Convert(conversion)), ..copy };
        let gpu = case.on_gpu(&fixture, arena.address(), Some(wider));
        assert_same(seed, &case, &gpu, &case.on_cpu(wider));
    }
}

#[test]
fn every_pair_of_8_bit_floats_gives_the_bits_of_the_cpu() {
    use Operator::{Max, Min, Product, Sum};
    const PAIRS: usize = 1 << 16;
    let Some(fixture) = Fixture::new() else { return };
    let arena = fixture.gpu.allocate(1 << 20).unwrap();
    let mut bytes =
        Vec::from_iter([0, 8].iter().flat_map(|by| (0..PAIRS).map(move |it| (it >> by) as u8)));
    bytes.resize(3 * PAIRS + GUARD_BYTES, 0);
    let mut case = Case { arena: bytes, command: Command::copy(2 * PAIRS as u64, 0, PAIRS) };
    case.command.sources.push(PAIRS as u64);
    for data_type in [DataType::F8E4M3, DataType::F8E5M2] {
        for (operator, divisor) in [(Sum, 0), (Sum, 2), (Sum, 3), (Product, 0), (Min, 0), (Max, 0)]
        {
            let divisor = NonZeroU32::new(divisor);
            case.command.arithmetic = Some(Arithmetic::Reduce { operator, divisor });
            let gpu = case.on_gpu(&fixture, arena.address(), Some(data_type));
            assert_same(data_type as u64, &case, &gpu, &case.on_cpu(data_type));
        }
    }
}

#[test]
fn every_8_bit_float_widens_and_every_tie_rounds_as_on_the_cpu() {
    use DataType::{F8E4M3, F8E5M2, F32};
    let Some(fixture) = Fixture::new() else { return };
    let arena = fixture.gpu.allocate(1 << 20).unwrap();
    let codes = Vec::from_iter(0..=u8::MAX);
    // Every f32 that could be a tie, and its two neighbours.
    let ties: Vec<_> = (0..1u32 << 13)
        .flat_map(|high| [u32::MAX, 0, 1].map(|nudge| (high << 19).wrapping_add(nudge)))
        .flat_map(u32::to_le_bytes)
        .collect();
    for fp8 in [F8E4M3, F8E5M2] {
        for (from, to, source) in [(fp8, F32, &codes), (F32, fp8, &ties)] {
            let bytes = source.len() / from.size() * F32.size();
            let arithmetic = Some(Arithmetic::Convert(Conversion::Scale { from, to, factor: 1.0 }));
            let command = Command { arithmetic, ..Command::copy(source.len() as u64, 0, bytes) };
            let case =
                Case { arena: [&source[..], &vec![0; bytes + GUARD_BYTES]].concat(), command };
            let gpu = case.on_gpu(&fixture, arena.address(), Some(F32));
            assert_same(fp8 as u64, &case, &gpu, &case.on_cpu(F32));
        }
    }
}

#[test]
fn averages_start_and_end_with_the_bits_of_the_cpu() {
    let Some(fixture) = Fixture::new() else { return };
    let arena = fixture.gpu.allocate(1 << 20).unwrap();
    for (seed, data_type) in
        (0..if is_small() { 28 } else { 700 }).zip(DataType::ALL.iter().cycle())
    {
        let random = &mut Random(seed);
        let count = NonZeroU32::new(random.pick(&[2, 3, 16, 300, 1 << 20])).unwrap();
        let average = Average { data_type: *data_type, count };
        let (size, len) = (data_type.size(), 1 + random.below(3000));
        let [first, second] = [(); 2].map(|()| {
            let values = (0..len).map(|_| value(random, *data_type, 3).to_le_bytes());
            Vec::from_iter(values.flat_map(|it| it.into_iter().take(size)))
        });
        let (start, end) = (Conversion::StartAverage(average), Conversion::EndAverage(average));
        let terms = [convert(&first, start), convert(&second, start)];
        let sums = reduce(
            &terms,
            Kernel::new(average.partial_type(), Operator::Sum).unwrap(),
            Finish::default(),
        );
        for (conversion, source) in [(start, first), (end, sums)] {
            let [from, to] = conversion.sizes();
            let mut bytes = random.bytes(GUARD_BYTES + 3 * from);
            let source_at = bytes.len();
            bytes.extend(source);
            let destination_at = bytes.len().next_multiple_of(GUARD_BYTES) + random.below(4) * to;
            bytes.extend(random.bytes(destination_at + len * to + GUARD_BYTES - bytes.len()));
            let copy = Command::copy(destination_at as u64, source_at as u64, len * from.max(to));
            let command = Command { arithmetic: Some(Arithmetic::Convert(conversion)), ..copy };
            let case = Case { arena: bytes, command };
            let gpu = case.on_gpu(&fixture, arena.address(), Some(average.partial_type()));
            assert_same(seed, &case, &gpu, &case.on_cpu(average.partial_type()));
        }
    }
}

#[test]
fn every_kernel_copies_all_bits_at_any_alignment() {
    let Some(fixture) = Fixture::new() else { return };
    let arena = fixture.gpu.allocate(1 << 20).unwrap();
    let kernels = [None].into_iter().chain(DataType::ALL.map(Some)).cycle();
    for (seed, kernel) in (0..if is_small() { 60 } else { 1500 }).zip(kernels) {
        let case = Case::new(&mut Random(seed), DataType::U8, 1);
        let gpu = case.on_gpu(&fixture, arena.address(), kernel);
        assert_same(seed, &case, &gpu, &case.on_cpu(DataType::U8));
    }
}

#[test]
fn a_copy_and_a_sum_reach_past_4_gib() {
    let Some(fixture) = Fixture::new() else { return };
    // No power of two divides it, so an index that wraps reads other values.
    const PERIOD: usize = 1_000_003;
    let bytes = if is_small() { 9 * PERIOD } else { 4301 * PERIOD };
    let [from, to] = [(); 2].map(|()| fixture.gpu.allocate_zeroed(bytes + GUARD_BYTES).unwrap());
    let (from_at, to_at) = (from.address() + 3, to.address() + 3);
    let pattern = Random(4).bytes(PERIOD);
    fixture.write(from_at, &pattern);
    for at in (PERIOD..bytes).step_by(PERIOD) {
        // SAFETY: both ranges lie in `from`.
        unsafe { fixture.copy(from_at + at as u64, from_at, PERIOD) };
    }
    let check = |expected: &[u8]| {
        let periods = bytes / PERIOD;
        for period in (0..periods).filter(|it| it % 97 == 0 || it + 9 > periods) {
            let actual = fixture.read(to_at + (period * PERIOD) as u64, PERIOD);
            assert!(actual == expected, "period {period} differs");
        }
        assert_eq!(fixture.read(to_at + bytes as u64, 16), [0; 16]);
    };

    let mut command = Command::copy(to_at, from_at, bytes);
    fixture.run(&command, None);
    check(&pattern);

    command.sources.push(to_at);
    command.arithmetic = Some(Arithmetic::Reduce { operator: Operator::Sum, divisor: None });
    fixture.run(&command, Some(DataType::U8));
    check(&pattern.iter().map(|byte| byte.wrapping_mul(2)).collect::<Vec<_>>());
    drop((from, to));
    fixture.gpu.trim();
}
