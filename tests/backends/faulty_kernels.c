// Preloaded, this replaces ggml's CPU kernels. $FAULT names what goes wrong, and $FAULT_AT the node's name or
// operation.
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ggml-cpu.h"

typedef struct ggml_tensor Tensor;
typedef void (*Kernel)(const void* threads, Tensor*);

static int kernels_run;  // since the program last paused
static Tensor* stream;   // a result that a later node reads

static bool is(const char* fault) { return !strcmp(getenv("FAULT"), fault); }
static bool is_chosen(const Tensor* node) {
    return !strcmp(getenv("FAULT_AT"), node->name) || !strcmp(getenv("FAULT_AT"), ggml_op_desc(node));
}
static float* row_of(Tensor* t, int64_t row) { return (float*)t->data + row * t->ne[0]; }
static void set_real(Tensor* t, int word, float value) { memcpy(&t->op_params[word], &value, sizeof value); }

static void pack_strides(Tensor* t) {
    t->nb[0] = ggml_type_size(t->type);
    for (int i = 1; i < 4; ++i) t->nb[i] = t->nb[i - 1] * t->ne[i - 1];
}

static void* own_bytes(Tensor* t) {
    return t->data = memcpy(malloc(ggml_nbytes(t)), t->data, ggml_nbytes(t));
}

static void spoil_scales(Tensor* weight) {
    char* bytes = own_bytes(weight);
    for (int64_t row = 0; row < weight->ne[1]; ++row) {
        ggml_fp16_t* block = (ggml_fp16_t*)(bytes + row * weight->nb[1]);
        for (int i = 0; i < (weight->type == GGML_TYPE_F16 ? 32 : 1); ++i)
            block[i] = ggml_fp32_to_fp16(1.25f * ggml_fp16_to_fp32(block[i]));
    }
}

// What the kernel is led to believe. `node` and its sources are copies.
static void mislead(Tensor* node, Tensor* a, Tensor* b) {
    if (is("stride-of-first-source")) pack_strides(a);
    if (is("stride-of-second-source")) pack_strides(b);
    if (is("view-offset-ignored")) a->data = a->view_src->data;
    if (is("one-key-head-for-all")) a->nb[2] = 0;
    if (is("wrong-block-scale")) spoil_scales(a);
    if (is("epsilon-dropped")) set_real(node, 0, 0);
    if (is("scale-dropped")) set_real(node, 0, 1);
    if (is("mask-ignored")) node->src[1] = NULL;
    if (is("mask-row-repeated")) node->src[3]->nb[1] = 0;
    if (is("last-keys-lost")) b->ne[1] = node->src[2]->ne[1] = 64;
    if (is("rope-pairs")) node->op_params[2] = 0;
    if (is("gate-swapped")) node->src[0] = b, node->src[1] = a;
    if (is("padding-lost")) node->op_params[2] = 0;
    if (is("row-index-off")) ((int32_t*)own_bytes(b))[b->ne[0] - 1] += 1;
    if (!is("last-block-of-sum-lost") && !is("nibbles-swapped")) return;
    own_bytes(b);
    for (int64_t row = 0; row < b->ne[1]; ++row) {
        float *x = row_of(b, row), half[16];
        if (is("last-block-of-sum-lost")) memset(x + b->ne[0] - 32, 0, 32 * sizeof *x);
        for (int i = 0; is("nibbles-swapped") && i < b->ne[0]; i += 32)
            memcpy(half, x + i, sizeof half), memcpy(x + i, x + i + 16, sizeof half),
                memcpy(x + i + 16, half, sizeof half);
    }
}

static void spoil(Tensor* node) {
    const int64_t width = node->ne[0], rows = ggml_nrows(node),
                  unlucky = 1 + getpid() % (rows > 2 ? rows - 2 : 1);
    for (int64_t i = 0; is("cast-truncates") && i < width; ++i) ((uint16_t*)node->data)[i] &= 0xFFF0;
    if (is("overrun")) memset(row_of(stream, stream->ne[1] - 1), 0, stream->nb[1]);
    for (int64_t row = 0; node->type == GGML_TYPE_F32 && row < rows; ++row)
        for (int64_t i = 0; i < width; ++i) {
            float* y = row_of(node, row) + i;
            if (is("lost-tail") && i >= width - 48) *y = 0;
            if (is("lost-last-row") && row == rows - 1) *y = 0;
            if (is("one-wrong-row") && row == 37) *y = y[-width];
            if (is("gain")) *y *= 1.001f;
            if (is("variance-of-a-sample")) *y *= sqrtf((width - 1.0f) / width);
            if (is("f16-overflow")) *y = ggml_fp16_to_fp32(ggml_fp32_to_fp16(*y));
            if (is("nan-when-large") && *y > 12) *y = NAN;
            if (is("race") && row == unlucky) *y = 0;
            if (is("order-of-sums") && row == unlucky) *y = nextafterf(*y, 0);
            if (is("stale-when-queued") && kernels_run > 1 && i >= width / 2) *y = 0;
            if (is("race-when-queued") && kernels_run > 1 && row == unlucky) *y = 1000;
        }
}

static void run(Kernel kernel, const void* threads, Tensor* node) {
    ++kernels_run;
    if (!strcmp(node->name, "gelu")) stream = node;
    if (!is_chosen(node)) return kernel(threads, node);
    Tensor copy = *node, sources[4];
    for (int i = 0; i < 4; ++i)
        if (node->src[i]) sources[i] = *node->src[i], copy.src[i] = &sources[i];
    mislead(&copy, copy.src[0], copy.src[1]);
    kernel(threads, &copy);
    spoil(node);
}

#define REPLACE(op)                                                         \
    void ggml_compute_forward_##op(const void* threads, Tensor* node) {     \
        static _Thread_local bool inside; /* one kernel may call another */ \
        const Kernel kernel = (Kernel)dlsym(RTLD_NEXT, __func__);           \
        if (inside) return kernel(threads, node);                           \
        inside = true, run(kernel, threads, node), inside = false;          \
    }

REPLACE(add)
REPLACE(cont)
REPLACE(cpy)
REPLACE(flash_attn_ext)
REPLACE(get_rows)
REPLACE(glu)
REPLACE(im2col)
REPLACE(mul_mat)
REPLACE(norm)
REPLACE(rms_norm)
REPLACE(rope)
REPLACE(soft_max)
REPLACE(unary)

void ggml_compute_forward_rms_norm_mul_fused(const void* threads, Tensor* norm, Tensor* product) {
    ((void (*)(const void*, Tensor*, Tensor*))dlsym(RTLD_NEXT, __func__))(threads, norm, product);
    if (is_chosen(product)) spoil(product);
}

struct ggml_cplan ggml_graph_plan(const struct ggml_cgraph* graph, int threads,
                                  struct ggml_threadpool* pool) {
    kernels_run = 0;
    return ((__typeof__(&ggml_graph_plan))dlsym(RTLD_NEXT, __func__))(graph, threads, pool);
}
