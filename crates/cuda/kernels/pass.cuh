// One command: a pass from its sources to its destinations.
#pragma once

#include "formats.cuh"

constexpr u32 THREADS = 512;

enum Flag : u8 { ENDS_TURN = 1, STOPS = 2, REDUCES = 4, SCALES = 8, WIDENS = 16, NARROWS = 32, IS_BRAIN = 64 };

// As in src/slot.rs.
struct alignas(16) Slot {
    u64 tag;
    u64 checksum;
    // Where the head, the body and the tail begin, and where the tail ends.
    u64 bounds[4];
    u32 divisor;
    u8 flags;
    Operator op;
    u8 source_count;
    u8 destination_count;
    u32 body_unit_bytes;
    // No thread of this rank or above has work.
    u32 busy_threads;
    // The commands with lower tags must be complete first.
    u64 after;
    u64 factor;
    u64 unused[22];
    u64 sources[16];
    u64 destinations[16];
};
static_assert(sizeof(Slot) == 512, "a warp reads a slot in one load");

// The units that one thread takes: at `at`, `at + stride` and so on, below `end`.
struct Share {
    u64 at, end;
    u32 stride, unit_bytes;
};

// Loads that a thread issues before it waits for any.
constexpr u32 BATCH = 4;

// Stores a batch to each destination. `left` bytes of the share remain.
template <u32 BYTES> INLINE void scatter(const Slot& slot, Share share, u32 left, const Unit* units) {
#pragma unroll 1
    for (u32 d = 0; d < slot.destination_count; d++) {
        u64 to = slot.destinations[d] + share.at;
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            if (i * share.stride < left) store<BYTES>(to + i * share.stride, units[i]);
        }
    }
}

INLINE void copy(const Slot& slot, Share share) {
    for (; share.at < share.end; share.at += BATCH * share.stride) {
        u32 left = min(share.end - share.at, u64(BATCH * share.stride));
        with_width<1>(share.unit_bytes, [&](auto width) {
            Unit units[BATCH] = {};
            u64 from = slot.sources[0] + share.at;
#pragma unroll
            for (u32 i = 0; i < BATCH; i++) {
                if (i * share.stride < left) units[i] = load<width.bytes>(from + i * share.stride);
            }
            scatter<width.bytes>(slot, share, left, units);
        });
    }
}

// The subtree of the four sources from `first` on, or of as many as there are.
template <class F> INLINE typename F::Lanes subtree(const Slot& slot, u32 first, Share share) {
    u32 count = slot.source_count - first;
    Unit units[BATCH] = {};
    with_width<F::BYTES>(share.unit_bytes, [&](auto width) {
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            if (i == 0 || i < count) {
                units[i] = load<width.bytes>(slot.sources[first + i] + share.at);
            }
        }
    });
    auto leaf = [&](u32 i) { return F::unpack(units[i]); };
    auto left = leaf(0);
    if (count > 1) left = F::combine(slot.op, left, leaf(1));
    if (count > 2) {
        auto right = leaf(2);
        if (count > 3) right = F::combine(slot.op, right, leaf(3));
        left = F::combine(slot.op, left, right);
    }
    return left;
}

template <class F> INLINE void reduce(const Slot& slot, Share share) {
    // The subtree of the first eight sources. Registers would spill to local memory.
    __shared__ typename F::Lanes halves[THREADS];
    for (; share.at < share.end; share.at += share.stride) {
        // ((first four + second four) + (third four + fourth four)), as far as there are any.
        typename F::Lanes result, waiting = {};
#pragma unroll 1
        for (u32 first = 0; first < slot.source_count; first += BATCH) {
            result = subtree<F>(slot, first, share);
            if (first & BATCH) result = F::combine(slot.op, waiting, result);
            if (first == BATCH) halves[threadIdx.x] = result;
            waiting = result;
        }
        if (slot.source_count > 2 * BATCH) {
            result = F::combine(slot.op, halves[threadIdx.x], result);
        }
        if (slot.flags & SCALES) result = F::scale(result, slot.factor);
        if (slot.divisor != 0) result = F::divide(result, slot.divisor);
        Unit unit = F::pack(result);
        with_width<F::BYTES>(share.unit_bytes, [&](auto width) {
#pragma unroll 1
            for (u32 d = 0; d < slot.destination_count; d++) {
                store<width.bytes>(slot.destinations[d] + share.at, unit);
            }
        });
    }
}

