#include "frontend.h"

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <future>
#include <numeric>

#include "fft.h"

namespace engine {
namespace {

constexpr int64_t kRate = 16000, kLongestFrame = 4096, kMostMels = 1024;
constexpr int64_t kFramesPerThread = 256;  // fewer do not pay for starting one

// weight(mel, bin), with each filter's zeros at both ends left out.
template <class Weight>
std::vector<Filter> filter_bank(int64_t mels, int64_t bins, Weight weight) {
    std::vector<Filter> out;
    for (int64_t mel = 0; mel < mels; ++mel) {
        int64_t first = 0, end = bins;
        while (first < end && weight(mel, first) == 0) ++first;
        while (first < end && weight(mel, end - 1) == 0) --end;
        out.push_back({first, {}});
        for (int64_t bin = first; bin < end; ++bin) out.back().weights.push_back(weight(mel, bin));
    }
    return out;
}

double triangle(double x, double left, double centre, double right) {
    return std::max(0.0, std::min((x - left) / (centre - left), (right - x) / (right - centre)));
}

// Slaney's scale is linear up to 1 kHz (mel 15) and logarithmic above; each triangle has unit area.
std::vector<Filter> slaney_filters(int64_t mels, int64_t fft_length) {
    const double step = std::log(6.4) / 27, top = 15 + std::log(kRate / 2000.0) / step;
    std::vector<double> edges;
    for (int64_t i = 0; i < mels + 2; ++i) {
        const double mel = top * double(i) / double(mels + 1);
        edges.push_back(mel < 15 ? mel * 200 / 3 : 1000 * std::exp((mel - 15) * step));
    }
    return filter_bank(mels, fft_length / 2 + 1, [&](int64_t i, int64_t bin) {
        const double hertz = double(bin * kRate) / double(fft_length);
        return triangle(hertz, edges[i], edges[i + 1], edges[i + 2]) * 2 / (edges[i + 2] - edges[i]);
    });
}

// Kaldi's triangles are linear in mel, not in hertz, and start at 20 Hz.
std::vector<Filter> kaldi_filters(int64_t mels, int64_t fft_length) {
    const auto mel = [](double hertz) { return 1127 * std::log1p(hertz / 700); };
    const double low = mel(20), step = (mel(kRate / 2) - low) / double(mels + 1);
    return filter_bank(mels, fft_length / 2, [&](int64_t i, int64_t bin) {
        const double left = low + double(i) * step;
        return triangle(mel(double(bin * kRate) / double(fft_length)), left, left + step, left + 2 * step);
    });
}

// ln(max(filtered power, floor)) for each frame. `fill(t, frame)` writes frame t, windowed.
template <class Fill>
std::vector<double> log_energies(int64_t frames, int64_t fft_length, const std::vector<Filter>& filters,
                                 double floor, int threads, Fill fill) {
    constexpr int64_t lanes = PowerSpectrum::kFrames;
    std::vector<double> out(frames * filters.size(), std::log(floor));
    std::atomic<int64_t> next{0};
    const auto work = [&] {
        PowerSpectrum spectrum(fft_length);
        std::vector<double> frame(fft_length), group(fft_length * lanes), power((fft_length / 2 + 1) * lanes);
        for (int64_t start; (start = next.fetch_add(lanes)) < frames;) {
            const int64_t count = std::min(lanes, frames - start);
            for (int64_t f = 0; f < count; ++f) {
                fill(start + f, frame.data());
                for (int64_t i = 0; i < fft_length; ++i) group[i * lanes + f] = frame[i];
            }
            if (std::all_of(group.begin(), group.end(), [](double x) { return x == 0; }))
                continue;  // padding
            spectrum(group.data(), power.data());
            for (size_t mel = 0; mel < filters.size(); ++mel) {
                double energy[lanes] = {};
                const double* bin = power.data() + filters[mel].first * lanes;
                for (double weight : filters[mel].weights)
                    for (double& sum : energy) sum += weight * *bin++;
                for (int64_t f = 0; f < count; ++f)
                    out[(start + f) * filters.size() + mel] = std::log(std::max(energy[f], floor));
            }
        }
    };
    std::vector<std::future<void>> helpers;
    for (int64_t i = 1; i < std::min<int64_t>(threads, frames / kFramesPerThread); ++i)
        helpers.push_back(std::async(std::launch::async, work));
    work();
    for (auto& helper : helpers) helper.get();
    return out;
}

}  // namespace

LogMel::LogMel(ModelFile& file) {
    const Metadata settings(file, "stt.frontend.");
    settings.integer("sample_rate", kRate, kRate);
    settings.expect_word("type", "mel");
    settings.expect_word("window", "hann_periodic");
    settings.expect_word("pad_mode", "reflect");
    settings.expect_flag("center", true);
    settings.expect_real("dither", 0);
    settings.expect_real("pre_emphasis", 0);
    const int64_t mels = settings.integer("num_mels", 1, kMostMels);
    const int64_t length = settings.integer("n_fft", 2, kLongestFrame), bins = length / 2 + 1;
    if (length % 2 != 0) file.refuse("key 'stt.frontend.n_fft' is ", length, ", but must be even");
    settings.integer("win_length", length, length);
    hop_ = settings.integer("hop_length", 16, kLongestFrame);

    if (file.has_tensor("frontend.window")) {
        const auto stored = file.floats(file.tensor("frontend.window", {length}));
        window_.assign(stored.begin(), stored.end());
    } else {
        for (int64_t i = 0; i < length; ++i)
            window_.push_back(0.5 - 0.5 * std::cos(2 * M_PI * double(i) / double(length)));
    }
    if (file.has_tensor("frontend.mel_filterbank")) {
        const auto stored = file.floats(file.tensor("frontend.mel_filterbank", {mels, bins}));
        filters_ =
            filter_bank(mels, bins, [&](int64_t mel, int64_t bin) { return stored[mel * bins + bin]; });
    } else {
        settings.expect_word("mel_norm", "slaney");
        settings.expect_real("f_min", 0);
        settings.expect_real("f_max", kRate / 2);
        filters_ = slaney_filters(mels, length);
    }
}

std::vector<float> LogMel::operator()(const float* samples, int64_t count, int64_t at_least,
                                      int threads) const {
    const int64_t length = int64_t(window_.size()), padded = std::max(count, at_least);
    const auto mel =
        log_energies(padded / hop_, length, filters_, 1e-10, threads, [&](int64_t t, double* frame) {
            for (int64_t i = 0; i < length; ++i) {
                int64_t at = std::abs(t * hop_ + i - length / 2);  // centred, and reflected at both ends
                if (at >= padded) at = std::abs(2 * (padded - 1) - at);
                frame[i] = at < count ? window_[i] * samples[at] : 0;
            }
        });
    const double to_log10 = 1 / std::log(10.0);
    const double floor = *std::max_element(mel.begin(), mel.end()) * to_log10 - 8;
    std::vector<float> out(mel.size());
    for (size_t i = 0; i < mel.size(); ++i) out[i] = float((std::max(mel[i] * to_log10, floor) + 4) / 4);
    return out;
}

KaldiFbank::KaldiFbank(ModelFile& file) {
    const Metadata settings(file, "stt.frontend.");
    settings.integer("sample_rate", kRate, kRate);
    settings.expect_word("type", "kaldi_fbank_lfr");
    settings.expect_word("window", "hamming");
    settings.expect_word("fbank_style", "kaldi_htk");
    settings.expect_flag("snip_edges", true);
    settings.expect_real("dither", 0);
    const int64_t length = settings.integer("win_length", 2, kLongestFrame);
    hop_ = settings.integer("hop_length", 16, kLongestFrame);
    stack_ = settings.integer("lfr_m", 1, 64);
    skip_ = settings.integer("lfr_n", 1, 64);
    gain_ = settings.flag("upscale_samples", true) ? 32768 : 1;
    for (fft_length_ = 2; fft_length_ < length;) fft_length_ *= 2;
    for (int64_t i = 0; i < length; ++i)
        window_.push_back(0.54 - 0.46 * std::cos(2 * M_PI * double(i) / double(length - 1)));
    filters_ = kaldi_filters(settings.integer("num_mels", 1, kMostMels), fft_length_);

    if (settings.word("normalize") == "none") {
        shift_.assign(width(), 0);
        scale_.assign(width(), 1);
    } else {
        settings.expect_word("normalize", "per_feature");
        shift_ = file.floats(file.tensor("frontend.cmvn.shift", {width()}));
        scale_ = file.floats(file.tensor("frontend.cmvn.scale", {width()}));
    }
}

std::vector<float> KaldiFbank::operator()(const float* samples, int64_t count, int threads) const {
    const int64_t length = int64_t(window_.size()), mels = int64_t(filters_.size());
    if (count < length)
        fail("the audio is too short: ", count, " samples, and one frame takes ", length, ".");
    const int64_t frames = 1 + (count - length) / hop_;
    const auto mel =
        log_energies(frames, fft_length_, filters_, FLT_EPSILON, threads, [&](int64_t t, double* frame) {
            const float* x = samples + t * hop_;
            const double mean = std::reduce(x, x + length, 0.0, std::plus<double>()) / double(length);
            for (int64_t i = 0; i < length; ++i)  // pre-emphasis; the first sample is its own predecessor
                frame[i] = gain_ * window_[i] * ((x[i] - mean) - 0.97 * (x[i ? i - 1 : 0] - mean));
        });
    std::vector<float> out;
    out.reserve((frames / skip_ + 1) * width());
    for (int64_t centre = 0; centre < frames; centre += skip_)
        for (int64_t j = 0; j < stack_; ++j) {
            const double* frame =
                &mel[std::clamp<int64_t>(centre - (stack_ - 1) / 2 + j, 0, frames - 1) * mels];
            for (int64_t i = 0; i < mels; ++i)
                out.push_back(float((frame[i] + shift_[j * mels + i]) * scale_[j * mels + i]));
        }
    return out;
}

}  // namespace engine
