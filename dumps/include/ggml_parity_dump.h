// Write a ggml-parity dump from a ggml graph. C99 or C++; it needs only ggml's public headers.
//
//     parity_dump dump = {0};
//     x = parity_tap(x, "block_0_out");                      // while the graph is built
//     ggml_backend_sched_set_eval_callback(sched, parity_dump_callback, &dump);
//     ggml_backend_sched_graph_compute(sched, graph);
//     bool ok = parity_dump_write(&dump, "dump.safetensors");
//     parity_dump_free(&dump);
//
// A tap is written with ggml's axes reversed, so ne = [channels, time] becomes [time, channels].
// F32, F16 and BF16 tensors are accepted, with any strides. The machine must be little-endian.
#ifndef GGML_PARITY_DUMP_H
#define GGML_PARITY_DUMP_H

#include <ggml-backend.h>
#include <ggml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PARITY_TAP_PREFIX "tap:"

typedef struct parity_tensor {
    char name[GGML_MAX_NAME];
    int64_t ne[GGML_MAX_DIMS];
    size_t count;
    float* values;
} parity_tensor;

typedef struct parity_dump {
    parity_tensor* tensors;
    size_t count;
    bool failed;  // once set, nothing is written: a dump with a tap lost must not look whole
} parity_dump;

// Mark a node of the graph as a tap, and return it.
static inline struct ggml_tensor* parity_tap(struct ggml_tensor* tensor, const char* name) {
    return ggml_format_name(tensor, PARITY_TAP_PREFIX "%s", name);
}

static inline bool parity_dump_fail(parity_dump* dump, const char* name, const char* why) {
    fprintf(stderr, "parity dump: %s %s\n", name, why);
    dump->failed = true;
    return false;
}

static inline bool parity_is_name(const char* name) {
    const char* allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
    return *name && !name[strspn(name, allowed)] && strlen(name) < GGML_MAX_NAME;
}

static inline float parity_value(const char* at, enum ggml_type type) {
    if (type == GGML_TYPE_F16) return ggml_fp16_to_fp32(*(const ggml_fp16_t*)at);
    if (type == GGML_TYPE_BF16) return ggml_bf16_to_fp32(*(const ggml_bf16_t*)at);
    return *(const float*)at;
}

// Copy a tensor into the dump now. The callback sees only computed nodes, so inputs and weights go in here.
static inline bool parity_dump_add(parity_dump* dump, const char* name, const struct ggml_tensor* t) {
    if (!parity_is_name(name))
        return parity_dump_fail(dump, name, "is not a name of letters, digits and _.-");
    if (t->type != GGML_TYPE_F32 && t->type != GGML_TYPE_F16 && t->type != GGML_TYPE_BF16) {
        return parity_dump_fail(dump, name, "is not F32, F16 or BF16");
    }
    for (size_t i = 0; i < dump->count; ++i) {
        if (!strcmp(dump->tensors[i].name, name)) return parity_dump_fail(dump, name, "is dumped twice");
    }
    parity_tensor* grown = (parity_tensor*)realloc(dump->tensors, (dump->count + 1) * sizeof *grown);
    if (grown) dump->tensors = grown;
    const size_t count = (size_t)ggml_nelements(t);
    char* bytes = (char*)malloc(ggml_nbytes(t) + 1);
    float* values = (float*)malloc(count * sizeof *values + 1);
    if (!grown || !bytes || !values) {
        free(bytes);
        free(values);
        return parity_dump_fail(dump, name, "does not fit in memory");
    }
    ggml_backend_tensor_get(t, bytes, 0, ggml_nbytes(t));
    for (size_t i = 0; i < count; ++i) {
        size_t offset = 0, rest = i;
        for (int axis = 0; axis < GGML_MAX_DIMS; ++axis) {
            offset += rest % (size_t)t->ne[axis] * t->nb[axis];
            rest /= (size_t)t->ne[axis];
        }
        values[i] = parity_value(bytes + offset, t->type);
    }
    free(bytes);
    parity_tensor* added = &dump->tensors[dump->count++];
    strcpy(added->name, name);
    memcpy(added->ne, t->ne, sizeof added->ne);
    added->count = count;
    added->values = values;
    return true;
}

// A ggml_backend_sched_eval_callback; its user data is the parity_dump.
static inline bool parity_dump_callback(struct ggml_tensor* t, bool ask, void* dump) {
    const size_t prefix = strlen(PARITY_TAP_PREFIX);
    // ggml names a view after its source, with a suffix such as " (reshaped)".
    const bool tapped = !strncmp(t->name, PARITY_TAP_PREFIX, prefix) && !strstr(t->name, " (");
    if (ask) return tapped;
    if (tapped) parity_dump_add((parity_dump*)dump, t->name + prefix, t);
    return true;
}

// The safetensors header, with the manifest as an escaped string. Returns its length.
static inline uint64_t parity_dump_header(const parity_dump* dump, FILE* file) {
    int length = fprintf(file, "{\"__metadata__\":{\"ggml_parity\":\"{\\\"version\\\":2,\\\"order\\\":[");
    for (size_t i = 0; i < dump->count; ++i) {
        length += fprintf(file, "%s\\\"%s\\\"", i ? "," : "", dump->tensors[i].name);
    }
    length += fprintf(file, "]}\"}");
    size_t offset = 0;
    for (size_t i = 0; i < dump->count; ++i) {
        const parity_tensor* t = &dump->tensors[i];
        length += fprintf(file, ",\"%s\":{\"dtype\":\"F32\",\"shape\":[", t->name);
        for (int axis = t->ne[3] > 1 ? 3 : t->ne[2] > 1 ? 2 : 1; axis >= 0; --axis) {
            length += fprintf(file, "%lld%s", (long long)t->ne[axis], axis ? "," : "");
        }
        length += fprintf(file, "],\"data_offsets\":[%zu,%zu]}", offset, offset + t->count * sizeof(float));
        offset += t->count * sizeof(float);
    }
    length += fprintf(file, "}");
    return (uint64_t)(length + fprintf(file, "%*s", (8 - length % 8) % 8, ""));
}

// Write the dump. On any failure it says why on stderr, returns false and leaves no partial file.
static inline bool parity_dump_write(parity_dump* dump, const char* path) {
    if (dump->failed || !dump->count) return parity_dump_fail(dump, path, "is not written: taps are missing");
    FILE* file = fopen(path, "wb");
    if (!file) return parity_dump_fail(dump, path, "cannot be created");
    uint64_t length = 0;
    fwrite(&length, sizeof length, 1, file);
    length = parity_dump_header(dump, file);
    for (size_t i = 0; i < dump->count; ++i) {
        fwrite(dump->tensors[i].values, sizeof(float), dump->tensors[i].count, file);
    }
    const bool whole = !fseek(file, 0, SEEK_SET) && fwrite(&length, sizeof length, 1, file) && !ferror(file);
    if (!fclose(file) && whole) return true;
    remove(path);
    return parity_dump_fail(dump, path, "cannot be written");
}

static inline void parity_dump_free(parity_dump* dump) {
    for (size_t i = 0; i < dump->count; ++i) free(dump->tensors[i].values);
    free(dump->tensors);
    memset(dump, 0, sizeof *dump);
}

#endif
