// Matrix products and convolutions on packed weights.
//
// A task takes a slice of its rows of x (for a convolution, gathering it is the im2col) and runs each panel
// of weights over it. Slices are a few hundred values deep and are summed apart, which also keeps the
// rounding error of deep products small.
#pragma once

#include "routines.h"
#include "tile.h"

namespace engine::tuned {
namespace {

constexpr int kSlice = 512;
constexpr int kBlockRows = 132;          // a block of x and two panels of weights stay in L2
constexpr int kRowStride = kSlice + 16;  // not a power of two, which would share cache sets

struct ProductScratch {
    float x[kBlockRows][kRowStride];  // for slices that are gathered or rounded
    float widened[kSlice][kPanel];
    float scales[kBlockRows][kSlice / kQuantum];  // this and the next are for q8_0
    int32_t offsets[kBlockRows][kSlice / kQuantum];
    const float* slices[kBlockRows];
};
static_assert(sizeof(ProductScratch) <= kScratchBytes && kBlockRows % kTileRows == 0);

// A slice of one panel, against one tile of rows.
struct Step {
    const ProductScratch& scratch;
    int64_t row;
    const char* panel;
    int64_t depth;
    const char* ahead;
    int64_t pace;
};

using Sums = float[kTileRows][kPanel];

void copy_floats(float* to, const float* from, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) store_some(to + i, load_some(from + i, count - i), count - i);
}

// `depth` values of a row from `first` on: where they lie, or gathered into `to`.
const float* slice_of(const Product& p, int64_t row, int64_t first, int64_t depth, float* to) {
    if (!p.patches) return p.x.data + row * p.x.stride + first;
    const int64_t channels = p.weights.depth / p.kernel_size;
    for (int64_t lag = first / channels, channel = first % channels, done = 0; done < depth;
         ++lag, channel = 0) {
        const int64_t count = least(channels - channel, depth - done), source = p.patches[row].rows[lag];
        if (source >= 0 && count == depth) return p.x.data + source * p.x.stride + channel;
        if (source >= 0)
            copy_floats(to + done, p.x.data + source * p.x.stride + channel, count);
        else
            std::memset(to + done, 0, count * sizeof(float));
        done += count;
    }
    return to;
}

// Products in float32. Narrower weights are widened a slice at a time, so x is never rounded.
struct Exact {
    static void prepare_row(ProductScratch&, int64_t, int64_t) {}

    static const char* prepare_panel(const Panels& weights, const char* from, int64_t depth,
                                     ProductScratch& scratch) {
        if (weights.storage == Storage::f32) return from;
        for (int64_t first = 0; first < depth; first += kQuantum, from += weights.quantum_bytes)
            for (int column = 0; column < kPanel; column += kLanes) {
                const auto put = [&](int k, Vec value) { store(&scratch.widened[first + k][column], value); };
                const auto group = [&](int g) { return load<Bits>(from + 4 * (g * kPanel + column)); };
                if (weights.storage == Storage::f16) {
                    for (int k = 0; k < kQuantum; ++k) put(k, widen_f16(from + 2 * (k * kPanel + column)));
                } else if (weights.storage == Storage::bf16) {
                    for (int k = 0; k < kQuantum; k += 2)
                        put(k, Vec(group(k / 2) << 16)), put(k + 1, Vec(group(k / 2) & 0xffff0000));
                } else {
                    const Vec scale = widen_f16(from + kQuantum * kPanel + 2 * column);
                    UNROLLED for (int k = 0; k < kQuantum; ++k) {
                        const Ints value = Ints(group(k / 4) >> (k % 4 * 8) & 0xff) - 128;
                        put(k, __builtin_convertvector(value, Vec) * scale);
                    }
                }
            }
        return reinterpret_cast<const char*>(scratch.widened);
    }

