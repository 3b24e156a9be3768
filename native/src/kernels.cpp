#include "kernels.h"

#include <cmath>
#include <cstdlib>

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

// GPU backends accumulate in f16 unless asked. Asking CUDA also makes it widen f16 weights for every product
// and use TF32; with this variable set it keeps the f16 tensor cores, in products of more than 16 rows.
bool accumulates_in_f32(const Device& device, Tensor product) {
    return std::getenv("GGML_CUDA_FORCE_CUBLAS_COMPUTE_32F") && device.kind() == "cuda" &&
           product->src[0]->type == GGML_TYPE_F16 && product->ne[1] > 16;
}

// Vulkan's flash attention clamps an overflow to 65,504, which would pass for a result. This makes values
// from 2^15 on infinite, so that the overflow shows, and leaves the others exactly as they are.
Tensor unclamped(Scope m, Tensor y) { return ggml_scale(m, ggml_scale(m, y, 0x1p113f), 0x1p-113f); }

Tensor causal_mask(Scope m, int64_t length) {
    Tensor& mask = m.graph().shared[text("causal mask ", length)];
    if (mask) return mask;
    std::vector<ggml_fp16_t> values(length * length, ggml_fp32_to_fp16(-INFINITY));
    for (int64_t i = 0; i < length; ++i) std::fill_n(&values[i * length], i + 1, ggml_fp32_to_fp16(0));
    return mask = m.constant(GGML_TYPE_F16, values, length);
}

}  // namespace

Tensor Kernels::product(Scope m, Tensor weights, Tensor x) {
    if (known_types_.insert(weights->type).second) rounds_to(product_precision(device_, weights->type));
    // `weights` is a stored tensor, or in attention an activation, which can outgrow f16 as x can.
    const bool rescaled = m.graph().rescaled, both = rescaled && weights->op != GGML_OP_NONE;
    Tensor x_scales = rescaled ? row_scales(m, x) : nullptr,
           w_scales = both ? row_scales(m, weights) : nullptr;
    Tensor y = ggml_mul_mat(m, both ? ggml_div(m, weights, w_scales) : weights,
                            rescaled ? ggml_div(m, x, x_scales) : x);
    if (!accumulates_in_f32(device_, y)) ggml_mul_mat_set_prec(y, GGML_PREC_F32);
    if (rescaled) y = ggml_mul(m, y, x_scales);
    if (!both) return y;
    const int64_t* ne = weights->ne;  // heads of x that share a head of `weights` lie side by side
    Tensor grouped = ggml_reshape_4d(m, y, ne[1], y->ne[1] * y->ne[2] / ne[2], ne[2], ne[3]);
    return ggml_reshape(m, ggml_mul(m, grouped, ggml_reshape_4d(m, w_scales, ne[1], 1, ne[2], ne[3])), y);
}

Tensor Kernels::linear(Scope m, Tensor x, const Out& out) {
    return finish(m, product(m, m.matrix("weight", {out.width, x->ne[0]}), x), out);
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

// q, k and v have ne = [head width, rows, heads, segments]; the result has [head width, heads, rows,
// segments].
Tensor Kernels::attend(Scope m, Tensor q, Tensor k, Tensor v, bool causal) {
    const float scale = 1 / std::sqrt(float(q->ne[0]));
    Tensor mask = causal ? causal_mask(m, q->ne[1]) : nullptr;
    if (wants_flash_ && !m.graph().rescaled) {
        Tensor y = ggml_flash_attn_ext(m, q, k, v, mask, scale, 0, 0);
        ggml_flash_attn_ext_set_prec(y, GGML_PREC_F32);
        const int64_t width = q->ne[0];
        if (device_.supports(y) && !flash_precisions_.count(width))
            flash_precisions_[width] = flash_precision(device_, width);
        if (device_.supports(y) && flash_precisions_[width]) {
            rounds_to(*flash_precisions_[width]);
            return device_.is_cpu() ? y : unclamped(m, y);
        }
        flash_ = false;
    }
    Tensor scores = product(m, ggml_cont(m, k), ggml_cont(m, q));
    Tensor y = product(m, ggml_cont(m, ggml_transpose(m, v)), ggml_soft_max_ext(m, scores, mask, scale, 0));
    return ggml_cont(m, ggml_permute(m, y, 0, 2, 1, 3));
}

Tensor Kernels::attention(Scope m, Tensor q, Tensor k, Tensor v, const Attention& shape) {
    const int64_t width = q->ne[0] / shape.heads;
    return by_runs(m, shape.segments, [&](int64_t first, int64_t length, int64_t count) {
        const auto heads = [&](Tensor x, int64_t n) {
            const size_t row = x->nb[1];
            return ggml_view_4d(m, x, width, length, n, count, row, width * x->nb[0], row * length,
                                row * first);
        };
        Tensor y = attend(m, heads(q, shape.heads), heads(k, shape.key_heads), heads(v, shape.key_heads),
                          shape.causal);
        return ggml_reshape_2d(m, y, q->ne[0], length * count);
    });
}

Tensor Kernels::fsmn(Scope m, Tensor v, const Memory& shape, Tensor residual) {
    const int64_t width = v->ne[0];
    Tensor filter =
        ggml_reshape_4d(m, m.floats("weight", {width, 1, shape.kernel_size}), shape.kernel_size, 1, 1, width);
    Tensor y = by_runs(m, shape.segments, [&](int64_t first, int64_t length, int64_t count) {
        // ggml pads both ends alike. `left` is the larger pad, so the surplus is at the end and is cut off.
        Tensor series = channels_first(m, v, first, length, 1, count);
        Tensor z = ggml_conv_2d_dw_direct(m, filter, series, 1, 1, int(shape.left), 0, 1, 1);
        z = ggml_view_3d(m, z, length, width, count, z->nb[2], z->nb[3], 0);
        return ggml_cont_2d(m, ggml_transpose(m, z), width, length * count);
    });
    y = ggml_add(m, y, v);
    return residual ? ggml_add(m, y, residual) : y;
}

Tensor Kernels::log_softmax(Scope m, Tensor x) {
    // log(soft_max(x)) would reach -inf. Pooling is ggml's only maximum of a row.
    const int width = int(x->ne[0]);
    x = ggml_sub(m, x, ggml_pool_2d(m, x, GGML_OP_POOL_MAX, width, 1, width, 1, 0, 0));
    return ggml_sub(m, x, ggml_log(m, ggml_sum_rows(m, ggml_exp(m, x))));
}

}  // namespace engine
