// Attention with an online softmax: scores exist only for one block of keys and one panel of queries.
//
// Queries lie along the lanes, so everything is transposed: scores are K Q' and the result is V' P. The
// softmax then needs no reduction across lanes, and keys and values need no transposing.
#pragma once

#include "routines.h"
#include "tile.h"

namespace engine::tuned {
namespace {

constexpr int kBlockQueries = 512;
constexpr int kBlockKeys = 144;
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

// Prefetches the next block's keys and values, a row at a time: a burst would stall the products.
struct Lookahead {
    const AttentionTask& task;
    int64_t row, end;

    void operator()() {
        if (row >= end) return;
        for (int64_t c = 0; c < task.width; c += 16) {
            __builtin_prefetch(task.k.data + row * task.k.stride + c, 0, 2);
            __builtin_prefetch(task.v.data + row * task.v.stride + c, 0, 2);
        }
        ++row;
    }
};

// These two stand apart so that their loops have the registers to themselves.
template <int Vecs>
__attribute__((noinline)) void score_tile(const float* keys, const Queries& panel, int64_t width,
                                          float* scores) {
    Tile<Vecs> tile{};
    accumulate(tile, [&](int r, int64_t c) { return keys + r * kHeadStride + c; }, panel.q, width);
    tile.each([&](int r, int v, Vec score) { store(scores + r * kPanel + v * kLanes, score); });
}

template <int Vecs>
__attribute__((noinline)) void value_tile(const float* values, const float* weights, int64_t keys,
                                          const Vec* decay, float* sums) {
    Tile<Vecs> tile{};
    accumulate(tile, [&](int r, int64_t key) { return values + key * kHeadStride + r; }, weights, keys);
    tile.each([&](int r, int v, Vec sum) {
        float* to = sums + r * kPanel + v * kLanes;
        store(to, fma(load(to), decay[v], sum));
    });
}

// Takes in the block of `keys` in scratch. Query i of the panel sees keys 0 to `visible` + i.
template <int Vecs>
void attend_block(AttentionScratch& s, Queries& panel, int64_t width, int64_t keys, int64_t visible,
                  Lookahead& ahead) {
    Vec largest[Vecs], total[Vecs], decay[Vecs];
    for (int64_t key = 0; key < keys; key += kTileRows) {
        ahead();
        score_tile<Vecs>(s.k[key], panel, width, s.scores[key]);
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

    for (int64_t channel = 0; channel < width; channel += kTileRows)
        value_tile<Vecs>(&s.v[0][channel], s.scores[0], keys, decay, panel.sums[channel]);
}

// A head's part of `count` rows, with zeros wherever a partial tile reads past it: stale subnormals are slow.
void copy_head(float (*to)[kHeadStride], Rows from, int64_t first, int64_t count, int64_t width) {
    for (int64_t r = 0; r < count; ++r) {
        for (int64_t c = 0; c < width; c += kLanes)
            store(&to[r][c], load_some(from.data + (first + r) * from.stride + c, width - c));
        std::memset(&to[r][width], 0, 8 * sizeof(float));
    }
    for (int64_t r = count; r % kTileRows != 0; ++r) std::memset(to[r], 0, width * sizeof(float));
}

// Starts a vector of queries, from query `first` of the task on. A last, short one repeats its last query.
void begin_queries(const AttentionTask& t, int64_t first, Queries& panel) {
    const int64_t lane = first % kPanel;
    const float scale = float(kLog2E / __builtin_sqrt(double(t.width)));
    for (int64_t c = 0; c < t.width; c += kLanes) {
        Vec square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) {
            const int64_t row = t.first_query + least(first + i, t.queries - 1);
            square[i] = load_some(t.q.data + row * t.q.stride + c, t.width - c) * scale;
        }
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) store(&panel.q[c + i][lane], square[i]);
    }
    for (int64_t c = 0; c < t.width + kLanes; ++c) store(&panel.sums[c][lane], Vec{});
    store(&panel.largest[lane], splat(-kInfinity));
    store(&panel.total[lane], Vec{});
}

void end_queries(const AttentionTask& t, int64_t first, const Queries& panel) {
    const int64_t lane = first % kPanel;
    const Vec inverse = 1 / load(&panel.total[lane]);
    for (int64_t c = 0; c < t.width; c += kLanes) {
        Vec square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = load(&panel.sums[c + i][lane]) * inverse;
        transpose(square);
        for (int64_t i = 0; i < least(kLanes, t.queries - first); ++i)
            store_some(t.y + (t.first_query + first + i) * t.y_stride + c, square[i], t.width - c);
    }
}

void attention(const AttentionTask& t, void* memory) {
    auto& s = *static_cast<AttentionScratch*>(memory);
    for (int64_t i = 0; i < t.queries; i += kLanes) begin_queries(t, i, s.panels[i / kPanel]);
    const int64_t end = t.causal ? t.first_query + t.queries : t.length;
    for (int64_t first = 0; first < end; first += kBlockKeys) {
        const int64_t keys = least(kBlockKeys, end - first);
        copy_head(s.k, t.k, first, keys, t.width);
        copy_head(s.v, t.v, first, keys, t.width);
        Lookahead ahead{t, first + keys, least(first + keys + kBlockKeys, end)};
        for (int64_t i = 0; i < t.queries; i += kPanel) {
            const int64_t visible = t.causal ? t.first_query + i - first : keys;
            if (visible + kPanel <= 0) continue;
            with_vectors(t.queries - i, [&](auto n) {
                attend_block<n.value>(s, s.panels[i / kPanel], t.width, least(keys, visible + kPanel),
                                      visible, ahead);
            });
        }
    }
    for (int64_t i = 0; i < t.queries; i += kLanes) end_queries(t, i, s.panels[i / kPanel]);
}

}  // namespace
}  // namespace engine::tuned
