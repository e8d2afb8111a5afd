// The kernels of device-driven calls. allfold-gpu-core's `device` module describes the whole, and
// allfold-backend-sim does the same.
//
// In `calls_*` each block runs the programs of one section, for some of its workers. `short_*` is the
// commonest case of that without its loops: one call, which is flagged and has a block for each worker.

#include "flagged.cuh"
#include "plain.cuh"
#include "types.cuh"

// As in src/device_launch.rs.
constexpr u32 INLINE_WORDS = 240, SHORT_WORDS = 120, SHORT_THREADS = 288;

struct Launch {
    // Differs from that of every other launch in a graph, and is 0 outside one.
    u64 name;
    u64 word_count;
    // The words, if they do not fit in the parameter.
    const u64* spilled;
};

struct Arguments {
    Launch launch;
    u64 words[INLINE_WORDS];
};

struct ShortArguments {
    Launch launch;
    Section section;
    Call call;
    Variant variant;
    u64 words[SHORT_WORDS - (sizeof(Section) + sizeof(Call) + sizeof(Variant)) / 8];
};

// Graphs on different streams can reach a group at once, and then take turns. The host orders other calls.
INLINE void lock(const Section& section, u64 name) {
    for (u64 found; name != 0; __nanosleep(1000)) {
        asm volatile("atom.acquire.gpu.global.cas.b64 %0, [%1], 0, %2;"
                     : "=l"(found) : "l"(section.memory), "l"(name << 8 | section.blocks) : "memory");
        if (found == 0 || found >> 8 == name) return;
    }
}

// For the first warp, after a barrier. Each block releases its work by a fence before its atomic.
//
// A short replay `is_saved`: it has released its counters while its data travelled, and its stream orders
// the rest. Only a replay that races with it on another stream has no fence between our last reads of
// slots and its credits for them. Those reads have returned, since their values were stored. Nor does a
// fence keep its stores to the board behind ours, which have a whole call's time to land.
INLINE void end_launch(const Section& section, u64 name, bool is_saved) {
    __syncwarp();
    if (threadIdx.x != 0) return;
    Header* header = reinterpret_cast<Header*>(section.memory);
    // The host reads a call's results on the strength of `ended`, but not those of a replay.
    if (name == 0 && section.blocks == 1) fence_system();
    else if (name == 0 || !is_saved) fence_device();
    if (section.blocks > 1) {
        if (name != 0 ? u8(atomicAdd(&header->lock, ~0ull)) != 1
                      : atomicInc(&header->finished, section.blocks - 1) != section.blocks - 1) return;
        if (name == 0) fence_system();
    }
    // Outside a graph `ended` says it all, and the host may use the board for another group after it.
    if (name != 0) links.announce();
    set(&links.board()->ended, links.calls);
    if (name != 0) atomicExch(&header->lock, 0);
}

// For the first warp. Returns false if the kernel must do nothing more.
INLINE bool begin_launch(const Section& section, const Call& call, u64 name, u32 block) {
    if (threadIdx.x == 0) lock(section, name);
    __syncwarp();
    u32 link = threadIdx.x;
    const Header* header = reinterpret_cast<const Header*>(section.memory);
    const Counters* counters = Links::counters(section.memory, block);
    u64 peer = get(&header->peers[link % MOST_RANKS]), calls = get(&counters->calls), history = get(&counters->history);
    bool is_dead = get(&header->is_dead);
    links.load(section, block, peer);
    if (link == 0) {
        links.section = section, links.block = block, links.progress = calls << 16;
        links.is_exposed = links.has_reported = false;
    }
    links.count(section, block, call, calls, history);
    // The blocks of a batch may be at different calls, so only one tells of them.
    if (link == 0 && block == 0 && section.calls > 1) links.announce();
    bool is_unknown = link < section.ranks && link != section.rank && peer == 0;
    if (__any_sync(WHOLE_WARP, is_dead)) return links.is_dead = true, false;
    links.is_dead = false;
    return !__any_sync(WHOLE_WARP, is_unknown) || links.connect();
}

