#pragma once

#include <complex>
#include <cstdint>
#include <vector>

namespace engine {

// Power spectra of real frames, by a mixed-radix FFT of half the length. Several frames are transformed side
// by side, so that the innermost loops vectorise.
class PowerSpectrum {
public:
    static constexpr int64_t kFrames = 8;

    explicit PowerSpectrum(int64_t length);  // even

    // frames[sample * kFrames + frame] -> power[bin * kFrames + frame], for length / 2 + 1 bins.
    void operator()(const double* frames, double* power);

private:
    void pass(int64_t length, int64_t radix, int64_t stride);
    void halve(int64_t length, int64_t stride);

    int64_t half_;
    std::vector<std::complex<double>> roots_;  // exp(-2 pi i k / length)
    std::vector<double> re_, im_, next_re_, next_im_;
};

}  // namespace engine
