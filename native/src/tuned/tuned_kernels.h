// The tuned routines as ggml custom operations.
#pragma once

#include "kernels.h"
#include "packing.h"

namespace engine {

class TunedKernels : public Kernels {
public:
    TunedKernels(const Device& device, bool flash, int threads);

    std::string name() const override { return text("tuned (", routines_.name, ")"); }

    Tensor linear(Scope m, Tensor x, const Out& out) override;
    Tensor convolution(Scope m, Tensor x, const Convolution& shape, const Out& out) override;
    Tensor layer_norm(Scope m, Tensor x, float epsilon) override;
    Tensor attention(Scope m, Tensor q, Tensor k, Tensor v, const Attention& shape) override;
    Tensor fsmn(Scope m, Tensor v, const Memory& shape, Tensor residual) override;
    Tensor log_softmax(Scope m, Tensor x) override;

private:
    // Writes task `i` of the result `y`.
    using Task = std::function<void(float* y, int64_t i, void* scratch)>;
    // Builds the same function from stock operations. That is how a kernel says what it computes.
    using Stock = std::function<Tensor()>;

    Tensor operation(Scope m, Work work, const Stock& stock, const Shape& shape, std::vector<Tensor> inputs,
                     int64_t tasks, Task task);
    const tuned::PackedMatrix& packed(Scope m, const Shape& shape);
    Tensor product(Scope m, const tuned::PackedMatrix& weights, Tensor x, const Out& out,
                   std::vector<tuned::Patch> patches, const Stock& stock);

    Kernels stock_;
    const tuned::Routines& routines_;
    int threads_;
    tuned::AlignedBytes scratch_;
    std::map<std::string, tuned::PackedMatrix> matrices_;
    std::map<std::string, std::vector<float>> filters_;
};

}  // namespace engine
