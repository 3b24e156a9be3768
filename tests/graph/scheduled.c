// Two graphs of y = tanh(W x) + x * x, which a scheduler splits between the CPU and a device that has no
// tanh. Each has a W of its own. The arguments name what else happens; test_scheduler.py says what each is
// for.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"

enum { kWidth = 16, kRows = 10 };

static char** arguments;
static ggml_backend_t device;
static ggml_backend_buffer_type_t device_memory;
static int heard;

static bool given(const char* word) {
    for (char** each = arguments; *each; ++each)
        if (!strcmp(*each, word)) return true;
    return false;
}

// These three take the place of ggml's own, which its scheduler calls.
bool ggml_backend_supports_op(ggml_backend_t backend, const struct ggml_tensor* node) {
    return backend != device || node->op != GGML_OP_UNARY;
}

bool ggml_backend_supports_buft(ggml_backend_t backend, ggml_backend_buffer_type_t memory) {
    return (backend == device) == (memory == device_memory);
}

void ggml_backend_tensor_copy(const struct ggml_tensor* from, struct ggml_tensor* to) {
    float values[kWidth * kWidth];
    ggml_backend_tensor_get(from, values, 0, ggml_nbytes(from));
    if (given("bad-copy") && from->op == GGML_OP_UNARY) values[5] += 1;
    ggml_backend_tensor_set(to, values, 0, ggml_nbytes(from));
    printf("copied %s\n", from->name);
}

static const char* name_of_device(void) { return "Far"; }

// The first split holds x * x and W x, of which neither reads the other.
static void reorder(ggml_backend_t backend, struct ggml_cgraph* split) {
    (void)backend;
    struct ggml_tensor **nodes = ggml_graph_nodes(split), *first = nodes[0];
    if (ggml_graph_n_nodes(split) == 2) nodes[0] = nodes[1], nodes[1] = first;
}

// A second CPU, whose memory is not the host's. ggml installs no header for these two tables of functions.
static void make_up_a_device(void) {
    static void* memory[8];
    memcpy(memory, ggml_backend_cpu_buffer_type(), sizeof memory);
    memory[5] = NULL;  // is_host
    device = ggml_backend_cpu_init(), device_memory = (ggml_backend_buffer_type_t)memory;
    ggml_backend_cpu_set_n_threads(device, 1);
    void** slot = (void**)device + 1;
    *slot = name_of_device;
    while (slot[1] != ggml_backend_get_device(device)) ++slot;
    *slot = reorder;  // graph_optimize, which is the last
}

static bool listen(struct ggml_tensor* node, bool ask, void* count) {
    *(int*)count += !ask;
    return !ask || node->op == GGML_OP_UNARY;
}

static struct ggml_tensor* in_a_buffer(int rows, ggml_backend_buffer_type_t memory) {
    struct ggml_context* context = ggml_init((struct ggml_init_params){1 << 12, NULL, true});
    struct ggml_tensor* tensor = ggml_new_tensor_2d(context, GGML_TYPE_F32, kWidth, rows);
    ggml_backend_alloc_ctx_tensors_from_buft(context, memory);
    return tensor;
}

static void fill(struct ggml_tensor* tensor, int step, bool directly) {
    float values[kWidth * kWidth];
    for (int i = 0; i < ggml_nelements(tensor); ++i) values[i] = (i * step % 17 - 8) / 16.0f;
    if (directly)
        memcpy(tensor->data, values, ggml_nbytes(tensor));
    else
        ggml_backend_tensor_set(tensor, values, 0, ggml_nbytes(tensor));
}

int main(int count, char** words) {
    arguments = words + (count > 0);
    if (!given("vulkan"))
        make_up_a_device();
    else if ((device = ggml_backend_init_by_name("Vulkan0", NULL)))
        device_memory = ggml_backend_get_default_buffer_type(device);
    else
        return 77;
    ggml_backend_t backends[] = {device, ggml_backend_cpu_init()};
    ggml_backend_cpu_set_n_threads(backends[1], 1);
    ggml_backend_buffer_type_t host = ggml_backend_cpu_buffer_type(), memories[] = {device_memory, host};
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends, memories, 2, 64, false, false);
    if (given("listening")) ggml_backend_sched_set_eval_callback(scheduler, listen, &heard);
    // A binding such as ctypes takes its functions from the library, and so passes by what is preloaded.
    __typeof__(ggml_backend_sched_alloc_graph)* allocate = ggml_backend_sched_alloc_graph;
    if (given("binding")) {
        Dl_info library;
        dladdr(ggml_status_to_string(GGML_STATUS_SUCCESS), &library);
        allocate = dlsym(dlopen(library.dli_fname, RTLD_LAZY), "ggml_backend_sched_alloc_graph");
    }
    struct ggml_tensor* w = NULL;
    for (int pass = 0; pass < 2; ++pass) {
        if (!w || !given("refilled")) w = in_a_buffer(kWidth, given("on-the-host") ? host : device_memory);
        if (!given("unmarked")) ggml_backend_buffer_set_usage(w->buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        fill(w, 3 + pass, given("on-the-host"));

        struct ggml_context* context = ggml_init((struct ggml_init_params){1 << 20, NULL, true});
        struct ggml_tensor* x = given("lazy") ? in_a_buffer(kRows, host)
                                              : ggml_new_tensor_2d(context, GGML_TYPE_F32, kWidth, kRows);
        ggml_set_input(ggml_set_name(x, "x"));
        struct ggml_cgraph* graph = ggml_new_graph_custom(context, 64, false);
        struct ggml_tensor* square = ggml_mul(context, x, x);
        ggml_build_forward_expand(graph, square);
        struct ggml_tensor* bent = ggml_set_name(ggml_tanh(context, ggml_mul_mat(context, w, x)), "bent");
        struct ggml_tensor* y = ggml_add(context, bent, square);
        ggml_set_output(y);
        ggml_build_forward_expand(graph, y);

        ggml_backend_sched_reset(scheduler);
        ggml_backend_sched_set_tensor_backend(scheduler, square, device);
        ggml_backend_sched_set_tensor_backend(scheduler, y, device);
        if (!given("lazy") && !allocate(scheduler, graph)) return 1;
        fill(x, 5, false);
        if (ggml_backend_sched_graph_compute(scheduler, graph)) return 1;
    }
    printf("heard %d\n", heard);
    ggml_backend_sched_free(scheduler);
}
