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
    ALWAYS_INLINE Vec operator()(Vec a, Vec b, Vec sum) const {
#if defined(ROUTINES_AVX512) || defined(ROUTINES_AVX2)
        asm("vfmadd231ps %2, %1, %0"
            : "+v"(sum)
            : "v"(a), "v"(b));  // GCC would shuffle sums between registers
        return sum;
#else
        return fma(a, b, sum);
#endif
    }
};

// tile[r] += the sum over k of value(r, k) * panel[k]. Every fourth step also prefetches a line from `ahead`
// on, `pace` bytes apart, so that the next panel arrives from memory while this one is in use.
template <class Operation = MultiplyAdd, int Vecs, class Value>
ALWAYS_INLINE void accumulate(Tile<Vecs>& tile, Value value, const void* panel, int64_t depth,
                              const char* ahead = nullptr, int64_t pace = 0) {
    const char* b = static_cast<const char*>(panel);
    const auto step = [&](int64_t k) __attribute__((always_inline)) {
        Vec columns[Vecs];
        UNROLLED for (int v = 0; v < Vecs; ++v) columns[v] = load(b + v * sizeof(Vec));
        UNROLLED for (int r = 0; r < kTileRows; ++r) {
            const Vec a = splat(load<float>(value(r, k)));
            UNROLLED for (int v = 0; v < Vecs; ++v) tile.at[r][v] = Operation()(a, columns[v], tile.at[r][v]);
        }
        b += kPanel * sizeof(float);
    };
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) {
        if (ahead) __builtin_prefetch(ahead, 0, 2), ahead += pace;
        step(k), step(k + 1), step(k + 2), step(k + 3);
    }
    for (; k < depth; ++k) step(k);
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
