// Matrix products and convolutions on packed weights.
//
// A task takes a slice of its rows of x (for a convolution, gathering it is the im2col) and runs each panel
// of weights over it. Slices are a few hundred values deep.
#pragma once

#include "blocks.h"
#include "routines.h"
#include "tile.h"

namespace engine::tuned {
namespace {

constexpr int kSlice = 3 * kLongestBlock;
constexpr int kLongestSum = 512;         // of floats; longer ones are cut in two, to keep rounding small
constexpr int kBlockRows = 192;          // a block of x and two panels of weights stay in L2
constexpr int kRowStride = kSlice + 16;  // not a power of two, which would share cache sets
constexpr int kMostGroups = kSlice / kShortestGroup;

// A slice of one panel, as a kernel reads it.
struct Unpacked {
    float values[kSlice][kPanel];  // floats, or words of integers
    float scales[kMostGroups][kPanel], mins[kMostGroups][kPanel];
};

// A slice of one row of x that has been gathered or rounded. All but `values` is for integer products.
struct Prepared {
    float values[kRowStride];
    float scales[kMostGroups], totals[kMostGroups];
    int32_t offsets[kMostGroups];
};

struct ProductScratch {
    Prepared x[kBlockRows];
    Unpacked panel;
    const float* slices[kBlockRows];
};
static_assert(sizeof(ProductScratch) <= kScratchBytes && kBlockRows % kTileRows == 0);

// A slice of one panel, against one tile of rows.
struct Step {
    const float* const* slices;
    const Prepared* x;
    const void* panel;
    int64_t depth;
    const char* ahead;  // `ahead_bytes` from here on are prefetched meanwhile
    int64_t ahead_bytes;

    // How far apart this many prefetches lie.
    ALWAYS_INLINE int64_t pace(uint32_t count) const { return least(64, uint32_t(ahead_bytes) / count + 1); }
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

// Any other type, by the function that came with it.
void decode_panel(const Panels& weights, const char* from, int64_t depth, Unpacked& to) {
    const WeightType& type = weights.type;
    alignas(64) float columns[kLanes][kLongestBlock];
    for (int64_t first = 0; first < depth; first += type.values)
        for (int column = 0; column < kPanel; column += kLanes) {
            for (int i = 0; i < kLanes; ++i, from += type.bytes) type.decode(from, columns[i], type.values);
            for (int64_t k = 0; k < type.values; k += kLanes) {
                Vec square[kLanes];
                UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = load(&columns[i][k]);
                transpose(square);
                UNROLLED for (int i = 0; i < kLanes; ++i) store(&to.values[first + k + i][column], square[i]);
            }
        }
}

// Products in float32. Narrower weights are widened a slice at a time, so x is never rounded.
struct Exact {
    static constexpr bool kRounds = false;

    explicit Exact(Storage) {}

    static void prepare_row(const float*, int64_t, Prepared&) {}

    static const void* prepare_panel(const Panels& weights, const char* from, int64_t depth, Unpacked& to) {
        const Storage storage = weights.type.storage;
        if (storage == Storage::f32) return from;
        if (storage == Storage::f16) {
            for (int64_t k = 0; k < depth; ++k)
                UNROLLED for (int c = 0; c < kPanel; c += kLanes)
                    store(&to.values[k][c], widen_f16(from + 2 * (k * kPanel + c)));
        } else if (storage == Storage::bf16) {
            for (int64_t k = 0; k < depth; k += 2) UNROLLED for (int c = 0; c < kPanel; c += kLanes) {
                    const Bits pair = load<Bits>(from + 2 * k * kPanel + 4 * c);
                    store(&to.values[k][c], pair << 16), store(&to.values[k + 1][c], pair & 0xffff0000);
                }
        } else if (storage == Storage::other) {
            decode_panel(weights, from, depth, to);
        } else {
            unpack(weights, from, depth, to, [&](Coding coding, int64_t k, int64_t group, int c, Bits codes) {
                const Vec scale = load(&to.scales[group][c]),
                          min = coding.mins ? load(&to.mins[group][c]) : Vec{};
                UNROLLED for (int i = 0; i < 4; ++i)
                    store(&to.values[k + i][c],
                          fma(as_floats(Ints(codes >> 8 * i & 0xff) - coding.zero), scale, min));
            });
        }
        return to.values;
    }

