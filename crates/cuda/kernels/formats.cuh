// Arithmetic on the elements of one unit, with the bits of allfold-reduce.
//
// A format unpacks a unit into `Lanes`, which it scales, combines and packs again.
#pragma once

#include "access.cuh"

enum Operator : u8 { SUM, PRODUCT, MIN, MAX, AND, OR, XOR };

template <class Lane, int COUNT> struct Array {
    Lane at[COUNT];

    template <class F> INLINE Array zip(const Array& other, F f) const {
        Array result;
#pragma unroll
        for (int i = 0; i < COUNT; i++) result.at[i] = f(at[i], other.at[i]);
        return result;
    }

    template <class F> INLINE Array map(F f) const {
        return zip(*this, [&](Lane lane, Lane) { return f(lane); });
    }
};

INLINE void split(Unit unit, Array<u32, 4>& words) { words = {unit.x, unit.y, unit.z, unit.w}; }
INLINE void split(Unit unit, Array<u64, 2>& words) {
    words = {join(unit.x, unit.y), join(unit.z, unit.w)};
}
INLINE Unit merge(Array<u32, 4> words) {
    return {words.at[0], words.at[1], words.at[2], words.at[3]};
}
INLINE Unit merge(Array<u64, 2> words) {
    return {u32(words.at[0]), u32(words.at[0] >> 32), u32(words.at[1]), u32(words.at[1] >> 32)};
}

// Narrow integers stay packed in their `Word`, which saves registers.
template <class Word, u32 ELEMENT_BYTES, bool IS_SIGNED> struct Integer {
    static constexpr u32 BYTES = ELEMENT_BYTES;
    static constexpr bool IS_FLOAT = false;
    static constexpr u32 BITS = 8 * BYTES;
    static constexpr Word MASK = ~Word(0) >> (8 * sizeof(Word) - BITS);
    static constexpr Word SIGNS = ~Word(0) / MASK << (BITS - 1);
    using Lanes = Array<Word, 16 / sizeof(Word)>;

    template <class F> static INLINE Lanes each(Lanes left, Lanes right, F f) {
        Lanes result = {};
#pragma unroll 1
        for (u32 shift = 0; shift < 8 * sizeof(Word); shift += BITS) {
            Lanes elements = left.zip(right, [&](Word a, Word b) {
                return (f(a >> shift & MASK, b >> shift & MASK) & MASK) << shift;
            });
            result = result.zip(elements, [](Word a, Word b) { return a | b; });
        }
        return result;
    }

    static INLINE Lanes unpack(Unit unit) {
        Lanes lanes;
        split(unit, lanes);
        return lanes;
    }

    static INLINE Unit pack(Lanes lanes) { return merge(lanes); }

    static INLINE Lanes scale(Lanes lanes, u64 factor) {
        return each(lanes, lanes, [&](Word element, Word) { return element * Word(factor); });
    }

    static INLINE Lanes combine(Operator op, Lanes left, Lanes right) {
        if (op == SUM) {
            return left.zip(right, [](Word a, Word b) {
                if (BYTES == sizeof(Word)) return a + b;
                // The top bits are added apart, so that no carry leaves its element.
                return ((a & ~SIGNS) + (b & ~SIGNS)) ^ ((a ^ b) & SIGNS);
            });
        }
        if (op == PRODUCT) return each(left, right, [](Word a, Word b) { return a * b; });
        if (op == MIN || op == MAX) {
            // Flipping these bits kernels each order into that of an unsigned minimum.
            Word flip = ((IS_SIGNED ? SIGNS : 0) ^ (op == MAX ? ~Word(0) : 0)) & MASK;
            auto pick = [&](Word a, Word b) { return flip ^ min(a ^ flip, b ^ flip); };
            return each(left, right, pick);
        }
        Word both = op == XOR ? 0 : ~Word(0), one = op == AND ? 0 : ~Word(0);
        return left.zip(right, [&](Word a, Word b) { return (a & b & both) | ((a ^ b) & one); });
    }
};

// Floats are held as bits, so that no step can change a NaN or a zero unasked.
struct Single {
    using Word = u32;
    static constexpr Word SIGN = 1u << 31, QUIET_NAN = 0x7fc00000, ONE = 0x3f800000;
    static INLINE float value(Word word) { return __uint_as_float(word); }
    static INLINE Word bits(float value) { return __float_as_uint(value); }
};

struct Double {
    using Word = u64;
    static constexpr Word SIGN = 1ull << 63, QUIET_NAN = 0x7ff8ull << 48, ONE = 0x3ffull << 52;
    static INLINE double value(Word word) { return __longlong_as_double(word); }
    static INLINE Word bits(double value) { return __double_as_longlong(value); }
};

template <class P, int COUNT> struct FloatLanes {
    using Word = typename P::Word;
    using Lanes = Array<Word, COUNT>;
    static constexpr bool IS_FLOAT = true;
    static constexpr Word ONE = P::ONE;

    static INLINE bool is_nan(Word word) { return P::value(word) != P::value(word); }
    static INLINE bool is_finite(Word word) { return !is_nan(P::bits(P::value(word) * 0)); }

    static INLINE Lanes scale(Lanes lanes, u64 factor) {
        return lanes.map([&](Word a) { return P::bits(P::value(a) * P::value(Word(factor))); });
    }

    static INLINE Lanes combine(Operator op, Lanes left, Lanes right) {
        if (op == SUM) {
            auto add = [](Word a, Word b) { return P::bits(P::value(a) + P::value(b)); };
            return left.zip(right, add);
        }
        if (op == PRODUCT) {
            auto multiply = [](Word a, Word b) { return P::bits(P::value(a) * P::value(b)); };
            return left.zip(right, multiply);
        }
        Word flip = op == MAX ? P::SIGN : 0;
        return left.zip(right, [&](Word a, Word b) {
            a ^= flip, b ^= flip;
            // Where neither is less, `|` keeps the NaN or the -0.
            return flip ^ (P::value(a) < P::value(b) ? a : P::value(b) < P::value(a) ? b : a | b);
        });
    }

    // The average of `count` elements, from a sum whose terms were each multiplied by `factor`.
    static INLINE Word average(Word sum, u32 count, u64 factor) {
        return P::bits(P::value(sum) / (count * P::value(Word(factor))));
    }
};

