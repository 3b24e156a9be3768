// ggml's weight types, one weight at a time.
#pragma once

#include <cmath>
#include <cstring>
#include <vector>

#include "tuned/routines.h"

namespace engine::tuned {

struct Block {
    const char* data;

    int bits(int byte, int first, int count) const {
        return uint8_t(data[byte]) >> first & ((1 << count) - 1);
    }
    int signed_byte(int byte) const { return int8_t(data[byte]); }
    double f16(int byte) const {
        const int exponent = bits(byte + 1, 2, 5), fraction = bits(byte + 1, 0, 2) << 8 | bits(byte, 0, 8);
        const double size = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
        return bits(byte + 1, 7, 1) ? -size : size;
    }
    double top_of_f32(int bytes) const {
        float value = 0;
        std::memcpy(reinterpret_cast<char*>(&value) + 4 - bytes, data, bytes);
        return value;
    }
    // Field i of those from `byte` on, where each `run` of bytes is read once for each `width` bits.
    int field(int byte, int run, int width, int i) const {
        const int each = run * 8 / width;
        return bits(byte + i / each * run + i % run, i % each / run * width, width);
    }
    // The weight of q4_k or q5_k that has this code.
    double k_weight(int code, int i) const {
        const int g = i / 32;
        const int scale = g < 4 ? bits(4 + g, 0, 6) : bits(8 + g, 0, 4) + 16 * bits(g, 6, 2);
        const int min = g < 4 ? bits(8 + g, 0, 6) : bits(8 + g, 4, 4) + 16 * bits(4 + g, 6, 2);
        return f16(0) * scale * code - f16(2) * min;
    }
};

struct BlockType {
    const char* name;
    Storage storage;
    int values, bytes;
    int group;                  // how many values of x an integer product rounds together; 0 if it has none
    std::vector<int> halves;    // where its f16 numbers lie
    std::pair<int, int> codes;  // and the bytes from and before which its codes do
    double (*weight)(Block, int i);
};

// A made-up type, for those that the routines know only by a function.
inline double other_weight(Block b, int i) { return b.signed_byte(64 - i) / 64.0; }
inline void decode_other(const void* block, float* to, int64_t values) {
    for (int i = 0; i < values; ++i) to[i] = float(other_weight({static_cast<const char*>(block)}, i));
}

// clang-format off
const std::vector<BlockType> kBlockTypes{
    {"f32", Storage::f32, 1, 4, 0, {}, {}, [](Block b, int) { return b.top_of_f32(4); }},
    {"f16", Storage::f16, 1, 2, 0, {0}, {}, [](Block b, int) { return b.f16(0); }},
    {"bf16", Storage::bf16, 1, 2, 0, {}, {}, [](Block b, int) { return b.top_of_f32(2); }},
    {"q8_0", Storage::q8_0, 32, 34, 32, {0}, {2, 34}, [](Block b, int i) {
        return b.f16(0) * b.signed_byte(2 + i); }},
    {"q5_0", Storage::q5_0, 32, 22, 32, {0}, {2, 22}, [](Block b, int i) {
        return b.f16(0) * (b.field(6, 16, 4, i) + 16 * b.field(2, 1, 1, i) - 16); }},
    {"q5_1", Storage::q5_1, 32, 24, 32, {0, 2}, {4, 24}, [](Block b, int i) {
        return b.f16(0) * (b.field(8, 16, 4, i) + 16 * b.field(4, 1, 1, i)) + b.f16(2); }},
    {"q4_0", Storage::q4_0, 32, 18, 32, {0}, {2, 18}, [](Block b, int i) {
        return b.f16(0) * (b.field(2, 16, 4, i) - 8); }},
    {"q4_1", Storage::q4_1, 32, 20, 32, {0, 2}, {4, 20}, [](Block b, int i) {
        return b.f16(0) * b.field(4, 16, 4, i) + b.f16(2); }},
    {"q6_k", Storage::q6_k, 256, 210, 16, {208}, {0, 192}, [](Block b, int i) {
        const int code = b.field(0, 64, 4, i) + 16 * b.field(128, 32, 2, i);
        return b.f16(208) * b.signed_byte(192 + i / 16) * (code - 32); }},
    {"q5_k", Storage::q5_k, 256, 176, 32, {0, 2}, {16, 176}, [](Block b, int i) {
        return b.k_weight(b.field(48, 32, 4, i) + 16 * b.field(16, 32, 1, i), i); }},
    {"q4_k", Storage::q4_k, 256, 144, 32, {0, 2}, {16, 144}, [](Block b, int i) {
        return b.k_weight(b.field(16, 32, 4, i), i); }},
    {"q3_k", Storage::q3_k, 256, 110, 16, {108}, {0, 96}, [](Block b, int i) {
        const int scale = b.field(96, 8, 4, i / 16) + 16 * b.field(104, 4, 2, i / 16);
        return b.f16(108) * (scale - 32) * (b.field(32, 32, 2, i) + 4 * b.field(0, 32, 1, i) - 4); }},
    {"q2_k", Storage::q2_k, 256, 84, 16, {80, 82}, {16, 80}, [](Block b, int i) {
        return b.f16(80) * b.bits(i / 16, 0, 4) * b.field(16, 32, 2, i) - b.f16(82) * b.bits(i / 16, 4, 4); }},
    {"other", Storage::other, 64, 65, 0, {}, {}, other_weight},
};
// clang-format on

}  // namespace engine::tuned
