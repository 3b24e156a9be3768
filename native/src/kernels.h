// How layers become ggml nodes. This class uses stock operations, which run on every backend; the tuned CPU
// kernels override it.
#pragma once

#include <optional>
#include <set>

#include "layers.h"
#include "rounding.h"

namespace engine {

class Kernels {
public:
    Kernels(const Device& device, bool flash, bool f16_sums = false)
        : device_(device), wants_flash_(flash), wants_f16_sums_(f16_sums), flash_(flash) {}
    virtual ~Kernels() = default;

    virtual std::string name() const { return "stock"; }
    // These are known once a graph has been built.
    std::string precision() const { return text(precision_name(precision_), f16_sums_ ? "+sums" : ""); }
    bool flash() const { return flash_; }

    virtual Tensor linear(Scope m, Tensor x, const Out& out);
    // One product on a GPU, where the weights are of one type; the results are then columns of it.
    std::vector<Tensor> linears(Scope m, Tensor x, const std::vector<Projection>& projections);
    virtual Tensor convolution(Scope m, Tensor x, const Convolution& shape, const Out& out);
    virtual Tensor layer_norm(Scope m, Tensor x, float epsilon);
    virtual Tensor attention(Scope m, Tensor q, Tensor k, Tensor v, const Attention& shape);
    virtual Tensor fsmn(Scope m, Tensor v, const Memory& shape, Tensor residual);
    virtual Tensor log_softmax(Scope m, Tensor x);

protected:
    void rounds_to(Precision precision) { precision_ = std::max(precision_, precision); }

private:
    struct Flash {
        Precision precision;
        Sums sums;
    };

    bool must_ask_for_f32_sums(Tensor weights, Tensor x);
    Tensor product(Scope m, Tensor weights, Tensor x);
    Tensor flash_attention(Scope m, Tensor q, Tensor k, Tensor v, Tensor mask);
    Tensor manual_attention(Scope m, Tensor q, Tensor k, Tensor v, Tensor mask);

    const Device& device_;
    bool wants_flash_, wants_f16_sums_;
    bool flash_;  // off once any attention has had to be manual
    bool f16_sums_ = false;
    Precision precision_ = Precision::f32;
    std::set<ggml_type> known_types_;   // already counted in the precision
    std::map<int64_t, Flash> flashes_;  // by head width
    std::optional<bool> sums_unasked_;
};

}  // namespace engine