    template <int Vecs>
    __attribute__((noinline)) static void multiply(const Step& step, Sums& sums) {
        Tile<Vecs> tile{};
        const float* x[kTileRows];
        UNROLLED for (int r = 0; r < kTileRows; ++r) x[r] = step.scratch.slices[step.row + r];
        accumulate(
            tile, [&](int r, int64_t k) { return x[r] + k; }, step.panel, step.depth, step.ahead, step.pace);
        tile.each([&](int r, int v, Vec sum) { store(&sums[r][v * kLanes], sum); });
    }
};

// Adds a tile's sums to those of the earlier slices in y, and after the last slice applies the rest.
template <Activation Function>
void finish(const Product& p, const Sums& sums, int64_t row, int64_t rows, int64_t column, bool first,
            bool last) {
    const int64_t width = p.weights.width, columns = least(kPanel, width - column);
    const float* bias = last && p.bias ? p.bias + column : nullptr;
    const float* residual =
        last && p.residual.data ? p.residual.data + row * p.residual.stride + column : nullptr;
    const int64_t residual_stride = p.residual.stride;
    float* y = p.y + row * width + column;
    const auto put = [&](int64_t r, int64_t c, int64_t count) __attribute__((always_inline)) {
        Vec value = load(&sums[r][c]);
        if (!first) value += load_some(y + r * width + c, count);
        if (bias) value += load_some(bias + c, count);
        if (Function == Activation::relu) value = relu(value);
        if (Function == Activation::gelu) value = gelu(value);
        if (residual) value += load_some(residual + r * residual_stride + c, count);
        store_some(y + r * width + c, value, count);
    };
    for (int64_t r = 0; r < rows; ++r) {
        if (columns == kPanel)
            UNROLLED for (int c = 0; c < kPanel; c += kLanes) put(r, c, kLanes);
        else
            for (int64_t c = 0; c < columns; c += kLanes) put(r, c, columns - c);
    }
}

ALWAYS_INLINE void prefetch_tile(const float* first, int64_t stride, int64_t rows) {
    for (int64_t r = 0; r < rows; ++r)
        UNROLLED for (int c = 0; c < kPanel; c += 16) __builtin_prefetch(first + r * stride + c, 0, 2);
}

template <class Arithmetic>
void product(const Product& p, const ProductTask& task, void* memory) {
    auto& scratch = *static_cast<ProductScratch*>(memory);
    const Panels& w = p.weights;
    const int64_t slice = ceil_div(ceil_div(w.depth, ceil_div(w.depth, kSlice)), kQuantum) * kQuantum;
    const int64_t tiles = ceil_div(task.rows, kTileRows), end_panel = task.first_panel + task.panels;
    const auto panel_at = [&](int64_t panel, int64_t k) {
        return w.data + panel * w.panel_bytes + k / kQuantum * w.quantum_bytes;
    };

    for (int64_t k = 0; k < w.depth; k += slice) {
        const int64_t depth = least(slice, w.depth - k);
        const bool first = k == 0, last = k + depth == w.depth;
        for (int64_t r = 0; r < tiles * kTileRows; ++r) {  // a last, short tile repeats its last row
            scratch.slices[r] = slice_of(p, task.first_row + least(r, task.rows - 1), k, depth, scratch.x[r]);
            Arithmetic::prepare_row(scratch, r, depth);
        }
        // Each tile prefetches its share of the next panel.
        const int64_t share = ceil_div(depth, kQuantum) * int64_t(w.quantum_bytes) / tiles;
        const int64_t pace = least(64, ceil_div(4 * share, depth));
        for (int64_t panel = task.first_panel; panel < end_panel; ++panel) {
            const char* next = panel + 1 < end_panel ? panel_at(panel + 1, k)
                                                     : panel_at(task.first_panel, last ? 0 : k + slice);
            const char* weights = Arithmetic::prepare_panel(w, panel_at(panel, k), depth, scratch);
            const int64_t column = panel * kPanel;
            for (int64_t r = 0; r < task.rows; r += kTileRows, next += share) {
                const int64_t row = task.first_row + r, rows = least(kTileRows, task.rows - r);
                prefetch_tile(p.y + row * w.width + column, w.width, rows);
                if (last && p.residual.data)
                    prefetch_tile(p.residual.data + row * p.residual.stride + column, p.residual.stride,
                                  rows);
                alignas(64) Sums sums;
                const Step step{scratch, r, weights, depth, next, pace};
                with_vectors(w.width - column,
                             [&](auto n) { Arithmetic::template multiply<n.value>(step, sums); });
                if (!last || p.activation == Activation::none)
                    finish<Activation::none>(p, sums, row, rows, column, first, last);
                else if (p.activation == Activation::relu)
                    finish<Activation::relu>(p, sums, row, rows, column, first, last);
                else
                    finish<Activation::gelu>(p, sums, row, rows, column, first, last);
            }
        }
    }
}

}  // namespace
}  // namespace engine::tuned
