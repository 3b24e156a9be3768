// Products by AVX-512's dot instructions, which round x to the weights' type. The instructions are written in
// assembly so that the rest of this unit runs on processors without them.
#pragma once

#include "product.h"

namespace engine::tuned {
namespace {

struct PackedAsStored {
    static const char* prepare_panel(const Panels&, const char* from, int64_t, ProductScratch&) {
        return from;
    }
};

// Lane i of the result is `combine` over all lanes of vectors[i].
template <class Combine>
ALWAYS_INLINE Ints reduce_each(Ints (&vectors)[kLanes], Combine combine) {
    const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    const auto pick = [](Ints a, Ints lanes, Ints b) {
        return Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(lanes), __m512i(b)));
    };
    UNROLLED for (int count = kLanes / 2; count > 0; count /= 2) UNROLLED for (int i = 0; i < count; ++i) {
        const Ints a = vectors[2 * i], b = vectors[2 * i + 1];
        vectors[i] = combine(pick(a, even, b), pick(a, even + 1, b));
    }
    return vectors[0];
}

// x is quantized as q8_0 is, but with float32 scales. The instruction wants one side unsigned, so weights
// are stored plus 128, and each sum starts from -128 times the sum of x's block.
struct Vnni : PackedAsStored {
    static_assert(kSlice / kQuantum == kLanes);

    static void prepare_row(ProductScratch& scratch, int64_t row, int64_t depth) {
        const float* x = scratch.slices[row];
        const int64_t blocks = depth / kQuantum;
        const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };  // as integers, so that NaN wins
        const auto half = [&](int64_t i) { return load(x + i * kLanes); };
        Ints each[kLanes];
        UNROLLED for (int b = 0; b < kLanes; ++b) each[b] =
            b < blocks ? larger(Ints(magnitude(half(2 * b))), Ints(magnitude(half(2 * b + 1)))) : Ints{};
        const Vec largest = Vec(reduce_each(each, larger));
        store(scratch.scales[row], largest / 127);
        alignas(64) float inverse[kLanes];
        store(inverse, largest > 1e-30f ? 127 / largest : Vec{});
        UNROLLED for (int b = 0; b < kLanes; ++b) {
            each[b] = Ints{};
            if (b >= blocks) continue;
            UNROLLED for (int i = 2 * b; i < 2 * b + 2; ++i) {
                const __m512i rounded = _mm512_cvtps_epi32(half(i) * inverse[b]);
                const __m128i bytes = _mm512_cvtsepi32_epi8(rounded);
                store(scratch.x[row] + i * kLanes / 4, bytes);
                each[b] += Ints(_mm512_cvtepi8_epi32(bytes));
            }
        }
        store(scratch.offsets[row], reduce_each(each, [](Ints a, Ints b) { return a + b; }) * -128);
    }

    struct Dot {
        ALWAYS_INLINE Vec operator()(Vec x, Vec weights, Vec sum) const {
            asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
            return sum;
        }
    };

    template <int Vecs>
    __attribute__((noinline)) static void multiply(const Step& step, Sums& sums) {
        std::memset(sums, 0, sizeof sums);
        const char *panel = step.panel, *ahead = step.ahead;
        const ProductScratch& scratch = step.scratch;
        const int64_t row = step.row, pace = 4 * step.pace;
        for (int64_t b = 0, blocks = step.depth / kQuantum; b < blocks; ++b, ahead += 2 * pace) {
            Tile<Vecs> tile;
            tile.each([&](int r, int, Vec& sum) { sum = splat(load<float>(&scratch.offsets[row + r][b])); });
            const auto x = [&](int r, int64_t k) { return &scratch.x[row + r][b * kQuantum / 4 + k]; };
            accumulate<Dot>(tile, x, panel, kQuantum / 4, ahead, pace);
            panel += kQuantum * kPanel;
            Vec scales[Vecs];
            UNROLLED for (int v = 0; v < Vecs; ++v) scales[v] = widen_f16(panel + 2 * v * kLanes);
            panel += 2 * kPanel;
            tile.each([&](int r, int v, Vec sum) {
                const Vec scaled = __builtin_convertvector(Ints(sum), Vec) * scales[v];
                float* to = &sums[r][v * kLanes];
                store(to, fma(scaled, splat(scratch.scales[row + r][b]), load(to)));
            });
            asm("" ::: "memory");  // keeps `sums` in memory: the registers hold the integer sums
        }
    }
};

// x is rounded to bf16, to nearest even, and multiplied two values at a time.
struct Bf16 : PackedAsStored {
    static void prepare_row(ProductScratch& scratch, int64_t row, int64_t depth) {
        for (int64_t i = 0; i < depth; i += kLanes) {
            const Vec value = load_some(scratch.slices[row] + i, depth - i);
            const Bits bits = Bits(value);
            const Bits rounded = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
            store(scratch.x[row] + i / 2, __builtin_convertvector(rounded >> 16, Halves));
        }
    }

    struct Dot {
        ALWAYS_INLINE Vec operator()(Vec x, Vec weights, Vec sum) const {
#ifdef ROUTINES_EMULATE_BF16
            sum = fma(Vec(Bits(x) & 0xffff0000), Vec(Bits(weights) & 0xffff0000), sum);
            return fma(Vec(Bits(x) << 16), Vec(Bits(weights) << 16), sum);
#else
            asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
            return sum;
#endif
        }
    };

    template <int Vecs>
    __attribute__((noinline)) static void multiply(const Step& step, Sums& sums) {
        Tile<Vecs> tile{};
        const auto x = [&](int r, int64_t k) { return &step.scratch.x[step.row + r][k]; };
        accumulate<Dot>(tile, x, step.panel, ceil_div(step.depth, 2), step.ahead, 2 * step.pace);
        tile.each([&](int r, int v, Vec sum) { store(&sums[r][v * kLanes], sum); });
    }
};

template <bool HasBf16>
void product_by_dots(const Product& p, const ProductTask& task, void* scratch) {
    if (p.weights.storage == Storage::q8_0) return product<Vnni>(p, task, scratch);
    if (HasBf16 && p.weights.storage == Storage::bf16) return product<Bf16>(p, task, scratch);
    product<Exact>(p, task, scratch);
}

}  // namespace
}  // namespace engine::tuned
