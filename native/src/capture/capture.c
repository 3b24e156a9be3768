// Preloaded into a ggml program, this lets parity look into each graph as it runs. It chooses nothing itself;
// parity/capture/live.py is the other side.
//
// Before a graph, it connects to the socket in the folder $GGML_PARITY_CAPTURE. If nobody listens, or once
// the other side hangs up, the program goes on as it always does. A request is four 64-bit integers, of which
// the first is an `Ask`. An answer is a line of fields, each before a tab, or else a tensor's bytes.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "notes.h"

typedef enum {
    kDescribe,  // a tensor
    kRead,      // a tensor, an offset and a size
    kRunTo,     // a node, or 0 for the graph's end
    kLocate,    // a frame's address
} Ask;

typedef enum { kScheduler, kBackend, kPlan } Way;

enum { kForWeights = 1, kSampled = 64 };  // a buffer's usage; bytes of a weight

typedef struct {
    Way way;
    void *function, *owner, *graph;  // the owner is the scheduler, the backend or the plan
    Ggml ggml;
    int socket;
    char line[8192];
    size_t length;
    Tensor* stop;  // the node after which to ask again
    Observer observer;
    bool observed;  // whether that wants the node that is being computed
} Run;

static pthread_mutex_t one_graph = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool inside;  // each of ggml's entry points reaches the next

