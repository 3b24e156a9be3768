#include "loader.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static bool is_ours(const void* symbol) {
    static const char here = 0;
    Dl_info theirs, ours;
    return dladdr(symbol, &theirs) && dladdr(&here, &ours) && theirs.dli_fbase == ours.dli_fbase;
}

// Looks in a loaded library and in those that it needs.
static void* seen_from(const char* library, const char* name) {
    void* handle = library && *library ? dlopen(library, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!handle) return NULL;
    void* symbol = dlsym(handle, name);
    dlclose(handle);
    return symbol && !is_ours(symbol) ? symbol : NULL;
}

static void* seen_at(const void* address, const char* name) {
    Dl_info where;
    return dladdr(address, &where) ? seen_from(where.dli_fname, name) : NULL;
}

// Python loads each wheel's ggml privately, where RTLD_NEXT does not look. And after a tail call, `caller`
// lies in some other library, so the last resort is every one.
void* real_function(const char* name, const void* caller) {
    void* symbol = seen_at(caller, name);
    if (!symbol) symbol = dlsym(RTLD_NEXT, name);
    struct link_map* library = NULL;
    if (!symbol) dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &library);
    for (; library && !symbol; library = library->l_next) symbol = seen_from(library->l_name, name);
    if (symbol) return symbol;
    fprintf(stderr, "ggml-parity's capture library cannot find the program's %s\n", name);
    _exit(1);
}

void* beside(const void* function, const char* name) {
    void* symbol = seen_at(function, name);
    return symbol ? symbol : dlsym(RTLD_DEFAULT, name);
}

const char* find_ggml(Ggml* ggml, const void* function) {
#define FIND(member)                                      \
    do {                                                  \
        void* symbol = beside(function, "ggml_" #member); \
        if (!symbol) return "ggml_" #member;              \
        memcpy(&ggml->member, &symbol, sizeof symbol);    \
    } while (0)
    FIND(graph_n_nodes);
    FIND(graph_node);
    FIND(op_desc);
    FIND(get_name);
    FIND(get_data);
    FIND(nbytes);
    FIND(type_name);
    FIND(blck_size);
    FIND(type_size);
    FIND(backend_name);
    FIND(backend_buffer_name);
    FIND(backend_buffer_get_usage);
    FIND(backend_buffer_is_host);
    FIND(backend_sched_reset);
    FIND(backend_sched_get_tensor_backend);
    FIND(backend_tensor_get);
    FIND(backend_synchronize);
    FIND(backend_sched_synchronize);
    FIND(backend_sched_set_eval_callback);
    FIND(init);
    FIND(free);
    FIND(graph_overhead_custom);
    FIND(new_graph_custom);
    FIND(graph_add_node);
    FIND(graph_clear);
    return NULL;
}
