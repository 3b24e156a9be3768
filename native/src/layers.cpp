#include "layers.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels.h"

namespace engine {

int64_t total(const Segments& segments) {
    return std::accumulate(segments.begin(), segments.end(), int64_t{0});
}

Segments Convolution::out_widths() const {
    Segments out;
    for (int64_t width : widths) out.push_back(shrunk(width));
    return out;
}

Tensor linear(Scope m, Tensor x, const Out& out) { return m.graph().kernels.linear(m, x, out); }

std::vector<Tensor> linears(Scope m, Tensor x, const std::vector<Projection>& projections) {
    return m.graph().kernels.linears(m, x, projections);
}

Tensor convolution(Scope m, Tensor x, const Convolution& shape, const Out& out) {
    return m.graph().kernels.convolution(m, x, shape, out);
}

Tensor layer_norm(Scope m, Tensor x, float epsilon) { return m.graph().kernels.layer_norm(m, x, epsilon); }

Tensor rms_norm(Scope m, Tensor x, float epsilon) {
    Tensor gain = m.floats("weight", {x->ne[0]});
    return ggml_mul(m, ggml_rms_norm(m, x, epsilon), gain);
}

Tensor attention(Scope m, Tensor q, Tensor k, Tensor v, const Attention& shape) {
    return m.graph().kernels.attention(m, q, k, v, shape);
}

Tensor fsmn(Scope m, Tensor v, const Memory& shape, Tensor residual) {
    return m.graph().kernels.fsmn(m, v, shape, residual);
}

Tensor log_softmax(Scope m, Tensor x) { return m.graph().kernels.log_softmax(m, x); }

// ggml_relu turns NaN into 0, which would hide an overflow upstream of it.
Tensor relu(Scope m, Tensor x) { return ggml_mul(m, ggml_step(m, x), x); }

// Pooling is ggml's only maximum of a row.
Tensor less_row_maxima(Scope m, Tensor x) {
    const int width = int(x->ne[0]);
    return ggml_sub(m, x, ggml_pool_2d(m, x, GGML_OP_POOL_MAX, width, 1, width, 1, 0, 0));
}

Tensor feed_forward(Scope m, Tensor x, int64_t hidden, Activation activation, Tensor residual) {
    return linear(m["fc2"], linear(m["fc1"], x, Out(hidden).then(activation)), Out(x->ne[0]).plus(residual));
}

Tensor transformer_block(Scope m, Tensor x, const Block& shape) {
    const Out same(x->ne[0]);
    Tensor h = layer_norm(m["norm_attn"], x, shape.epsilon);
    const auto qkv =
        linears(m["attn"], h, {{"q", same}, {"k", shape.key_bias ? same : same.no_bias()}, {"v", same}});
    x = linear(m["attn.out"], attention(m, qkv[0], qkv[1], qkv[2], shape.attention), same.plus(x));
    return feed_forward(m["ffn"], layer_norm(m["norm_ffn"], x, shape.epsilon), shape.hidden, shape.activation,
                        x);
}

Tensor gather(Scope m, Tensor x, const std::vector<int32_t>& indices) {
    // Not by ggml_pad, which on CUDA takes at most 65,535 rows.
    if (*std::max_element(indices.begin(), indices.end()) == x->ne[1])
        x = join_rows(m, {x, m.constant(GGML_TYPE_F32, std::vector<float>(x->ne[0]), x->ne[0])});
    return ggml_get_rows(m, x, m.constant(GGML_TYPE_I32, indices, int64_t(indices.size())));
}

Tensor columns(Scope m, Tensor x, int64_t first, int64_t count) {
    return ggml_view_2d(m, x, count, x->ne[1], x->nb[1], first * x->nb[0]);
}

Tensor rows(Scope m, Tensor x, int64_t first, int64_t count) {
    return ggml_view_2d(m, x, x->ne[0], count, x->nb[1], first * x->nb[1]);
}

Tensor join_rows(Scope m, std::vector<Tensor> parts, int axis) {
    // In pairs, so that a row is copied log n times and not n times.
    for (size_t step = 1; step < parts.size(); step *= 2)
        for (size_t i = 0; i + step < parts.size(); i += 2 * step)
            parts[i] = ggml_concat(m, parts[i], parts[i + step], axis);
    return parts[0];
}

std::vector<int32_t> positions(const Segments& segments, int32_t first) {
    std::vector<int32_t> out;
    for (int64_t length : segments)
        for (int32_t i = 0; i < length; ++i) out.push_back(first + i);
    return out;
}

Tensor sinusoids(Scope m, const std::vector<int32_t>& positions, int64_t width) {
    const int64_t half = width / 2;
    std::vector<float> table(positions.size() * width);
    for (int64_t k = 0; k < half; ++k) {
        const double frequency = std::exp(-std::log(10000.0) * double(k) / double(half - 1));
        for (size_t i = 0; i < positions.size(); ++i) {
            table[i * width + k] = float(std::sin(positions[i] * frequency));
            table[i * width + half + k] = float(std::cos(positions[i] * frequency));
        }
    }
    return m.constant(GGML_TYPE_F32, table, width);
}

}  // namespace engine
