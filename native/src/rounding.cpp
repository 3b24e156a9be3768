#include "rounding.h"

#include <ggml-cpp.h>

#include <cmath>
#include <random>

#include "error.h"

namespace engine {
namespace {

constexpr int64_t kProbeRows = 72;  // enough for the matrix kernels; two rows take the vector ones

// Runs `build(context, a, b)` on noise, with `a` stored as `type`; with `widen`, as those same values in f32.
template <class Build>
std::vector<float> probe(const Device& device, ggml_type type, bool widen, int64_t width, int64_t rows,
                         Build build) {
    std::minstd_rand dice;
    std::vector<float> noise(width * (kProbeRows + rows));
    for (float& x : noise) x = float(dice()) * 0x1p-29f - 2;
    std::vector<char> stored(ggml_row_size(type, width) * kProbeRows);
    ggml_quantize_chunk(type, noise.data(), stored.data(), 0, kProbeRows, width, nullptr);
    if (type != GGML_TYPE_F32)
        ggml_get_type_traits(type)->to_float(stored.data(), noise.data(), width * kProbeRows);

    const ggml_backend_ptr backend = device.start(1);
    const ggml_context_ptr context(
        ggml_init({8 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
    ggml_tensor* a = ggml_new_tensor_2d(context.get(), widen ? GGML_TYPE_F32 : type, width, kProbeRows);
    ggml_tensor* b = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, width, rows);
    ggml_tensor* y = build(context.get(), a, b);
    if (!device.supports(y)) return {};
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(context.get(), backend.get()));
    if (!buffer) fail(device.name(), " is out of memory. Free some, or choose another device.");
    ggml_backend_tensor_set(a, widen ? static_cast<void*>(noise.data()) : stored.data(), 0, ggml_nbytes(a));
    ggml_backend_tensor_set(b, &noise[width * kProbeRows], 0, ggml_nbytes(b));
    ggml_cgraph* graph = ggml_new_graph(context.get());
    ggml_build_forward_expand(graph, y);
    if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) return {};
    std::vector<float> out(ggml_nelements(y));
    ggml_backend_tensor_get(y, out.data(), 0, ggml_nbytes(y));
    return out;
}

// f32 lands about 3e-7 from the CPU's f32, f16 4e-4, and bf16 and q8 beyond 1.5e-3.
template <class Build>
Precision measured(const Device& device, ggml_type type, int64_t width, int64_t rows, Precision allowed,
                   Build build) {
    const auto actual = probe(device, type, false, width, rows, build);
    if (actual.empty()) return allowed;
    const auto expected = probe(Device::find("cpu"), type, true, width, rows, build);
    double error = 0, norm = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
        error += std::pow(actual[i] - expected[i], 2);
        norm += std::pow(expected[i], 2);
    }
    error = std::sqrt(error / norm);
    return error < 1e-5 ? Precision::f32 : error < 8e-4 ? Precision::f16 : allowed;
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
    const auto build = [](ggml_context* context, ggml_tensor* w, ggml_tensor* x) {
        ggml_tensor* y = ggml_mul_mat(context, w, x);
        ggml_mul_mat_set_prec(y, GGML_PREC_F32);
        return y;
    };
    const Precision tall = measured(device, weights, 1024, kProbeRows, allowed, build);
    return tall == allowed ? tall : std::max(tall, measured(device, weights, 1024, 2, allowed, build));
}

Precision flash_precision(const Device& device, int64_t head_width) {
    if (device.is_cpu()) return Precision::f32;
    return measured(device, GGML_TYPE_F32, head_width, kProbeRows, Precision::f16,
                    [&](ggml_context* context, ggml_tensor* kv, ggml_tensor* q) {
                        ggml_tensor* y = ggml_flash_attn_ext(context, q, kv, kv, nullptr,
                                                             1 / std::sqrt(float(head_width)), 0, 0);
                        ggml_flash_attn_ext_set_prec(y, GGML_PREC_F32);
                        return y;
                    });
}

}  // namespace engine
