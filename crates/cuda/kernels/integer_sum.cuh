// A sum of integers that cannot overflow, for averages.
#pragma once

#include "access.cuh"

// It stands for `high` * 2^32 + `low`.
struct IntegerSum {
    long long high, low;

    INLINE void add(Unit element, u32 bytes, bool is_signed) {
        u32 spare = 64 - 8 * bytes;
        u64 bits = join(element.x, element.y);
        long long extended = (long long)(bits << spare) >> spare;
        high += is_signed ? extended >> 32 : (long long)(bits >> 32);
        low += u32(is_signed ? extended : bits);
    }

    // As a partial sum of 4, 8 or 16 bytes. Only the last has both words.
    INLINE Unit pack(u32 bytes) const {
        if (bytes < 16) return {u32(low), u32(high)};
        return {u32(high), u32(high >> 32), u32(low), u32(low >> 32)};
    }

    static INLINE IntegerSum unpack(Unit unit, u32 bytes) {
        if (bytes < 16) return {bytes == 4 ? int(unit.x) >> 31 : int(unit.y), unit.x};
        return {(long long)join(unit.x, unit.y), (long long)join(unit.z, unit.w)};
    }

    // By long division, rounding toward zero.
    INLINE Unit divided(u32 divisor) const {
        bool is_negative = high + (low >> 32) < 0;
        long long rest = is_negative ? -low : low;
        u64 top = (is_negative ? -high : high) + (rest >> 32);
        u64 quotient = (top / divisor << 32) + join(rest, top % divisor) / divisor;
        if (is_negative) quotient = -quotient;
        return {u32(quotient), u32(quotient >> 32)};
    }
};
