// Whisper's encoder in plain ggml, dumping its taps for `parity run --dump`. See docs/reference/dumps.md.
//
//     whisper_encoder MODEL.gguf MEL.f32 OUT.safetensors [--fast-gelu]
//
// MEL.f32 holds [3000, mels] float32. --fast-gelu makes a mistake that many ports make.
#include <ggml-alloc.h>
#include <gguf.h>
#include <math.h>

#include "ggml_parity_dump.h"

typedef struct ggml_tensor* Tensor;

enum { FRAMES = 3000, NODES = 4096 };

static struct ggml_context *weights, *ctx;
static Tensor (*gelu)(struct ggml_context*, Tensor) = ggml_gelu_erf;
static char scope[32] = "enc";

static void require(bool holds, const char* what) {
    if (holds) return;
    fprintf(stderr, "error: %s\n", what);
    exit(2);
}

static Tensor weight(const char* module, const char* kind) {
    char name[2 * GGML_MAX_NAME];
    snprintf(name, sizeof name, "%s.%s.%s", scope, module, kind);
    return ggml_get_tensor(weights, name);
}

static Tensor biased(const char* module, Tensor x) {
    return weight(module, "bias") ? ggml_add(ctx, x, weight(module, "bias")) : x;
}

static Tensor linear(const char* module, Tensor x) {
    return biased(module, ggml_mul_mat(ctx, weight(module, "weight"), x));
}

static Tensor norm(const char* module, Tensor x) {
    return biased(module, ggml_mul(ctx, ggml_norm(ctx, x, 1e-5f), weight(module, "weight")));
}

// ggml_conv_1d would round its input to f16.
static Tensor conv(const char* module, Tensor x, int stride) {
    Tensor kernel = weight(module, "weight"), signal = ggml_cont(ctx, ggml_transpose(ctx, x));
    Tensor patches = ggml_im2col(ctx, kernel, signal, stride, 0, 1, 0, 1, 0, false, GGML_TYPE_F32);
    Tensor matrix = ggml_reshape_2d(ctx, kernel, patches->ne[0], kernel->ne[2]);
    return gelu(ctx, biased(module, ggml_mul_mat(ctx, matrix, patches)));
}

static Tensor split(Tensor x, int heads) {
    return ggml_permute(ctx, ggml_reshape_3d(ctx, x, x->ne[0] / heads, heads, x->ne[1]), 0, 2, 1, 3);
}

static Tensor block(Tensor x, int heads) {
    Tensor h = norm("norm_attn", x), q = split(linear("attn.q", h), heads);
    Tensor k = split(linear("attn.k", h), heads), v = split(linear("attn.v", h), heads);
    h = ggml_flash_attn_ext(ctx, q, k, v, NULL, 1 / sqrtf((float)q->ne[0]), 0, 0);
    x = ggml_add(ctx, x, linear("attn.out", ggml_reshape_2d(ctx, h, x->ne[0], x->ne[1])));
    return ggml_add(ctx, x, linear("ffn.fc2", gelu(ctx, linear("ffn.fc1", norm("norm_ffn", x)))));
}

static Tensor encoder(Tensor mel, int blocks, int heads) {
    Tensor x = parity_tap(conv("conv.0", mel, 1), "conv1_out");
    x = parity_tap(conv("conv.1", x, 2), "conv2_out");
    x = parity_tap(ggml_add(ctx, x, weight("pos_emb", "weight")), "embed_out");
    for (int i = 0; i < blocks; ++i) {
        char name[32];
        snprintf(scope, sizeof scope, "enc.blocks.%d", i);
        snprintf(name, sizeof name, "block_%d_out", i);
        x = parity_tap(block(x, heads), name);
    }
    strcpy(scope, "enc");
    return parity_tap(norm("final_norm", x), "final_out");
}

static int setting(const struct gguf_context* file, const char* key) {
    require(gguf_find_key(file, key) >= 0, "this is not a Whisper GGUF");
    return (int)gguf_get_val_u32(file, gguf_find_key(file, key));
}

int main(int argc, char** argv) {
    require(argc >= 4, "usage: whisper_encoder MODEL.gguf MEL.f32 OUT.safetensors [--fast-gelu]");
    if (argc > 4 && !strcmp(argv[4], "--fast-gelu")) gelu = ggml_gelu;
    struct gguf_context* file = gguf_init_from_file(argv[1], (struct gguf_init_params){false, &weights});
    require(file, "cannot read the GGUF");
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(NULL, 0);
    for (Tensor t = ggml_get_first_tensor(weights); t; t = ggml_get_next_tensor(weights, t))
        t->buffer = buffer;

    const size_t memory = NODES * ggml_tensor_overhead() + ggml_graph_overhead_custom(NODES, false);
    ctx = ggml_init((struct ggml_init_params){memory, NULL, true});
    Tensor mel =
        ggml_new_tensor_2d(ctx, GGML_TYPE_F32, setting(file, "stt.whisper.encoder.num_mel_bins"), FRAMES);
    ggml_set_input(mel);
    struct ggml_cgraph* graph = ggml_new_graph_custom(ctx, NODES, false);
    const int blocks = setting(file, "stt.whisper.encoder.n_layers");
    ggml_build_forward_expand(graph, encoder(mel, blocks, setting(file, "stt.whisper.encoder.n_heads")));

    ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ggml_backend_sched_t sched = ggml_backend_sched_new(&cpu, NULL, 1, NODES, false, false);
    require(ggml_backend_sched_alloc_graph(sched, graph), "out of memory");
    FILE* features = fopen(argv[2], "rb");
    require(features && fread(mel->data, ggml_nbytes(mel), 1, features), "cannot read 3000 mel frames");
    fclose(features);

    parity_dump dump = {0};
    parity_dump_add(&dump, "mel_in", mel);
    ggml_backend_sched_set_eval_callback(sched, parity_dump_callback, &dump);
    require(ggml_backend_sched_graph_compute(sched, graph) == GGML_STATUS_SUCCESS, "the graph failed");
    const bool written = parity_dump_write(&dump, argv[3]);
    parity_dump_free(&dump);
    return written ? 0 : 2;
}
