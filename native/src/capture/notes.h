// What is known of a tensor beyond its own fields.
#pragma once

#include "loader.h"

enum { kFrames = 12 };

static const uint64_t kScatter = 0x9E3779B97F4A7C15ull;  // a factor for hashing

// Bytes in a file.
typedef struct {
    const char* path;  // NULL if there are none
    long long offset;
} Place;

typedef struct {
    int64_t ne[4];          // the tensor's; where they differ, another tensor has taken its address
    void* frames[kFrames];  // the calls that built it, innermost first
    const Tensor* same_as;  // what a scheduler's copy is filled from, or what a custom node says it computes
    Place loaded;           // of a weight that its buffer cannot give back
    int64_t written;        // when the program last set its bytes, counted in such writes to any tensor
} Note;

// A program's own callback for a scheduler's nodes.
typedef struct {
    Callback function;  // NULL if it has none
    void* user;
} Observer;

Note note_of(const Tensor* tensor);  // all zeros if there is none
void keep_note(const Tensor* tensor, Note note);

Observer observer_of(const void* scheduler);
void keep_observer(const void* scheduler, Observer observer);

// Has a scheduler allocate a graph, and notes the copies that it makes. `caller` is as for `real_function`.
bool allocate(const void* caller, void* scheduler, void* graph);

// `real_function`, looked up once for each place that calls it.
void* remembered_function(const char* name, const void* caller);

// The file that is mapped read-only at this address.
Place mapped_at(const void* address);

_Noreturn void out_of_memory(void);

// $GGML_PARITY_CAPTURE, or NULL.
const char* capture_folder(void);

// Whether a buffer of this name holds its tensors in a layout of its own, and cannot give them back.
bool is_repacked(const char* buffer);