template <class P> struct Float : FloatLanes<P, 16 / sizeof(typename P::Word)> {
    using Word = typename P::Word;
    using Lanes = Array<Word, 16 / sizeof(Word)>;
    static constexpr u32 BYTES = sizeof(Word);

    static INLINE Lanes unpack(Unit unit) {
        Lanes lanes;
        split(unit, lanes);
        return lanes;
    }

    static INLINE Unit pack(Lanes lanes) {
        return merge(lanes.map([](Word a) { return Float::is_nan(a) ? P::QUIET_NAN : a; }));
    }
};

// A short float widens the element with a given index in a word. It narrows to nearest even, and
// makes NaN canonical.
struct Half {
    static constexpr u32 BYTES = 2;

    static INLINE u32 widen(u32 word, int index) {
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(word >> 16 * index)));
        return Single::bits(wide);
    }

    static INLINE u32 narrow(u32 wide) {
        u16 element;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(element) : "f"(Single::value(wide)));
        return Float<Single>::is_nan(wide) ? 0x7e00 : element;
    }
};

struct Brain {
    static constexpr u32 BYTES = 2;
    static INLINE u32 widen(u32 word, int index) { return word >> 16 * index << 16; }

    static INLINE u32 narrow(u32 wide) {
        return Float<Single>::is_nan(wide) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
};

// The code of an 8-bit float's magnitude, as in src/fp8.rs of allfold-reduce. NaN gets the code of
// `overflow`. The instructions for these types need sm_89, and saturate.
template <u32 FRACTION_BITS> INLINE u32 round_fp8(u32 wide, float least_normal, float overflow) {
    constexpr u32 LOST_BITS = 23 - FRACTION_BITS;
    float magnitude = fminf(fabsf(Single::value(wide)), overflow);
    u32 exponent = Single::bits(fmaxf(magnitude, least_normal)) & 0x7f800000;
    // From `base` on, floats are as far apart as elements with this exponent.
    u32 base = exponent + (LOST_BITS << 23);
    u32 significand = Single::bits(magnitude + Single::value(base)) - base;
    return ((exponent - Single::bits(least_normal)) >> LOST_BITS) + significand;
}

// The high byte of an f16.
struct E5M2 {
    static constexpr u32 BYTES = 1;

    static INLINE u32 widen(u32 word, int index) {
        return Half::widen((index % 2 ? word : word << 8) & 0xff00ff00, index / 2);
    }

    static INLINE u32 narrow(u32 wide) {
        u32 code = round_fp8<2>(wide, 0x1p-14f, 65536);
        return Float<Single>::is_nan(wide) ? 0x7e : (wide >> 24 & 0x80) | code;
    }
};

// It has no infinity, and overflows to NaN.
struct E4M3 {
    static constexpr u32 BYTES = 1;

    // Two elements at once become f16s of 1/256 their value. Only NaN, whose bits are all ones,
    // carries into the top bit of the exponent.
    static INLINE u32 widen(u32 word, int index) {
        u32 high = index % 2 ? word : word << 8, magnitudes = high >> 1 & 0x3f803f80;
        u32 halves = (high & 0x80008000) | ((magnitudes + 0x00800080) & 0x40004000) | magnitudes;
        return Single::bits(Single::value(Half::widen(halves, index / 2)) * 256);
    }

    static INLINE u32 narrow(u32 wide) {
        u32 code = round_fp8<3>(wide, 0x1p-6f, 480);
        return code == 0x7f ? code : (wide >> 24 & 0x80) | code;
    }
};

// The first `COUNT` elements of a unit go through the whole tree as f32.
template <class P, int COUNT = 8> struct ShortFloat : FloatLanes<Single, COUNT> {
    using Lanes = Array<u32, COUNT>;
    static constexpr u32 BYTES = P::BYTES, PER_WORD = 4 / BYTES;

    static INLINE Lanes unpack(Unit unit) {
        Array<u32, 4> words;
        split(unit, words);
        Lanes lanes;
#pragma unroll
        for (int i = 0; i < COUNT; i++) lanes.at[i] = P::widen(words.at[i / PER_WORD], i % PER_WORD);
        return lanes;
    }

    static INLINE Unit pack(Lanes lanes) {
        Array<u32, 4> words = {};
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            words.at[i / PER_WORD] |= P::narrow(lanes.at[i]) << i % PER_WORD * 8 * BYTES;
        }
        return merge(words);
    }
};

// The widest unit that a format unpacks. Sixteen 8-bit floats would take too many registers, and too
// much shared memory.
template <class F> constexpr u32 UNIT_BYTES = 16;
template <class P, int COUNT> constexpr u32 UNIT_BYTES<ShortFloat<P, COUNT>> = COUNT * P::BYTES;
