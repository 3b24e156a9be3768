// Routines that make one row at a time.
#pragma once

#include "routines.h"
#include "vector.h"

namespace engine::tuned {
namespace {

void layer_norm(const float* x, const float* gain, const float* bias, float epsilon, int64_t width,
                float* y) {
    Vec sum{}, residue{}, squares{};
    for (int64_t i = 0; i < width; i += kLanes) sum += load_some(x + i, width - i);
    const float mean = float(sum_of(sum) / double(width));
    for (int64_t i = 0; i < width; i += kLanes) {
        const Vec centred = load_some(x + i, width - i, mean) - mean;
        residue += centred;
        squares = fma(centred, centred, squares);
    }
    // What rounding left of the mean matters where a row's spread is far smaller than its offset.
    const double rest = sum_of(residue) / double(width),
                 variance = sum_of(squares) / double(width) - rest * rest;
    const float scale = float(1 / __builtin_sqrt((variance < 0 ? 0 : variance) + epsilon));
    for (int64_t i = 0; i < width; i += kLanes) {
        const Vec normal = (load_some(x + i, width - i) - mean - float(rest)) * scale;
        store_some(y + i, fma(normal, load_some(gain + i, width - i), load_some(bias + i, width - i)),
                   width - i);
    }
}

void log_softmax(const float* x, int64_t width, float* y) {
    Vec lanes = splat(-kInfinity);
    for (int64_t i = 0; i < width; i += kLanes) lanes = max(load_some(x + i, width - i, -kInfinity), lanes);
    float largest = lanes[0];
    for (int i = 1; i < kLanes; ++i) largest = lanes[i] > largest ? lanes[i] : largest;
    double total = 0;
    for (int64_t start = 0; start < width; start += 32 * kLanes) {  // in pieces, or a vocabulary's sum drifts
        Vec sum{};
        for (int64_t i = start; i < least(width, start + 32 * kLanes); i += kLanes)
            sum += exp2((load_some(x + i, width - i, -kInfinity) - largest) * kLog2E);
        total += sum_of(sum);
    }
    const float log_total = float(__builtin_log(total));
    for (int64_t i = 0; i < width; i += kLanes)
        store_some(y + i, load_some(x + i, width - i) - largest - log_total, width - i);
}

// `Vecs` vectors of channels from `c` on, side by side. The last may be short.
template <int Vecs>
ALWAYS_INLINE void filter_channels(const FilterRow& f, int64_t c, int64_t count) {
    const int64_t first = f.left - least(f.left, f.before), end = least(f.kernel_size, f.left + f.after + 1);
    const auto at = [&](const float* row, int i) { return load_some(row + c + i * kLanes, count); };
    Vec sums[Vecs]{};
    for (int64_t lag = first; lag < end; ++lag) EACH(Vecs) {
            sums[i] =
                fma(at(f.filter + lag * f.width, i), at(f.v.data + (lag - f.left) * f.v.stride, i), sums[i]);
        }
    EACH(Vecs) {
        const Vec sum = sums[i] + at(f.v.data, i);
        store_some(f.y + c + i * kLanes, f.residual ? sum + at(f.residual, i) : sum, count);
    }
}

void fsmn(const FilterRow& row) {
    const FilterRow f = row;  // a copy, which stores to y cannot alias
    int64_t c = 0;
    for (; c + 8 * kLanes <= f.width; c += 8 * kLanes) filter_channels<8>(f, c, kLanes);
    for (; c < f.width; c += kLanes) filter_channels<1>(f, c, f.width - c);
}

}  // namespace
}  // namespace engine::tuned
