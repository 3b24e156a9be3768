// How layers become ggml nodes. This class uses stock operations, which run on every backend; the tuned CPU
// kernels override it.
#pragma once

#include <set>

#include "layers.h"
#include "rounding.h"

namespace engine {

class Kernels {
public:
    Kernels(const Device& device, bool flash) : device_(device), wants_flash_(flash), flash_(flash) {}
    virtual ~Kernels() = default;

    virtual std::string name() const { return "stock"; }
    // Both are known once a graph has been built.
    Precision precision() const { return precision_; }
    bool flash() const { return flash_; }

    virtual Tensor linear(Scope m, Tensor x, const Out& out);
    virtual Tensor convolution(Scope m, Tensor x, const Convolution& shape, const Out& out);
    virtual Tensor layer_norm(Scope m, Tensor x, float epsilon);
    virtual Tensor attention(Scope m, Tensor q, Tensor k, Tensor v, const Attention& shape);
    virtual Tensor fsmn(Scope m, Tensor v, const Memory& shape, Tensor residual);
    virtual Tensor log_softmax(Scope m, Tensor x);

protected:
    void rounds_to(Precision precision) { precision_ = std::max(precision_, precision); }

private:
    Tensor product(Scope m, Tensor weights, Tensor x);
    Tensor attend(Scope m, Tensor q, Tensor k, Tensor v, bool causal);

    const Device& device_;
    bool wants_flash_;
    bool flash_;  // off once any attention has had to be manual
    Precision precision_ = Precision::f32;
    std::set<ggml_type> known_types_;                               // already counted in the precision
    std::map<int64_t, std::optional<Precision>> flash_precisions_;  // by head width
};

}  // namespace engine
