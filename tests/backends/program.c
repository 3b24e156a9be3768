// A small model with one of each common kernel: program WEIGHTS f16|q4_0|wide [STEPS [scheduler]].
// It writes WEIGHTS if that does not exist. With -DRECORDED, it records itself through the single header.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "ggml.h"

#ifdef RECORDED
#include "ggml_parity_record.h"
#define ggml_backend_graph_compute ggml_parity_backend_compute
#define ggml_backend_sched_graph_compute ggml_parity_sched_compute
#endif

typedef struct ggml_tensor* Tensor;
enum { kRows = 70, kWidth = 128, kHead = 32, kHeads = 4, kKeyHeads = 2, kKeyWidth = kHead * kKeyHeads };

static struct ggml_context *held, *c;
static enum ggml_type matrix_type;

static Tensor named(const char* name, Tensor t) { return ggml_set_name(t, name); }
static Tensor gains(void) { return named("gain", ggml_new_tensor_1d(held, GGML_TYPE_F32, kWidth)); }
static Tensor matrix(int in, int out) {
    return named("matrix", ggml_new_tensor_2d(held, matrix_type, in, out));
}
static Tensor linear(const char* name, Tensor x, int out) {
    return named(name, ggml_mul_mat(c, matrix((int)x->ne[0], out), x));
}

static Tensor heads(Tensor qkv, int count, int first) {
    return ggml_view_3d(c, qkv, kHead, count, kRows, kHead * sizeof(float), qkv->nb[1],
                        first * sizeof(float));
}

static Tensor attention(Tensor x, Tensor places) {
    Tensor mask = named("mask", ggml_new_tensor_2d(held, GGML_TYPE_F16, kRows, kRows));
    Tensor cache = named("cache", ggml_new_tensor_1d(held, GGML_TYPE_F16, 2 * kKeyWidth * kRows));
    Tensor qkv = linear("qkv", x, kWidth + 2 * kKeyWidth);
    Tensor q = named("rope", ggml_rope(c, heads(qkv, kHeads, 0), places, kHead, GGML_ROPE_TYPE_NEOX));
    Tensor k = named(
        "store", ggml_cpy(c, heads(qkv, kKeyHeads, kWidth), ggml_view_1d(c, cache, kKeyWidth * kRows, 0)));
    Tensor v = ggml_permute(c, heads(qkv, kKeyHeads, kWidth + kKeyWidth), 0, 2, 1, 3);
    q = ggml_permute(c, q, 0, 2, 1, 3);
    k = ggml_permute(c, ggml_reshape_3d(c, k, kHead, kKeyHeads, kRows), 0, 2, 1, 3);
    Tensor flash =
        named("flash", ggml_flash_attn_ext(c, q, k, ggml_cast(c, v, GGML_TYPE_F16), mask, 0.18f, 0, 0));
    Tensor shares =
        named("softmax", ggml_soft_max_ext(c, named("scores", ggml_mul_mat(c, k, q)), mask, 0.18f, 0));
    Tensor mixed = named("mix", ggml_mul_mat(c, named("turn", ggml_cont(c, ggml_transpose(c, v))), shares));
    mixed = ggml_add(c, ggml_cont(c, ggml_permute(c, mixed, 0, 2, 1, 3)), flash);
    return linear("out", ggml_reshape_2d(c, mixed, kWidth, kRows), kWidth);
}

