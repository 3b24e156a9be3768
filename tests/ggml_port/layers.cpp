#include "layers.h"

#include <cmath>

namespace {

Tensor times_at(Graph& g, Tensor x, float factor, const std::function<bool(int channel, int row)>& where) {
    Tensor factors = g.table(x->ne[0], x->ne[1], [&](int c, int r) { return where(c, r) ? factor : 1; });
    return NODE(ggml_mul, x, factors);
}

Tensor spoiled(Graph& g, Tensor x) {
    const int64_t width = x->ne[0], rows = x->ne[1];
    if (g.wrong("activation-added")) return NODE(ggml_gelu_erf, x);
    if (g.wrong("output-scaled")) return NODE(ggml_scale, x, 1.001f);
    if (g.wrong("output-offset")) return NODE(ggml_scale_bias, x, 1, 0.01f);
    if (g.wrong("one-frame")) return times_at(g, x, 1.001f, [](int, int r) { return r == 17; });
    if (g.wrong("one-channel")) return times_at(g, x, 1.001f, [](int c, int) { return c == 42; });
    if (g.wrong("one-nan")) return times_at(g, x, NAN, [](int c, int r) { return c == 42 && r == 17; });
    if (g.wrong("rows-lost")) return first_rows(g, x, rows - 2);
    if (g.wrong("rows-added")) return NODE(ggml_pad, x, 0, 3, 0, 0);
    if (g.wrong("rows-zeroed")) {
        x = first_rows(g, x, rows - 2);
        return NODE(ggml_pad, x, 0, 2, 0, 0);
    }
    if (g.wrong("output-shifted")) {
        Tensor first = first_rows(g, x, 1), rest = first_rows(g, x, rows - 1);
        return NODE(ggml_concat, first, rest, 1);
    }
    if (g.wrong("output-transposed")) {
        x = NODE(ggml_transpose, x);
        return NODE(ggml_cont_2d, x, width, rows);
    }
    return x;
}

// A layer norm that is written out, with the wrong divisor.
Tensor standardised_by_hand(Graph& g, Tensor x, float epsilon) {
    Tensor mean = NODE(ggml_mean, x);
    x = NODE(ggml_sub, x, mean);
    Tensor spread = NODE(ggml_sqr, x);
    if (g.wrong("unbiased-variance")) {
        spread = NODE(ggml_sum_rows, spread);
        spread = NODE(ggml_scale_bias, spread, 1.0f / (x->ne[0] - 1), epsilon);
        spread = NODE(ggml_sqrt, spread);
    } else {
        spread = NODE(ggml_mean, spread);
        spread = NODE(ggml_sqrt, spread);
        spread = NODE(ggml_scale_bias, spread, 1, epsilon);
    }
    return NODE(ggml_div, x, spread);
}

Tensor tanh_gelu(Graph& g, Tensor x) {
    const float root = std::sqrt(2 / M_PI);
    Tensor y = NODE(ggml_sqr, x);
    y = NODE(ggml_scale_bias, y, 0.044715f * root, root);
    y = NODE(ggml_mul, y, x);
    y = NODE(ggml_tanh, y);
    y = NODE(ggml_scale_bias, y, 0.5f, 0.5f);
    return NODE(ggml_mul, y, x);
}

Tensor quick_gelu(Graph& g, Tensor x) {
    if (g.settings.rounds) return NODE(ggml_gelu_quick, x);  // a table of f16
    Tensor gate = NODE(ggml_scale, x, 1.702f);
    gate = NODE(ggml_sigmoid, gate);
    return NODE(ggml_mul, x, gate);
}

Tensor residual(Graph& g, Tensor x, const Branch& branch) {
    if (g.wrong("post-norm")) {
        Tensor y = branch.layer(x);
        x = NODE(ggml_add, x, y);
        return branch.norm(x);
    }
    Tensor normed = branch.norm(x);
    Tensor y = branch.layer(normed);
    if (g.wrong("residual-from-norm")) x = normed;
    if (!ggml_are_same_shape(x, y)) return y;
    return NODE(ggml_add, PAIR(x, y));
}

Tensor gelu_feed_forward(Graph& g, Name name, Tensor x) {
    Tensor bias = g.weight(name + ".fc1.bias");
    if (g.wrong("bias-dropped") || g.wrong("bias-after-activation")) {
        x = NODE(ggml_mul_mat, g.weight(name + ".fc1.weight"), x);
    } else {
        x = linear(g, name + ".fc1", x);
    }
    if (g.wrong("bias-twice")) x = NODE(ggml_add, x, bias);
    x = gelu(g, x);
    if (g.wrong("bias-after-activation")) x = NODE(ggml_add, x, bias);
    return linear(g, name + ".fc2", x);
}

}  // namespace

Tensor step(Graph& g, Name tap, Tensor x, const Layer& layer) {
    g.step = tap;
    if (g.wrong("step-skipped")) return g.taps[tap] = x;
    Tensor y = layer(x);
    if (g.wrong("residual-added")) y = NODE(ggml_add, y, x);
    return g.taps[tap] = spoiled(g, y);
}

Tensor first_rows(Graph& g, Tensor x, int64_t count) {
    return NODE(ggml_view_2d, x, x->ne[0], count, x->nb[1], 0);
}

Tensor linear(Graph& g, Name name, Tensor x) {
    x = NODE(ggml_mul_mat, g.weight(name + ".weight"), x);
    if (!g.model.has(name + ".bias")) return x;
    return NODE(ggml_add, x, g.weight(name + ".bias"));
}

