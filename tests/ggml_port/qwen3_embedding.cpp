// Qwen3-Embedding: RMS norms, RoPE, and flash attention with grouped heads and a causal mask.
#include "layers.h"

namespace {

Tensor rms_norm(Graph& g, Name name, Tensor x) {
    const float epsilon = g.model.real("qwen3.attention.layer_norm_rms_epsilon");
    x = NODE(ggml_rms_norm, x, FLOAT(epsilon));
    if (g.wrong("norm-not-scaled")) return x;
    Tensor gain = g.weight(name + ".weight");
    if (g.wrong("gain-plus-one")) gain = NODE(ggml_scale_bias, gain, 1, 1);
    return NODE(ggml_mul, x, gain);
}

Tensor rope(Graph& g, Tensor x) {
    if (g.wrong("rope-missing")) return x;
    std::vector<int32_t> counted(x->ne[2]);
    for (size_t i = 0; i < counted.size(); ++i) counted[i] = i;
    Tensor positions = g.integers(counted);
    const int mode = g.wrong("rope-pairing") ? GGML_ROPE_TYPE_NORMAL : GGML_ROPE_TYPE_NEOX;
    const float base = g.wrong("rope-base") ? 10000 : g.model.real("qwen3.rope.freq_base");
    return NODE(ggml_rope_ext, x, positions, nullptr, x->ne[0], mode, 0, FLOAT(base), 1, 0, 1, 32, 1);
}

Tensor normed_and_turned(Graph& g, Name name, Tensor x) {
    if (g.wrong("norm-after-rope")) return rms_norm(g, name, rope(g, x));
    return rope(g, rms_norm(g, name, x));
}

// One head of keys or values for each head of queries. Flash attention needs no such copy.
Tensor repeated(Graph& g, Tensor x, int64_t heads) {
    const int64_t width = x->ne[0], fewer = x->ne[1], rows = x->ne[2];
    if (g.wrong("key-heads-tiled")) return NODE(ggml_repeat_4d, x, width, heads, rows, 1);
    x = NODE(ggml_reshape_4d, x, width, 1, fewer, rows);
    x = NODE(ggml_repeat_4d, x, width, heads / fewer, fewer, rows);
    return NODE(ggml_reshape_3d, x, width, heads, rows);
}

Tensor causal_mask(Graph& g, int64_t rows) {
    const int ahead = g.wrong("causal-mask-off-by-one") ? 1 : 0;
    const int behind = g.wrong("sliding-window") ? 20 : rows;
    const int window = g.wrong("attention-windows") ? 16 : rows;
    const auto visible = [&](int query, int key) {
        return key <= query + ahead && key >= query - behind && key / window == query / window;
    };
    return mask(g, rows, visible, GGML_TYPE_F16);
}

Tensor output_matrix(Graph& g, Name name) {
    Tensor stored = g.weight(name + ".attn_output.weight");
    if (!g.wrong("weight-scaled") && !g.wrong("weight-transposed")) return stored;
    Tensor w = NODE(ggml_cast, stored, GGML_TYPE_F32);
    if (g.wrong("weight-scaled")) return NODE(ggml_scale, w, 1.001f);
    w = NODE(ggml_transpose, w);
    return NODE(ggml_cont_2d, w, stored->ne[0], stored->ne[1]);
}

Tensor attend(Graph& g, Name name, Tensor x) {
    const int heads = g.model.integer("qwen3.attention.head_count");
    const int fewer = g.model.integer("qwen3.attention.head_count_kv");
    Tensor q = split_heads(g, linear(g, name + ".attn_q", x), heads);
    Tensor k = split_heads(g, linear(g, name + ".attn_k", x), fewer);
    Tensor v = split_heads(g, linear(g, name + ".attn_v", x), fewer);
    q = normed_and_turned(g, name + ".attn_q_norm", q);
    k = normed_and_turned(g, name + ".attn_k_norm", k);
    if (g.wrong("key-heads-tiled") || g.wrong("q-and-k-swapped")) {
        k = repeated(g, k, heads);
        v = repeated(g, v, heads);
    }
    if (g.wrong("q-and-k-swapped")) std::swap(q, k);
    x = flash_attention(g, {q, k, v}, causal_mask(g, x->ne[1]));
    Tensor matrix = output_matrix(g, name);
    return NODE(ggml_mul_mat, matrix, x);
}

Tensor feed_forward(Graph& g, Name name, Tensor x) {
    Tensor gate = linear(g, name + ".ffn_gate", x);
    Tensor up = linear(g, name + ".ffn_up", x);
    if (g.wrong("activation")) {
        x = NODE(ggml_reglu_split, gate, up);
    } else if (g.wrong("activation-skipped")) {
        x = NODE(ggml_mul, gate, up);
    } else {
        x = NODE(ggml_swiglu_split, PAIR(gate, up));
    }
    return linear(g, name + ".ffn_down", x);
}

Tensor qwen3_block(Graph& g, int n, Tensor x) {
    const std::string name = "blk." + std::to_string(g.wrong("layers-swapped") ? n + 1 : n);
    return block(g, x,
                 {[&](Tensor h) { return rms_norm(g, name + ".attn_norm", h); },
                  [&](Tensor h) { return attend(g, name, h); }},
                 {[&](Tensor h) { return rms_norm(g, name + ".ffn_norm", h); },
                  [&](Tensor h) { return feed_forward(g, name, h); }});
}

}  // namespace

Tensor qwen3_embedding(Graph& g, Tensor tokens) {
    g.step = "embed_out";
    Tensor x = g.taps[g.step] = NODE(ggml_get_rows, g.weight("token_embd.weight"), tokens);
    for (int n = 0; n < g.model.integer("qwen3.block_count"); ++n) {
        x = step(g, "block_" + std::to_string(n) + "_out", x, [&](Tensor h) { return qwen3_block(g, n, h); });
    }
    return step(g, "hidden_states", x, [&](Tensor h) { return rms_norm(g, "output_norm", h); });
}
