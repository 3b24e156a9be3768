// Qwen3-ASR's audio tower: chunks of mel frames through three Conv2d layers, pre-norm blocks, a projector.
#include "architecture.h"
#include "frontend.h"

namespace engine {
namespace {

constexpr int64_t kShortestAudio = 8000;
// The first convolution's output is 6 MB a chunk, so chunks go through a few at a time.
constexpr int64_t kChunksAtOnce = 8;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

class Qwen3Asr : public Architecture {
public:
    explicit Qwen3Asr(ModelFile& file) : log_mel_(file) {
        const Metadata settings(file, "stt.qwen3_asr.encoder.");
        settings.expect_word("activation", "gelu");
        settings.integer("num_mel_bins", log_mel_.width(), log_mel_.width());
        layers_ = settings.integer("n_layers");
        width_ = settings.integer("d_model", 4);
        heads_ = settings.divisor("n_heads", width_);
        hidden_ = settings.integer("ffn_dim");
        channels_ = settings.integer("downsample_hidden");
        output_ = settings.integer("output_dim");
        chunk_ = 2 * settings.integer("n_window", 1, 4096);
        chunk_rows_ = ceil_div(chunk_, 8);
        window_rows_ = settings.integer("n_window_infer", chunk_, INT32_MAX) / chunk_ * chunk_rows_;
    }

    int64_t feature_width() const override { return log_mel_.width(); }
    std::vector<float> features(const float* samples, int64_t count, int threads) const override {
        return log_mel_(samples, count, kShortestAudio, threads);
    }
    std::map<std::string, std::vector<std::string>> options() const override {
        return {{"attention", {"full", "windowed"}}};
    }

    void build(Scope root, Tensor mel, const Segments& frames, const Options& options) const override {
        const bool windowed = options.count("attention") && options.at("attention") == "windowed";
        const Scope m = root["enc"];
        Segments chunks, rows;
        std::vector<int32_t> chunked,
            kept;  // mel rows with each last chunk padded; output rows without that padding
        int64_t first = 0;
        for (int64_t count : frames) {
            const int64_t first_row = total(chunks) * chunk_rows_;
            chunks.push_back(ceil_div(count, chunk_));
            rows.push_back(count / chunk_ * chunk_rows_ + ceil_div(count % chunk_, 8));
            for (int64_t t = 0; t < chunks.back() * chunk_; ++t)
                chunked.push_back(int32_t(t < count ? first + t : mel->ne[1]));
            for (int64_t t = 0; t < rows.back(); ++t) kept.push_back(int32_t(first_row + t));
            first += count;
        }

        Tensor padded = gather(m, m.tap("mel_in", mel, frames), chunked);
        std::vector<Tensor> parts;
        for (int64_t i = 0, n = total(chunks); i < n; i += kChunksAtOnce)
            parts.push_back(
                subsample(m, engine::rows(m, padded, i * chunk_, std::min(kChunksAtOnce, n - i) * chunk_)));
        Tensor x = ggml_reshape_3d(m, join_rows(m, parts), width_, chunk_rows_, total(chunks));
        m.tap("subsample_out", x, chunks, 3);
        x = ggml_add(m, x, sinusoids(m, positions({chunk_rows_}), width_));
        x = m.tap("pos_add_out", gather(m, ggml_reshape_2d(m, x, width_, ggml_nrows(x)), kept), rows);

        const Block block{{windowed ? windows(rows) : rows, heads_}, hidden_, Activation::gelu};
        for (int i = 0; i < layers_; ++i)
            x = m.tap(text("block_", i, "_out"), transformer_block(m["blocks"][i], x, block), rows);
        m.alias("block_last_out");
        x = m.tap("ln_post_out", layer_norm(m["ln_post"], x), rows);
        x = linear(m["proj1"], x, Out(width_).then(Activation::gelu));
        m.tap("proj_out", linear(m["proj2"], x, Out(output_)), rows);
    }

private:
    // Each chunk is an image with one line per mel bin and one column per frame.
    Tensor subsample(Scope m, Tensor mel) const {
        const int64_t count = mel->ne[1] / chunk_;
        Convolution conv{Segments(count, chunk_), 2, /*planar=*/true, /*height=*/mel->ne[0]};
        Tensor x = ggml_cont(m, ggml_transpose(m, ggml_reshape_3d(m, mel, conv.height, chunk_, count)));
        x = ggml_reshape_2d(m, x, 1, ggml_nelements(x));
        for (int i = 0; i < 3; ++i) {
            x = convolution(m["conv"][i], x, conv, Out(channels_).then(Activation::gelu));
            conv.widths = conv.out_widths();
            conv.height = conv.shrunk(conv.height);
        }
        // [chunk, mel, time, channel] -> [chunk, time, channel * mel]
        x = ggml_permute(m, ggml_reshape_4d(m, x, channels_, chunk_rows_, conv.height, count), 1, 2, 0, 3);
        x = ggml_reshape_2d(m, ggml_cont(m, x), channels_ * conv.height, chunk_rows_ * count);
        return linear(m["conv_out"], x, Out(width_).no_bias());
    }

    Segments windows(const Segments& rows) const {
        Segments out;
        for (int64_t count : rows)
            for (; count > 0; count -= window_rows_) out.push_back(std::min(count, window_rows_));
        return out;
    }

    LogMel log_mel_;
    int64_t layers_, width_, heads_, hidden_, channels_, output_, chunk_, chunk_rows_, window_rows_;
};

}  // namespace

std::unique_ptr<Architecture> open_qwen3_asr(ModelFile& file) { return std::make_unique<Qwen3Asr>(file); }

}  // namespace engine
