// Sums of products of 16-bit integers, two in each word.
//
// One scale serves a whole vector of values. It bounds the vector's length, and two lengths bound a dot
// product, which then fits 32 bits.
#pragma once

#include "tile.h"

namespace engine::tuned {
namespace {

// Before rounding, which moves a value on the first side by up to 0.5 and on the second by up to 1.5.
constexpr float kLongestRow = 32700, kLongestColumn = 65000;
constexpr int kMostShorts = 32 * 32;
static_assert((kLongestRow + 0.5 * 32) * (kLongestColumn + 1.5 * 32) < 0x1p31);
// Added to a sum of squares, it makes up for those that underflow. NaN and infinity travel in the scale.
constexpr float kLeastSquares = 1e-34f;

// Sums may wrap on their way. In assembly, so that the rest of the unit runs on processors without VNNI.
struct ShortDot {
    ALWAYS_INLINE Vec operator()(Vec a, Vec b, Vec sum) const {
#ifdef ROUTINES_AVX512
        asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
#else
        Vec pairs;
        asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(b), "x"(a));
#endif
        return sum;
    }
};

// The integer nearest to x * factor, in the low half of each word.
ALWAYS_INLINE Bits nearest_short(Vec x, Vec factor) { return Bits(fma(x, factor, splat(0x1.8p23f))); }

ALWAYS_INLINE Bits short_pair(Vec low, Vec high, Vec factor) {
    return (nearest_short(low, factor) & 0xffff) | nearest_short(high, factor) << 16;
}

ALWAYS_INLINE Vec root(Vec x) {
#ifdef ROUTINES_AVX512
    return _mm512_sqrt_ps(x);
#else
    return _mm256_sqrt_ps(x);
#endif
}

}  // namespace
}  // namespace engine::tuned