// Returns false if the worker has halted.
template <class F> INLINE bool run_worker(const u64* words, const Call& call, u32 worker) {
    Outcome outcome = DECLINES;
#pragma unroll 1
    for (u32 at = call.windowed ? call.windowed : call.ordinary; outcome == DECLINES; at = call.ordinary) {
        const Variant* variant = reinterpret_cast<const Variant*>(words + at);
        outcome = GOES_ON;
#pragma unroll 1
        for (u64 nth = worker; nth < variant->stripes && outcome == GOES_ON; nth += links.section.workers) {
            if (threadIdx.x == 0 && nth != worker) links.progress++, links.report(RUNNING, 0, 0);
            u64 start = nth * variant->stripe_len;
            if (variant->is_flagged()) {
                const u64* phases = reinterpret_cast<const u64*>(variant + 1);
                outcome = run_flagged<F>(links.section, call, *variant, phases, start, true) ? GOES_ON : HALTS;
            } else {
                outcome = run_plain<F>({words, &call, variant, start});
            }
        }
    }
    if (is_first_warp()) outcome == HALTS ? links.halt() : links.save(links.messages[threadIdx.x], links.credits[threadIdx.x]);
    if (threadIdx.x == 0 && outcome != HALTS && links.has_reported) links.report(RUNNING, 0, 0);
    return outcome == GOES_ON;
}

template <class F> INLINE void run_calls(const Arguments& args) {
    __shared__ u64 copied[INLINE_WORDS];
    if (threadIdx.x < args.launch.word_count) copied[threadIdx.x] = args.words[threadIdx.x];
    const u64* words = args.launch.spilled ? args.launch.spilled : copied;
    __syncthreads();
    const Section* section = reinterpret_cast<const Section*>(words);
    while (blockIdx.x >= section->first_block + section->blocks) section++;
    const Call* call = reinterpret_cast<const Call*>(words + section->first_call);

    bool goes_on = !is_first_warp() || begin_launch(*section, *call, args.launch.name, blockIdx.x - section->first_block);
    if (!goes_on) links.halt();
    goes_on = !vote(!goes_on);
#pragma unroll 1
    for (u32 left = links.section.calls;;) {
#pragma unroll 1
        for (u32 worker = links.block; worker < call->workers && goes_on; worker += links.section.blocks) {
            if (is_first_warp() && worker != links.worker) links.change_worker(worker);
            goes_on = run_worker<F>(words, *call, worker);
        }
        if (--left == 0) break;
        call++;
        if (is_first_warp()) links.count(links.section, links.block, *call, links.calls, links.history);
        if (threadIdx.x == 0 && links.block == 0) links.announce();
    }
    if (is_first_warp()) end_launch(links.section, args.launch.name, false);
}

template <class F> INLINE void run_short(const ShortArguments& args) {
    bool goes_on = !is_first_warp() || begin_launch(args.section, args.call, args.launch.name, blockIdx.x);
    goes_on = run_flagged<F>(args.section, args.call, args.variant, args.words, blockIdx.x * args.variant.stripe_len, goes_on);
    if (!is_first_warp()) return;
    if (!goes_on) links.halt();
    else if (threadIdx.x == 0 && links.has_reported) links.report(RUNNING, 0, 0);
    end_launch(args.section, args.launch.name, goes_on);
}

#define ENTRY(name, ...)                                           \
    extern "C" __global__ void __launch_bounds__(THREADS, 2)       \
    calls_##name(const __grid_constant__ Arguments args) {         \
        run_calls<__VA_ARGS__>(args);                              \
    }                                                              \
    extern "C" __global__ void __launch_bounds__(SHORT_THREADS, 2) \
    short_##name(const __grid_constant__ ShortArguments args) {    \
        run_short<__VA_ARGS__>(args);                              \
    }

ENTRY(copy, Bytes)
FOR_EACH_TYPE(ENTRY)
