// Attention with an online softmax: scores exist only for one block of keys and one panel of queries.
//
// Queries lie along the lanes, so everything is transposed: scores are K Q' and the result is V' P. The
// softmax then needs no reduction across lanes, and keys and values need no transposing.
#pragma once

#include "routines.h"
#include "tile.h"

namespace engine::tuned {
namespace {

#ifndef KB
#define KB 96
#endif
constexpr int kBlockQueries = kLanes == 16 ? 512 : 256;
constexpr int kBlockKeys = KB;
constexpr int kHeadStride = kWidestHead + 16;  // with room for a last, partial tile of channels

// A panel of queries, and their softmax so far.
struct Queries {
    float q[kWidestHead][kPanel];  // times log2(e) / sqrt(width)
    float sums[kHeadStride][kPanel];
    float largest[kPanel], total[kPanel];
};

struct AttentionScratch {
    float k[kBlockKeys][kHeadStride], v[kBlockKeys][kHeadStride];
    float scores[kBlockKeys][kPanel];
    Queries panels[kBlockQueries / kPanel];
};
static_assert(sizeof(AttentionScratch) <= kScratchBytes && kBlockKeys % kTileRows == 0);

// Takes in the block of `keys` in scratch. Query i of the panel sees keys 0 to `visible` + i.
template <int Vecs>
void attend_block(AttentionScratch& s, Queries& panel, int64_t width, int64_t keys, int64_t visible,
                  const char* k_ahead, const char* v_ahead) {
    (void)k_ahead, (void)v_ahead;
    Vec largest[Vecs], total[Vecs], decay[Vecs];
    for (int64_t key = 0; key < keys; key += kTileRows) {
        Tile<Vecs> tile{};
        accumulate<kHeadStride, 1>(tile, s.k[key], panel.q, width);
        tile.each([&](int r, int v, Vec score) { store(&s.scores[key + r][v * kLanes], score); });
    }
    for (int64_t key = visible < 0 ? 0 : visible + 1; key < keys; ++key)
        for (int64_t i = 0; i < least(key - visible, Vecs * kLanes); ++i) s.scores[key][i] = -kInfinity;

    UNROLLED for (int v = 0; v < Vecs; ++v) largest[v] = load(&panel.largest[v * kLanes]), total[v] = Vec{};
    for (int64_t key = 0; key < keys; ++key)
        UNROLLED for (int v = 0; v < Vecs; ++v) largest[v] =
            max(load(&s.scores[key][v * kLanes]), largest[v]);
    for (int64_t key = 0; key < keys; ++key) UNROLLED for (int v = 0; v < Vecs; ++v) {
            const Vec weight = exp2(load(&s.scores[key][v * kLanes]) - largest[v]);
            store(&s.scores[key][v * kLanes], weight);
            total[v] += weight;
        }
    UNROLLED for (int v = 0; v < Vecs; ++v) {
        decay[v] = exp2(load(&panel.largest[v * kLanes]) - largest[v]);
        store(&panel.largest[v * kLanes], largest[v]);
        store(&panel.total[v * kLanes], fma(load(&panel.total[v * kLanes]), decay[v], total[v]));
    }

    for (int64_t channel = 0; channel < width; channel += kTileRows) {
        Tile<Vecs> tile{};
        accumulate<1, kHeadStride>(tile, &s.v[0][channel], s.scores, keys);
        tile.each([&](int r, int v, Vec sum) {
            float* to = &panel.sums[channel + r][v * kLanes];
            store(to, fma(load(to), decay[v], sum));
        });
    }
}

// A head's part of `count` rows, each followed by zeros, and then rows of zeros up to a whole tile.
void copy_head(float (*to)[kHeadStride], Rows from, int64_t first, int64_t count, int64_t width) {
    for (int64_t r = 0; r < ceil_div(count, kTileRows) * kTileRows; ++r)
        for (int64_t c = 0; c < width + kTileRows - 1; c += kLanes)
            store(&to[r][c], r < count && c < width
                                 ? load_some(from.data + (first + r) * from.stride + c, width - c)
                                 : Vec{});
}

void prefetch_head(Rows from, int64_t first, int64_t end, int64_t width) {
    for (int64_t r = first; r < end; ++r)
        for (int64_t c = 0; c < width; c += 16) __builtin_prefetch(from.data + r * from.stride + c, 0, 2);
}

void attention(const AttentionTask& t, void* memory) {
    auto& s = *static_cast<AttentionScratch*>(memory);
    const int64_t panels = ceil_div(t.queries, kPanel), width = t.width;
    const float scale = float(kLog2E / __builtin_sqrt(double(width)));
    for (int64_t p = 0; p < panels; ++p) {
        Queries& panel = s.panels[p];
        std::memset(panel.sums, 0, (width + kTileRows) * sizeof panel.sums[0]);
        for (int64_t i = 0; i < kPanel; ++i) {  // a last, short panel repeats its last query
            const float* q = t.q.data + (t.first_query + least(p * kPanel + i, t.queries - 1)) * t.q.stride;
            for (int64_t c = 0; c < width; ++c) panel.q[c][i] = q[c] * scale;
            panel.largest[i] = -kInfinity;
            panel.total[i] = 0;
        }
    }

    const int64_t end = t.causal ? t.first_query + t.queries : t.length;
    for (int64_t first = 0; first < end; first += kBlockKeys) {
        const int64_t keys = least(kBlockKeys, end - first), share = ceil_div(kBlockKeys, panels);
        copy_head(s.k, t.k, first, keys, width);
        copy_head(s.v, t.v, first, keys, width);
        for (int64_t p = 0; p < panels; ++p) {
            const int64_t visible = t.causal ? t.first_query + p * kPanel - first : keys;
            if (visible + kPanel <= 0) continue;
            const int64_t ahead = first + kBlockKeys + p * share;
            prefetch_head(t.k, ahead, least(ahead + share, end), width);
            prefetch_head(t.v, ahead, least(ahead + share, end), width);
            with_vectors(t.queries - p * kPanel, [&](auto n) {
                attend_block<n.value>(s, s.panels[p], width, least(keys, visible + kPanel), visible, nullptr,
                                      nullptr);
            });
        }
    }

    for (int64_t i = 0; i < t.queries; ++i) {
        const Queries& panel = s.panels[i / kPanel];
        const float inverse = 1 / panel.total[i % kPanel];
        float* y = t.y + (t.first_query + i) * t.y_stride;
        for (int64_t c = 0; c < width; ++c) y[c] = panel.sums[c][i % kPanel] * inverse;
    }
}

}  // namespace
}  // namespace engine::tuned
