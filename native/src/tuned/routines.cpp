#include "routines.h"

#include "attention.h"
#include "product.h"
#include "rows.h"
#if defined(ROUTINES_AVX512) || defined(ROUTINES_NEON_DOT)
#include "dot_products.h"
#elif defined(ROUTINES_AVX2)
#include "short_products.h"
#endif
#if defined(ROUTINES_AVX512) || defined(ROUTINES_AVX2)
#include "short_attention.h"
#endif

namespace engine::tuned {
namespace {

template <class Operation, int PerWord>
double spin(int64_t rounds) {
    volatile float opaque = 0.5f;
    const Vec half = splat(opaque);
    Tile<kTileVecs> tile;
    tile.each([&](int, int, Vec& sum) { sum = splat(opaque); });
    for (int64_t i = 0; i < rounds; ++i)
        tile.each([&](int, int, Vec& sum) { sum = Operation()(half, half, sum); });
    tile.each([&](int, int, Vec sum) { opaque = float(sum_of(sum)); });
    return 2.0 * PerWord * kTileRows * kPanel * double(rounds);
}

// What an instruction set has beyond float32.
struct Narrow {
    decltype(Routines::product) multiply = product<Exact>;
    Whole whole = Whole::none;
    Spin spin_whole = nullptr;
    decltype(Routines::attention) attend = nullptr;
    bool bf16 = false;
    Spin spin_bf16 = nullptr;
};

constexpr Routines table(const char* name, Narrow narrow = {}) {
    return {name,
            kPanel,
            kTileRows,
            kBlockRows,
            kBlockQueries,
            narrow.whole,
            narrow.bf16,
            narrow.multiply,
            attention<FloatHeads>,
            narrow.attend,
            layer_norm,
            log_softmax,
            fsmn,
            spin<MultiplyAdd, 1>,
            narrow.spin_whole,
            narrow.spin_bf16};
}

}  // namespace

#if defined(ROUTINES_AVX512)
const Routines avx512 = table("avx512");
const Routines avx512_vnni =
    table("avx512-vnni", {product_by_dots<Exact>, Whole::bytes, spin<Dot, 4>, attention<ShortHeads>});
const Routines avx512_bf16 = table("avx512-bf16", {product_by_dots<Bf16>, Whole::bytes, spin<Dot, 4>,
                                                   attention<ShortHeads>, true, spin<Bf16::PairDot, 2>});
#elif defined(ROUTINES_AVX2)
const Routines avx2 =
    table("avx2", {product_by_shorts, Whole::shorts, spin<ShortDot, 2>, attention<ShortHeads>});
#elif defined(ROUTINES_NEON_DOT)
const Routines neon_dot = table("neon-dot", {product_by_dots<Exact>, Whole::bytes, spin<Dot, 4>});
#else
const Routines portable = table("portable");
#endif

}  // namespace engine::tuned
