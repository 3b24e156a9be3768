// Attention with both products in 16-bit integers, at twice the rate of float32.
//
// Each query, key and value has a scale of its own, and so has each channel of a block's values and each
// query's weights in that block. A value is then rounded by about 1e-4 of its neighbours' size, as f16 would.
#pragma once

#include "attention.h"
#include "shorts.h"

namespace engine::tuned {
namespace {

static_assert(kWidestHead <= kMostShorts && kBlockKeys <= kMostShorts && kBlockKeys % kLanes == 0);

// The lengths of the first `count` rows, and more of the last up to a whole tile and a whole vector.
void measure_rows(const float (*rows)[kHeadStride], int64_t count, int64_t width, float* lengths) {
    for (int64_t first = 0; first < ceil_div(count, kTileRows) * kTileRows; first += kLanes) {
        Vec squares[kLanes]{}, sum = splat(kLeastSquares);
        for (int64_t c = 0; c < width; c += kLanes) EACH(kLanes) {
                const Vec value = load(&rows[least(first + i, count - 1)][c]);
                squares[i] = fma(value, value, squares[i]);
            }
        transpose(squares);
        EACH(kLanes) sum += squares[i];
        store(lengths + first, root(sum));
    }
}

// Rounds a vector of columns, `at(row)`, to pairs of rows that lie `stride` apart. Gives the columns' scales.
template <class At>
ALWAYS_INLINE Vec round_columns(At at, int64_t pairs, float* to, int64_t stride) {
    Vec squares[2]{splat(kLeastSquares)}, largest[2]{};
    for (int64_t pair = 0; pair < pairs; ++pair) EACH(2) {
            const Vec value = at(2 * pair + i);
            squares[i] = fma(value, value, squares[i]), largest[i] = max(largest[i], magnitude(value));
        }
    const Vec scale =
        max(max(largest[0], largest[1]) / kLongestRow, root(squares[0] + squares[1]) / kLongestColumn);
    const Vec factor = 1 / scale;
    for (int64_t pair = 0; pair < pairs; ++pair)
        store(to + pair * stride, short_pair(at(2 * pair), at(2 * pair + 1), factor));
    return scale;
}

struct ShortHeads {
    using Operation = ShortDot;

    static int64_t words(int64_t values) { return ceil_div(values, 2); }

    static void prepare_queries(Queries& panel, int64_t lane, int64_t width) {
        const auto at = [&](int64_t c) { return load(&panel.q[c][lane]); };
        store(&panel.scales[lane], round_columns(at, words(width), &panel.q[0][lane], kPanel));
    }

    static void prepare_keys(AttentionScratch& s, int64_t keys, int64_t width) {
        measure_rows(s.k, keys, width, s.key_scales);
        measure_rows(s.v, keys, width, s.value_lengths);
        alignas(64) float factors[kBlockKeys], inverses[kBlockKeys];
        for (int64_t key = 0; key < keys + keys % 2; key += kLanes) {
            const Vec scale = load(&s.key_scales[key]) / kLongestRow;
            store(&s.key_scales[key], scale), store(&factors[key], 1 / scale);
            store(&inverses[key], 1 / load(&s.value_lengths[key]));
        }
        for (int64_t key = 0; key < keys; ++key)
            for (int64_t c = 0; c < width; c += kLanes) {
                const Bits whole = nearest_short(load(&s.k[key][c]), splat(factors[key]));
                store(&s.k[key][c / 2], __builtin_convertvector(whole, Halves));
            }
        if (keys % 2) std::memset(s.v[keys], 0, sizeof s.v[keys]);
        // A value's length moves into its weight, so a small value that gets most of the weight stays sharp.
        int64_t c = 0;
        for (; c < width; c += kLanes) {
            const auto at = [&](int64_t key) { return load(&s.v[key][c]) * inverses[key]; };
            store(&s.channel_scales[c], round_columns(at, words(keys), &s.v[0][c], kHeadStride));
        }
        store(&s.channel_scales[c], Vec{});
    }

    static ALWAYS_INLINE Vec score(Vec sum, const float* key_scale, const float* query_scales) {
        return as_floats(Ints(sum)) * *key_scale * load(query_scales);
    }

    static __attribute__((noinline)) Weighed weigh(AttentionScratch& s, int lane, int64_t keys, Vec largest) {
        Vec total{}, squares[2]{splat(kLeastSquares)};
        for (int64_t key = 0; key < keys; key += kTileRows) {
            Vec weights[kTileRows];
            EACH(kTileRows) weights[i] = load(&s.scores[key + i][lane]) - largest;
            exp2(weights, kRoughFit);
            EACH(kTileRows / 2) total += weights[2 * i] + weights[2 * i + 1];
            EACH(kTileRows) {
                const Vec weight = weights[i] * s.value_lengths[key + i];
                squares[i % 2] = fma(weight, weight, squares[i % 2]);
                store(&s.scores[key + i][lane], weight);
            }
        }
        const Vec scale = root(squares[0] + squares[1]) / kLongestRow, factor = 1 / scale;
        for (int64_t pair = 0; pair < words(keys); pair += kTileRows / 2) EACH(kTileRows / 2) {
                const float* two = &s.scores[2 * (pair + i)][lane];
                store(&s.scores[pair + i][lane], short_pair(load(two), load(two + kPanel), factor));
            }
        return {total, scale};
    }

    static ALWAYS_INLINE Vec value(Vec sum, const float* channel_scale, Vec weight_scales) {
        return as_floats(Ints(sum)) * *channel_scale * weight_scales;
    }
};

}  // namespace
}  // namespace engine::tuned
