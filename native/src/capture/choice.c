#include "choice.h"

#include <stdlib.h>
#include <string.h>

static int by_address(const void* a, const void* b) {
    const uintptr_t x = (uintptr_t)(*(Node* const*)a)->tensor, y = (uintptr_t)(*(Node* const*)b)->tensor;
    return (x > y) - (x < y);
}

Node* node_of(const Nodes* nodes, const Tensor* tensor) {
    const Node key = {(Tensor*)tensor, 0, false}, *pointer = &key;
    Node** found =
        tensor ? bsearch(&pointer, nodes->by_place, nodes->count, sizeof(Node*), by_address) : NULL;
    return found ? *found : NULL;
}

bool list_nodes(Nodes* out, const Ggml* ggml, void* graph) {
    out->count = ggml->graph_n_nodes(graph);
    out->nodes = calloc(out->count + 1, sizeof(Node));
    out->by_place = calloc(out->count + 1, sizeof(Node*));
    if (!out->nodes || !out->by_place) return false;
    for (int i = 0; i < out->count; ++i) {
        out->nodes[i] = (Node){ggml->graph_node(graph, i), -1, false};
        out->by_place[i] = &out->nodes[i];
    }
    qsort(out->by_place, out->count, sizeof(Node*), by_address);
    for (int i = 0; i < out->count; ++i)
        for (int slot = 0; slot < kSources; ++slot) {
            Node* source = node_of(out, out->nodes[i].tensor->src[slot]);
            if (source) source->last_use = i;
        }
    return true;
}

void free_nodes(Nodes* nodes) {
    free(nodes->nodes);
    free(nodes->by_place);
}

static int64_t elements(const Tensor* t) { return t->ne[0] * t->ne[1] * t->ne[2] * t->ne[3]; }

static bool fits(const Tensor* t, const Shape* shape) {
    if (t->type != kF32 && t->type != kF16 && t->type != kBF16) return false;
    int64_t sizes[6] = {1, 1, 1, 1, 1, 1};  // without the axes of length 1
    for (int axis = 0, kept = 0; axis < 4; ++axis)
        if (t->ne[axis] != 1) sizes[kept++] = t->ne[axis];
    for (; shape->width; ++shape) {
        const int64_t rows = elements(t) / shape->width;
        if ((sizes[0] == shape->width || sizes[1] == shape->width) && rows >= shape->fewest_rows &&
            rows <= shape->most_rows)
            return true;
    }
    return false;
}

static bool is_op(const Tensor* t, const Ggml* ggml, const char* name) {
    return !strcmp(ggml->op_desc(t), name);
}

static bool computes_nothing(const Tensor* t, const Ggml* ggml) {
    return is_op(t, ggml, "VIEW") || is_op(t, ggml, "RESHAPE") || is_op(t, ggml, "PERMUTE") ||
           is_op(t, ggml, "TRANSPOSE");
}

// A tap carries the whole stream. What lies between a tensor and its last reader is a branch beside the
// stream, such as attention beside its residual, and nearly all of a graph's bytes are in those.
static void drop_branches(Nodes* nodes, const Shape* shapes) {
    int* origin = malloc((nodes->count + 1) * sizeof(int));  // the latest fork that a node descends from
    if (!origin) return;
    memset(origin, -1, nodes->count * sizeof(int));
    for (int fork = 0; fork < nodes->count; ++fork) {
        if (!fits(nodes->nodes[fork].tensor, shapes)) continue;
        origin[fork] = fork;
        for (int i = fork + 1; i < nodes->nodes[fork].last_use; ++i)
            for (int slot = 0; slot < kSources; ++slot) {
                Node* node = &nodes->nodes[i];
                const Node* source = node_of(nodes, node->tensor->src[slot]);
                if (!source || origin[source - nodes->nodes] != fork) continue;
                origin[i] = fork;
                node->wanted &= (node->tensor->flags & kOutputFlag) != 0;
            }
    }
    free(origin);
}

void want_possible_taps(Nodes* nodes, const Ggml* ggml, const Shape* shapes, bool branches_too) {
    for (Node* node = nodes->nodes; node < nodes->nodes + nodes->count; ++node) {
        const Tensor *t = node->tensor, *source = t->src[0];
        node->wanted = fits(t, shapes);
        if (!node->wanted || !source || !computes_nothing(t, ggml)) continue;
        // A view is news if it cuts rows off, gives a tap's shape, or shows a table. Caches are not float32.
        const bool news = elements(t) != elements(source) || !fits(source, shapes) || !source->op;
        node->wanted = news && t->type == kF32;
    }
    if (!branches_too) drop_branches(nodes, shapes);
}

bool is_possible_leaf(const Tensor* reader, int slot, const Ggml* ggml, const Shape* shapes) {
    const Tensor* leaf = reader->src[slot];
    if (!leaf || leaf->op || !leaf->data || !fits(leaf, shapes)) return false;
    if (leaf->flags & kInputFlag) return true;
    // Weights may lie repacked in a buffer that cannot be read.
    const bool weight = slot == 0 && (is_op(reader, ggml, "MUL_MAT") || is_op(reader, ggml, "GET_ROWS"));
    return leaf->type == kF32 && !weight && !computes_nothing(reader, ggml);
}

const Tensor* token_lookup(const Nodes* nodes, const Ggml* ggml, const Shape* table) {
    for (int i = 0; i < nodes->count; ++i) {
        const Tensor *t = nodes->nodes[i].tensor, *rows = t->src[0];
        if (is_op(t, ggml, "GET_ROWS") && !rows->op && rows->ne[0] == table->width &&
            rows->ne[1] == table->most_rows)
            return t;
    }
    return NULL;
}

bool is_computed(const Nodes* nodes, const Tensor* node) {
    bool marked = false;  // an older ggml has no such flag, and computes every node
    for (int i = 0; i < nodes->count; ++i) marked |= (nodes->nodes[i].tensor->flags & kComputeFlag) != 0;
    return !marked || (node->flags & kComputeFlag);
}

void want_only_the_last(Nodes* nodes, int count) {
    for (int i = nodes->count - 1; i >= 0; --i)
        nodes->nodes[i].wanted = nodes->nodes[i].wanted && count-- > 0;
}
