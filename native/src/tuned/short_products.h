// Products of quantized weights on AVX2, in 16-bit integers.
//
// AVX2's product of bytes saturates, and the steps that avoid that cost what it gains. In 16 bits there is
// room to do without a scale for each group: a slice of a row of x gets one scale, and so does a slice of a
// column of weights. Each side is rounded by about 3e-4 of its typical size, a twentieth of what q8_0 rounds
// by.
#pragma once

#include "product.h"
#include "shorts.h"

namespace engine::tuned {
namespace {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

static_assert(kSlice <= kMostShorts);

// Each lane's nearest integer, in both halves of its word.
ALWAYS_INLINE Shorts twice_nearest(Vec x) {
    const Bits whole = Bits(_mm256_cvtps_epi32(x));
    return Shorts(whole << 16 | (whole & 0xffff));
}

struct ShortIntegers {
    static constexpr bool kRounds = true;

    explicit ShortIntegers(Storage) {}

    static void prepare_row(const float* x, int64_t depth, Prepared& to) {
        Vec squares[4]{};
        for (int64_t k = 0; k < depth; k += 32) EACH(4) {
                const Vec value = load(x + k + i * kLanes);
                squares[i] = fma(value, value, squares[i]);
            }
        const double length =
            __builtin_sqrt(sum_of(squares[0] + squares[1] + squares[2] + squares[3]) + kLeastSquares);
        to.scales[0] = float(length / kLongestRow);
        const Vec factor = splat(float(kLongestRow / length));
        for (int64_t k = 0; k < depth; k += 2 * kLanes) {
            __m256i whole[2];
            EACH(2) whole[i] = _mm256_cvtps_epi32(load(x + k + i * kLanes) * factor);
            store(&to.values[k / 2], _mm256_permute4x64_epi64(_mm256_packs_epi32(whole[0], whole[1]), 0xd8));
        }
    }

    static const void* prepare_panel(const Panels& weights, const char* from, int64_t depth, Unpacked& to) {
        // First each code becomes a fraction of 2^15, from -1 to 1 over its type's range.
        unpack(weights, from, depth, to, [&to](Coding coding, int64_t k, int64_t, int c, Bits codes) {
            const __m256i bytes = __m256i(codes << (8 - coding.bits) ^ 0x80808080);
            const Bits first_two =
                Bits{0, 4, 8, 12, 0, 4, 8, 12} * 0x1000100 + 0x1800080;  // 0x80 picks a zero
            EACH(2)
            store(&to.values[uint64_t(k) / 2 + i][c],
                  _mm256_shuffle_epi8(bytes, __m256i(first_two + i * 0x2000200)));
        });
        for (int c = 0; c < kPanel; c += kLanes) scale_columns(coding_of(weights.type.storage), depth, c, to);
        return &to;
    }

    // A weight is its fraction times its group's `reach`, plus the group's `middle`.
    static ALWAYS_INLINE void scale_columns(Coding coding, int64_t depth, int c, Unpacked& to) {
        const float half = float(1 << (coding.bits - 1));
        const auto reach = [&](int64_t g) { return load(&to.scales[g][c]) * half; };
        const auto middle = [&](int64_t g) { return coding.mins ? reach(g) + load(&to.mins[g][c]) : Vec{}; };
        const int64_t groups = depth / coding.group, words = coding.group / 2;
        Vec squares{};
        for (int64_t g = 0; g < groups; ++g) {
            const Vec bound = magnitude(reach(g)) + magnitude(middle(g));
            squares = fma(bound, bound, squares);
        }
        const Vec scale = root(squares * float(coding.group)) / kLongestColumn;
        const Vec factor = scale > 0 ? 1 / scale : Vec{};
        for (int64_t g = 0; g < groups; ++g) {
            const __m256i times = __m256i(twice_nearest(reach(g) * factor));
            const Shorts plus = twice_nearest(middle(g) * factor);
            for (int64_t k = g * words; k < (g + 1) * words; k += 8) EACH(8) {
                    float* at = &to.values[k + i][c];
                    store(at, Shorts(_mm256_mulhrs_epi16(load<__m256i>(at), times)) + plus);
                }
        }
        store(&to.scales[0][c], scale);
    }

    template <int Vecs>
    __attribute__((noinline)) static void multiply(const Step& step, Sums& sums) {
        const Unpacked& panel = *static_cast<const Unpacked*>(step.panel);
        const Prepared* x = step.x;
        const int64_t words = step.depth / 2;
        Tile<Vecs> tile{};
        const auto word = [&](int r, int64_t k) { return &x[r].values[k]; };
        accumulate<ShortDot>(tile, word, panel.values, words, step.ahead, step.pace(words / kStepsAtOnce));
        tile.each([&](int r, int v, Vec sum) {
            store(&sums[r][v * kLanes],
                  as_floats(Ints(sum)) * load(&panel.scales[0][v * kLanes]) * x[r].scales[0]);
        });
    }
};

void product_by_shorts(const Product& p, const ProductTask& task, void* scratch) {
    if (holds_codes(p.weights.type.storage)) return product<ShortIntegers>(p, task, scratch);
    product<Exact>(p, task, scratch);
}

}  // namespace
}  // namespace engine::tuned
