// The kernel of one turn: it runs the commands that the host posts to a ring in pinned memory.
//
// Reads of one pinned address take turns, at over a microsecond each. So in a grid of several
// blocks only the first, the relay, reads the ring. It does no other work, and fills a mirror in
// device memory for the rest.

#include "pass.cuh"

constexpr u32 WARPS = THREADS / 32, ALL_LANES = ~0u;

// As in src/launch.rs. A command's tag counts all that its ring has held, and picks its slot.
struct Turn {
    const Slot* ring;
    Slot* mirror;
    // For each slot, the tag of its last complete command.
    volatile u64* done;
    // For each slot, how many blocks have finished it.
    u32* counters;
    // The tag at which a turn starts. There are two, as blocks end while others have yet to start.
    u64* cursors;
    u64 first_tag;
    u32 slot_mask;
    u32 number;
    u32 is_last;
    // The blocks that work form teams, a power of two of them, which take commands in rotation.
    u32 teams;
    u32 team_blocks;
    // How many slots are read at once from the ring, and from the mirror.
    u32 ring_window;
    u32 mirror_window;
};

INLINE u64 mix(u64 word, u32 index) {
    u64 mixed = (word + index) * 0x9e3779b97f4a7c15;
    return (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
}

// Reads a slot with one warp. It may be half written, which the checksum shows.
INLINE bool fetch(const Slot* from, u64 tag, Unit& unit) {
    u32 lane = threadIdx.x % 32;
    unit = load<16>(u64(from) + 16 * lane);
    u64 even = join(unit.x, unit.y), odd = join(unit.z, unit.w);
    u64 sum = mix(even, 2 * lane) + (lane == 0 ? -odd : mix(odd, 2 * lane + 1));
#pragma unroll
    for (u32 distance = 16; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
    return __all_sync(ALL_LANES, sum == 0 && (lane != 0 || even == tag));
}

// Every block reports every command, so the host rewrites no slot that one has yet to read.
INLINE void report(const Turn& turn, u64 tag) {
    u32 position = tag & turn.slot_mask;
    if (gridDim.x > 1) {
        __threadfence();
        if (atomicInc(&turn.counters[position], gridDim.x - 1) != gridDim.x - 1) return;
    }
    __threadfence_system();
    turn.done[position] = tag;
}

template <class F> INLINE void interpret(const Turn& turn) {
    __shared__ Slot slots[WARPS];
    __shared__ bool is_posted[WARPS];
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    bool is_relay = blockIdx.x == 0 && gridDim.x > 1;
    u32 window = blockIdx.x == 0 ? turn.ring_window : turn.mirror_window;
    u32 worker = gridDim.x - 1 - blockIdx.x, first_rank = worker / turn.teams * THREADS;
    u64 next = turn.number == 0 ? turn.first_tag : turn.cursors[turn.number % 2];

    while (true) {
        if (warp < window) {
            u32 position = (next + warp) & turn.slot_mask;
            const Slot* slot = (blockIdx.x == 0 ? turn.ring : turn.mirror) + position;
            Unit unit;
            bool is_whole;
            while (!(is_whole = fetch(slot, next + warp, unit)) && warp == 0) {
                // Only the tag, to leave the bus to the blocks that have work.
                while (load<4>(u64(slot)).x != u32(next)) {}
            }
            if (is_relay && is_whole) store<16>(u64(turn.mirror + position) + 16 * lane, unit);
            reinterpret_cast<Unit*>(&slots[warp])[lane] = unit;
            if (lane == 0) is_posted[warp] = is_whole;
        }
        __syncthreads();

        u32 count = 0, flags = 0;
        for (; count < window && is_posted[count] && !(flags & ENDS_TURN); count++) {
            if (!is_relay && ((u32(next + count) ^ worker) & (turn.teams - 1)) == 0) {
                // Rotated, so that short commands fall to different warps and run at once.
                u32 thread = (threadIdx.x + 32 * count) % THREADS;
                run<F>(slots[count], first_rank + thread, turn.team_blocks * THREADS);
            }
            flags = slots[count].flags;
        }
        __syncthreads();

        // A stop stays in the ring for all later turns.
        if (flags & STOPS && !turn.is_last) count--;
        // By the last warp, so that the first can fetch meanwhile.
        if (warp == WARPS - 1 && lane < count) report(turn, next + lane);
        next += count;
        if (flags & ENDS_TURN) break;
    }
    if (!turn.is_last && blockIdx.x == 0 && threadIdx.x == 0) {
        turn.cursors[(turn.number + 1) % 2] = next;
    }
}

#define ENTRY(name, ...)                                                                 \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) turn_##name(const Turn turn) { \
        interpret<__VA_ARGS__>(turn);                                                    \
    }

ENTRY(copy, Bytes)
ENTRY(i8, Integer<u32, 1, true>)
ENTRY(u8, Integer<u32, 1, false>)
ENTRY(i16, Integer<u32, 2, true>)
ENTRY(u16, Integer<u32, 2, false>)
ENTRY(i32, Integer<u32, 4, true>)
ENTRY(u32, Integer<u32, 4, false>)
ENTRY(i64, Integer<u64, 8, true>)
ENTRY(u64, Integer<u64, 8, false>)
ENTRY(f16, ShortFloat<Half>)
ENTRY(bf16, ShortFloat<Brain>)
ENTRY(f32, Float<Single>)
ENTRY(f64, Float<Double>)
