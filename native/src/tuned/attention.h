// Attention with an online softmax: scores exist only for one block of keys and one panel of queries.
//
// Queries lie along the lanes, so everything is transposed: scores are K Q' and the result is V' P. The
// softmax then needs no reduction across lanes, and keys and values need no transposing.
#pragma once

#include "routines.h"
#include "tile.h"

namespace engine::tuned {
namespace {

constexpr int kBlockQueries = 768;
constexpr int kBlockKeys = 144;
constexpr int kHeadStride = kWidestHead + 16;  // with room for a last, partial tile of channels

// A panel of queries, and their softmax so far.
struct Queries {
    float q[kWidestHead][kPanel];  // times log2(e) / sqrt(width)
    float sums[kHeadStride][kPanel];
    float largest[kPanel], total[kPanel];
    float scales[kPanel];  // if q is rounded
};

struct AttentionScratch {
    float k[kBlockKeys][kHeadStride], v[kBlockKeys][kHeadStride];
    float scores[kBlockKeys][kPanel];
    float key_scales[kBlockKeys], value_lengths[kBlockKeys], channel_scales[kHeadStride];  // likewise
    Queries panels[kBlockQueries / kPanel];
};
static_assert(sizeof(AttentionScratch) <= kScratchBytes && kBlockKeys % kTileRows == 0);

// A head's part of a row. Rows lie too far apart for the processor to foresee them.
ALWAYS_INLINE void prefetch_head(Rows rows, int64_t row, int64_t width) {
    for (int64_t c = 0; c < width; c += 16) __builtin_prefetch(rows.data + row * rows.stride + c, 0, 2);
}

// Prefetches the next block's keys and values, a row at a time: a burst would stall the products.
struct Lookahead {
    const AttentionTask& task;
    int64_t row, end;

    void operator()() {
        if (row >= end) return;
        prefetch_head(task.k, row, task.width), prefetch_head(task.v, row, task.width);
        ++row;
    }
};

// A vector of queries' weights in one block: their sum, and their scale if they are rounded.
struct Weighed {
    Vec total, scale;
};

// The arithmetic of attention in float32. short_attention.h has the other.
struct FloatHeads {
    using Operation = MultiplyAdd;

    static int64_t words(int64_t values) { return values; }
    static void prepare_queries(Queries&, int64_t, int64_t) {}
    static void prepare_keys(AttentionScratch&, int64_t, int64_t) {}
    static ALWAYS_INLINE Vec score(Vec sum, const float*, const float*) { return sum; }
    static ALWAYS_INLINE Vec value(Vec sum, const float*, Vec) { return sum; }

