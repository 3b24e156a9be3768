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

void fsmn(const FilterRow& row) {
    const FilterRow f = row;  // a copy, which stores to y cannot alias
    const int64_t first = f.left - least(f.left, f.before), end = least(f.kernel_size, f.left + f.after + 1);
    for (int64_t c = 0; c < f.width; c += kLanes) {
        const int64_t count = f.width - c;
        Vec sum{};
        for (int64_t lag = first; lag < end; ++lag)
            sum = fma(load_some(f.filter + lag * f.width + c, count),
                      load_some(f.v.data + (lag - f.left) * f.v.stride + c, count), sum);
        sum += load_some(f.v.data + c, count);
        store_some(f.y + c, f.residual ? sum + load_some(f.residual + c, count) : sum, count);
    }
}

}  // namespace
}  // namespace engine::tuned
