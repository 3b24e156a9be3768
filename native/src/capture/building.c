// Watches a program build its graphs and load its weights, for what the tensors themselves do not tell.
#include <execinfo.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "notes.h"

typedef intptr_t Word;

#define PARAMETERS \
    Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, double x, double y

// Every tensor comes from one of these. Each takes some of so many integers, pointers and floats, which are
// passed on in the registers that they came in, and ignores the rest.
#define MAKES(name)                                                                            \
    EXPORTED Tensor* name(PARAMETERS) {                                                        \
        Tensor* (*make)(PARAMETERS) = remembered_function(#name, __builtin_return_address(0)); \
        Tensor* tensor = make(a, b, c, d, e, f, g, h, i, j, x, y);                             \
        Note note = {0};                                                                       \
        backtrace(note.frames, kFrames);                                                       \
        if (tensor) keep_note(tensor, note);                                                   \
        return tensor;                                                                         \
    }
#define GATES(name) MAKES(name) MAKES(name##_swapped) MAKES(name##_split)

MAKES(ggml_new_tensor)
MAKES(ggml_dup_tensor)
MAKES(ggml_view_tensor)
MAKES(ggml_view_1d)
MAKES(ggml_view_2d)
MAKES(ggml_view_3d)
MAKES(ggml_view_4d)
MAKES(ggml_reshape)
MAKES(ggml_reshape_1d)
MAKES(ggml_reshape_2d)
MAKES(ggml_reshape_3d)
MAKES(ggml_reshape_4d)
MAKES(ggml_glu)
MAKES(ggml_glu_split)
MAKES(ggml_swiglu_oai)
GATES(ggml_reglu)
GATES(ggml_geglu)
GATES(ggml_geglu_erf)
GATES(ggml_geglu_quick)
GATES(ggml_swiglu)

// A program may look this up with dlsym, to say what a custom node computes. `equivalent` ends a graph of
// stock operations on the same sources. That graph is never computed, and only its leaves need data.
EXPORTED void ggml_parity_describe(const Tensor* node, const Tensor* equivalent) {
    Note note = note_of(node);
    note.same_as = equivalent;
    keep_note(node, note);
}

typedef bool (*Splitter)(void* scheduler, void* graph);  // one that returns nothing is called alike

// Between backends, a scheduler points a node's sources at copies that it fills only as the graph runs.
static bool noting_copies(Splitter split, void* scheduler, void* graph) {
    int (*count_of)(void*) = beside(split, "ggml_graph_n_nodes");
    Tensor* (*node_at)(void*, int) = beside(split, "ggml_graph_node");
    const int count = count_of && node_at ? count_of(graph) : 0;
    struct {
        Tensor *node, *src[kSources];
    }* before = calloc(count + 1, sizeof *before);
    if (!before) out_of_memory();
    for (int i = 0; i < count; ++i) {
        before[i].node = node_at(graph, i);
        memcpy(before[i].src, before[i].node->src, sizeof before[i].src);
    }
    const bool done = split(scheduler, graph);
    for (int i = 0; i < count; ++i)
        for (int slot = 0; slot < kSources; ++slot) {
            const Tensor* now = before[i].node->src[slot];
            if (now && now != before[i].src[slot]) keep_note(now, (Note){.same_as = before[i].src[slot]});
        }
    free(before);
    return done;
}

bool allocate(const void* caller, void* scheduler, void* graph) {
    return noting_copies(remembered_function("ggml_backend_sched_alloc_graph", caller), scheduler, graph);
}

EXPORTED bool ggml_backend_sched_alloc_graph(void* scheduler, void* graph) {
    return allocate(__builtin_return_address(0), scheduler, graph);
}

// A binding such as ctypes passes the function above by. A newer ggml calls this one from it.
EXPORTED void ggml_backend_sched_split_graph(void* scheduler, void* graph) {
    noting_copies(remembered_function(__func__, __builtin_return_address(0)), scheduler, graph);
}

// A scheduler has room for one callback, and no way to ask which it holds.
EXPORTED void ggml_backend_sched_set_eval_callback(void* scheduler, Callback callback, void* user) {
    void (*set)(void*, Callback, void*) = remembered_function(__func__, __builtin_return_address(0));
    keep_observer(scheduler, (Observer){callback, user});
    set(scheduler, callback, user);
}

EXPORTED void ggml_backend_sched_free(void* scheduler) {
    void (*release)(void*) = remembered_function(__func__, __builtin_return_address(0));
    keep_observer(scheduler, (Observer){0});
    release(scheduler);
}

// A copy in the capture folder, unless the bytes lie in a file already.
static Place kept(const void* data, size_t size) {
    static char* path;
    Place place = mapped_at(data);
    if (place.path || (!path && asprintf(&path, "%s/repacked-weights", capture_folder()) < 0)) return place;
    const int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (file >= 0 && write(file, data, size) == (ssize_t)size)
        place = (Place){path, lseek(file, 0, SEEK_CUR) - (long long)size};
    if (file >= 0) close(file);
    return place;
}

static void note_a_write(const Tensor* tensor) {
    static _Atomic int64_t writes;
    const Tensor* root = tensor->view_src ? tensor->view_src : tensor;
    Note note = note_of(root);
    note.written = ++writes;
    keep_note(root, note);
}

EXPORTED void ggml_backend_tensor_set_async(void* backend, Tensor* tensor, const void* data, size_t offset,
                                            size_t size) {
    void (*set)(void*, Tensor*, const void*, size_t, size_t) =
        remembered_function(__func__, __builtin_return_address(0));
    note_a_write(tensor);
    set(backend, tensor, data, offset, size);
}

// A buffer that repacks is given whole tensors.
EXPORTED void ggml_backend_tensor_set(Tensor* tensor, const void* data, size_t offset, size_t size) {
    void (*set)(Tensor*, const void*, size_t, size_t) =
        remembered_function(__func__, __builtin_return_address(0));
    if (capture_folder() && tensor->buffer && !offset) {
        const char* (*name_of)(void*) = remembered_function("ggml_backend_buffer_name", set);
        if (is_repacked(name_of(tensor->buffer))) {
            Note note = note_of(tensor);
            note.loaded = kept(data, size);
            keep_note(tensor, note);
        }
    }
    note_a_write(tensor);
    set(tensor, data, offset, size);
}
