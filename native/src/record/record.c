// Puts ggml_parity_record.h into an unmodified program: preloaded on Linux, and interposed on macOS.
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "ggml-cpu.h"

#ifdef __APPLE__
// Two-level names bind each call to its library, so only dyld's table can replace a function. It leaves this
// library's own references alone, and those are weak, as not every program has all of ggml.
#define REPLACEMENT(result, name, parameters)                                  \
    static result our_##name parameters;                                       \
    __attribute__((used, section("__DATA,__interpose"))) static const struct { \
        const void *ours, *theirs;                                             \
    } pair_##name = {(const void*)our_##name, (const void*)ggml_##name};       \
    static result our_##name parameters
#define WEAK(name) extern __typeof__(ggml_##name) ggml_##name __attribute__((weak_import));
WEAK(backend_sched_graph_compute)
WEAK(backend_sched_graph_compute_async)
WEAK(backend_graph_compute)
WEAK(backend_graph_compute_async)
WEAK(graph_compute)
WEAK(backend_tensor_set)
#define CALLED() (void)0
#else
#include "../capture/loader.h"
#define REPLACEMENT(result, name, parameters) EXPORTED result ggml_##name parameters
// The program's ggml may be private to one of its libraries, so it is sought from the latest caller.
static _Thread_local const void* caller;
#define GPR_GGML(name)                                                  \
    ({                                                                  \
        static __typeof__(&ggml_##name) found;                          \
        found ? found : (found = real_function("ggml_" #name, caller)); \
    })
#define CALLED() caller = __builtin_return_address(0)
#endif

#include "ggml_parity_record.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool inside;  // each of ggml's entry points reaches the next

static void enter(void) {
    pthread_mutex_lock(&lock);
    inside = true;
}

static enum ggml_status leave(enum ggml_status status) {
    if (gpr.started && gpr.graphs >= gpr.most) _exit(0);
    inside = false;
    pthread_mutex_unlock(&lock);
    return status;
}

#define RECORDS(name, Owner, recorded)                                               \
    REPLACEMENT(enum ggml_status, name, (Owner owner, struct ggml_cgraph * graph)) { \
        CALLED();                                                                    \
        if (inside) return GPR_GGML(name)(owner, graph);                             \
        enter();                                                                     \
        return leave(recorded(owner, graph));                                        \
    }

RECORDS(backend_sched_graph_compute, ggml_backend_sched_t, ggml_parity_sched_compute)
RECORDS(backend_sched_graph_compute_async, ggml_backend_sched_t, ggml_parity_sched_compute)
RECORDS(backend_graph_compute, ggml_backend_t, ggml_parity_backend_compute)
RECORDS(backend_graph_compute_async, ggml_backend_t, ggml_parity_backend_compute)

static enum ggml_status by_plan(void* plan, struct ggml_cgraph* graph) {
    return GPR_GGML(graph_compute)(graph, plan);
}

REPLACEMENT(enum ggml_status, graph_compute, (struct ggml_cgraph * graph, struct ggml_cplan* plan)) {
    CALLED();
    if (inside) return by_plan(plan, graph);
    enter();
    return leave(gpr_compute_with(by_plan, plan, graph, "CPU"));
}

REPLACEMENT(void, backend_tensor_set,
            (struct ggml_tensor * tensor, const void* data, size_t offset, size_t size)) {
    CALLED();
    if (!inside && !offset) {
        enter();
        ggml_parity_note_weight(tensor, data, size);
        leave(GGML_STATUS_SUCCESS);
    }
    GPR_GGML(backend_tensor_set)(tensor, data, offset, size);
}
