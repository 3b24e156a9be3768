// Preloaded into a ggml program, this records the tensors that can be taps. parity/capture/ is the other
// side.
//
// $GGML_PARITY_CAPTURE names a folder, where `request` holds: parity's process id; the most bytes to write;
// a size of graph and the node to read alone in such graphs, or -1 -1 for the stream, or -2 -1 for its
// branches too; and then each tap's width, fewest rows and most rows. Values are appended to `values` and
// described in `index`. After a graph that gave some, the program waits until `go-N` exists, N being that
// graph's number, or until parity ends it.
//
// $GGML_PARITY_CAPTURE_TOKENS asks for a decoder, by the width and the rows of its token embedding. A graph
// that reads that table gives its ids too, and any other graph gives only its last results.
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "choice.h"

#define EXPORTED __attribute__((visibility("default")))

static const char* folder;
static long long parent, room, only_size, only_node;
static Shape embedding;
static Shape shapes[kMostShapes + 1];
static int graphs;
static pthread_mutex_t one_graph = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool inside;  // each of ggml's entry points reaches the next

typedef enum { kScheduler, kBackend, kPlan } Way;

typedef struct {
    Way way;
    void *function, *owner, *graph;  // the owner is the scheduler, the backend or the plan
    Ggml ggml;
    Nodes nodes;
    int number, recorded;
    FILE *index, *values;
} Run;

static FILE* open_in_folder(const char* name, const char* mode) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, mode);
}

__attribute__((constructor)) static void read_request(void) {
    folder = getenv("GGML_PARITY_CAPTURE");
    FILE* request = folder ? open_in_folder("request", "r") : NULL;
    if (!request || fscanf(request, "%lld %lld %lld %lld", &parent, &room, &only_size, &only_node) != 4)
        folder = NULL;
    for (Shape* s = shapes; folder && s < shapes + kMostShapes; ++s)
        if (fscanf(request, "%lld %lld %lld", &s->width, &s->fewest_rows, &s->most_rows) != 3) break;
    if (request) fclose(request);
    const char* tokens = getenv("GGML_PARITY_CAPTURE_TOKENS");
    if (tokens && sscanf(tokens, "%lld %lld", &embedding.width, &embedding.most_rows) != 2) folder = NULL;
    FILE* index = folder ? open_in_folder("index", "a") : NULL;
    if (index) fclose(index);  // that it exists shows that the library was loaded
}

static _Noreturn void give_up(Run* run, const char* why, const char* detail) {
    if (run->index) fprintf(run->index, "stop\t%s\t%s\n", why, detail), fflush(run->index);
    _exit(0);
}

static void record(Run* run, const Tensor* t, int node, bool read_later) {
    const size_t bytes = run->ggml.nbytes(t);
    if ((room -= (long long)bytes) < 0) give_up(run, "full", "");
    const bool on_backend = (t->view_src ? t->view_src : t)->buffer != NULL;
    void* copy = on_backend ? malloc(bytes) : NULL;
    if (on_backend && !copy) give_up(run, "memory", "");
    if (copy) run->ggml.backend_tensor_get(t, copy, 0, bytes);
    fseeko(run->values, 0, SEEK_END);
    const long long offset = ftello(run->values);
    if (fwrite(copy ? copy : t->data, 1, bytes, run->values) != bytes || fflush(run->values))
        give_up(run, "disk", "");
    free(copy);
    fprintf(run->index, "tensor\t%d %d %d %lld %zu", node, read_later, t->type, offset, bytes);
    for (int axis = 3; axis >= 0; --axis)
        fprintf(run->index, " %lld %zu", (long long)t->ne[axis], t->nb[axis]);
    fprintf(run->index, "\t%s\t", t->op ? run->ggml.op_desc(t) : "");
    for (const char* c = run->ggml.get_name(t); *c; ++c) fputc(*c < ' ' || *c > '~' ? '?' : *c, run->index);
    fputc('\n', run->index);
    ++run->recorded;
}

static void record_node(Run* run, const Node* node) {
    record(run, node->tensor, (int)(node - run->nodes.nodes), node->last_use >= 0);
}

// Inputs are read first, as their memory is used again.
static void record_leaves(Run* run) {
    enum { kMost = 16 };
    const Tensor* seen[kMost];
    int count = 0;
    for (int i = 0; i < run->nodes.count; ++i)
        for (int slot = 0; slot < kSources && count < kMost; ++slot) {
            const Tensor* reader = run->nodes.nodes[i].tensor;
            bool fresh = is_possible_leaf(reader, slot, &run->ggml, shapes);
            for (int j = 0; j < count; ++j) fresh &= seen[j] != reader->src[slot];
            if (!fresh) continue;
            seen[count++] = reader->src[slot];
            record(run, reader->src[slot], -count, true);
        }
}

static void want_the_decoder(Run* run) {
    want_possible_taps(&run->nodes, &run->ggml, shapes, false);
    const Tensor* lookup = token_lookup(&run->nodes, &run->ggml, &embedding);
    if (!lookup) {
        want_only_the_last(&run->nodes, 2);
        return;
    }
    record(run, lookup->src[1], -1, is_computed(&run->nodes, lookup));
    record_leaves(run);
}

