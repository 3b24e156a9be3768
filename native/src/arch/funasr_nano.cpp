// Fun-ASR-Nano: the SAN-M encoder, and the adaptor that feeds its language model.
#include "sanm.h"

namespace engine {
namespace {

class FunAsrNano : public Sanm {
public:
    explicit FunAsrNano(ModelFile& file) : Sanm(file, "stt.funasr_nano.encoder.") {
        const Metadata settings(file, "stt.funasr_nano.adaptor.");
        settings.expect_word("activation", "relu");
        blocks_ = settings.integer("n_blocks", 0);
        width_ = settings.integer("llm_dim");
        heads_ = settings.divisor("n_heads", width_);
        settings.expect_integer("d_head", width_ / heads_);
        projector_hidden_ = settings.integer("pre_ffn_dim");
        block_hidden_ = settings.integer("block_ffn_dim");
        joined_ = settings.integer("downsample_rate", 1, 64);
        epsilon_ = float(settings.positive("layer_norm_eps"));
        low_frame_rate_ = settings.flag("use_low_frame_rate", true);
    }

    int64_t decoder_tokens(int64_t rows) const override { return low_frame_rate_ ? (rows + 7) / 8 : rows; }

    void build(Scope root, Tensor features, const Segments& frames, const Options&) const override {
        Tensor x = encode(root["enc"], root.tap("frontend_out", features, frames), frames);
        root.alias("adaptor.enc_in");

        const Scope m = root["adaptor"];
        Segments rows;
        for (int64_t count : frames) rows.push_back((count + joined_ - 1) / joined_);
        if (joined_ > 1) x = join_neighbours(m, x, frames, rows);
        x = m.tap("adaptor.linear1.out", linear(m["linear1"], x, Out(projector_hidden_)), rows);
        x = m.tap("adaptor.linear2.out", linear(m["linear2"], relu(m, x), Out(width_)), rows);
        const Block block{{rows, heads_}, block_hidden_, Activation::relu, epsilon_};
        for (int i = 0; i < blocks_; ++i)
            x = m.tap(text("adaptor.blocks.", i, ".out"), transformer_block(m["blocks"][i], x, block), rows);
        m.tap("adaptor.out", x, rows);
    }

private:
    // Each `joined_` rows become one; an utterance's last is filled up with zeros.
    Tensor join_neighbours(Scope m, Tensor x, const Segments& frames, const Segments& rows) const {
        std::vector<int32_t> order;
        int64_t first = 0;
        for (size_t i = 0; i < frames.size(); first += frames[i++])
            for (int64_t t = 0; t < rows[i] * joined_; ++t)
                order.push_back(int32_t(t < frames[i] ? first + t : x->ne[1]));
        return ggml_reshape_2d(m, gather(m, x, order), x->ne[0] * joined_, total(rows));
    }

    int64_t blocks_, width_, heads_, projector_hidden_, block_hidden_, joined_;
    float epsilon_;
    bool low_frame_rate_;
};

}  // namespace

std::unique_ptr<Architecture> open_funasr_nano(ModelFile& file) { return std::make_unique<FunAsrNano>(file); }

}  // namespace engine
