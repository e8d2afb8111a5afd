// The element types, for kernels that have an entry for each.
#pragma once

#include "formats.cuh"

// Calls `ENTRY(name, format)` with each `DataType::name` of allfold-reduce. A format may have commas
// in it, so `ENTRY` must be variadic.
#define FOR_EACH_TYPE(ENTRY)           \
    ENTRY(i8, Integer<u32, 1, true>)   \
    ENTRY(u8, Integer<u32, 1, false>)  \
    ENTRY(i16, Integer<u32, 2, true>)  \
    ENTRY(u16, Integer<u32, 2, false>) \
    ENTRY(i32, Integer<u32, 4, true>)  \
    ENTRY(u32, Integer<u32, 4, false>) \
    ENTRY(i64, Integer<u64, 8, true>)  \
    ENTRY(u64, Integer<u64, 8, false>) \
    ENTRY(f16, ShortFloat<Half>)       \
    ENTRY(bf16, ShortFloat<Brain>)     \
    ENTRY(f32, Float<Single>)          \
    ENTRY(f64, Float<Double>)          \
    ENTRY(f8e4m3, ShortFloat<E4M3>)    \
    ENTRY(f8e5m2, ShortFloat<E5M2>)
