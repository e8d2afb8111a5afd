// A stripe whose messages are flagged. The first warp sees to headers and credits. Meanwhile each other
// thread takes 8 bytes of every block through all the passes, and polls for its own data.
#pragma once

#include "links.cuh"
#include "pass.cuh"

// Its header has come, so the data is on its way unless the sender has died. The result lacks the flag
// if the engine has stopped the group.
COLD Line await_line(u32 peer, u64 from, u32 flag) {
    u64 control = 0;
    for (u32 looks = 1;; looks++) {
        Line line = Line::read(from);
        if (line.has(flag)) return line;
        if (looks % (8 * LOOKS_PER_REPORT) != 0) continue;
        // Until then the first warp reports, and knows more.
        if (*(volatile bool*)&links.has_headers) links.report(WAITING, 1 << peer, control);
        if ((control = acquire(&links.board()->control)) & IS_STOPPED) return line;
    }
}

COLD u64 read_bytes(u64 from, u32 bytes) {
    u64 data = 0;
    for (u32 i = 0; i < bytes; i++) data |= u64(load<1>(from + i).x) << 8 * i;
    return data;
}

COLD void write_bytes(u64 to, u32 bytes, u64 data) {
    for (u32 i = 0; i < bytes; i++) store<1>(to + i, {u32(data >> 8 * i)});
}

// One thread's part of a pass.
struct Piece {
    // Where it lies in a block of the input and the output, and in one of a message.
    u64 buffers[2];
    u32 at, bytes, header_pitch;

    INLINE u64 own(Operand it) const { return (it.place() == OWN ? buffers[0] : buffers[1]) + it.offset(); }
    INLINE u32 number(Operand it) const { return links.messages[it.place() - LINKS] + it.nth(); }
    INLINE bool is_whole(u64 address) const { return bytes == 8 && address % 8 == 0; }

    INLINE u64 line(Operand it) const {
        u32 within = number(it) % SLOTS * header_pitch + SLOT_HEADER_BYTES + 2 * (u32(it.offset()) + at);
        return links.rings[it.place() - LINKS] + within;
    }

    INLINE u64 read(u64 from) const {
        if (!is_whole(from)) return read_bytes(from, bytes);
        Unit unit = load<8>(from);
        return join(unit.x, unit.y);
    }

    INLINE void write(u64 to, u64 data) const {
        is_whole(to) ? store<8>(to, {u32(data), u32(data >> 32)}) : write_bytes(to, bytes, data);
    }

    // Loads up to four sources at once. Returns false if the engine has stopped the group.
    INLINE bool fetch(const u64* sources, u32 count, Unit* units) const {
        Line lines[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH && i < count; i++) {
            Operand it = {sources[i]};
            lines[i] = it.is_message() ? Line::read(line(it)) : Line{read(own(it))};
        }
#pragma unroll
        for (u32 i = 0; i < BATCH && i < count; i++) {
            Operand it = {sources[i]};
            u64 data = lines[i].low;
            if (it.is_message()) {
                u32 flag = flag_of(number(it));
                if (!lines[i].has(flag)) lines[i] = await_line(it.place() - LINKS, line(it), flag);
                if (!lines[i].has(flag)) return false;
                data = lines[i].data();
            }
            units[i] = {u32(data), u32(data >> 32)};
        }
        return true;
    }

    // The sources, in the order of `tree`.
    template <class F> INLINE bool combine(const u64* words, u64& data) const {
        Pass pass = {words[0]};
        Unit units[BATCH] = {};
        if constexpr (F::BYTES == 0) {
            if (!fetch(words + 1, 1, units)) return false;
        } else {
            // The last two are the subtrees that wait for more sources.
            typename F::Lanes sum = {}, four = {}, eight = {};
            Operator op = Operator(words[1] >> 40);
#pragma unroll 1
            for (u32 first = 0; first < pass.sources(); first += BATCH) {
                u32 count = pass.sources() - first;
                if (!fetch(words + pass.operands_at() + first, count, units)) return false;
                if (pass.is_copy()) break;
                sum = combine_four<F>(op, units, count, [](auto leaf) { return leaf; });
                if (first & BATCH) sum = F::combine(op, four, sum);
                if (first == BATCH) eight = sum;
                four = sum;
            }
            if (pass.sources() > 2 * BATCH) sum = F::combine(op, eight, sum);
            if (!pass.is_copy()) units[0] = F::pack(sum);
        }
        data = join(units[0].x, units[0].y);
        return true;
    }

