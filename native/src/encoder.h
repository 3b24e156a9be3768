// The engine's entry point: a loaded model that turns a batch of inputs into named tensors.
#pragma once

#include <mutex>
#include <optional>
#include <tuple>

#include "architecture.h"
#include "executor.h"
#include "kernels.h"

namespace engine {

struct Settings {
    std::string device = "cpu";
    int threads = 1;
    bool flash = true;
    bool f16_sums = true;  // whether flash attention is used where it sums in f16
    std::string kernels;   // "tuned", "stock", or empty for the device's best
};

// One utterance: `rows` float samples, rows of `width` float features, or int64 token ids.
struct Input {
    const void* data;
    int64_t rows;
    int64_t width;
};

struct Request {
    enum class Kind { samples, features, tokens } kind;
    std::vector<Input> inputs;
    std::vector<std::string> taps;
    Options options;
};

struct Array {
    Shape shape;
    std::unique_ptr<float[]> data;
};

class Encoder {
public:
    Encoder(const std::filesystem::path& path, const Settings& settings);

    const char* arch() const { return registered_.name; }
    const Architecture& architecture() const { return *architecture_; }
    const std::vector<std::string>& taps() const { return taps_; }
    const Device& device() const { return device_; }
    const Kernels& kernels() const { return *kernels_; }
    std::map<std::string, int> cpu_fallbacks();

    // result[utterance][tap]. Calls from several threads take turns.
    std::vector<std::vector<Array>> run(const Request& request, std::vector<Timing>* profile = nullptr);

private:
    // Everything that shapes a graph: lengths, taps, options, rescaling. An unchanged key reuses it.
    using Key = std::tuple<Segments, std::vector<std::string>, Options, bool>;

    std::unique_ptr<Plan> build(const Key& key);
    std::string resolve(const std::string& tap) const;
    void check(const Options& options) const;
    std::vector<float> features_of(const Request& request, Segments& lengths) const;
    std::vector<int32_t> tokens_of(const Request& request, Segments& lengths) const;

    int threads_;
    Device device_;
    ModelFile file_;
    const Registered& registered_;
    std::unique_ptr<Architecture> architecture_;
    Weights weights_;
    std::unique_ptr<Kernels> kernels_;
    Executor executor_;
    std::vector<std::string> taps_;
    std::map<std::string, std::string> aliases_;
    std::optional<Key> prepared_;
    std::mutex mutex_;
};

}  // namespace engine
