// The program's own ggml, reached with none of its headers.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

enum { kSources = 10, kParameters = 16 };

// The start of a ggml_tensor. What follows it differs between versions.
typedef struct Tensor {
    int32_t type;
    void* buffer;
    int64_t ne[4];
    size_t nb[4];
    int32_t op;  // 0 for a leaf; the other numbers differ between versions
    int32_t op_params[kParameters];
    int32_t flags;
    struct Tensor* src[kSources];
    struct Tensor* view_src;
    size_t view_offset;
    void* data;
} Tensor;

typedef struct {
    size_t size;
    void* memory;
    bool no_alloc;
} ContextSettings;

typedef bool (*Callback)(Tensor*, bool ask, void* user);

typedef struct {
    int (*graph_n_nodes)(void* graph);
    Tensor* (*graph_node)(void* graph, int index);
    const char* (*op_desc)(const Tensor*);
    const char* (*get_name)(const Tensor*);
    void* (*get_data)(const Tensor*);
    size_t (*nbytes)(const Tensor*);
    const char* (*type_name)(int32_t type);
    int64_t (*blck_size)(int32_t type);
    size_t (*type_size)(int32_t type);
    const char* (*backend_name)(void* backend);
    const char* (*backend_buffer_name)(void* buffer);
    int (*backend_buffer_get_usage)(void* buffer);
    bool (*backend_buffer_is_host)(void* buffer);
    void (*backend_sched_reset)(void* scheduler);
    void* (*backend_sched_get_tensor_backend)(void* scheduler, Tensor*);
    void (*backend_tensor_get)(const Tensor*, void* out, size_t offset, size_t size);
    void (*backend_synchronize)(void* backend);
    void (*backend_sched_synchronize)(void* scheduler);
    void (*backend_sched_set_eval_callback)(void* scheduler, Callback, void* user);
    void* (*init)(ContextSettings);
    void (*free)(void* context);
    size_t (*graph_overhead_custom)(size_t nodes, bool gradients);
    void* (*new_graph_custom)(void* context, size_t nodes, bool gradients);
    void (*graph_add_node)(void* graph, Tensor*);
    void (*graph_clear)(void* graph);
} Ggml;

// The function that the code at `caller` would have reached without this library. With none, it exits.
void* real_function(const char* name, const void* caller);

// Fills `ggml` from the library that holds `function`. Returns the name of a symbol that it lacks, or NULL.
const char* find_ggml(Ggml* ggml, const void* function);

// Another function of the library that holds `function`, or NULL.
void* beside(const void* function, const char* name);