static int compute(const Run* run, void* graph) {
    int (*function)(void*, void*) = (int (*)(void*, void*))run->function;
    return run->way == kPlan ? function(graph, run->owner) : function(run->owner, graph);
}

static int compute_and_wait(const Run* run, void* graph) {
    const int status = compute(run, graph);
    if (run->way == kScheduler) run->ggml.backend_sched_synchronize(run->owner);
    if (run->way == kBackend) run->ggml.backend_synchronize(run->owner);
    return status;
}

static bool after_node(Tensor* t, bool ask, void* user) {
    Run* run = user;
    const Node* node = node_of(&run->nodes, t);
    const bool wanted = node && node->wanted;
    if (wanted && !ask) record_node(run, node);
    return wanted || !ask;
}

// With no scheduler to call back, the graph is run in pieces that each end at a wanted node.
static int compute_in_pieces(Run* run) {
    const Ggml* ggml = &run->ggml;
    const size_t count = run->nodes.count;
    void* context = ggml->init((ContextSettings){ggml->graph_overhead_custom(count, false), NULL, true});
    if (!context) give_up(run, "memory", "");
    void* piece = ggml->new_graph_custom(context, count, false);
    int status = 0;
    for (size_t i = 0; i < count && !status; ++i) {
        const Node* node = &run->nodes.nodes[i];
        ggml->graph_add_node(piece, node->tensor);
        if (!node->wanted && i + 1 < count) continue;
        status = compute_and_wait(run, piece);
        if (node->wanted && !status) record_node(run, node);
        ggml->graph_clear(piece);
    }
    ggml->free(context);
    return status;
}

static int compute_recording(Run* run) {
    int wanted = 0;
    const Node* last = NULL;
    for (int i = 0; i < run->nodes.count; ++i)
        if (run->nodes.nodes[i].wanted) ++wanted, last = &run->nodes.nodes[i];
    if (!last) return compute(run, run->graph);
    if (wanted == 1 && last->last_use < 0) {  // a result outlives its graph, which so runs as it always does
        const int status = compute_and_wait(run, run->graph);
        if (!status) record_node(run, last);
        return status;
    }
    if (run->way != kScheduler) return compute_in_pieces(run);
    run->ggml.backend_sched_set_eval_callback(run->owner, after_node, run);
    const int status = compute_and_wait(run, run->graph);
    run->ggml.backend_sched_set_eval_callback(run->owner, NULL, NULL);
    return status;
}

static void wait_for_parity(int graph) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/go-%d", folder, graph);
    while (unlink(path)) {
        if (access(folder, F_OK) || (kill((pid_t)parent, 0) && errno == ESRCH)) _exit(0);
        usleep(10000);
    }
}

static int capture(Run* run) {
    run->number = graphs++;
    run->index = open_in_folder("index", "a");
    run->values = open_in_folder("values", "a");
    if (!run->index || !run->values) give_up(run, "disk", "");
    const char* lacking = find_ggml(&run->ggml, run->function);
    if (lacking) give_up(run, "symbol", lacking);
    if (!list_nodes(&run->nodes, &run->ggml, run->graph)) give_up(run, "memory", "");
    const Tensor* first = run->nodes.count ? run->nodes.nodes[0].tensor : NULL;
    if (first && run->ggml.get_data(first) != first->data) give_up(run, "layout", "");

    if (embedding.width) {
        want_the_decoder(run);
    } else if (only_size < 0) {
        want_possible_taps(&run->nodes, &run->ggml, shapes, only_size == -2);
        record_leaves(run);
    } else if (only_size == run->nodes.count && only_node < 0) {
        record_leaves(run);
    } else if (only_size == run->nodes.count && only_node < run->nodes.count) {
        run->nodes.nodes[only_node].wanted = true;
    }
    const int status = compute_recording(run);
    free_nodes(&run->nodes);
    fclose(run->values);
    fprintf(run->index, "graph\t%d %d\n", run->number, run->nodes.count);
    if (fclose(run->index)) _exit(0);
    if (run->recorded) wait_for_parity(run->number);
    return status;
}

static int enter(const char* name, const void* caller, Way way, void* owner, void* graph) {
    Run run = {.way = way, .function = real_function(name, caller), .owner = owner, .graph = graph};
    if (!run.function) {
        fprintf(stderr, "ggml-parity's capture library cannot find the program's %s\n", name);
        _exit(1);
    }
    if (inside || !folder) return compute(&run, graph);
    pthread_mutex_lock(&one_graph);
    inside = true;
    const int status = capture(&run);
    inside = false;
    pthread_mutex_unlock(&one_graph);
    return status;
}

#define WRAP(name, way)                                                      \
    EXPORTED int name(void* owner, void* graph) {                            \
        return enter(#name, __builtin_return_address(0), way, owner, graph); \
    }

WRAP(ggml_backend_sched_graph_compute, kScheduler)
WRAP(ggml_backend_sched_graph_compute_async, kScheduler)
WRAP(ggml_backend_graph_compute, kBackend)
WRAP(ggml_backend_graph_compute_async, kBackend)

EXPORTED int ggml_graph_compute(void* graph, void* plan) {
    return enter("ggml_graph_compute", __builtin_return_address(0), kPlan, plan, graph);
}
