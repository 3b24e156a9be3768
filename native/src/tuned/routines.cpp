#include "routines.h"

#include "attention.h"
#include "product.h"
#include "rows.h"
#if defined(ROUTINES_AVX512) || defined(ROUTINES_NEON_DOT)
#include "dot_products.h"
#elif defined(ROUTINES_AVX2)
#include "short_products.h"
#endif

namespace engine::tuned {
namespace {

double spin(int64_t rounds) {
    volatile float opaque = 0.5f;
    const Vec half = splat(opaque);
    Tile<kTileVecs> tile;
    tile.each([&](int, int, Vec& sum) { sum = splat(opaque); });
    for (int64_t i = 0; i < rounds; ++i) tile.each([&](int, int, Vec& sum) { sum = fma(sum, half, half); });
    tile.each([&](int, int, Vec sum) { opaque = float(sum_of(sum)); });
    return 2.0 * kTileRows * kPanel * double(rounds);
}

constexpr Routines table(const char* name, decltype(Routines::product) multiply, Whole whole = Whole::none,
                         bool bf16 = false) {
    return {name,     kPanel,    kTileRows,  kBlockRows,  kBlockQueries, whole, bf16,
            multiply, attention, layer_norm, log_softmax, fsmn,          spin};
}

}  // namespace

#if defined(ROUTINES_AVX512)
const Routines avx512 = table("avx512", product<Exact>);
const Routines avx512_vnni = table("avx512-vnni", product_by_dots<Exact>, Whole::bytes);
const Routines avx512_bf16 = table("avx512-bf16", product_by_dots<Bf16>, Whole::bytes, true);
#elif defined(ROUTINES_AVX2)
const Routines avx2 = table("avx2", product_by_shorts, Whole::shorts);
#elif defined(ROUTINES_NEON_DOT)
const Routines neon_dot = table("neon-dot", product_by_dots<Exact>, Whole::bytes);
#else
const Routines portable = table("portable", product<Exact>);
#endif

}  // namespace engine::tuned
