#include "rounding.h"

#include <ggml-cpp.h>

#include <cmath>
#include <functional>
#include <random>

#include "error.h"
#include "log.h"

namespace engine {
namespace {

// From the CPU's f32, f32 lands about 3e-7, f16 4e-4, and bf16 and q8 beyond 1.5e-3.
constexpr double kF32Error = 1e-5, kF16Error = 8e-4;
// Rounding once for each 16 keys, as the limits for f16 sums assume, lands 5.5e-3 off on `attend_to_silence`.
constexpr double kF16SumsError = 3e-2;
constexpr int64_t kQueries = 72, kKeys = 1500;

// An operation on two matrices of noise, of which the first is stored as `type`.
struct Probe {
    const char* name;
    ggml_type type;
    int64_t width, a_rows, b_rows;
    std::function<ggml_tensor*(ggml_context*, ggml_tensor* a, ggml_tensor* b)> build;
    int64_t copies = 1;  // of `b`, for the device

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
        const ggml_context_ptr owner(
            ggml_init({16 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
        ggml_context* context = owner.get();
        ggml_tensor* a = ggml_new_tensor_2d(context, widen ? GGML_TYPE_F32 : type, width, a_rows);
        ggml_tensor* b = ggml_new_tensor_2d(context, GGML_TYPE_F32, width, b_rows);
        ggml_tensor* y = build(
            context, a, widen || copies == 1 ? b : ggml_repeat_4d(context, b, width, b_rows * copies, 1, 1));
        if (!device.supports(y)) return {};
        const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(context, backend.get()));
        if (!buffer) fail(device.name(), " is out of memory. Free some, or choose another device.");
        ggml_backend_tensor_set(a, widen ? static_cast<void*>(noise.data()) : stored.data(), 0,
                                ggml_nbytes(a));
        ggml_backend_tensor_set(b, &noise[width * a_rows], 0, ggml_nbytes(b));
        ggml_cgraph* graph = ggml_new_graph(context);
        ggml_build_forward_expand(graph, y);
        if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) return {};
        std::vector<float> out(ggml_nelements(y));
        ggml_backend_tensor_get(y, out.data(), 0, ggml_nbytes(y));
        return out;
    }

    // Relative to the CPU's result in f32. With `any_scale`, a factor common to all values does not count.
    double error(const Device& device, bool any_scale = false) const {
        const auto actual = run(device, false);
        if (actual.empty()) return INFINITY;
        const auto expected = run(Device::find("cpu"), true);
        double squares = 0, along = 0, norm = 0;
        for (size_t i = 0; i < actual.size(); ++i) {
            const double wanted = expected[i % expected.size()], off = actual[i] - wanted;
            squares += off * off;
            along += off * wanted;
            norm += wanted * wanted;
        }
        const double found = std::sqrt(std::abs(squares - (any_scale ? along * along / norm : 0)) / norm);
        log_line(text("probe: ", name, ", ", ggml_type_name(type), " ", a_rows, " x ", width, " with ",
                      b_rows, " rows: off by ", found));
        return found;
    }

    Precision precision(const Device& device, Precision allowed) const {
        const double measured = error(device);
        return measured < kF32Error ? Precision::f32 : measured < kF16Error ? Precision::f16 : allowed;
    }
};

ggml_tensor* multiply(ggml_context* context, ggml_tensor* weights, ggml_tensor* x) {
    ggml_tensor* y = ggml_mul_mat(context, weights, x);
    ask_for_f32_sums(y);
    return y;
}

// Both inputs are exact in f16, so only the sums can round.
ggml_tensor* multiply_unasked(ggml_context* context, ggml_tensor* weights, ggml_tensor* x) {
    return ggml_mul_mat(context, weights, ggml_step(context, x));
}

ggml_tensor* attend(ggml_context* context, ggml_tensor* kv, ggml_tensor* q) {
    ggml_tensor* y = ggml_flash_attn_ext(context, q, kv, kv, nullptr, 1 / std::sqrt(float(q->ne[0])), 0, 0);
    ask_for_f32_sums(y);
    return y;
}

// Equal weights on values that are exact in f16: again only the sums can round, and they show it however a
// card shares the keys out among its cores.
ggml_tensor* average(ggml_context* context, ggml_tensor* kv, ggml_tensor* q) {
    return attend(context, ggml_cast(context, kv, GGML_TYPE_F32), ggml_scale(context, q, 0));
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

void ask_for_f32_sums(ggml_tensor* node) {
#ifdef GGML_HAS_PREC_SET_ACC
    ggml_prec_set_acc(node, GGML_PREC_F32);
#else
    (node->op == GGML_OP_MUL_MAT ? ggml_mul_mat_set_prec : ggml_flash_attn_ext_set_prec)(node, GGML_PREC_F32);
#endif
}

bool sums_in_f32_unasked(const Device& device) {
    return Probe{"product, unasked", GGML_TYPE_F16, 1024, 256, 256, multiply_unasked}.error(device) <
           kF32Error;
}

Precision product_precision(const Device& device, ggml_type weights) {
    // ggml rounds activations to the weights' type at worst, and on a GPU to f16 even for f32 weights.
    const Precision allowed = ggml_is_quantized(weights)  ? Precision::q8
                              : weights == GGML_TYPE_BF16 ? Precision::bf16
                                                          : Precision::f16;
    if (device.is_cpu()) return weights == GGML_TYPE_F32 ? Precision::f32 : allowed;
    if (ggml_quantize_requires_imatrix(weights)) return allowed;
    // A size for each kind of kernel: cuBLAS's tensor cores, CUDA's own for 4 to 16 rows, and those for
    // vectors.
    Precision found = Precision::f32;
    for (int64_t rows : {256, 12, 2})
        if (found != allowed)
            found = std::max(found,
                             Probe{"product", weights, 1024, 256, rows, multiply}.precision(device, allowed));
    return found;
}

Precision flash_precision(const Device& device, int64_t head_width) {
    if (device.is_cpu()) return Precision::f32;
    return Probe{"attention", GGML_TYPE_F32, head_width, kQueries, kQueries, attend}.precision(
        device, Precision::f16);
}

Sums flash_sums(const Device& device, int64_t head_width) {
    if (device.is_cpu()) return Sums::f32;
    // The weights may all be rounded alike, which only scales the result.
    const Probe exact{"average", GGML_TYPE_F16, head_width, kKeys, kQueries, average};
    if (exact.error(device, /*any_scale=*/true) < kF32Error) return Sums::f32;
    // Far more queries than a card runs at once, or it would share the keys out, which shortens the sums.
    const Probe silence{"silence",
                        GGML_TYPE_F32,
                        head_width,
                        kKeys,
                        kQueries,
                        attend_to_silence,
                        device.is_software() ? 1 : 2048};
    return silence.error(device) < kF16SumsError ? Sums::f16 : Sums::coarser;
}

}  // namespace engine
