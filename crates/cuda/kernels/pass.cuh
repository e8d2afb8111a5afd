// One command: a pass from its sources to its destinations.
#pragma once

#include "formats.cuh"

constexpr u32 THREADS = 512;

enum Flag : u8 { ENDS_TURN = 1, STOPS = 2, REDUCES = 4, SCALES = 8, IS_WIDE = 16 };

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
    u64 unused[8];
    u64 sources[16];
    u64 destinations[16];
    u64 factors[16];
};
static_assert(sizeof(Slot) == 512, "a warp reads a slot in one load");

// The units that one thread takes: at `at`, `at + stride` and so on, below `end`.
struct Share {
    u64 at, end;
    u32 stride, unit_bytes;
};

// Loads that a thread issues before it waits for any.
constexpr u32 BATCH = 4;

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
#pragma unroll 1
            for (u32 d = 0; d < slot.destination_count; d++) {
                u64 to = slot.destinations[d] + share.at;
#pragma unroll
                for (u32 i = 0; i < BATCH; i++) {
                    u32 offset = i * share.stride;
                    if (offset < left) store<width.bytes>(to + offset, units[i]);
                }
            }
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
    auto leaf = [&](u32 i) {
        auto lanes = F::unpack(units[i]);
        if (!(slot.flags & SCALES)) return lanes;
        return F::scale(lanes, slot.factors[first + i], slot.flags & IS_WIDE);
    };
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
            reduce<F>(slot, share);
        }
    }
}
