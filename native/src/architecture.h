// What an encoder must define. Each one is a file in arch/ and a line in architecture.cpp.
#pragma once

#include "layers.h"

namespace engine {

// Settings of one run, by name: only those that differ from the default.
using Options = std::map<std::string, std::string>;

class Architecture {
public:
    virtual ~Architecture() = default;

    // A speech encoder takes rows of features, and a text encoder takes token ids below its vocabulary size.
    virtual int64_t feature_width() const { return 0; }
    virtual int64_t vocabulary() const { return 0; }
    virtual std::vector<float> features(const float* /*samples*/, int64_t /*count*/, int /*threads*/) const {
        return {};
    }
    // The most samples that one run takes, if the model has a fixed window.
    virtual int64_t window_samples() const { return 0; }
    // The options that `build` reads, with the values allowed.
    virtual std::map<std::string, std::vector<std::string>> options() const { return {}; }
    // How many output rows the model's decoder reads.
    virtual int64_t decoder_tokens(int64_t rows) const { return rows; }

    // Builds the graph from `input`, which holds `lengths[i]` rows or ids of each utterance.
    virtual void build(Scope m, Tensor input, const Segments& lengths, const Options& options) const = 0;
};

struct Registered {
    const char* name;     // on the command line
    const char* in_file;  // general.architecture
    std::unique_ptr<Architecture> (*open)(ModelFile&);
};

const Registered& architecture_of(ModelFile& file);

}  // namespace engine
