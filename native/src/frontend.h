// From 16 kHz samples to features, in double precision. Features are rows of `width()` floats.
#pragma once

#include "model_file.h"

namespace engine {

// A mel filter: its weights from bin `first` on.
struct Filter {
    int64_t first;
    std::vector<double> weights;
};

// Whisper's log-mel spectrogram, which Qwen3-ASR uses too.
class LogMel {
public:
    explicit LogMel(ModelFile& file);

    int64_t width() const { return int64_t(filters_.size()); }
    int64_t hop() const { return hop_; }
    // Samples are padded with zeros to `at_least` first.
    std::vector<float> operator()(const float* samples, int64_t count, int64_t at_least, int threads) const;

private:
    int64_t hop_;
    std::vector<double> window_;
    std::vector<Filter> filters_;
};

// Kaldi's filter bank, stacked to a low frame rate, with CMVN where the file has it.
class KaldiFbank {
public:
    explicit KaldiFbank(ModelFile& file);

    int64_t width() const { return int64_t(filters_.size()) * stack_; }
    std::vector<float> operator()(const float* samples, int64_t count, int threads) const;

private:
    int64_t hop_, fft_length_, stack_, skip_;
    double gain_;
    std::vector<double> window_;
    std::vector<Filter> filters_;
    std::vector<float> shift_, scale_;
};

}  // namespace engine