static Tensor model(void) {
    Tensor places = named("places", ggml_new_tensor_1d(held, GGML_TYPE_I32, kRows));
    Tensor filter = named("matrix", ggml_new_tensor_2d(held, GGML_TYPE_F16, 3 * kWidth, kWidth));
    Tensor x =
        ggml_cont(c, ggml_transpose(c, named("lookup", ggml_get_rows(c, matrix(kWidth, 100), places))));
    Tensor shape = ggml_reshape_3d(c, filter, 3, kWidth, kWidth);
    x = named("im2col", ggml_im2col(c, shape, x, 1, 0, 1, 0, 1, 0, false, GGML_TYPE_F16));
    x = named("gelu", ggml_gelu(c, ggml_scale(c, ggml_mul_mat(c, filter, x), 40)));
    Tensor normed = named("gained", ggml_mul(c, named("rms", ggml_rms_norm(c, x, 1e-2f)), gains()));
    x = named("residual", ggml_add(c, attention(normed, places), x));
    normed = named("bias", ggml_add(c, named("norm", ggml_norm(c, x, 1e-5f)), gains()));
    Tensor gated = named("glu", ggml_swiglu_split(c, linear("gate", normed, 256), linear("up", normed, 256)));
    return ggml_add(c, ggml_scale(c, linear("loud", ggml_scale(c, gated, 4000), kWidth), 1e-5f), x);
}

// So many keys that a recording keeps only two of their heads.
static Tensor wide_attention(void) {
    Tensor parts[3];
    for (int i = 0; i < 3; ++i) {
        Tensor x = named("wide", ggml_new_tensor_3d(held, GGML_TYPE_F32, 64, 8, i ? 1024 : 40));
        parts[i] = ggml_permute(c, ggml_scale(c, x, 8), 0, 2, 1, 3);
    }
    return named("flash", ggml_flash_attn_ext(c, parts[0], parts[1], parts[2], NULL, 0.125f, 0, 0));
}

static float value_of(Tensor t, int64_t i) {
    static unsigned state = 1;
    const float chance = (float)((state = state * 1664525u + 1013904223u) >> 8) / (1 << 23) - 1;
    if (!strcmp(t->name, "mask")) return i % kRows > i / kRows ? -INFINITY : 0;
    if (!strcmp(t->name, "gain")) return 1 + chance / 2;
    return strcmp(t->name, "cache") ? chance * (t->ne[0] == 256 ? 8 : 1.7f / sqrtf((float)t->ne[0])) : 0;
}

static void fill(const char* path) {
    FILE* existing = fopen(path, "rb");
    FILE* file = existing ? existing : fopen(path, "wb");
    if (!existing) fputs("lmgg", file);
    for (Tensor t = ggml_get_first_tensor(held); t; t = ggml_get_next_tensor(held, t)) {
        float* values = malloc(ggml_nelements(t) * sizeof *values);
        int32_t* bytes = malloc(ggml_nbytes(t));
        for (int64_t i = 0; i < ggml_nelements(t); ++i) values[i] = value_of(t, i);
        for (int i = 0; t->type == GGML_TYPE_I32 && i < kRows; ++i) bytes[i] = i;
        if (t->type != GGML_TYPE_I32)
            ggml_quantize_chunk(t->type, values, bytes, 0, ggml_nrows(t), t->ne[0], NULL);
        ggml_backend_tensor_set(t, bytes, 0, ggml_nbytes(t));
        if (!existing && !strcmp(t->name, "matrix")) fwrite(bytes, 1, ggml_nbytes(t), file);
        free(values), free(bytes);
    }
    fclose(file);
}

int main(int count, char** words) {
    const struct ggml_init_params settings = {1 << 20, NULL, true};
    held = ggml_init(settings), c = ggml_init(settings);
    matrix_type = strcmp(words[2], "f16") ? GGML_TYPE_Q4_0 : GGML_TYPE_F16;
    ggml_backend_t cpu = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, 1);
    struct ggml_cgraph* graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, strcmp(words[2], "wide") ? model() : wide_attention());
    ggml_backend_alloc_ctx_tensors(held, cpu);
    fill(words[1]);
    ggml_backend_sched_t scheduler =
        count > 4 ? ggml_backend_sched_new(&cpu, NULL, 1, 512, false, false) : NULL;
    if (!scheduler) ggml_gallocr_alloc_graph(ggml_gallocr_new(ggml_backend_cpu_buffer_type()), graph);
    for (int step = 0; step < (count > 3 ? atoi(words[3]) : 1); ++step)
        if (scheduler ? ggml_backend_sched_graph_compute(scheduler, graph)
                      : ggml_backend_graph_compute(cpu, graph))
            return 1;
    return 0;
}
