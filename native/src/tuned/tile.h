// The register tile that products and attention are built on.
#pragma once

#include "vector.h"

namespace engine::tuned {
namespace {

// 24 registers of 32, or 12 of 16.
constexpr int kTileRows = 6;
#if defined(ROUTINES_AVX512) || defined(__aarch64__)
constexpr int kTileVecs = 4;
#else
constexpr int kTileVecs = 2;
#endif
constexpr int kPanel = kTileVecs * kLanes;
constexpr int kStepsAtOnce = 16 / kTileVecs;  // in one turn of a loop

template <int Vecs, int Height = kTileRows>
struct Tile {
    Vec at[Height][Vecs];

    template <class Visit>
    ALWAYS_INLINE void each(Visit visit) {
        UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < Vecs; ++v)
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

// tile[r] += value(r, k) * panel[k].
template <class Operation, int Vecs, int Height, class Value>
ALWAYS_INLINE void add_step(Tile<Vecs, Height>& tile, Value value, const void* panel, int64_t k) {
    Vec columns[Vecs];
    EACH(Vecs) columns[i] = load(static_cast<const float*>(panel) + k * kPanel + i * kLanes);
    UNROLLED for (int r = 0; r < Height; ++r) {
        const Vec a = splat(load<float>(value(r, k)));
        EACH(Vecs) tile.at[r][i] = Operation()(a, columns[i], tile.at[r][i]);
    }
}

// That for each k below `depth`. Each turn also prefetches a line from `ahead` on, `pace` bytes
// apart, so that the next panel arrives from memory while this one is in use.
template <class Operation = MultiplyAdd, int Vecs, int Height, class Value>
ALWAYS_INLINE void accumulate(Tile<Vecs, Height>& tile, Value value, const void* panel, int64_t depth,
                              const char* ahead = nullptr, int64_t pace = 0) {
    int64_t k = 0;
    for (; k + kStepsAtOnce <= depth; k += kStepsAtOnce) {
        if (pace) __builtin_prefetch(ahead, 0, 2), ahead += pace;
        EACH(kStepsAtOnce) add_step<Operation>(tile, value, panel, k + i);
    }
    ROLLED for (; k < depth; ++k) add_step<Operation>(tile, value, panel, k);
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