    template <int Vecs>
    __attribute__((noinline)) static void multiply(const Step& step, Sums& sums) {
        const int64_t pace = step.pace(ceil_div(step.depth, kStepsAtOnce));
        const int64_t run = step.depth > kLongestSum ? ceil_div(step.depth, 32) * 16 : step.depth;
        for (int64_t first = 0; first < step.depth; first += run) {
            Tile<Vecs> tile{};
            const float* x[kTileRows];
            EACH(kTileRows) x[i] = step.slices[i] + first;
            const auto value = [&](int r, int64_t k) { return x[r] + k; };
            accumulate(tile, value, static_cast<const float*>(step.panel) + first * kPanel,
                       least(run, step.depth - first), step.ahead + first / kStepsAtOnce * pace, pace);
            if (first) tile.each([&](int r, int v, Vec& sum) { sum += load(&sums[r][v * kLanes]); });
            tile.each([&](int r, int v, Vec sum) { store(&sums[r][v * kLanes], sum); });
        }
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
    // A short tile repeats its last row, which is then stored several times.
    const auto put = [&](int64_t c, int64_t count, int64_t last_row) __attribute__((always_inline)) {
        Vec values[kTileRows];
        const auto add = [&](const float* from, int64_t stride) __attribute__((always_inline)) {
            EACH(kTileRows) values[i] += load_some(from + least(i, last_row) * stride + c, count);
        };
        EACH(kTileRows) values[i] = load(&sums[i][c]);
        if (!first) add(y, width);
        if (bias) add(bias, 0);
        if (Function == Activation::relu) EACH(kTileRows) values[i] = relu(values[i]);
        if (Function == Activation::gelu) gelu(values);
        if (residual) add(residual, residual_stride);
        EACH(kTileRows) store_some(y + least(i, last_row) * width + c, values[i], count);
    };
    if (columns == kPanel && rows == kTileRows)
        ROLLED for (int c = 0; c < kPanel; c += kLanes) put(c, kLanes, kTileRows - 1);
    else
        ROLLED for (int64_t c = 0; c < columns; c += kLanes) put(c, columns - c, rows - 1);
}

ALWAYS_INLINE void prefetch_floats(const float* first, int64_t count) {
    for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(first + i, 0, 2);
}

ALWAYS_INLINE void prefetch_tile(const float* first, int64_t stride, int64_t rows) {
    for (int64_t r = 0; r < rows; ++r)
        UNROLLED for (int c = 0; c < kPanel; c += 16) __builtin_prefetch(first + r * stride + c, 0, 2);
}

template <class Arithmetic>
void product(const Product& p, const ProductTask& task, void* memory) {
    auto& scratch = *static_cast<ProductScratch*>(memory);
    const Panels& w = p.weights;
    const Arithmetic arithmetic(w.type.storage);
    constexpr int64_t deepest = kPanel > 16 && !Arithmetic::kRounds ? 2 * kLongestBlock : kSlice;  // for L1
    const int64_t slice = ceil_div(ceil_div(w.depth, ceil_div(w.depth, deepest)), w.quantum) * w.quantum;
    const int64_t tiles = ceil_div(task.rows, kTileRows), end_panel = task.first_panel + task.panels;
    const auto panel_at = [&](int64_t panel, int64_t k) {
        return w.data + panel * w.panel_bytes + k / w.quantum * w.quantum_bytes;
    };

    for (int64_t k = 0; k < w.depth; k += slice) {
        const int64_t depth = least(slice, w.depth - k);
        const bool first = k == 0, last = k + depth == w.depth;
        for (int64_t r = 0; r < tiles * kTileRows; ++r) {  // a last, short tile repeats its last row
            if (Arithmetic::kRounds && first && !p.patches && r + 2 < task.rows)
                prefetch_floats(p.x.data + (task.first_row + r + 2) * p.x.stride, depth);
            scratch.slices[r] =
                slice_of(p, task.first_row + least(r, task.rows - 1), k, depth, scratch.x[r].values);
            arithmetic.prepare_row(scratch.slices[r], depth, scratch.x[r]);
        }
        // Each tile prefetches its share of the next panel.
        const int64_t share = ceil_div(depth, w.quantum) * int64_t(w.quantum_bytes) / tiles;
        for (int64_t panel = task.first_panel; panel < end_panel; ++panel) {
            const char* next = panel + 1 < end_panel ? panel_at(panel + 1, k)
                                                     : panel_at(task.first_panel, last ? 0 : k + slice);
            const void* weights = arithmetic.prepare_panel(w, panel_at(panel, k), depth, scratch.panel);
            const int64_t column = panel * kPanel;
            for (int64_t r = 0; r < task.rows; r += kTileRows, next += share) {
                const int64_t row = task.first_row + r, rows = least(kTileRows, task.rows - r);
                prefetch_tile(p.y + row * w.width + column, w.width, rows);
                if (last && p.residual.data)
                    prefetch_tile(p.residual.data + row * p.residual.stride + column, p.residual.stride,
                                  rows);
                // The last panels each prefetch a row of this tile's next slice of x.
                if (const int64_t left = end_panel - 1 - panel;
                    Arithmetic::kRounds && !last && !p.patches && left < rows)
                    prefetch_floats(p.x.data + (row + left) * p.x.stride + k + depth,
                                    least(slice, w.depth - k - depth));
                alignas(64) Sums sums;
                const Step step{&scratch.slices[r], &scratch.x[r], weights, depth, next, share};
                with_vectors(w.width - column,
                             [&](auto n) { arithmetic.template multiply<n.value>(step, sums); });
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
