// Qwen3-Embedding, in llama.cpp's layout: RMSNorm, normed and rotated heads, grouped causal attention,
// SwiGLU.
#include <cmath>

#include "architecture.h"

namespace engine {
namespace {

// Both have ne = [head width, 1, rows]. The sines of the first half are negated.
struct Rotation {
    Tensor cos, sin;
};

class Qwen3Embedding : public Architecture {
public:
    explicit Qwen3Embedding(ModelFile& file) : vocabulary_(file.tensor_rows("token_embd.weight")) {
        const Metadata settings(file, "qwen3.");
        settings.expect_word("rope.scaling.type", "none");
        layers_ = settings.integer("block_count");
        context_ = settings.integer("context_length", 2, INT32_MAX);
        width_ = settings.integer("embedding_length");
        hidden_ = settings.integer("feed_forward_length");
        heads_ = settings.integer("attention.head_count");
        key_heads_ = settings.divisor("attention.head_count_kv", heads_);
        head_width_ = settings.integer("attention.key_length", 2, 4096);
        if (head_width_ % 2 != 0)
            file.refuse("key 'qwen3.attention.key_length' is ", head_width_, ", but must be even");
        settings.expect_integer("attention.value_length", head_width_);
        settings.expect_integer("rope.dimension_count", head_width_);
        settings.expect_flag("attention.causal", true);
        base_ = settings.positive("rope.freq_base");
        epsilon_ = float(settings.positive("attention.layer_norm_rms_epsilon"));
    }

    int64_t vocabulary() const override { return vocabulary_; }

    void build(Scope m, Tensor ids, const Segments& rows, const Options&) const override {
        for (int64_t count : rows)
            if (count > context_)
                fail("the text has ", count, " tokens, and the model takes at most ", context_, ".");
        const Rotation rotation = angles(m, positions(rows));
        Tensor x = m.tap("embed_out",
                         ggml_get_rows(m, m.matrix("token_embd.weight", {vocabulary_, width_}), ids), rows);
        for (int i = 0; i < layers_; ++i)
            x = m.tap(text("block_", i, "_out"), block(m["blk"][i], x, rows, rotation), rows);
        m.tap("hidden_states", rms_norm(m["output_norm"], x, epsilon_), rows);
    }

private:
    Tensor block(Scope m, Tensor x, const Segments& rows, const Rotation& rotation) const {
        const Out queries = Out(heads_ * head_width_).no_bias(),
                  keys = Out(key_heads_ * head_width_).no_bias();
        Tensor h = rms_norm(m["attn_norm"], x, epsilon_);
        const auto qkv = linears(m, h, {{"attn_q", queries}, {"attn_k", keys}, {"attn_v", keys}});
        Tensor q = norm_and_rotate(m["attn_q_norm"], qkv[0], rotation);
        Tensor k = norm_and_rotate(m["attn_k_norm"], qkv[1], rotation);
        h = attention(m, q, k, qkv[2], {rows, heads_, key_heads_, /*causal=*/true});
        x = linear(m["attn_output"], h, Out(width_).no_bias().plus(x));

        h = rms_norm(m["ffn_norm"], x, epsilon_);
        Tensor gate = linear(m["ffn_gate"], h, Out(hidden_).no_bias());
        h = ggml_swiglu_split(m, gate, linear(m["ffn_up"], h, Out(hidden_).no_bias()));
        return linear(m["ffn_down"], h, Out(width_).no_bias().plus(x));
    }

    // ggml_rope builds its angles by repeated float32 products, which drift at long positions.
    Rotation angles(Scope m, const std::vector<int32_t>& positions) const {
        const int64_t half = head_width_ / 2, count = int64_t(positions.size());
        std::vector<float> cos(count * head_width_), sin(cos.size());
        for (int64_t k = 0; k < half; ++k) {
            const double frequency = std::pow(base_, -double(k) / double(half));
            for (int64_t i = 0, at = k; i < count; ++i, at += head_width_) {
                cos[at] = cos[at + half] = float(std::cos(positions[i] * frequency));
                sin[at + half] = float(std::sin(positions[i] * frequency));
                sin[at] = -sin[at + half];
            }
        }
        const auto table = [&](const std::vector<float>& values) {
            return ggml_reshape_3d(m, m.constant(GGML_TYPE_F32, values, head_width_), head_width_, 1, count);
        };
        return {table(cos), table(sin)};
    }

    // Channel i of a head turns with channel i + head width / 2.
    Tensor norm_and_rotate(Scope m, Tensor x, const Rotation& rotation) const {
        if (x->view_src) x = ggml_cont(m, x);
        // As a matrix, since CUDA's norm takes at most 65,535 along a third axis.
        Tensor heads =
            rms_norm(m, ggml_reshape_2d(m, x, head_width_, ggml_nelements(x) / head_width_), epsilon_);
        heads = ggml_reshape_3d(m, heads, head_width_, x->ne[0] / head_width_, x->ne[1]);
        Tensor swapped = ggml_roll(m, heads, int(head_width_ / 2), 0, 0, 0);
        Tensor turned = ggml_add(m, ggml_mul(m, swapped, rotation.sin), ggml_mul(m, heads, rotation.cos));
        return ggml_reshape_2d(m, turned, x->ne[0], x->ne[1]);
    }

    int64_t vocabulary_, layers_, context_, width_, hidden_, heads_, key_heads_, head_width_;
    double base_;
    float epsilon_;
};

}  // namespace

std::unique_ptr<Architecture> open_qwen3_embedding(ModelFile& file) {
    return std::make_unique<Qwen3Embedding>(file);
}

}  // namespace engine