// That this file exists shows that the library was loaded.
__attribute__((constructor)) static void announce(void) {
    const int folder = capture_folder() ? open(capture_folder(), O_PATH | O_CLOEXEC) : -1;
    if (folder < 0) return;
    close(openat(folder, "loaded", O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    close(folder);
}

// The folder's own path may be too long for a socket's address.
static int connected(void) {
    const int folder = capture_folder() ? open(capture_folder(), O_PATH | O_CLOEXEC) : -1;
    if (folder < 0) return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/socket", folder);
    int end = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (end >= 0 && TEMP_FAILURE_RETRY(connect(end, (struct sockaddr*)&address, sizeof address)))
        close(end), end = -1;
    close(folder);
    return end;
}

static void send_bytes(const Run* run, const char* bytes, size_t size) {
    for (ssize_t sent; size; bytes += sent, size -= sent)
        if ((sent = TEMP_FAILURE_RETRY(send(run->socket, bytes, size, MSG_NOSIGNAL))) <= 0) return;
}

static void flush(Run* run) {
    send_bytes(run, run->line, run->length);
    run->length = 0;
}

static void put(Run* run, char c) {
    if (run->length == sizeof run->line) flush(run);
    run->line[run->length++] = c;
}

static void say(Run* run, const char* text) {
    for (; text && *text; ++text) put(run, (unsigned char)*text < ' ' ? '?' : *text);
    put(run, '\t');
}

static void say_number(Run* run, long long number) {
    char digits[24];
    snprintf(digits, sizeof digits, "%lld", number);
    say(run, digits);
}

static void end_line(Run* run) {
    put(run, '\n');
    flush(run);
}

static bool on_the_host(const Run* run, const Tensor* t) {
    return !t->buffer || run->ggml.backend_buffer_is_host(t->buffer);
}

// A number for its memory, or 0 if it has none. On some devices, addresses start again in each buffer.
static int64_t memory_of(const Run* run, const Tensor* t) {
    const uint64_t buffer = t->data && !on_the_host(run, t) ? (uintptr_t)t->buffer : 0;
    return (int64_t)((uintptr_t)t->data + buffer * kScatter);
}

// It changes when a weight's memory is given another. The host can write there unseen, so a sample counts
// too.
static int64_t stamp_of(const Run* run, const Tensor* t, Note note) {
    uint64_t stamp = (uint64_t)note.written;
    const bool readable = !t->op && !t->view_src && t->data && on_the_host(run, t);
    const size_t size = readable ? run->ggml.nbytes(t) : 0;
    for (size_t at = 0; at < size; at += (size / kSampled) | 1)
        stamp = stamp * kScatter + ((const unsigned char*)t->data)[at];
    return (int64_t)stamp;
}

static void describe(Run* run, const Tensor* t) {
    const Ggml* ggml = &run->ggml;
    const Note note = note_of(t);
    const char* buffer = t->buffer ? ggml->backend_buffer_name(t->buffer) : "";
    const int usage = t->buffer ? ggml->backend_buffer_get_usage(t->buffer) : 0;
    const bool may_be_mapped = !t->op && !t->view_src && t->data && (!t->buffer || strstr(buffer, "Mapped"));
    const Place place = may_be_mapped ? mapped_at(t->data) : is_repacked(buffer) ? note.loaded : (Place){0};
    say(run, t->op ? ggml->op_desc(t) : "");
    say(run, ggml->type_name(t->type));
    say(run, ggml->get_name(t));
    say(run, place.path);
    const long long numbers[] = {place.path             ? place.offset
                                 : usage == kForWeights ? stamp_of(run, t, note)
                                                        : 0,
                                 ggml->blck_size(t->type),
                                 (long long)ggml->type_size(t->type),
                                 t->flags,
                                 usage,
                                 is_repacked(buffer),
                                 memory_of(run, t),
                                 (intptr_t)t->view_src,
                                 (long long)t->view_offset,
                                 (intptr_t)note.same_as};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; ++i) say_number(run, numbers[i]);
    for (int i = 0; i < 4; ++i) say_number(run, t->ne[i]);
    for (int i = 0; i < 4; ++i) say_number(run, (long long)t->nb[i]);
    for (int i = 0; i < kParameters; ++i) say_number(run, t->op_params[i]);
    for (int i = 0; i < kSources; ++i) say_number(run, (intptr_t)t->src[i]);
    for (int i = 0; i < kFrames && note.frames[i]; ++i) say_number(run, (intptr_t)note.frames[i]);
    end_line(run);
}

static void read_tensor(const Run* run, const Tensor* t, size_t offset, size_t size) {
    if (!(t->view_src ? t->view_src : t)->buffer) return send_bytes(run, (const char*)t->data + offset, size);
    char* copy = malloc(size);
    if (!copy) out_of_memory();
    run->ggml.backend_tensor_get(t, copy, offset, size);
    send_bytes(run, copy, size);
    free(copy);
}

static void locate(Run* run, const char* address) {
    Dl_info info = {0};
    dladdr(address, &info);
    char* path = info.dli_fname ? realpath(info.dli_fname, NULL) : NULL;
    // The program itself goes by the name that it was started with, which may have been found on PATH.
    if (!path || !strchr(info.dli_fname, '/')) free(path), path = realpath("/proc/self/exe", NULL);
    say(run, path);
    say_number(run, (intptr_t)info.dli_fbase);
    say(run, info.dli_sname);
    end_line(run);
    free(path);
}

// Answers until the graph is to go on.
static void serve(Run* run) {
    run->stop = NULL;
    for (int64_t ask[4];
         TEMP_FAILURE_RETRY(recv(run->socket, ask, sizeof ask, MSG_WAITALL)) == (ssize_t)sizeof ask;) {
        void* subject = (void*)(intptr_t)ask[1];
        if (ask[0] == kDescribe) describe(run, subject);
        if (ask[0] == kRead) read_tensor(run, subject, (size_t)ask[2], (size_t)ask[3]);
        if (ask[0] == kLocate) locate(run, subject);
        if (ask[0] != kRunTo) continue;
        run->stop = subject;
        return;
    }
}

static void pause_after(Run* run, Tensor* node) {
    void* backend = run->way == kScheduler ? run->ggml.backend_sched_get_tensor_backend(run->owner, node)
                    : run->way == kBackend ? run->owner
                                           : NULL;
    say(run, "after");
    say(run, backend ? run->ggml.backend_name(backend) : "CPU");
    end_line(run);
    serve(run);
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

static bool after_node(Tensor* node, bool ask, void* user) {
    Run* run = user;
    const Observer theirs = run->observer;
    if (ask) {
        run->observed = theirs.function && theirs.function(node, true, theirs.user);
        return run->observed || node == run->stop;
    }
    // The program's comes first, so that what it changes is seen.
    const bool go_on = !run->observed || theirs.function(node, false, theirs.user);
    if (node == run->stop) pause_after(run, node);
    return go_on;
}

typedef struct {
    void* room[64];  // for a ggml_cgraph of any version
} AnyGraph;

// With no scheduler to call back, the graph is run in pieces that each end where it is to stop.
static int compute_in_pieces(Run* run) {
    const Ggml* ggml = &run->ggml;
    const int count = ggml->graph_n_nodes(run->graph);
    void* context = ggml->init((ContextSettings){ggml->graph_overhead_custom(count, false), NULL, true});
    if (!context) return -1;
    void* piece = ggml->new_graph_custom(context, count, false);
    // Only a view knows how often each node is read, without which no backend fuses. It is no public
    // function.
    AnyGraph (*view_of)(void*, int, int) = beside(run->function, "ggml_graph_view");
    int status = 0;
    for (int i = 0, first = 0; i < count && !status; ++i) {
        Tensor* node = ggml->graph_node(run->graph, i);
        ggml->graph_add_node(piece, node);
        if (node != run->stop && i + 1 < count) continue;
        AnyGraph view = view_of ? view_of(run->graph, first, i + 1) : (AnyGraph){0};
        status = compute_and_wait(run, view_of ? &view : piece);
        first = i + 1;
        if (node == run->stop && !status) pause_after(run, node);
        ggml->graph_clear(piece);
    }
    ggml->free(context);
    return status;
}

static int compute_with_stops(Run* run) {
    if (!run->stop) return compute_and_wait(run, run->graph);
    if (run->way != kScheduler) return compute_in_pieces(run);
    run->observer = observer_of(run->owner);
    run->ggml.backend_sched_set_eval_callback(run->owner, after_node, run);
    const int status = compute_and_wait(run, run->graph);
    run->ggml.backend_sched_set_eval_callback(run->owner, run->observer.function, run->observer.user);
    return status;
}

// A scheduler allocates such a graph as it starts on it, and may then reorder its nodes.
static bool is_unallocated(const Run* run, int count) {
    bool found = false;
    for (int i = 0; i < count; ++i) {
        const Tensor* node = run->ggml.graph_node(run->graph, i);
        if (!node->op || node->view_src) continue;
        if (run->ggml.get_data(node)) return false;
        found = true;
    }
    return found;
}

static int capture(Run* run) {
    const Ggml* ggml = &run->ggml;
    const char* lacking = find_ggml(&run->ggml, run->function);
    const int count = lacking ? 0 : ggml->graph_n_nodes(run->graph);
    if (run->way == kScheduler && is_unallocated(run, count)) {
        ggml->backend_sched_reset(run->owner);
        allocate(run->function, run->owner, run->graph);  // if that fails, it fails again in the computation
    }
    const Tensor* first = count ? ggml->graph_node(run->graph, 0) : NULL;
    say(run, lacking ? "symbol" : first && ggml->get_data(first) != first->data ? "layout" : "graph");
    say(run, lacking);
    for (int i = 0; i < count; ++i) say_number(run, (intptr_t)ggml->graph_node(run->graph, i));
    end_line(run);
    serve(run);
    if (lacking) return compute(run, run->graph);
    const int status = compute_with_stops(run);
    say(run, "end");
    say_number(run, status);
    end_line(run);
    serve(run);
    return status;
}

static int enter(const char* name, const void* caller, Way way, void* owner, void* graph) {
    Run run = {.way = way, .function = remembered_function(name, caller), .owner = owner, .graph = graph};
    if (inside) return compute(&run, graph);
    pthread_mutex_lock(&one_graph);
    inside = true;
    run.socket = connected();
    if (run.socket < 0) pthread_mutex_unlock(&one_graph);
    const int status = run.socket < 0 ? compute(&run, graph) : capture(&run);
    inside = false;
    if (run.socket >= 0) close(run.socket), pthread_mutex_unlock(&one_graph);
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
