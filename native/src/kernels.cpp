#include "kernels.h"

#include <algorithm>

namespace engine {
namespace {

// Calls `part(first_row, length, count)` for each run of equally long segments, which one batched operation
// can take, and joins the results.
template <class Part>
Tensor by_runs(Scope m, const Segments& segments, Part part) {
    std::vector<Tensor> parts;
    int64_t first = 0;
    for (size_t i = 0, end = 0; i < segments.size(); i = end) {
        while (end < segments.size() && segments[end] == segments[i]) ++end;
        const int64_t count = int64_t(end - i);
        Tensor y = part(first, segments[i], count);
        parts.push_back(y);
        first += segments[i] * count;
    }
    return join_rows(m, parts);
}

// `count` images from x, whose rows are pixels, as ne = [width, height, channels, count].
Tensor channels_first(Scope m, Tensor x, int64_t first, int64_t width, int64_t height, int64_t count) {
    const size_t row = x->nb[1];
    x = ggml_view_4d(m, x, x->ne[0], width, height, count, row, row * width, row * width * height,
                     row * first);
    return ggml_cont(m, ggml_permute(m, x, 2, 0, 1, 3));
}

Tensor finish(Scope m, Tensor y, const Out& out) {
    if (out.bias) y = ggml_add(m, y, m.floats("bias", {out.width}));
    if (out.activation == Activation::relu) y = relu(m, y);
    if (out.activation == Activation::gelu) y = ggml_gelu_erf(m, y);  // ggml_gelu is the tanh form
    return out.residual ? ggml_add(m, y, out.residual) : y;
}

// Divided by these, the magnitudes in each row of x sum to 2^15, which f16 holds.
Tensor row_scales(Scope m, Tensor x) {
    return ggml_scale_bias(m, ggml_sum_rows(m, ggml_abs(m, x)), 0x1p-15f, 1e-30f);
}

// The filter of an FSMN on `count` series of one length, from row `first` of v on.
Tensor filtered(Scope m, Tensor v, const Memory& shape, int64_t first, int64_t length, int64_t count) {
    const int64_t width = v->ne[0];
    Tensor filter =
        ggml_reshape_4d(m, m.floats("weight", {width, 1, shape.kernel_size}), shape.kernel_size, 1, 1, width);
    // ggml pads both ends alike. `left` is the larger pad, so the surplus is at the end and is cut off.
    Tensor series = channels_first(m, v, first, length, 1, count);
    Tensor z = ggml_conv_2d_dw_direct(m, filter, series, 1, 1, int(shape.left), 0, 1, 1);
    z = ggml_view_3d(m, z, length, width, count, z->nb[2], z->nb[3], 0);
    return ggml_cont_2d(m, ggml_transpose(m, z), width, length * count);
}

// The same on all segments at once, as one series in which rows of zeros keep them apart.
Tensor filtered_together(Scope m, Tensor v, const Memory& shape) {
    std::vector<int32_t> spaced, places;
    for (int64_t length : shape.segments) {
        spaced.insert(spaced.end(), shape.left, int32_t(v->ne[1]));
        for (int64_t t = 0; t < length; ++t) {
            spaced.push_back(int32_t(places.size()));
            places.push_back(int32_t(spaced.size() - 1));
        }
    }
    Tensor series = gather(m, shape.left ? v : ggml_cont(m, v), spaced);
    return gather(m, filtered(m, series, shape, 0, series->ne[1], 1), places);
}

}  // namespace

// GPU backends accumulate in f16 unless asked. Asking CUDA also makes it widen f16 weights for every product
// and use TF32, so it is left alone where cuBLAS, which takes products of over 16 rows, sums in f32 anyway.
bool Kernels::must_ask_for_f32_sums(Tensor weights, Tensor x) {
    if (device_.kind() != "cuda" || weights->type != GGML_TYPE_F16 || x->ne[1] <= 16) return true;
    if (!sums_unasked_) sums_unasked_ = sums_in_f32_unasked(device_);
    return !*sums_unasked_;
}

Tensor Kernels::product(Scope m, Tensor weights, Tensor x) {
    if (known_types_.insert(weights->type).second) rounds_to(product_precision(device_, weights->type));
    if (weights->type == GGML_TYPE_F16 && device_.kind() == "cuda")
        rounds_to(Precision::f16);  // when unasked
    // `weights` is a stored tensor, or in attention an activation, which can outgrow f16 as x can.
    const bool rescaled = m.graph().rescaled, both = rescaled && weights->op != GGML_OP_NONE;
    Tensor x_scales = rescaled ? row_scales(m, x) : nullptr,
           w_scales = both ? row_scales(m, weights) : nullptr;
    Tensor y = ggml_mul_mat(m, both ? ggml_div(m, weights, w_scales) : weights,
                            rescaled ? ggml_div(m, x, x_scales) : x);
    if (must_ask_for_f32_sums(weights, x)) ask_for_f32_sums(y);
    if (rescaled) y = ggml_mul(m, y, x_scales);
    if (!both) return y;
    const int64_t* ne = weights->ne;  // heads of x that share a head of `weights` lie side by side
    Tensor grouped = ggml_reshape_4d(m, y, ne[1], y->ne[1] * y->ne[2] / ne[2], ne[2], ne[3]);
    return ggml_reshape(m, ggml_mul(m, grouped, ggml_reshape_4d(m, w_scales, ne[1], 1, ne[2], ne[3])), y);
}

Tensor Kernels::linear(Scope m, Tensor x, const Out& out) {
    return finish(m, product(m, m.matrix("weight", {out.width, x->ne[0]}), x), out);
}

std::vector<Tensor> Kernels::linears(Scope m, Tensor x, const std::vector<Projection>& projections) {
    Weights& weights = m.graph().weights;
    std::vector<Weights::Part> matrices, biases;
    bool biased = false;
    for (const auto& [name, out] : projections) {
        matrices.push_back({m[name].name("weight"), out.width});
        biases.push_back({out.bias ? m[name].name("bias") : "", out.width});
        biased |= out.bias;
    }
    Tensor joined = device_.is_cpu() ? nullptr : weights.joined_matrix(matrices, x->ne[0]);
    Tensor y = joined ? product(m, joined, x) : nullptr;
    if (y && biased) y = ggml_add(m, y, weights.joined_floats(biases));
    std::vector<Tensor> results;
    int64_t first = 0;
    for (const auto& [name, out] : projections) {
        results.push_back(y ? columns(m, y, first, out.width) : linear(m[name], x, out));
        first += out.width;
    }
    return results;
}

Tensor Kernels::convolution(Scope m, Tensor x, const Convolution& shape, const Out& out) {
    const int64_t in = x->ne[0], lines = shape.planar ? 3 : 1;
    const int stride = int(shape.stride);
    Tensor weights = m.matrix("weight", shape.weight_shape(in, out.width));
    Tensor kernel = ggml_reshape_4d(m, weights, 3, lines, in, out.width);
    // ggml_conv_1d and ggml_conv_2d would round the patches to f16.
    Tensor patches = by_runs(m, shape.widths, [&](int64_t first, int64_t width, int64_t count) {
        Tensor images = channels_first(m, x, first * shape.height, width, shape.height, count);
        Tensor y = ggml_im2col(m, kernel, images, stride, stride, 1, shape.planar, 1, 1, true, GGML_TYPE_F32);
        return ggml_reshape_2d(m, y, y->ne[0], ggml_nrows(y));
    });
    return finish(m, product(m, weights, patches), out);
}

Tensor Kernels::layer_norm(Scope m, Tensor x, float epsilon) {
    Tensor gain = m.floats("weight", {x->ne[0]});
    Tensor bias = m.floats("bias", {x->ne[0]});
    return ggml_add(m, ggml_mul(m, ggml_norm(m, x, epsilon), gain), bias);
}

Tensor Kernels::fsmn(Scope m, Tensor v, const Memory& shape, Tensor residual) {
    const auto [shortest, longest] = std::minmax_element(shape.segments.begin(), shape.segments.end());
    Tensor y = !device_.is_cpu() && *shortest != *longest
                   ? filtered_together(m, v, shape)
                   : by_runs(m, shape.segments, [&](int64_t first, int64_t length, int64_t count) {
                         return filtered(m, v, shape, first, length, count);
                     });
    y = ggml_add(m, y, v);
    return residual ? ggml_add(m, y, residual) : y;
}

Tensor Kernels::log_softmax(Scope m, Tensor x) {
    x = less_row_maxima(m, x);  // log(soft_max(x)) would reach -inf
    return ggml_sub(m, x, ggml_log(m, ggml_sum_rows(m, ggml_exp(m, x))));
}

}  // namespace engine
