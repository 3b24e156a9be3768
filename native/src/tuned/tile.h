// The register tile that products and attention are built on.
#pragma once

#include "vector.h"

namespace engine::tuned {
namespace {

// 24 of 32 registers with AVX-512, and 12 of 16 otherwise.
constexpr int kTileRows = 6;
constexpr int kTileVecs = kLanes == 16 ? 4 : 2;
constexpr int kPanel = kTileVecs * kLanes;

template <int Vecs>
struct Tile {
    Vec at[kTileRows][Vecs];

    template <class Visit>
    ALWAYS_INLINE void each(Visit visit) {
        UNROLLED for (int r = 0; r < kTileRows; ++r) UNROLLED for (int v = 0; v < Vecs; ++v)
            visit(r, v, at[r][v]);
    }
};

struct MultiplyAdd {
    ALWAYS_INLINE Vec operator()(Vec a, Vec b, Vec sum) const { return fma(a, b, sum); }
};

// tile[r] += sum over k of a[r * RowStride + k * Step] * panel[k]. Every fourth step also prefetches a line
// from `ahead` on, `pace` bytes apart, so that the next panel arrives from memory while this one is in use.
template <int RowStride, int Step, class Operation = MultiplyAdd, int Vecs>
ALWAYS_INLINE void accumulate(Tile<Vecs>& tile, const float* a, const void* panel, int64_t depth,
                              const char* ahead = nullptr, int64_t pace = 0) {
    const char* b = static_cast<const char*>(panel);
    const auto step = [&]() __attribute__((always_inline)) {
        Vec columns[Vecs];
        UNROLLED for (int v = 0; v < Vecs; ++v) columns[v] = load(b + v * sizeof(Vec));
        UNROLLED for (int r = 0; r < kTileRows; ++r) {
            const Vec value = splat(load<float>(a + r * RowStride));
            UNROLLED for (int v = 0; v < Vecs; ++v) tile.at[r][v] =
                Operation()(value, columns[v], tile.at[r][v]);
        }
        a += Step;
        b += kPanel * sizeof(float);
    };
    for (; depth >= 4; depth -= 4) {
        if (ahead) __builtin_prefetch(ahead, 0, 2), ahead += pace;
        step(), step(), step(), step();
    }
    for (; depth > 0; --depth) step();
}

template <int N>
struct Count {
    static constexpr int value = N;
};

// Calls `run(Count<n>())` with the number of vectors that hold `columns`, so a last, narrow panel costs less.
template <int Vecs = kTileVecs, class Run>
ALWAYS_INLINE void with_vectors(int64_t columns, Run run) {
    if constexpr (Vecs > 1)
        if (columns <= (Vecs - 1) * kLanes) return with_vectors<Vecs - 1>(columns, run);
    run(Count<Vecs>());
}

}  // namespace
}  // namespace engine::tuned
