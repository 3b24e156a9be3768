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
    std::fill(next_re_.begin(), next_re_.end(), 0);
    std::fill(next_im_.begin(), next_im_.end(), 0);
    for (int64_t p = 0; p < part; ++p)
        for (int64_t j = 0; j < radix; ++j)
            for (int64_t point = p; point < length; point += part) {
                const auto root = roots_[j * point % length * step];
                const double c = root.real(), s = root.imag();
                const double *re = &re_[point * stride], *im = &im_[point * stride];
                double *out_re = &next_re_[(radix * p + j) * stride],
                       *out_im = &next_im_[(radix * p + j) * stride];
#pragma omp simd
                for (int64_t q = 0; q < stride; ++q) {
                    out_re[q] += re[q] * c - im[q] * s;
                    out_im[q] += re[q] * s + im[q] * c;
                }
            }
}

// `pass` for radix 2, whose two outputs share their additions.
void PowerSpectrum::halve(int64_t length, int64_t stride) {
    const int64_t part = length / 2, far = part * stride;
    for (int64_t p = 0; p < part; ++p) {
        const auto root = roots_[p * (2 * half_ / length)];
        const double c = root.real(), s = root.imag();
        const double *re = &re_[p * stride], *im = &im_[p * stride];
        double *out_re = &next_re_[2 * p * stride], *out_im = &next_im_[2 * p * stride];
#pragma omp simd
        for (int64_t q = 0; q < stride; ++q) {
            const double x = re[q] - re[q + far], y = im[q] - im[q + far];
            out_re[q] = re[q] + re[q + far];
            out_im[q] = im[q] + im[q + far];
            out_re[q + stride] = x * c - y * s;
            out_im[q + stride] = x * s + y * c;
        }
    }
}

void PowerSpectrum::operator()(const double* frames, double* power) {
    // Even samples are the real parts and odd samples the imaginary ones.
    for (int64_t i = 0; i < half_; ++i) {
        std::copy_n(frames + 2 * i * kFrames, kFrames, &re_[i * kFrames]);
        std::copy_n(frames + (2 * i + 1) * kFrames, kFrames, &im_[i * kFrames]);
    }
    for (int64_t length = half_, stride = kFrames, radix = 2; length > 1; length /= radix, stride *= radix) {
        while (length % radix != 0) ++radix;
        radix == 2 ? halve(length, stride) : pass(length, radix, stride);
        re_.swap(next_re_);
        im_.swap(next_im_);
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