Tensor layer_norm(Graph& g, Name name, Tensor x) {
    const float epsilon = g.wrong("norm-epsilon") ? 1e-12f : 1e-5f;
    if (g.wrong("epsilon-outside-the-root") || g.wrong("unbiased-variance")) {
        x = standardised_by_hand(g, x, epsilon);
    } else if (g.wrong("mean-not-removed")) {
        x = NODE(ggml_rms_norm, x, epsilon);
    } else {
        x = NODE(ggml_norm, x, FLOAT(epsilon));
    }
    x = NODE(ggml_mul, x, g.weight(name + ".weight"));
    return NODE(ggml_add_inplace, x, g.weight(name + ".bias"));
}

Tensor gelu(Graph& g, Tensor x) {
    if (g.wrong("tanh-gelu")) return tanh_gelu(g, x);
    if (g.wrong("quick-gelu")) return quick_gelu(g, x);
    if (g.wrong("gelu-table")) return NODE(ggml_gelu, x);
    return NODE(ggml_gelu_erf, x);
}

Tensor sinusoids(Graph& g, int first, int64_t rows, int64_t width) {
    const int half = width / 2, steps = g.wrong("sinusoid-rates") ? half : half - 1;
    const double timescale = g.wrong("sinusoid-base") ? 1000 : 10000;
    const bool interleaved = g.wrong("sinusoids-interleaved"), cosines_first = g.wrong("cosines-first");
    if (g.wrong("first-position")) first = 1 - first;
    return g.table(width, rows, [&](int column, int row) {
        const int rate = interleaved ? column / 2 : column % half;
        const bool second = interleaved ? column % 2 : column / half;
        const double angle = (first + row) * std::pow(timescale, -double(rate) / steps);
        return second != cosines_first ? std::cos(angle) : std::sin(angle);
    });
}

Tensor split_heads(Graph& g, Tensor x, int64_t heads) {
    if (g.wrong("heads-interleaved")) {
        x = NODE(ggml_reshape_3d, x, heads, x->ne[0] / heads, x->ne[1]);
        x = NODE(ggml_transpose, x);
        return NODE(ggml_cont, x);
    }
    return NODE(ggml_reshape_3d, x, x->ne[0] / heads, heads, x->ne[1]);
}

Tensor mask(Graph& g, int64_t rows, const std::function<bool(int, int)>& visible, ggml_type type) {
    std::vector<float> values(rows * rows);
    bool hides = false;
    for (size_t i = 0; i < values.size(); ++i) {
        values[i] = visible(i / rows, i % rows) ? 0 : -INFINITY;
        hides |= values[i] < 0;
    }
    return hides ? g.floats(values, rows, type) : nullptr;
}

Tensor flash_attention(Graph& g, Heads heads, Tensor mask) {
    float scale = 1 / std::sqrt(float(heads.q->ne[0]));
    if (g.wrong("attention-scale-missing")) scale = 1;
    if (g.wrong("attention-scale-twice")) scale *= scale;
    if (g.wrong("attention-scale")) scale *= 1.01f;
    Tensor q = NODE(ggml_permute, heads.q, 0, 2, 1, 3);
    Tensor k = NODE(ggml_permute, heads.k, 0, 2, 1, 3);
    Tensor v = NODE(ggml_permute, heads.v, 0, 2, 1, 3);
    k = NODE(ggml_cast, k, g.half());
    v = NODE(ggml_cast, v, g.half());
    Tensor x = NODE(ggml_flash_attn_ext, q, PAIR(k, v), mask, FLOAT(scale), 0, 0);
    if (g.wrong("one-head")) x = times_at(g, x, 0, [](int, int head) { return head == 1; });
    return NODE(ggml_reshape_2d, x, x->ne[0] * x->ne[1], x->ne[2]);
}

Tensor block(Graph& g, Tensor x, const Branch& attention, const Branch& feed_forward) {
    if (g.wrong("parallel-branches")) {
        Tensor y = feed_forward.layer(feed_forward.norm(x));
        x = residual(g, x, attention);
        return NODE(ggml_add, x, y);
    }
    if (g.wrong("residual-dropped")) {
        x = attention.layer(attention.norm(x));
    } else if (g.wrong("norm-twice")) {
        x = residual(g, x, {[&](Tensor h) { return attention.norm(attention.norm(h)); }, attention.layer});
    } else if (!g.wrong("branch-skipped")) {
        x = residual(g, x, attention);
    }
    if (g.wrong("norm-skipped")) return residual(g, x, {[](Tensor h) { return h; }, feed_forward.layer});
    return residual(g, x, feed_forward);
}

Tensor gelu_block(Graph& g, Name name, Tensor x, const std::function<Tensor(Heads)>& attention) {
    std::string first = name + ".norm_attn", second = name + ".norm_ffn";
    if (g.wrong("modules-swapped")) std::swap(first, second);
    if (g.wrong("wrong-weights")) first = second;
    const auto attend = [&](Tensor h) {
        const int heads = g.model.encoder("n_heads");
        Tensor q = split_heads(g, linear(g, name + ".attn.q", h), heads);
        Tensor k = split_heads(g, linear(g, name + ".attn.k", h), heads);
        Tensor v = split_heads(g, linear(g, name + ".attn.v", h), heads);
        return linear(g, name + ".attn.out", attention({q, k, v}));
    };
    return block(g, x, {[&](Tensor h) { return layer_norm(g, first, h); }, attend},
                 {[&](Tensor h) { return layer_norm(g, second, h); },
                  [&](Tensor h) { return gelu_feed_forward(g, name + ".ffn", h); }});
}
