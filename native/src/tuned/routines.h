// The tuned CPU routines, on plain pointers. routines.cpp is compiled once per instruction set.
//
// Work is cut into tasks that any thread may run in any order. Each output value is computed by one task, in
// an order fixed by the layer's shape, so results depend neither on threads nor on the rest of a batch.
//
// Nothing here is an inline function or a library template: the linker keeps one copy of those, and it could
// be the copy that needs AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>

#include "activation.h"

namespace engine::tuned {

constexpr size_t kScratchBytes = 2 << 20;  // per thread, aligned to 64
constexpr int64_t kWidestHead = 256;
constexpr int64_t kLongestBlock = 256;  // values; the length of any block divides it

enum class Storage { f32, f16, bf16, q8_0, q5_0, q5_1, q4_0, q4_1, q6_k, q5_k, q4_k, q3_k, q2_k, other };

bool holds_codes(Storage storage);  // q8_0 to q2_k, which blocks.h reads as whole numbers

// How a file stores a row of weights: as blocks of `values` in `bytes`. A float is a block of one.
struct WeightType {
    Storage storage;
    int64_t values, bytes;
    void (*decode)(const void* block, float* to, int64_t values);  // needed for `other` alone
};

// A weight matrix in panels of `Routines::panel` output columns. A panel is a series of quanta: a block of
// each column, or 32 floats of each, padded with zeros. A quantum holds the file's bytes in this order:
//   f32, f16      [32][panel]
//   bf16          [16][panel][2]
//   q8_0 to q2_k  the block without its f16 scales as [word][panel][4 bytes], and then [scale][panel]
//   other         [panel][block]
struct Panels {
    const char* data;
    WeightType type;
    int64_t width, depth, quantum;
    size_t quantum_bytes, panel_bytes;
};

// Rows of floats, `stride` floats apart.
struct Rows {
    const float* data;
    int64_t stride;
};

// The input rows that one output pixel of a convolution reads; -1 is padding.
struct Patch {
    int32_t rows[9];
};

// y = activation(x W' + bias) + residual. With `patches`, a row of x is `kernel_size` rows of the input,
// joined.
struct Product {
    Panels weights;
    Rows x;
    const Patch* patches;
    int64_t kernel_size;
    const float* bias;  // may be null, as may residual.data
    Activation activation;
    Rows residual;
    float* y;
};

// A block of a product: at most `Routines::block_rows` rows, and a range of panels.
struct ProductTask {
    int64_t first_row, rows, first_panel, panels;
};

// At most `Routines::block_queries` queries of one head, against the keys of their segment.
struct AttentionTask {
    Rows q, k, v;  // at the head's first column and the segment's first row, as y is
    float* y;
    int64_t y_stride, width, length, first_query, queries;
    bool causal;
};

// One row of y = v + filter(v) + residual, with `before` and `after` more rows of v in its segment.
struct FilterRow {
    Rows v;
    const float* filter;  // [kernel_size][width]
    const float* residual;
    float* y;
    int64_t width, kernel_size, left, before, after;
};

// The whole numbers that a product rounds to: dot_products.h and short_products.h say how.
enum class Whole { none, bytes, shorts };

// Runs nothing but a product's own instruction, and returns how many multiplications and additions that was.
using Spin = double (*)(int64_t rounds);

struct Routines {
    const char* name;
    int64_t panel, tile_rows, block_rows, block_queries;
    // To use an integer or a bf16 instruction, a product rounds x too.
    Whole whole;       // with weights from q8_0 to q2_k
    bool rounds_bf16;  // with bf16 weights

    void (*product)(const Product&, const ProductTask&, void* scratch);
    void (*attention)(const AttentionTask&, void* scratch);
    // Faster, and about as sharp as f16. It is not for causal attention, and may be null.
    void (*coarse_attention)(const AttentionTask&, void* scratch);
    void (*layer_norm)(const float* x, const float* gain, const float* bias, float epsilon, int64_t width,
                       float* y);
    void (*log_softmax)(const float* x, int64_t width, float* y);
    void (*fsmn)(const FilterRow&);
    Spin spin_f32, spin_whole, spin_bf16;  // null where no product has such an instruction
};

extern const Routines portable, neon_dot, avx2, avx512, avx512_vnni, avx512_bf16;

}  // namespace engine::tuned
