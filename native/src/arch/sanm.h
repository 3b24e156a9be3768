// The SAN-M encoder that SenseVoice and Fun-ASR-Nano share: attention with an FSMN memory beside it.
#pragma once

#include "architecture.h"
#include "frontend.h"

namespace engine {

class Sanm : public Architecture {
public:
    int64_t feature_width() const override { return fbank_.width(); }
    std::vector<float> features(const float* samples, int64_t count, int threads) const override {
        return fbank_(samples, count, threads);
    }

protected:
    Sanm(ModelFile& file, const std::string& prefix);

    // From the taps embed_out to tp_norm_out.
    Tensor encode(Scope m, Tensor x, const Segments& rows) const;

private:
    Tensor block(Scope m, Tensor x, const Segments& rows) const;
    Tensor tier(Scope m, const char* name, int64_t count, Tensor x, const Segments& rows) const;

    KaldiFbank fbank_;
    int64_t blocks_, tp_blocks_, width_, heads_, hidden_, kernel_size_, left_;
};

}  // namespace engine
