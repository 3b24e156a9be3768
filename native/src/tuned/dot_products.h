// Products by dot instructions, which round x. AVX-512's are written in assembly so that the rest of this
// unit runs on processors without them.
#pragma once

#include "product.h"

namespace engine::tuned {
namespace {

// `Dot` adds to each lane of a sum the products of the bytes in a word of x and in a word of weights.
// `put` stores four codes of each column as such words.
#ifdef ROUTINES_AVX512
struct Dot {
    // The weights' side must be unsigned, so codes keep their zero, and a sum starts from -zero times the sum
    // of x.
    static constexpr bool kKeepsZero = true;

    static ALWAYS_INLINE void put(float* to, Bits codes, int) { store(to, codes); }
    ALWAYS_INLINE Vec operator()(Vec x, Vec weights, Vec sum) const {
        asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
        return sum;
    }
};
#else
struct Dot {
    static constexpr bool kKeepsZero = false;

    static ALWAYS_INLINE void put(float* to, Bits codes, int zero) {
        store(to, uint8x16_t(codes) - uint8_t(zero));
    }
    ALWAYS_INLINE Vec operator()(Vec x, Vec weights, Vec sum) const {
        return Vec(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(x)));
    }
};
#endif

constexpr int kPerWord = 4;
constexpr float kLargestByte = 127;

// Of NaN and infinity this makes any integer, which does no harm: their group's scale carries them.
ALWAYS_INLINE Ints nearest(Vec x) {
#ifdef ROUTINES_AVX512
    return Ints(_mm512_cvtps_epi32(x));
#else
    return vcvtnq_s32_f32(x);
#endif
}

ALWAYS_INLINE Ints wrapping_sum(Ints a, Ints b) { return Ints(Bits(a) + Bits(b)); }

// Lane i of the result is `combine` over all lanes of vectors[i].
template <class Combine>
ALWAYS_INLINE Ints reduce_each(Ints (&vectors)[kLanes], Combine combine) {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    UNROLLED for (int count = kLanes / 2; count > 0; count /= 2) EACH(count) {
        const Vec a = Vec(vectors[i]), b = Vec(vectors[i + count]);
        vectors[i] = combine(Ints(zip<0>(a, b, lanes)), Ints(zip<kLanes / 2>(a, b, lanes)));
    }
    return vectors[0];
}

const void* unpack_integers(const Panels& weights, const char* from, int64_t depth, Unpacked& to) {
    unpack(weights, from, depth, to, [&to](Coding coding, int64_t k, int64_t, int c, Bits codes) {
        Dot::put(&to.values[uint64_t(k) / kPerWord][c], codes, coding.zero);
    });
    return &to;
}

// x is quantized as q8_0 is, but in the weights' groups, and with float32 scales.
template <int Group>
struct Integers {
    typedef int8_t Narrow __attribute__((vector_size(kLanes)));
    static constexpr bool kRounds = true;
    static constexpr int kWords = Group / kPerWord, kParts = Group / kLanes;
    const Coding coding;

    explicit Integers(Storage storage) : coding(coding_of(storage)) {}

    void prepare_row(const float* x, int64_t depth, Prepared& to) const {
        const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };  // as integers, so that NaN wins
        for (int64_t first = 0; first < depth / Group; first += kLanes, x += kLanes * Group) {
            const int64_t groups = depth / Group - first;
            Ints each[kLanes];
            UNROLLED for (int g = 0; g < kLanes; ++g) {
                each[g] = Ints{};
                if (g < groups)
                    EACH(kParts) each[g] = larger(each[g], Ints(magnitude(load(x + g * Group + i * kLanes))));
            }
            const Vec largest = Vec(reduce_each(each, larger)), scales = largest / kLargestByte;
            alignas(64) float inverse[kLanes];
            store(inverse, largest > 1e-30f ? kLargestByte / largest : Vec{});
            UNROLLED for (int g = 0; g < kLanes; ++g) {
                each[g] = Ints{};
                if (g < groups) EACH(kParts) {
                        const Ints whole = nearest(load(x + g * Group + i * kLanes) * inverse[g]);
                        store(&to.values[(first + g) * kWords + i * kLanes / kPerWord],
                              __builtin_convertvector(whole, Narrow));
                        each[g] = wrapping_sum(each[g], whole);
                    }
            }
            store(&to.scales[first], scales);
            if (!coding.mins && !Dot::kKeepsZero) continue;
            const Ints totals = reduce_each(each, wrapping_sum);
            store(&to.totals[first], as_floats(totals) * scales);
            store(&to.offsets[first], Bits(totals) * uint32_t(-coding.zero));
        }
    }

