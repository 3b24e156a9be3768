// Whisper's encoder: 1-D convolutions by im2col, a stored table of positions, and flash attention with no
// mask.
#include "layers.h"

namespace {

Tensor convolution(Graph& g, Name name, Tensor x, int stride) {
    Tensor kernel = g.weight(name + ".weight");
    x = NODE(ggml_transpose, x);
    x = NODE(ggml_cont, x);
    x = NODE(ggml_im2col, kernel, x, stride, 0, 1, 0, 1, 0, false, GGML_TYPE_F32);
    kernel = NODE(ggml_reshape_2d, kernel, x->ne[0], kernel->ne[2]);
    x = NODE(ggml_mul_mat, kernel, x);
    x = NODE(ggml_add_inplace, x, g.weight(name + ".bias"));
    return gelu(g, x);
}

Tensor positions(Graph& g, Tensor x) {
    if (g.wrong("positions-recomputed")) return sinusoids(g, 0, x->ne[1], x->ne[0]);
    return first_rows(g, g.weight("enc.pos_emb.weight"), x->ne[1]);
}

}  // namespace

Tensor whisper(Graph& g, Tensor mel) {
    Tensor x = step(g, "conv1_out", mel, [&](Tensor h) { return convolution(g, "enc.conv.0", h, 1); });
    x = step(g, "conv2_out", x, [&](Tensor h) { return convolution(g, "enc.conv.1", h, 2); });
    Tensor table = step(g, "pos_emb", x, [&](Tensor h) { return positions(g, h); });
    g.step = "embed_out";
    x = g.taps[g.step] = NODE(ggml_add, PAIR(x, table));
    const auto attention = [&](Heads heads) { return flash_attention(g, heads, nullptr); };
    for (int i = 0; i < g.model.encoder("n_layers"); ++i) {
        const std::string n = std::to_string(i);
        x = step(g, "block_" + n + "_out", x,
                 [&](Tensor h) { return gelu_block(g, "enc.blocks." + n, h, attention); });
    }
    return step(g, "final_out", x, [&](Tensor h) { return layer_norm(g, "enc.final_norm", h); });
}
