#include "rounding.h"

#include <ggml-cpp.h>

#include <cmath>
#include <cstdlib>
#include <functional>
#include <random>

#include "error.h"

namespace engine {
namespace {

constexpr int64_t kProbeRows = 72;  // enough for the matrix kernels; two rows take the vector ones
// From the CPU's f32, f32 lands about 3e-7, f16 4e-4, and bf16 and q8 beyond 1.5e-3.
constexpr double kF32Error = 1e-5, kF16Error = 8e-4;

// An operation on two matrices of noise, of which the first is stored as `type`.
struct Probe {
    ggml_type type;
    int64_t width, a_rows, b_rows;
    std::function<ggml_tensor*(ggml_context*, ggml_tensor* a, ggml_tensor* b)> build;

    // With `widen`, `a` holds the same values in f32. Empty if the device cannot run it.
    std::vector<float> run(const Device& device, bool widen) const {
        std::minstd_rand dice;
        std::vector<float> noise(width * (a_rows + b_rows));
        for (float& x : noise) x = float(dice()) * 0x1p-29f - 2;
        std::vector<char> stored(ggml_row_size(type, width) * a_rows);
        ggml_quantize_chunk(type, noise.data(), stored.data(), 0, a_rows, width, nullptr);
        if (type != GGML_TYPE_F32)
            ggml_get_type_traits(type)->to_float(stored.data(), noise.data(), width * a_rows);

        const ggml_backend_ptr backend = device.start(1);
        const ggml_context_ptr context(
            ggml_init({8 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
        ggml_tensor* a = ggml_new_tensor_2d(context.get(), widen ? GGML_TYPE_F32 : type, width, a_rows);
        ggml_tensor* b = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, width, b_rows);
        ggml_tensor* y = build(context.get(), a, b);
        if (!device.supports(y)) return {};
        const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(context.get(), backend.get()));
        if (!buffer) fail(device.name(), " is out of memory. Free some, or choose another device.");
        ggml_backend_tensor_set(a, widen ? static_cast<void*>(noise.data()) : stored.data(), 0,
                                ggml_nbytes(a));
        ggml_backend_tensor_set(b, &noise[width * a_rows], 0, ggml_nbytes(b));
        ggml_cgraph* graph = ggml_new_graph(context.get());
        ggml_build_forward_expand(graph, y);
        if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) return {};
        std::vector<float> out(ggml_nelements(y));
        ggml_backend_tensor_get(y, out.data(), 0, ggml_nbytes(y));
        return out;
    }

    double error(const Device& device) const {
        const auto actual = run(device, false);
        if (actual.empty()) return INFINITY;
        const auto expected = run(Device::find("cpu"), true);
        double squares = 0, norm = 0;
        for (size_t i = 0; i < actual.size(); ++i) {
            squares += std::pow(actual[i] - expected[i], 2);
            norm += std::pow(expected[i], 2);
        }
        return std::sqrt(squares / norm);
    }

    Precision precision(const Device& device, Precision allowed) const {
        const double measured = error(device);
        return measured < kF32Error ? Precision::f32 : measured < kF16Error ? Precision::f16 : allowed;
    }
};

ggml_tensor* multiply(ggml_context* context, ggml_tensor* weights, ggml_tensor* x) {
    ggml_tensor* y = ggml_mul_mat(context, weights, x);
    ggml_mul_mat_set_prec(y, GGML_PREC_F32);
    return y;
}

ggml_tensor* attend(ggml_context* context, ggml_tensor* kv, ggml_tensor* q) {
    ggml_tensor* y = ggml_flash_attn_ext(context, q, kv, kv, nullptr, 1 / std::sqrt(float(q->ne[0])), 0, 0);
    ggml_flash_attn_ext_set_prec(y, GGML_PREC_F32);
    return y;
}

// Keys that are nearly alike, as in silence, make the rounding errors of a running sum add up.
ggml_tensor* attend_to_silence(ggml_context* context, ggml_tensor* kv, ggml_tensor* q) {
    return attend(context, ggml_scale_bias(context, kv, 0.001f, 1.37f), q);
}

}  // namespace

const char* precision_name(Precision precision) {
    constexpr const char* names[] = {"f32", "f16", "bf16", "q8"};
    return names[int(precision)];
}

Precision product_precision(const Device& device, ggml_type weights) {
    // ggml rounds activations to the weights' type at worst, and on a GPU to f16 even for f32 weights.
    const Precision allowed = ggml_is_quantized(weights)  ? Precision::q8
                              : weights == GGML_TYPE_BF16 ? Precision::bf16
                                                          : Precision::f16;
    if (device.is_cpu()) return weights == GGML_TYPE_F32 ? Precision::f32 : allowed;
    if (ggml_quantize_requires_imatrix(weights)) return allowed;
    const Precision tall = Probe{weights, 1024, kProbeRows, kProbeRows, multiply}.precision(device, allowed);
    if (tall == allowed) return tall;
    return std::max(tall, Probe{weights, 1024, kProbeRows, 2, multiply}.precision(device, allowed));
}

std::optional<Precision> flash_precision(const Device& device, int64_t head_width) {
    if (device.is_cpu()) return Precision::f32;

    // With few queries a card would share the keys out among its cores, which shortens the sums.
    const int64_t queries = device.is_software() ? kProbeRows : 8192;
    const Probe long_sum{GGML_TYPE_F32, head_width, 1500, queries, attend_to_silence};
    if (!std::getenv("GGML_PARITY_FORCE_FLASH") && !(long_sum.error(device) < kF16Error)) return std::nullopt;
    return Probe{GGML_TYPE_F32, head_width, kProbeRows, kProbeRows, attend}.precision(device, Precision::f16);
}

}  // namespace engine
