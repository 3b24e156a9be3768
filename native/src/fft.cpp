#include "fft.h"

#include <algorithm>
#include <cmath>

namespace engine {

PowerSpectrum::PowerSpectrum(int64_t length)
    : half_(length / 2), re_(half_ * kFrames), im_(re_), next_re_(re_), next_im_(re_) {
    for (int64_t k = 0; k < length; ++k)
        roots_.push_back(std::polar(1.0, -2 * M_PI * double(k) / double(length)));
}

// One Stockham pass: splits transforms of `length` points, `stride` values apart, into `radix` shorter ones.
void PowerSpectrum::pass(int64_t length, int64_t radix, int64_t stride) {
    const int64_t part = length / radix, step = 2 * half_ / length;
    for (int64_t p = 0; p < part; ++p)
        for (int64_t j = 0; j < radix; ++j) {
            double* __restrict out_re = &next_re_[(radix * p + j) * stride];
            double* __restrict out_im = &next_im_[(radix * p + j) * stride];
            for (int64_t k = 0; k < radix; ++k) {
                const int64_t point = p + k * part;
                const auto root = roots_[uint32_t(j * point) % uint32_t(length) * step];
                const double c = root.real(), s = root.imag();
                const double* __restrict re = &re_[point * stride];
                const double* __restrict im = &im_[point * stride];
                for (int64_t q = 0; q < stride; ++q) {
                    out_re[q] = (k ? out_re[q] : 0) + (re[q] * c - im[q] * s);
                    out_im[q] = (k ? out_im[q] : 0) + (re[q] * s + im[q] * c);
                }
            }
        }
    re_.swap(next_re_);
    im_.swap(next_im_);
}

void PowerSpectrum::operator()(const double* frames, double* power) {
    // Even samples are the real parts and odd samples the imaginary ones.
    for (int64_t i = 0; i < half_; ++i) {
        std::copy_n(frames + 2 * i * kFrames, kFrames, &re_[i * kFrames]);
        std::copy_n(frames + (2 * i + 1) * kFrames, kFrames, &im_[i * kFrames]);
    }
    for (int64_t length = half_, stride = kFrames, radix = 2; length > 1; length /= radix, stride *= radix) {
        while (length % radix != 0) ++radix;
        pass(length, radix, stride);
    }
    for (int64_t bin = 0; bin <= half_; ++bin) {
        const int64_t a = bin % half_ * kFrames, b = (half_ - bin) % half_ * kFrames;
        const double c = roots_[bin].real(), s = roots_[bin].imag();
        for (int64_t f = 0; f < kFrames; ++f) {
            const double odd_re = im_[a + f] + im_[b + f], odd_im = re_[b + f] - re_[a + f];
            const double re = re_[a + f] + re_[b + f] + odd_re * c - odd_im * s;
            const double im = im_[a + f] - im_[b + f] + odd_re * s + odd_im * c;
            power[bin * kFrames + f] = (re * re + im * im) / 4;
        }
    }
}

}  // namespace engine
