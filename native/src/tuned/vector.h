// The widest float vector of the instruction set being compiled, and elementary functions on it.
// Contraction is off, so a multiply-add is fused exactly where `fma` is written.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(ROUTINES_AVX512) || defined(ROUTINES_AVX2)
// GCC 12 warns of the deliberately undefined values in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__
#define UNROLLED  // a check on each unrolled load would take minutes to compile
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define ROLLED _Pragma("GCC unroll 1")
#define EACH(count) UNROLLED for (int i = 0; i < (count); ++i)

namespace engine::tuned {
namespace {

#if defined(ROUTINES_AVX512)
constexpr int kLanes = 16;
#elif defined(ROUTINES_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504088896341f;

ALWAYS_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
ALWAYS_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T = Vec>
ALWAYS_INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
ALWAYS_INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

// The first `count` lanes (all, if there are more), with `rest` in the others.
ALWAYS_INLINE Vec load_some(const float* from, int64_t count, float rest = 0) {
    if (__builtin_expect(count >= kLanes, 1)) return load(from);
#ifdef ROUTINES_AVX512
    return _mm512_mask_loadu_ps(splat(rest), __mmask16((1u << count) - 1), from);
#else
    Vec value = splat(rest);
    for (int i = 0; i < count; ++i) value[i] = from[i];
    return value;
#endif
}

ALWAYS_INLINE void store_some(float* to, Vec value, int64_t count) {
    if (__builtin_expect(count >= kLanes, 1)) return store(to, value);
#ifdef ROUTINES_AVX512
    _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), value);
#else
    for (int i = 0; i < count; ++i) to[i] = value[i];
#endif
}

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(ROUTINES_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(ROUTINES_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// b where either is NaN.
ALWAYS_INLINE Vec max(Vec a, Vec b) {
#if defined(ROUTINES_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(ROUTINES_AVX2)
    return _mm256_max_ps(a, b);
#else
    return a > b ? a : b;
#endif
}

ALWAYS_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

ALWAYS_INLINE Vec as_floats(Ints x) { return __builtin_convertvector(x, Vec); }

ALWAYS_INLINE double sum_of(Vec x) {
    float lanes[kLanes];
    store(lanes, x);
    for (int half = kLanes / 2; half > 1; half /= 2)
        for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
    return double(lanes[0]) + lanes[1];
}

// Lanes First, First + 1, ... of a and of b, in turn.
template <int First, int... I>
ALWAYS_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * kLanes)...);
#else
    return __builtin_shuffle(a, b, Ints{(First + I / 2 + I % 2 * kLanes)...});
#endif
}

ALWAYS_INLINE void transpose(Vec (&square)[kLanes]) {
    constexpr int half = kLanes / 2;
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    UNROLLED for (int round = 1; round < kLanes; round *= 2) {
        Vec next[kLanes];
        UNROLLED for (int i = 0; i < half; ++i) {
            next[2 * i] = zip<0>(square[i], square[i + half], lanes);
            next[2 * i + 1] = zip<half>(square[i], square[i + half], lanes);
        }
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = next[i];
    }
}

ALWAYS_INLINE Vec widen_f16(const void* from) {
#if defined(ROUTINES_AVX512)
    return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(ROUTINES_AVX2)
    return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
    return vcvt_f32_f16(load<float16x4_t>(from));
#else
    const Bits half = __builtin_convertvector(load<Halves>(from), Bits), rest = half & 0x7fff;
    const Vec small = __builtin_convertvector(Ints(rest), Vec) * 0x1p-24f;
    const Bits wide = rest >= 0x7c00 ? (rest << 13) | 0x7f800000 : (rest << 13) + (112 << 23);
    return Vec((rest < 0x400 ? Bits(small) : wide) | (half & 0x8000) << 16);
#endif
}

// The functions below are long chains of steps that each wait for the last, so they take several vectors and
// work on them side by side.
template <int N, int Terms>
ALWAYS_INLINE void polynomial(Vec (&x)[N], const float (&highest_first)[Terms]) {
    Vec y[N];
    EACH(N) y[i] = splat(highest_first[0]);
    UNROLLED for (int term = 1; term < Terms; ++term) EACH(N) y[i] =
        fma(y[i], x[i], splat(highest_first[term]));
    EACH(N) x[i] = y[i];
}

// Minimax fits of 2^f on [0, 1] in relative error: within 2 ulp, and within 9e-5.
constexpr float kFineFit[] = {0.00186700234f, 0.0090173753f, 0.0557995848f, 0.240164578f, 0.693151295f, 1};
constexpr float kRoughFit[] = {0.0770670f, 0.2276450f, 0.6951168f, 1};

// 2^x for x <= 0. Below 2^-100 it gives 0, which keeps subnormals out of later products.
template <int N, int Terms = 6>
ALWAYS_INLINE void exp2(Vec (&x)[N], const float (&fit)[Terms] = kFineFit) {
    Vec fraction[N];
#ifdef ROUTINES_AVX512
    EACH(N) fraction[i] = _mm512_reduce_ps(x[i], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    polynomial(fraction, fit);
    EACH(N)
    x[i] = _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x[i], splat(-100), _CMP_NLT_UQ), fraction[i], x[i]);
#else
    constexpr float shift = 0x1.8p23f + 127;  // leaves floor(x) + 127 in the low bits
    EACH(N) {
        const Vec bounded = max(splat(-101), x[i]), shifted = (bounded - 0.5f) + shift;
        fraction[i] = bounded - (shifted - shift);
        x[i] = x[i] < -100 ? Vec{} : Vec(Bits(shifted) << 23);
    }
    polynomial(fraction, fit);
    EACH(N) x[i] *= fraction[i];
#endif
}

ALWAYS_INLINE Vec exp2(Vec x) {
    Vec one[] = {x};
    exp2(one);
    return one[0];
}

ALWAYS_INLINE Vec relu(Vec x) { return max(Vec{}, x); }

// x Phi(x) = max(x, 0) - |x| Phi(-|x|), which does not cancel in the negative tail as 1 + erf does.
template <int N>
ALWAYS_INLINE void gelu(Vec (&x)[N]) {
    // The minimax fit of log2 Phi(-t) on [0, 6], weighted for an absolute error of 1e-8 in Phi.
    constexpr float fit[] = {
        2.15382059e-07f, -5.11495591e-06f, 4.83092917e-05f, -0.000201654955f, -0.00012769457f,
        0.00706847059f,  -0.0525046736f,   -0.459205031f,   -1.15110552f,     -1};
    Vec t[N], tail[N];
    // Phi(-6) is 1e-9: past it the tail is dropped.
    EACH(N) tail[i] = t[i] = magnitude(x[i]) < 6 ? magnitude(x[i]) : Vec{};
    polynomial(tail, fit);
    exp2(tail);
    EACH(N) x[i] = fma(-t[i], tail[i], relu(x[i]));
}

}  // namespace
}  // namespace engine::tuned
