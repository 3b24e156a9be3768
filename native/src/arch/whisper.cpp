// Whisper's encoder: two convolutions, stored positions, pre-norm blocks.
#include "architecture.h"
#include "frontend.h"

namespace engine {
namespace {

class Whisper : public Architecture {
public:
    explicit Whisper(ModelFile& file) : log_mel_(file) {
        const Metadata settings(file, "stt.whisper.encoder.");
        settings.expect_word("activation", "gelu");
        settings.integer("num_mel_bins", log_mel_.width(), log_mel_.width());
        layers_ = settings.integer("n_layers");
        width_ = settings.integer("d_model");
        heads_ = settings.divisor("n_heads", width_);
        hidden_ = settings.integer("ffn_dim");
        positions_ = settings.integer("max_source_positions");
    }

    int64_t feature_width() const override { return log_mel_.width(); }
    int64_t window_samples() const override { return 2 * positions_ * log_mel_.hop(); }
    std::vector<float> features(const float* samples, int64_t count, int threads) const override {
        return log_mel_(samples, count, window_samples(), threads);
    }

    void build(Scope root, Tensor mel, const Segments& frames, const Options&) const override {
        for (int64_t count : frames)
            if (count % 2 != 0 || count > 2 * positions_)
                fail("whisper takes an even number of mel frames, at most ", 2 * positions_, ", not ", count,
                     ".");
        const Scope m = root["enc"];
        const Convolution first{frames, 1}, second{frames, 2};
        const Segments rows = second.out_widths();
        const Out conv_out = Out(width_).then(Activation::gelu);

        Tensor x = m.tap("mel_in", mel, frames);
        x = m.tap("conv1_out", convolution(m["conv"][0], x, first, conv_out), frames);
        x = m.tap("conv2_out", convolution(m["conv"][1], x, second, conv_out), rows);
        Tensor table = m.floats("pos_emb.weight", {positions_, width_});
        x = ggml_add(m, x, m.tap("pos_emb", gather(m, table, positions(rows)), rows));
        m.tap("embed_out", x, rows);

        Block block{{rows, heads_}, hidden_, Activation::gelu};
        block.key_bias = false;
        for (int i = 0; i < layers_; ++i) {
            x = m.tap(text("block_", i, "_out"), transformer_block(m["blocks"][i], x, block), rows);
            if (i == 0) m.alias("block0_out");
        }
        m.alias("block_last_out");
        m.tap("final_out", layer_norm(m["final_norm"], x), rows);
    }

private:
    LogMel log_mel_;
    int64_t layers_, width_, heads_, hidden_, positions_;
};

}  // namespace

std::unique_ptr<Architecture> open_whisper(ModelFile& file) { return std::make_unique<Whisper>(file); }

}  // namespace engine