    INLINE void scatter(const u64* words, u64 data) const {
        Pass pass = {words[0]};
        Operand source = {words[pass.operands_at()]};
        u64 kept = pass.is_copy() && !source.is_message() ? own(source) : 0;
#pragma unroll 1
        for (u32 nth = pass.operands_at() + pass.sources(); nth < pass.words(); nth++) {
            Operand it = {words[nth]};
            if (it.is_message()) Line::write(line(it), data, flag_of(number(it)));
            else if (own(it) != kept) write(own(it), data);
        }
    }
};

// For the other warps. Returns false if the engine has stopped the group.
template <class F>
INLINE bool run_pieces(const Section& section, const Call& call, const Variant& variant, const u64* words, u64 start) {
    u32 at = 8 * (threadIdx.x - 32), passes = variant.passes;
    u64 offset = start * call.stored_bytes + at, data = 0;
    Piece piece = {{call.buffers[0] + offset, call.buffers[1] + offset}, at, 0, section.header_pitch};
    auto has_piece = [&](Pass pass) {
        u32 bytes = u32(min(pass.len() - min(pass.len(), start), variant.stripe_len)) << pass.element_shift();
        piece.bytes = min(bytes - at, 8u);
        return at < bytes;
    };
    // What is sent first is loaded while the first warp finds the slots.
    bool is_loaded = passes > 0 && Pass{words[0]}.is_copy() && !Operand{words[1]}.is_message() && has_piece({words[0]});
    if (is_loaded) data = piece.read(piece.own({words[1]}));
    if (vote(false)) return false;
#pragma unroll 1
    for (; passes > 0; passes--, words += Pass{words[0]}.words(), is_loaded = false) {
        if (!is_loaded && !has_piece({words[0]})) continue;
        if (!is_loaded && !piece.combine<F>(words, data)) return false;
        piece.scatter(words, data);
    }
    return true;
}

// For the first warp. Returns false if the engine has stopped the group.
INLINE bool run_headers(const Variant& variant, const u64* phases, bool goes_on) {
    u32 link = threadIdx.x, first = links.messages[link], total = variant.totals >> 2 * link & 3;
    if (link == 0) links.has_headers = false;
    bool has_room = link < MOST_RANKS || first + total - links.credits[link] <= SLOTS;
    if (goes_on && __any_sync(WHOLE_WARP, !has_room || links.must_wipe(first))) goes_on = links.make_room(total, false);
    if (vote(!goes_on)) return false;

    // Nothing waits for this fence, which takes about as long as the data.
    auto settle = [&] {
        links.save(first + total, first);
        links.fence();
        links.return_credits();
    };
    bool has_settled = false;
#pragma unroll 1
    for (u32 left = variant.phases, number = first; left > 0; left--) {
        Phase phase = {*phases};
        bool is_active = phase.messages() >> link & 1, is_received = is_active && link < MOST_RANKS;
        u64 stamp = is_active ? links.stamp(phases) : 0;
        if (u16(phase.messages()) != 0) {
            if (!has_settled) settle(), has_settled = true;
            if (!links.await(is_received, number, stamp, false)) return false;
        }
        // All that this rank has received belongs to this call, so the peer may trust what follows.
        if (is_active && !is_received) Line::write(links.header_of(link, number), stamp, flag_of(number));
        number += is_active, phases += 1 + __popc(phase.messages());
    }
    if (!has_settled) settle();
    if (link == 0) *(volatile bool*)&links.has_headers = true;
    return true;
}

// Returns false if the worker has halted, or `goes_on` was false for the first warp.
template <class F>
INLINE bool run_flagged(const Section& section, const Call& call, const Variant& variant, const u64* phases, u64 start, bool goes_on) {
    goes_on = is_first_warp() ? run_headers(variant, phases, goes_on)
                              : run_pieces<F>(section, call, variant, phases + variant.phase_words, start);
    goes_on = !vote(!goes_on);
    if (is_first_warp()) links.messages[threadIdx.x] += variant.totals >> 2 * threadIdx.x & 3;
    return goes_on;
}
