// ggml's block types, read a vector of columns at a time.
//
// They all come to one form: a weight is (code - zero) * scale + min, where a code is a byte, and a group of
// 16 or 32 weights shares its scale and its min. So a type needs no kernel, only a few lines that find its
// bits.
#pragma once

#include "routines.h"
#include "tile.h"

namespace engine::tuned {
namespace {

constexpr int kShortestGroup = 16;

struct Coding {
    int bits, group, zero;
    bool mins;
};

// One block of each of a vector of columns. Words and bytes are counted without the f16 scales.
struct Blocks {
    const char *words, *halves;

    ALWAYS_INLINE Bits word(int i) const { return load<Bits>(words + 4 * kPanel * i); }
    ALWAYS_INLINE Vec half(int i) const { return widen_f16(halves + 2 * kPanel * i); }
    // `count` bits from bit `first` on, of each of a word's four bytes, or of one byte.
    ALWAYS_INLINE Bits fields(int i, int first, int count) const {
        return word(i) >> first & ((1u << count) - 1) * 0x01010101;
    }
    ALWAYS_INLINE Ints field(int byte, int first, int count) const {
        return Ints(word(byte / 4) >> (byte % 4 * 8 + first) & ((1u << count) - 1));
    }
};

// In each type, `codes` gives four codes: the `quad`th four of the block's `run`th 32.

struct Q8 : Blocks {
    static constexpr int kWords = 8;
    static constexpr Coding kCoding{8, 32, 128, false};
    ALWAYS_INLINE Bits codes(int, int quad) const { return word(quad) ^ 0x80808080; }
    ALWAYS_INLINE Vec scale(int) const { return half(0); }
};

// q4_0, q4_1, q5_0 and q5_1: a word of fifth bits if there are any, then 16 bytes.
template <int Width, bool Mins>
struct Nibbles : Blocks {
    static constexpr int kWords = Width;
    static constexpr Coding kCoding{Width, 32, Mins ? 0 : 1 << (Width - 1), Mins};
    ALWAYS_INLINE Bits codes(int, int quad) const {
        const Bits low = fields(kWords - 4 + quad % 4, quad / 4 * 4, 4);
        // The product moves each of four bits to a byte of its own.
        return Width == 4 ? low : low | ((word(0) >> 4 * quad & 15) * 0x02040810 & 0x10101010);
    }
    ALWAYS_INLINE Vec scale(int) const { return half(0); }
    ALWAYS_INLINE Vec min(int) const { return half(1); }
};

// q4_k and q5_k: 12 bytes of 6-bit scales and mins, 32 of fifth bits if there are any, then 128.
template <int Width>
struct NibblesK : Blocks {
    static constexpr int kWords = 3 + 8 * Width;
    static constexpr Coding kCoding{Width, 32, 0, true};
    ALWAYS_INLINE Bits codes(int run, int quad) const {
        const Bits low = fields(kWords - 32 + run / 2 * 8 + quad, run % 2 * 4, 4);
        return Width == 4 ? low : low | fields(3 + quad, run, 1) << 4;
    }
    ALWAYS_INLINE Vec six_bits(int group, int first) const {
        if (group < 4) return as_floats(field(first + group, 0, 6));
        return as_floats(field(4 + group, first, 4) | field(first + group - 4, 6, 2) << 4);
    }
    ALWAYS_INLINE Vec scale(int group) const { return half(0) * six_bits(group, 0); }
    ALWAYS_INLINE Vec min(int group) const { return -half(1) * six_bits(group, 4); }
};

// 128 bytes of low bits, 64 of high bits, and 16 signed scales.
struct Q6K : Blocks {
    static constexpr int kWords = 52;
    static constexpr Coding kCoding{6, 16, 32, false};
    ALWAYS_INLINE Bits codes(int run, int quad) const {
        return fields(run / 4 * 16 + run % 2 * 8 + quad, run % 4 / 2 * 4, 4) |
               fields(32 + run / 4 * 8 + quad, run % 4 * 2, 2) << 4;
    }
    ALWAYS_INLINE Vec scale(int group) const {
        return half(0) * as_floats((field(192 + group, 0, 8) ^ 128) - 128);
    }
};

// 32 bytes of high bits, 64 of low bits, and 12 of 6-bit scales.
struct Q3K : Blocks {
    static constexpr int kWords = 27;
    static constexpr Coding kCoding{3, 16, 4, false};
    ALWAYS_INLINE Bits codes(int run, int quad) const {
        return fields(8 + run / 4 * 8 + quad, run % 4 * 2, 2) | fields(quad, run, 1) << 2;
    }
    ALWAYS_INLINE Vec scale(int group) const {
        const Ints low = field(96 + group % 8, group / 8 * 4, 4),
                   high = field(104 + group % 4, group / 4 * 2, 2);
        return half(0) * as_floats((low | high << 4) - 32);
    }
};

// 16 bytes of 4-bit scales and mins, then 64.
struct Q2K : Blocks {
    static constexpr int kWords = 20;
    static constexpr Coding kCoding{2, 16, 0, true};
    ALWAYS_INLINE Bits codes(int run, int quad) const {
        return fields(4 + run / 4 * 8 + quad, run % 4 * 2, 2);
    }
    ALWAYS_INLINE Vec scale(int group) const { return half(0) * as_floats(field(group, 0, 4)); }
    ALWAYS_INLINE Vec min(int group) const { return -half(1) * as_floats(field(group, 4, 4)); }
};

template <class Visit>
ALWAYS_INLINE auto with_type(Storage storage, Visit visit) {
    switch (storage) {
        case Storage::q5_0:
            return visit(Nibbles<5, false>{});
        case Storage::q5_1:
            return visit(Nibbles<5, true>{});
        case Storage::q4_0:
            return visit(Nibbles<4, false>{});
        case Storage::q4_1:
            return visit(Nibbles<4, true>{});
        case Storage::q6_k:
            return visit(Q6K{});
        case Storage::q5_k:
            return visit(NibblesK<5>{});
        case Storage::q4_k:
            return visit(NibblesK<4>{});
        case Storage::q3_k:
            return visit(Q3K{});
        case Storage::q2_k:
            return visit(Q2K{});
        default:
            return visit(Q8{});
    }
}

ALWAYS_INLINE Coding coding_of(Storage storage) {
    return with_type(storage, [](auto type) { return type.kCoding; });
}

// Reads a slice of a panel. A group's scales and mins go into `to`, and then `put(coding, k, group, column,
// codes)` takes each four of its codes.
template <class To, class Put>
void unpack(const Panels& weights, const char* panel, int64_t depth, To& to, const Put put) {
    with_type(weights.type.storage, [&](auto type) __attribute__((always_inline)) {
        using Type = decltype(type);
        constexpr int length = Type::kCoding.group;
        const int64_t quantum = weights.quantum, bytes = int64_t(weights.quantum_bytes);
        const char* from = panel;
        for (int64_t k = 0; k < depth; from += bytes)
            for (int run = 0; run < quantum / 32; ++run, k += 32)
                for (int c = 0; c < kPanel; c += kLanes) {
                    const Type blocks{{from + 4 * c, from + 4 * kPanel * Type::kWords + 2 * c}};
                    const int64_t first = uint64_t(k) / length;
                    EACH(32 / length) {
                        store(&to.scales[first + i][c], blocks.scale(32 / length * run + i));
                        if constexpr (Type::kCoding.mins)
                            store(&to.mins[first + i][c], blocks.min(32 / length * run + i));
                    }
                    EACH(8) put(Type::kCoding, k + 4 * i, first + 4 * i / length, c, blocks.codes(run, i));
                }
    });
}

}  // namespace
}  // namespace engine::tuned
