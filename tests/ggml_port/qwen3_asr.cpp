// Qwen3-ASR's audio encoder: 2-D convolutions on chunks of the mel, and attention with soft_max_ext.
#include <cmath>

#include "layers.h"

namespace {

int64_t divided_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int chunk_frames(Graph& g) { return 2 * g.model.encoder("n_window"); }

// To [mels, size, chunks].
Tensor chunked(Graph& g, Tensor mel, int64_t size) {
    const int64_t mels = mel->ne[0], chunks = divided_up(mel->ne[1], size), lack = chunks * size - mel->ne[1];
    if (g.wrong("chunk-padding-value")) {
        Tensor silence = g.table(mels, lack, [](int, int) { return -1.5f; });
        mel = NODE(ggml_concat, mel, silence, 1);
    } else if (g.wrong("chunk-padding-repeated")) {
        Tensor last = NODE(ggml_view_1d, mel, mels, (mel->ne[1] - 1) * mel->nb[1]);
        last = NODE(ggml_repeat_4d, last, mels, lack, 1, 1);
        mel = NODE(ggml_concat, mel, last, 1);
    } else {
        mel = NODE(ggml_pad, mel, 0, lack, 0, 0);
    }
    return NODE(ggml_reshape_3d, mel, mels, size, chunks);
}

Tensor transposed(Graph& g, Tensor x) {
    x = NODE(ggml_transpose, x);
    return NODE(ggml_cont, x);
}

Tensor reversed(Graph& g, Tensor w) {
    Tensor result = nullptr;
    for (int64_t i = w->ne[0] - 1; i >= 0; --i) {
        const auto* ne = w->ne;
        Tensor column =
            NODE(ggml_view_4d, w, 1, ne[1], ne[2], ne[3], w->nb[1], w->nb[2], w->nb[3], i * w->nb[0]);
        result = result ? NODE(ggml_concat, result, column, 0) : column;
    }
    return result;
}

// `x` is [time, frequency, channels, chunks].
Tensor convolution(Graph& g, Name name, Tensor x) {
    Tensor kernel = g.weight(name + ".weight");
    if (g.wrong("kernel-reversed")) kernel = reversed(g, kernel);
    if (g.wrong("kernel-axes-swapped")) kernel = transposed(g, kernel);
    int in_time = 1, in_frequency = 1;
    if (g.wrong("convolution-unpadded")) in_time = 0;
    if (g.wrong("convolution-shifted")) {
        x = NODE(ggml_pad_ext, x, 2, 0, 0, 0, 0, 0, 0, 0);
        in_time = 0;
    }
    if (g.wrong("same-padding")) {
        x = NODE(ggml_pad_ext, x, x->ne[0] % 2, 1, x->ne[1] % 2, 1, 0, 0, 0, 0);
        in_time = in_frequency = 0;
    }
    if (g.wrong("convolution-padding")) {
        for (int axis = 0; axis < 2; ++axis) {
            x = NODE(ggml_pad_reflect_1d, x, 1, 1);
            x = transposed(g, x);
        }
        in_time = in_frequency = 0;
    }
    x = NODE(ggml_conv_2d, kernel, x, 2, 2, in_time, in_frequency, 1, 1);
    Tensor bias = NODE(ggml_reshape_3d, g.weight(name + ".bias"), 1, 1, x->ne[2]);
    return NODE(ggml_add, x, bias);
}

// [mels, frames, chunks] to [channels, rows, chunks].
Tensor convolved(Graph& g, Tensor x) {
    x = NODE(ggml_permute, x, 1, 0, 3, 2);
    x = NODE(ggml_cont, x);
    for (int n = 0; n < 3; ++n) x = gelu(g, convolution(g, "enc.conv." + std::to_string(n), x));
    if (g.wrong("flatten-order")) {
        x = NODE(ggml_permute, x, 2, 1, 0, 3);
    } else {
        x = NODE(ggml_permute, x, 2, 0, 1, 3);
    }
    x = NODE(ggml_cont_3d, x, x->ne[0] * x->ne[1], x->ne[2], x->ne[3]);
    return linear(g, "enc.conv_out", x);
}

// The last chunk is convolved at its own length.
Tensor ragged(Graph& g, Tensor mel, int64_t size) {
    const int64_t whole = mel->ne[1] / size * size;
    Tensor x = convolved(g, chunked(g, first_rows(g, mel, whole), size));
    Tensor last = NODE(ggml_view_2d, mel, mel->ne[0], mel->ne[1] - whole, mel->nb[1], whole * mel->nb[1]);
    last = convolved(g, last);
    last = NODE(ggml_pad, last, 0, x->ne[1] - last->ne[1], 0, 0);
    return NODE(ggml_concat, x, last, 2);
}

Tensor subsample(Graph& g, Tensor mel) {
    const int size = g.wrong("chunk-size") ? g.model.encoder("n_window") : chunk_frames(g);
    if (g.wrong("ragged-chunk")) return ragged(g, mel, size);
    return convolved(g, g.wrong("not-chunked") ? mel : chunked(g, mel, size));
}

Tensor positioned(Graph& g, Tensor x, int64_t frames) {
    const int64_t width = x->ne[0], rows = x->ne[1], all = rows * x->ne[2];
    if (g.wrong("positions-run-on")) x = NODE(ggml_reshape_2d, x, width, all);
    if (!g.wrong("positions-missing")) {
        Tensor positions = sinusoids(g, 0, x->ne[1], width);
        if (g.wrong("positions-scaled")) positions = NODE(ggml_scale, positions, 2);
        x = NODE(ggml_add, x, positions);
    }
    x = NODE(ggml_reshape_2d, x, width, all);
    if (g.wrong("padding-not-trimmed")) return x;
    int64_t kept = frames / chunk_frames(g) * rows + divided_up(frames % chunk_frames(g), 8);
    if (g.wrong("padding-partly-trimmed")) ++kept;
    return first_rows(g, x, std::min(kept, all));
}

Tensor visible_keys(Graph& g, int64_t rows) {
    const int chunks = g.model.encoder("n_window_infer") / chunk_frames(g);
    const int window = g.wrong("attention-option") ? chunks * divided_up(chunk_frames(g), 8) : rows;
    const int keys = g.wrong("last-keys-hidden") ? rows - 1 : rows;
    const bool causal = g.wrong("causal-mask");
    return mask(g, rows, [&](int query, int key) {
        return key / window == query / window && key < keys && (!causal || key <= query);
    });
}

Tensor attention(Graph& g, Heads heads) {
    auto [q, k, v] = heads;
    const int64_t width = q->ne[0] * q->ne[1], rows = q->ne[2];
    const float scale = 1 / std::sqrt(float(q->ne[0]));
    if (g.wrong("padding-visible")) {
        k = NODE(ggml_pad, k, 0, 0, GGML_PAD(rows, 256) - rows, 0);
        v = NODE(ggml_pad, v, 0, 0, GGML_PAD(rows, 256) - rows, 0);
    }
    q = NODE(ggml_permute, q, 0, 2, 1, 3);
    k = NODE(ggml_permute, k, 0, 2, 1, 3);
    v = NODE(ggml_permute, v, 1, 2, 0, 3);
    v = NODE(ggml_cont, v);
    if (g.wrong("softmax-axis")) std::swap(q, k);
    Tensor x = NODE(ggml_mul_mat, PAIR(k, q));
    Tensor hidden = visible_keys(g, rows);
    x = NODE(ggml_soft_max_ext, x, hidden, FLOAT(scale), 0);
    if (g.wrong("softmax-axis")) x = transposed(g, x);
    x = NODE(ggml_mul_mat, v, x);
    if (g.wrong("heads-interleaved")) {
        x = NODE(ggml_permute, x, 1, 2, 0, 3);
    } else {
        x = NODE(ggml_permute, x, 0, 2, 1, 3);
    }
    return NODE(ggml_cont_2d, x, width, rows);
}

}  // namespace

Tensor qwen3_asr(Graph& g, Tensor mel) {
    Tensor x = step(g, "subsample_out", mel, [&](Tensor h) { return subsample(g, h); });
    x = step(g, "pos_add_out", x, [&](Tensor h) { return positioned(g, h, mel->ne[1]); });
    for (int i = 0; i < g.model.encoder("n_layers"); ++i) {
        const std::string n = std::to_string(i);
        x = step(g, "block_" + n + "_out", x, [&](Tensor h) {
            return gelu_block(g, "enc.blocks." + n, h, [&](Heads heads) { return attention(g, heads); });
        });
    }
    x = step(g, "ln_post_out", x, [&](Tensor h) { return layer_norm(g, "enc.ln_post", h); });
    return step(g, "proj_out", x,
                [&](Tensor h) { return linear(g, "enc.proj2", gelu(g, linear(g, "enc.proj1", h))); });
}