// The commonest reduction, on whole units. `reduce` would have only two loads under way.
template <class F> INLINE void add_pair(const Slot& slot, Share share) {
    for (; share.at < share.end; share.at += BATCH * share.stride) {
        u32 left = min(share.end - share.at, u64(BATCH * share.stride));
        Unit units[BATCH] = {}, others[BATCH] = {};
        u64 first = slot.sources[0] + share.at, second = slot.sources[1] + share.at;
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            if (i * share.stride < left) {
                units[i] = load<16>(first + i * share.stride);
                others[i] = load<16>(second + i * share.stride);
            }
        }
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            units[i] = F::pack(F::combine(SUM, F::unpack(units[i]), F::unpack(others[i])));
        }
        scatter<16>(slot, share, left, units);
    }
}

// Between f32 and a short float `P`. The share counts the bytes of f32, and its units hold four
// elements or one.
template <class P> INLINE void convert(const Slot& slot, Share share) {
    using Wide = Float<Single>;
    bool is_whole = share.unit_bytes == 16;
    for (; share.at < share.end; share.at += share.stride) {
        if (slot.flags & WIDENS) {
            u64 from = slot.sources[0] + share.at / 2, to = slot.destinations[0] + share.at;
            Unit in = is_whole ? load<8>(from) : load<2>(from);
            Wide::Lanes lanes = {P::widen(in.x), P::widen(in.x >> 16), P::widen(in.y), P::widen(in.y >> 16)};
            Unit out = Wide::pack(Wide::scale(lanes, slot.factor));
            is_whole ? store<16>(to, out) : store<4>(to, out);
        } else {
            u64 from = slot.sources[0] + share.at, to = slot.destinations[0] + share.at / 2;
            Unit in = is_whole ? load<16>(from) : load<4>(from);
            auto lanes = Wide::scale(Wide::unpack(in), slot.factor).map(ShortFloat<P>::narrow);
            Unit out = {lanes.at[0] | lanes.at[1] << 16, lanes.at[2] | lanes.at[3] << 16};
            is_whole ? store<8>(to, out) : store<2>(to, out);
        }
    }
}

template <class F> constexpr bool CONVERTS = false;
template <> constexpr bool CONVERTS<Float<Single>> = true;

// The format of a kernel that only copies.
struct Bytes {
    static constexpr u32 BYTES = 0;
};

// Does the share of the thread that is number `rank` of `threads`.
template <class F> INLINE void run(const Slot& slot, u32 rank, u32 threads) {
    if (rank >= slot.busy_threads) return;
    bool reduces = F::BYTES != 0 && slot.flags & REDUCES;
#pragma unroll 1
    for (u32 part = 0; part < 3; part++) {
        u32 unit_bytes = part == 1 ? slot.body_unit_bytes : reduces ? F::BYTES : 1;
        Share share = {slot.bounds[part] + rank * unit_bytes, slot.bounds[part + 1],
                       threads * unit_bytes, unit_bytes};
        if (!reduces) {
            copy(slot, share);
        } else if constexpr (F::BYTES != 0) {
            bool is_pair = slot.source_count == 2 && slot.op == SUM && slot.divisor == 0;
            if (CONVERTS<F> && slot.flags & (WIDENS | NARROWS)) {
                slot.flags & IS_BRAIN ? convert<Brain>(slot, share) : convert<Half>(slot, share);
            } else if (is_pair && unit_bytes == 16) {
                add_pair<F>(slot, share);
            } else {
                reduce<F>(slot, share);
            }
        }
    }
}