    // Turns a vector of queries' scores into weights.
    static __attribute__((noinline)) Weighed weigh(AttentionScratch& s, int lane, int64_t keys, Vec largest) {
        Vec total{};
        for (int64_t key = 0; key < keys; key += kTileRows) {
            Vec weights[kTileRows];
            EACH(kTileRows) weights[i] = load(&s.scores[key + i][lane]) - largest;
            exp2(weights);
            EACH(kTileRows) store(&s.scores[key + i][lane], weights[i]);
            EACH(kTileRows / 2) total += weights[2 * i] + weights[2 * i + 1];
        }
        return {total, Vec{}};
    }
};

// These two stand apart so that their loops have the registers to themselves.
template <class Heads, int Vecs>
__attribute__((noinline)) void score_tile(AttentionScratch& s, int64_t key, const Queries& panel,
                                          int64_t width, Vec* largest) {
    Tile<Vecs> tile{};
    const float* keys = s.k[key];
    const auto word = [&](int r, int64_t c) { return keys + r * kHeadStride + c; };
    accumulate<typename Heads::Operation>(tile, word, panel.q, Heads::words(width));
    tile.each([&](int r, int v, Vec& sum) {
        sum = Heads::score(sum, &s.key_scales[key + r], &panel.scales[v * kLanes]);
        store(&s.scores[key + r][v * kLanes], sum);
    });
    EACH(Vecs) {
        Vec most = largest[i];
        UNROLLED for (int r = 0; r < kTileRows; ++r) most = max(tile.at[r][i], most);
        largest[i] = most;
    }
}

template <class Heads, int Vecs, int Channels>
__attribute__((noinline)) void value_tile(const AttentionScratch& s, int64_t channel, Queries& panel,
                                          int64_t keys, const Vec* decay, const Vec* scales) {
    Tile<Vecs, Channels> tile{};
    const float* values = &s.v[0][channel];
    const auto word = [&](int r, int64_t key) { return values + key * kHeadStride + r; };
    accumulate<typename Heads::Operation>(tile, word, s.scores, Heads::words(keys));
    tile.each([&](int r, int v, Vec sum) {
        float* to = &panel.sums[channel + r][v * kLanes];
        store(to, fma(load(to), decay[v], Heads::value(sum, &s.channel_scales[channel + r], scales[v])));
    });
}

// Takes in the block of `keys` in scratch. Query i of the panel sees keys 0 to `visible` + i.
template <class Heads, int Vecs>
void attend_block(AttentionScratch& s, Queries& panel, int64_t width, int64_t keys, int64_t visible,
                  Lookahead& ahead) {
    Vec largest[Vecs], decay[Vecs], scales[Vecs], unused[Vecs]{};
    EACH(Vecs) largest[i] = load(&panel.largest[i * kLanes]);
    // The keys before this one come in whole tiles, and every query sees them.
    const int64_t clear = least(keys, visible < 0 ? 0 : visible + 1) / kTileRows * kTileRows;
    for (int64_t key = 0; key < keys; key += kTileRows) {
        ahead();
        score_tile<Heads, Vecs>(s, key, panel, width, key < clear ? largest : unused);
    }
    for (int64_t key = clear; key < ceil_div(keys, kTileRows) * kTileRows; ++key) {
        const int64_t blind = key < keys ? least(key - visible, Vecs * kLanes) : Vecs * kLanes;
        for (int64_t i = 0; i < blind; ++i) s.scores[key][i] = -kInfinity;
        EACH(Vecs) largest[i] = max(load(&s.scores[key][i * kLanes]), largest[i]);
    }

    EACH(Vecs) decay[i] = load(&panel.largest[i * kLanes]) - largest[i];
    exp2(decay);
    EACH(Vecs) {
        const auto [total, scale] = Heads::weigh(s, i * kLanes, keys, largest[i]);
        scales[i] = scale;
        store(&panel.largest[i * kLanes], largest[i]);
        store(&panel.total[i * kLanes], fma(load(&panel.total[i * kLanes]), decay[i], total));
    }

    // A tile or two of four channels make up the usual widths, 64 and 128, with none to spare.
    int64_t channel = 0;
    for (; channel < width && width - channel != 4 && width - channel != 8; channel += kTileRows)
        value_tile<Heads, Vecs, kTileRows>(s, channel, panel, keys, decay, scales);
    for (; channel < width; channel += 4) value_tile<Heads, Vecs, 4>(s, channel, panel, keys, decay, scales);
}

// A head's part of `count` rows, with zeros wherever a partial tile reads past it: stale subnormals are slow.
void copy_head(float (*to)[kHeadStride], Rows from, int64_t first, int64_t count, int64_t width) {
    for (int64_t r = 0; r < count; ++r) {
        prefetch_head(from, first + least(r + 8, count - 1), width);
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
    EACH(kLanes) prefetch_head(t.q, t.first_query + least(first + kLanes + i, t.queries - 1), t.width);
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
    const Rows y{t.y, t.y_stride};
    EACH(kLanes) prefetch_head(y, t.first_query + least(first + kLanes + i, t.queries - 1), t.width);
    const Vec inverse = 1 / load(&panel.total[lane]);
    for (int64_t c = 0; c < t.width; c += kLanes) {
        Vec square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = load(&panel.sums[c + i][lane]) * inverse;
        transpose(square);
        for (int64_t i = 0; i < least(kLanes, t.queries - first); ++i)
            store_some(t.y + (t.first_query + first + i) * t.y_stride + c, square[i], t.width - c);
    }
}

template <class Heads>
void attention(const AttentionTask& t, void* memory) {
    auto& s = *static_cast<AttentionScratch*>(memory);
    for (int64_t i = 0; i < t.queries; i += kLanes) {
        begin_queries(t, i, s.panels[i / kPanel]);
        Heads::prepare_queries(s.panels[i / kPanel], i % kPanel, t.width);
    }
    const int64_t end = t.causal ? t.first_query + t.queries : t.length;
    for (int64_t first = 0; first < end; first += kBlockKeys) {
        const int64_t keys = least(kBlockKeys, end - first);
        copy_head(s.k, t.k, first, keys, t.width);
        copy_head(s.v, t.v, first, keys, t.width);
        Heads::prepare_keys(s, keys, t.width);
        Lookahead ahead{t, first + keys, least(first + keys + kBlockKeys, end)};
        for (int64_t i = 0; i < t.queries; i += kPanel) {
            const int64_t visible = t.causal ? t.first_query + i - first : keys;
            if (visible + kPanel <= 0) continue;
            with_vectors(t.queries - i, [&](auto n) {
                attend_block<Heads, n.value>(s, s.panels[i / kPanel], t.width, least(keys, visible + kPanel),
                                             visible, ahead);
            });
        }
    }
    for (int64_t i = 0; i < t.queries; i += kLanes) end_queries(t, i, s.panels[i / kPanel]);
}

}  // namespace
}  // namespace engine::tuned