    static constexpr auto prepare_panel = unpack_integers;

    // Half a tile, so that the registers hold its integer sums and its float sums too.
    template <int Vecs>
    __attribute__((noinline)) void half(const Step& step, int column, const char* ahead, int64_t pace,
                                        Sums& sums) const {
        const Unpacked& panel = *static_cast<const Unpacked*>(step.panel);
        const Prepared* x = step.x;
        const int64_t groups = step.depth / Group;
        Tile<Vecs> total{}, whole;
        if (coding.mins)
            accumulate(
                total, [&](int r, int64_t g) { return &x[r].totals[g]; }, &panel.mins[0][column], groups);
        for (int64_t g = 0; g < groups; ++g) {
            __builtin_prefetch(ahead, 0, 2), ahead += pace;
            whole.each([&](int r, int, Vec& sum) {
                sum = Dot::kKeepsZero ? splat(load<float>(&x[r].offsets[g])) : Vec{};
            });
            const auto word = [&](int r, int64_t k) { return &x[r].values[g * kWords + k]; };
            EACH(kWords) add_step<Dot>(whole, word, &panel.values[g * kWords][column], i);
            total.each([&](int r, int v, Vec& sum) {
                const Vec scale = load(&panel.scales[g][column + v * kLanes]) * x[r].scales[g];
                sum = MultiplyAdd()(as_floats(Ints(whole.at[r][v])), scale, sum);
            });
        }
        total.each([&](int r, int v, Vec sum) { store(&sums[r][column + v * kLanes], sum); });
    }

    template <int Vecs>
    void multiply(const Step& step, Sums& sums) const {
        const int64_t groups = step.depth / Group, pace = step.pace(2 * groups);
        half<(Vecs < 2 ? Vecs : 2)>(step, 0, step.ahead, pace, sums);
        if constexpr (Vecs > 2) half<Vecs - 2>(step, 2 * kLanes, step.ahead + groups * pace, pace, sums);
    }
};

#ifdef ROUTINES_AVX512
// x is rounded to bf16, to nearest even, and multiplied two values at a time.
struct Bf16 {
    static constexpr bool kRounds = true;

    explicit Bf16(Storage) {}

    static void prepare_row(const float* x, int64_t depth, Prepared& to) {
        for (int64_t i = 0; i < depth; i += kLanes) {
            const Vec value = load_some(x + i, depth - i);
            const Bits bits = Bits(value);
            const Bits rounded = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
            store(to.values + i / 2, __builtin_convertvector(rounded >> 16, Halves));
        }
    }

    static const void* prepare_panel(const Panels&, const char* from, int64_t, Unpacked&) { return from; }

    struct PairDot {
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
        const int64_t pairs = ceil_div(step.depth, 2);
        const auto x = [&](int r, int64_t k) { return &step.x[r].values[k]; };
        accumulate<PairDot>(tile, x, step.panel, pairs, step.ahead, step.pace(ceil_div(pairs, kStepsAtOnce)));
        tile.each([&](int r, int v, Vec sum) { store(&sums[r][v * kLanes], sum); });
    }
};
#endif

template <class ForBf16>
void product_by_dots(const Product& p, const ProductTask& task, void* scratch) {
    const Storage storage = p.weights.type.storage;
    if (storage == Storage::bf16) return product<ForBf16>(p, task, scratch);
    if (!holds_codes(storage)) return product<Exact>(p, task, scratch);
    if (coding_of(storage).group == 16) return product<Integers<16>>(p, task, scratch);
    product<Integers<32>>(p, task, scratch);
}

}  // namespace
}  // namespace engine::tuned
