// Which tensors of a graph can be taps.
#pragma once

#include "loader.h"

enum { kMostShapes = 64 };

// A tap has `width` channels, and a number of rows that allows for padding.
typedef struct {
    long long width, fewest_rows, most_rows;
} Shape;

typedef struct {
    Tensor* tensor;
    int last_use;  // the last node that reads it, or -1
    bool wanted;
} Node;

typedef struct {
    Node* nodes;      // in execution order
    Node** by_place;  // the same, sorted by address
    int count;
} Nodes;

bool list_nodes(Nodes* out, const Ggml* ggml, void* graph);  // false when out of memory
void free_nodes(Nodes* nodes);
Node* node_of(const Nodes* nodes, const Tensor* tensor);

// `shapes` ends with a width of 0.
void want_possible_taps(Nodes* nodes, const Ggml* ggml, const Shape* shapes, bool branches_too);
// Whether source number `slot` of `reader` is an input or a table that can be a tap.
bool is_possible_leaf(const Tensor* reader, int slot, const Ggml* ggml, const Shape* shapes);

// The node that looks token ids up in a table of this width and `most_rows`, or NULL.
const Tensor* token_lookup(const Nodes* nodes, const Ggml* ggml, const Shape* table);
// A graph may hold both ways to its input, from ids and from rows, and compute only one.
bool is_computed(const Nodes* nodes, const Tensor* node);
void want_only_the_last(Nodes* nodes, int count);
