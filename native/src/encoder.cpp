#include "encoder.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "tuned/tuned_kernels.h"

namespace engine {
namespace {

constexpr int64_t kMostSamples = 3600 * 16000;
constexpr int64_t kMostRows = 1 << 22;  // of a whole batch; keeps row numbers far inside int32

std::unique_ptr<Kernels> choose_kernels(const Device& device, const Settings& settings) {
    if (!settings.kernels.empty() && settings.kernels != "tuned" && settings.kernels != "stock")
        fail("unknown kernels '", settings.kernels, "'. Choose tuned or stock.");
    if (settings.kernels == "tuned" && !device.is_cpu())
        fail("the tuned kernels run on the CPU only, not on ", device.name(), ". Choose stock kernels.");
    if (settings.kernels == "stock" || !device.is_cpu())
        return std::make_unique<Kernels>(device, settings.flash, settings.f16_sums);
    return std::make_unique<TunedKernels>(device, settings.flash, settings.threads);
}

std::vector<std::vector<Array>> download(const Plan& plan, size_t utterances) {
    std::vector<std::vector<Array>> out(utterances);
    for (const Tap* tap : plan.wanted) {
        const size_t step = tap->tensor->nb[tap->rank - 1];
        size_t offset = 0;
        for (size_t i = 0; i < utterances; ++i) {
            Shape shape{tap->lengths[i]};
            for (int axis = tap->rank - 2; axis >= 0; --axis) shape.push_back(tap->tensor->ne[axis]);
            const size_t bytes = tap->lengths[i] * step;
            out[i].push_back({shape, std::unique_ptr<float[]>(new float[bytes / sizeof(float)])});
            ggml_backend_tensor_get(tap->tensor, out[i].back().data.get(), offset, bytes);
            offset += bytes;
        }
    }
    return out;
}

// One infinite input spoils a product's whole row, so the first channel tells.
bool overflowed(const std::vector<std::vector<Array>>& result) {
    for (const auto& utterance : result)
        for (const Array& array : utterance) {
            const int64_t rows = array.shape[0] * (array.shape.size() == 3 ? array.shape[1] : 1);
            for (int64_t row = 0; row < rows; ++row)
                if (!std::isfinite(array.data[row * array.shape.back()])) return true;
        }
    return false;
}

}  // namespace

Encoder::Encoder(const std::filesystem::path& path, const Settings& settings)
    : threads_(settings.threads),
      device_(Device::find(settings.device)),
      file_(path),
      registered_(architecture_of(file_)),
      architecture_(registered_.open(file_)),
      weights_(file_),
      kernels_(choose_kernels(device_, settings)),
      executor_(device_, settings.threads) {
    const auto dry_run = build({{2}, {}, {}, false});
    for (const Tap& tap : dry_run->graph.taps) taps_.push_back(tap.name);
    aliases_ = dry_run->graph.aliases;
    file_.refuse_unused_tensors();
    weights_.load(executor_.backend());
}

std::unique_ptr<Plan> Encoder::build(const Key& key) {
    const auto& [lengths, taps, options, rescaled] = key;
    auto plan = std::make_unique<Plan>(weights_, *kernels_);
    plan->graph.rescaled = rescaled;
    const Scope m(plan->graph);
    const int64_t width = architecture_->feature_width();
    plan->input = width ? ggml_new_tensor_2d(m, GGML_TYPE_F32, width, total(lengths))
                        : ggml_new_tensor_1d(m, GGML_TYPE_I32, total(lengths));
    ggml_set_input(plan->input);
    architecture_->build(m, plan->input, lengths, options);
    for (const std::string& name : taps)
        plan->wanted.push_back(
            &plan->graph.taps[std::find(taps_.begin(), taps_.end(), name) - taps_.begin()]);
    return plan;
}

std::string Encoder::resolve(const std::string& tap) const {
    if (aliases_.count(tap)) return aliases_.at(tap);
    if (std::count(taps_.begin(), taps_.end(), tap)) return tap;
    fail(arch(), " has no tap '", tap, "'. Its taps are: ", listed(taps_), ".");
}

void Encoder::check(const Options& options) const {
    const auto known = architecture_->options();
    for (const auto& [name, value] : options) {
        if (!known.count(name)) fail(arch(), " has no option '", name, "'. Leave it at its default.");
        const auto& allowed = known.at(name);
        if (!std::count(allowed.begin(), allowed.end(), value))
            fail("unknown ", name, " '", value, "'. Choose one of: ", listed(allowed), ".");
    }
}

std::vector<float> Encoder::features_of(const Request& request, Segments& lengths) const {
    const int64_t width = architecture_->feature_width(), window = architecture_->window_samples();
    if (width == 0) fail(arch(), " takes tokens, not audio or features.");
    const bool audio = request.kind == Request::Kind::samples;
    std::vector<float> out;
    for (const Input& input : request.inputs) {
        const float* values = static_cast<const float*>(input.data);

        if (!audio && input.width != width)
            fail(arch(), " takes features of shape [time, ", width, "], not [", input.rows, ", ", input.width,
                 "].");
        if (const int64_t most = window ? window : kMostSamples; audio && input.rows > most)
            fail("the audio has ", input.rows, " samples, and one run takes at most ", most,
                 ". Cut it into pieces.");
        const size_t before = out.size();
        if (audio) {
            const std::vector<float> features = architecture_->features(values, input.rows, threads_);
            out.insert(out.end(), features.begin(), features.end());
        } else {
            out.insert(out.end(), values, values + input.rows * width);
        }
        lengths.push_back(int64_t(out.size() - before) / width);
    }
    return out;
}

std::vector<int32_t> Encoder::tokens_of(const Request& request, Segments& lengths) const {
    const int64_t vocabulary = architecture_->vocabulary();
    if (vocabulary == 0) fail(arch(), " takes samples or features, not tokens.");
    std::vector<int32_t> out;
    for (const Input& input : request.inputs) {
        for (int64_t i = 0; i < input.rows; ++i) {
            const int64_t id = static_cast<const int64_t*>(input.data)[i];
            if (id < 0 || id >= vocabulary)
                fail("token id ", id, " is outside the vocabulary of ", vocabulary, ".");
            out.push_back(int32_t(id));
        }
        lengths.push_back(input.rows);
    }
    return out;
}

std::vector<std::vector<Array>> Encoder::run(const Request& request, std::vector<Timing>* profile) {
    if (request.inputs.empty()) fail("the batch is empty.");
    if (request.taps.empty()) fail("no tap was asked for.");
    for (const Input& input : request.inputs)
        if (input.rows == 0) fail("the input is empty.");
    check(request.options);
    Key key{{}, {}, request.options, false};
    auto& [lengths, taps, options, rescaled] = key;
    for (const std::string& tap : request.taps) taps.push_back(resolve(tap));

    const auto started = std::chrono::steady_clock::now();
    const bool is_text = request.kind == Request::Kind::tokens;
    const auto features = is_text ? std::vector<float>() : features_of(request, lengths);
    const auto tokens = is_text ? tokens_of(request, lengths) : std::vector<int32_t>();
    if (total(lengths) > kMostRows)
        fail("the batch has ", total(lengths), " rows, and the limit is ", kMostRows, ". Split it.");
    if (profile && request.kind == Request::Kind::samples)
        profile->push_back({"front end",
                            std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count(),
                            0});

    const std::lock_guard<std::mutex> lock(mutex_);
    const auto attempt = [&] {
        if (prepared_ != key) {
            prepared_.reset();
            executor_.prepare([&] { return build(key); });
            prepared_ = key;
        }
        executor_.run(is_text ? static_cast<const void*>(tokens.data()) : features.data(), profile);
        return download(executor_.plan(), request.inputs.size());
    };
    auto result = attempt();
    // A GPU's f16 inputs end at 65,504. Rescaling them costs time, so it waits until a run has overflowed.
    rescaled = !device_.is_cpu() && overflowed(result);
    return rescaled ? attempt() : std::move(result);
}

std::map<std::string, int> Encoder::cpu_fallbacks() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return executor_.cpu_fallbacks();
}

}  // namespace engine
