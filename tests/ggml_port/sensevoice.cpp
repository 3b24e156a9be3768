// SenseVoice: a joined QKV, a depthwise convolution beside attention, and operations in place.
#include <cmath>

#include "layers.h"

namespace {

Tensor prefix(Graph& g, Name tap, std::vector<std::string> names) {
    g.step = tap;
    if (g.wrong("language-option")) names = {"lang_zh"};
    if (g.wrong("itn-option")) names = {"withitn"};
    std::vector<int32_t> ids;
    for (Name name : names) ids.push_back(g.model.integer("stt.sensevoice.special." + name));
    Tensor rows = g.integers(ids);
    return g.taps[tap] = NODE(ggml_get_rows, g.weight("enc.embed.weight"), rows);
}

Tensor embed(Graph& g, Tensor x) {
    const float scale = std::sqrt(float(g.model.encoder("d_model")));
    if (!g.wrong("input-scale")) x = NODE(ggml_scale, x, FLOAT(scale));
    Tensor positions = sinusoids(g, 1, x->ne[1], x->ne[0]);
    return NODE(ggml_add, PAIR(x, positions));
}

Tensor memory(Graph& g, Name name, Tensor v) {
    if (g.wrong("fsmn-dropped")) return v;
    Tensor stored = g.weight(name + ".weight");
    const int64_t size = stored->ne[0], width = v->ne[0], rows = v->ne[1];
    Tensor kernel = NODE(ggml_reshape_4d, stored, size, 1, 1, width);
    if (kernel->type != GGML_TYPE_F32) kernel = NODE(ggml_cast, kernel, GGML_TYPE_F32);
    Tensor x = NODE(ggml_transpose, v);
    x = NODE(ggml_cont_3d, x, rows, 1, width);
    x = NODE(ggml_conv_2d_dw_direct, kernel, x, 1, 1, size / 2, 0, 1, 1);
    x = NODE(ggml_permute, x, 1, 2, 0, 3);
    x = NODE(ggml_cont, x);
    if (g.wrong("fsmn-skip-dropped")) return x;
    return NODE(ggml_add, PAIR(x, v));
}

// Keys from row `keys` on are padding.
Tensor attend(Graph& g, Name name, Tensor x, int64_t keys) {
    Tensor qkv = linear(g, name + ".qkv", x);
    const int64_t width = qkv->ne[0] / 3, rows = qkv->ne[1], heads = g.model.encoder("n_heads");
    const int64_t depth = width / heads;
    const size_t head = depth * sizeof(float), part = width * sizeof(float);
    Tensor q = NODE(ggml_view_3d, qkv, depth, rows, heads, qkv->nb[1], head, 0);
    Tensor k = NODE(ggml_view_3d, qkv, depth, rows, heads, qkv->nb[1], head, part);
    Tensor v = NODE(ggml_view_2d, qkv, width, rows, qkv->nb[1], 2 * part);
    v = NODE(ggml_cont, v);

    Tensor scores = NODE(ggml_mul_mat, PAIR(k, q));
    scores = NODE(ggml_scale_inplace, scores, FLOAT(1 / std::sqrt(float(depth))));
    if (Tensor padding = mask(g, rows, [&](int, int key) { return key < keys; })) {
        scores = NODE(ggml_add_inplace, scores, padding);
    }
    scores = NODE(ggml_soft_max_inplace, scores);
    x = NODE(ggml_transpose, v);
    x = NODE(ggml_cont_3d, x, rows, depth, heads);
    x = NODE(ggml_mul_mat, x, scores);
    x = NODE(ggml_permute, x, 0, 2, 1, 3);
    x = NODE(ggml_cont_2d, x, width, rows);
    x = linear(g, name + ".out", x);
    Tensor remembered = memory(g, name + ".fsmn", v);
    return NODE(ggml_add_inplace, PAIR(x, remembered));
}

Tensor feed_forward(Graph& g, Name name, Tensor x) {
    x = linear(g, name + ".fc1", x);
    x = NODE(ggml_relu_inplace, x);
    return linear(g, name + ".fc2", x);
}

Tensor sanm_block(Graph& g, Name name, Tensor x) {
    const int64_t rows = x->ne[1];
    // As in a batch: attention masks the padding, and the convolution does not.
    if (g.wrong("fsmn-leak")) x = NODE(ggml_pad, x, 0, 20, 0, 0);
    x = block(g, x,
              {[&](Tensor h) { return layer_norm(g, name + ".norm_attn", h); },
               [&](Tensor h) { return attend(g, name + ".attn", h, rows); }},
              {[&](Tensor h) { return layer_norm(g, name + ".norm_ffn", h); },
               [&](Tensor h) { return feed_forward(g, name + ".ffn", h); }});
    return x->ne[1] == rows ? x : first_rows(g, x, rows);
}

Tensor stack(Graph& g, Name name, int count, Tensor x) {
    for (int i = 0; i < count; ++i) {
        const std::string n = std::to_string(i);
        x = step(g, name + "_" + n + "_out", x,
                 [&](Tensor h) { return sanm_block(g, "enc." + name + "." + n, h); });
    }
    return x;
}

Tensor log_softmax(Graph& g, Tensor x) {
    x = NODE(ggml_soft_max, x);
    if (g.wrong("logarithm-missing")) return x;
    return NODE(ggml_log, x);
}

}  // namespace

Tensor sensevoice(Graph& g, Tensor features) {
    Tensor language = prefix(g, "prefix_lid", {"lang_auto"});
    Tensor event = prefix(g, "prefix_event_emo", {"event_speech", "emotion_neutral"});
    Tensor style = prefix(g, "prefix_textnorm", {"woitn"});
    g.step = "input_with_prefix";
    Tensor x = NODE(ggml_concat, PAIR(language, event), 1);
    x = NODE(ggml_concat, PAIR(x, style), 1);
    x = g.taps[g.step] = NODE(ggml_concat, PAIR(x, features), 1);
    x = step(g, "embed_out", x, [&](Tensor h) { return embed(g, h); });
    x = stack(g, "encoders0", 1, x);
    x = stack(g, "encoders", g.model.encoder("n_blocks") - 1, x);
    x = step(g, "after_norm_out", x, [&](Tensor h) { return layer_norm(g, "enc.after_norm", h); });
    x = stack(g, "tp_encoders", g.model.encoder("tp_blocks"), x);
    x = step(g, "tp_norm_out", x, [&](Tensor h) { return layer_norm(g, "enc.tp_norm", h); });
    x = step(g, "ctc_logits", x, [&](Tensor h) { return linear(g, "ctc.head", h); });
    return step(g, "ctc_log_probs", x, [&](Tensor h) { return log_softmax(g, h); });
}
