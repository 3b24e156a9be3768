#include "sanm.h"

#include <cmath>

namespace engine {

Sanm::Sanm(ModelFile& file, const std::string& prefix) : fbank_(file) {
    const Metadata settings(file, prefix);
    settings.expect_word("attention_type", "sanm");
    settings.integer("d_input", fbank_.width(), fbank_.width());
    blocks_ = settings.integer("n_blocks");
    tp_blocks_ = settings.integer("tp_blocks", 0);
    width_ = settings.integer("d_model");
    heads_ = settings.divisor("n_heads", width_);
    hidden_ = settings.integer("d_ff");
    kernel_size_ = settings.integer("kernel_size", 1, 255);
    if (kernel_size_ % 2 == 0)
        file.refuse("key '", prefix, "kernel_size' is ", kernel_size_, ", but must be odd");
    left_ = kernel_size_ / 2 + settings.integer("sanm_shift", 0, kernel_size_ / 2);
}

Tensor Sanm::block(Scope m, Tensor x, const Segments& rows) const {
    Tensor qkv = linear(m["attn.qkv"], layer_norm(m["norm_attn"], x), Out(3 * width_));
    Tensor q = columns(m, qkv, 0, width_), k = columns(m, qkv, width_, width_),
           v = columns(m, qkv, 2 * width_, width_);
    // The first block changes the width, so it has no residual.
    Tensor memory = fsmn(m["attn.fsmn"], v, {rows, kernel_size_, left_}, x->ne[0] == width_ ? x : nullptr);
    x = linear(m["attn.out"], attention(m, q, k, v, {rows, heads_}), Out(width_).plus(memory));
    return feed_forward(m["ffn"], layer_norm(m["norm_ffn"], x), hidden_, Activation::relu, x);
}

Tensor Sanm::tier(Scope m, const char* name, int64_t count, Tensor x, const Segments& rows) const {
    for (int i = 0; i < count; ++i) {
        x = m.tap(text(name, "_", i, "_out"), block(m[name][i], x, rows), rows);
        if (i == 0) m.alias(text(name, "_first"));
        if (i == count / 2) m.alias(text(name, "_mid"));
        if (i == count - 1) m.alias(text(name, "_last"));
    }
    return x;
}

Tensor Sanm::encode(Scope m, Tensor x, const Segments& rows) const {
    x = ggml_scale(m, x, std::sqrt(float(width_)));
    x = m.tap("embed_out", ggml_add(m, x, sinusoids(m, positions(rows, 1), x->ne[0])), rows);
    x = m.tap("encoders0_0_out", block(m["encoders0"][0], x, rows), rows);
    x = m.tap("after_norm_out", layer_norm(m["after_norm"], tier(m, "encoders", blocks_ - 1, x, rows)), rows);
    return m.tap("tp_norm_out", layer_norm(m["tp_norm"], tier(m, "tp_encoders", tp_blocks_, x, rows)), rows);
}

}  // namespace engine
