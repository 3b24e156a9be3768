// model.py in ggml: port MODEL.gguf INPUT.gguf. It knows nothing of ggml-parity.
#include <cmath>
#include <cstdio>
#include <string>

#include "ggml-cpu.h"
#include "ggml.h"
#include "gguf.h"

using Tensor = ggml_tensor*;

static ggml_context *weights, *inputs, *ctx;
static const int HEADS = 2;

static Tensor weight(const std::string& name) { return ggml_get_tensor(weights, name.c_str()); }

static Tensor linear(Tensor x, const std::string& prefix) {
    return ggml_add(ctx, ggml_mul_mat(ctx, weight(prefix + "weight"), x), weight(prefix + "bias"));
}

static Tensor norm(Tensor x, const std::string& prefix) {
    x = ggml_norm(ctx, x, 1e-5f);
    return ggml_add(ctx, ggml_mul(ctx, x, weight(prefix + "weight")), weight(prefix + "bias"));
}

static Tensor convolution(Tensor x) {
    Tensor kernel = weight("conv.weight");
    Tensor columns = ggml_im2col(ctx, kernel, x, 1, 0, 1, 0, 1, 0, false, GGML_TYPE_F32);
    kernel = ggml_reshape_2d(ctx, kernel, kernel->ne[0] * kernel->ne[1], kernel->ne[2]);
    return ggml_add(ctx, ggml_mul_mat(ctx, kernel, columns), weight("conv.bias"));
}

static Tensor attention(Tensor x, const std::string& prefix) {
    const int64_t width = x->ne[0], frames = x->ne[1], size = width / HEADS;
    Tensor qkv = linear(x, prefix + "in_proj_");
    auto heads = [&](int part) {  // [size, frames, heads]
        return ggml_view_3d(ctx, qkv, size, frames, HEADS, qkv->nb[1], size * sizeof(float),
                            part * width * sizeof(float));
    };
    Tensor scores = ggml_mul_mat(ctx, heads(1), heads(0));
    scores = ggml_soft_max_ext(ctx, scores, nullptr, 1 / std::sqrt(float(size)), 0);
    x = ggml_mul_mat(ctx, ggml_cont(ctx, ggml_transpose(ctx, heads(2))), scores);
    return linear(ggml_cont_2d(ctx, ggml_permute(ctx, x, 0, 2, 1, 3), width, frames), prefix + "out_proj.");
}

int main(int count, char** words) {
    if (count != 3 || !gguf_init_from_file(words[1], {false, &weights}) ||
        !gguf_init_from_file(words[2], {false, &inputs})) {
        std::fprintf(stderr, "usage: port MODEL.gguf INPUT.gguf\n");
        return 2;
    }
    ctx = ggml_init({64 << 20, nullptr, false});
    Tensor x = convolution(ggml_get_tensor(inputs, "features"));
    for (const std::string block : {"blocks.0.", "blocks.1."}) {
        x = ggml_add(ctx, x, attention(norm(x, block + "norm1."), block + "self_attn."));
        Tensor hidden = linear(norm(x, block + "norm2."), block + "linear1.");
        x = ggml_add(ctx, x, linear(ggml_gelu_erf(ctx, hidden), block + "linear2."));
    }
    ggml_cgraph* graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, x = norm(x, "norm."));
    ggml_graph_compute_with_ctx(ctx, graph, 1);
    std::printf("%g\n", ggml_get_f32_1d(x, 0));
}
