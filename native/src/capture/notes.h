// What is known of a tensor beyond its own fields.
#pragma once

#include "loader.h"

enum { kFrames = 12 };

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
} Note;

Note note_of(const Tensor* tensor);  // all zeros if there is none
void keep_note(const Tensor* tensor, Note note);

// `real_function`, looked up once for each place that calls it.
void* remembered_function(const char* name, const void* caller);

// The file that is mapped read-only at this address.
Place mapped_at(const void* address);

// $GGML_PARITY_CAPTURE, or NULL.
const char* capture_folder(void);

// Whether a buffer of this name holds its tensors in a layout of its own, and cannot give them back.
bool is_repacked(const char* buffer);
