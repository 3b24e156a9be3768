// Records a ggml program from the inside, for `parity kernels FILE` on any other machine. C11 or C++.
//
// Include this in one source file, and there call ggml_parity_sched_compute in place of
// ggml_backend_sched_graph_compute, or ggml_parity_backend_compute in place of ggml_backend_graph_compute.
// Call them from one thread at a time. They record only if the environment says so:
//
//   GGML_PARITY_RECORD         the file to write. It will hold parts of the program's input.
//   GGML_PARITY_RECORD_PASS    1 stops at every node. Then run the program again with 2, which stops nowhere.
//   GGML_PARITY_RECORD_MODEL   model files, one a line. What lies in those is not copied.
//   GGML_PARITY_RECORD_GRAPHS  to record only among the first so many graphs.
//
// A buffer that repacks its weights cannot give them back, so pass each to ggml_parity_note_weight as it is
// loaded. docs/reference/kernels.md has the format.
#ifndef GGML_PARITY_RECORD_H
#define GGML_PARITY_RECORD_H

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "ggml.h"

// How ggml's functions are reached.
#ifndef GPR_GGML
#define GPR_GGML(name) ggml_##name
#endif

#if defined(__aarch64__) || defined(__arm__) || defined(_M_ARM64)
#define GPR_MACHINE "arm"
#elif defined(__x86_64__) || defined(_M_X64)
#define GPR_MACHINE "x86_64"
#else
#define GPR_MACHINE "other"
#endif

enum { GPR_ROWS = 16, GPR_STEP = 4096, GPR_MODELS = 16, GPR_KNOWN = 1 << 18, GPR_KINDS = 1024 };
enum { GPR_MANY_KEYS = 1 << 19 };  // values
enum { GPR_COMPUTED = 16 };        // a tensor's flag, which older headers lack

typedef struct ggml_tensor* gpr_tensor;
typedef enum ggml_status (*gpr_compute)(void* owner, struct ggml_cgraph*);

// Bytes, and where they lie: in a model file, or with -1 in the recording.
typedef struct {
    long long size, position;
    unsigned long long hash;
    unsigned crc;
    int file;
} gpr_place;

typedef struct {
    uint64_t word;
    long long position;
    int file;
} gpr_landmark;

typedef struct {
    gpr_tensor tensor;
    bool is_node, is_read, is_written, is_kept;
} gpr_entry;

typedef struct {
    gpr_tensor tensor;
    gpr_place place;
} gpr_weight;

static struct {
    FILE *out, *models[GPR_MODELS];
    bool started;
    int pass;
    long long graphs, most, size;
    unsigned crc, crc_table[256];  // of the lines since the last graph ended
    gpr_place* known;              // by their hash; a collision only costs space
    gpr_landmark* landmarks;       // the word at each step of the model files, in order
    gpr_weight* weights;
    size_t landmark_count, weight_count;
    struct {
        unsigned long long hash, count;
    } kinds[GPR_KINDS];
    // Of the graph that is running.
    struct ggml_cgraph* graph;
    ggml_backend_sched_t scheduler;
    gpr_entry* entries;
    int entry_count;
} gpr;

// The file

static inline void gpr_fail(const char* what, const char* path) {
    fprintf(stderr, "ggml-parity's recorder cannot %s %s\n", what, path);
    exit(2);
}

static inline void* gpr_room(void* old, size_t size) {
    void* memory = realloc(old, size + 1);
    if (!memory) gpr_fail("allocate", "memory");
    return memory;
}

static inline int gpr_seek(FILE* file, long long position, int whence) {
#ifdef _WIN32
    return _fseeki64(file, position, whence);
#else
    return fseek(file, (long)position, whence);
#endif
}

static inline unsigned gpr_crc(unsigned crc, const void* data, size_t size) {
    const unsigned char* bytes = (const unsigned char*)data;
    for (crc = ~crc; size--;) crc = gpr.crc_table[(crc ^ *bytes++) & 255] ^ (crc >> 8);
    return ~crc;
}

static inline unsigned long long gpr_hash(const void* data, size_t size) {
    unsigned long long hash = size;
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char*)data + at, size - at < 8 ? size - at : 8);
        hash = (hash ^ word) * 0x9E3779B97F4A7C15ull;
        hash ^= hash >> 29;
    }
    return hash;
}

static inline void gpr_write(const void* data, size_t size) {
    if (fwrite(data, 1, size, gpr.out) != size) gpr_fail("write", getenv("GGML_PARITY_RECORD"));
    gpr.size += (long long)size;
}

static inline void gpr_say(const char* format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    gpr.crc = gpr_crc(gpr.crc, text, strlen(text));
    gpr_write(text, strlen(text));
}

static inline void gpr_say_text(const char* text) {
    gpr_say(",\"");
    for (; *text; ++text) gpr_say("%c", (unsigned char)*text < ' ' || strchr("\"\\", *text) ? '?' : *text);
    gpr_say("\"");
}

// The model files

static inline int gpr_by_word(const void* a, const void* b) {
    const uint64_t x = ((const gpr_landmark*)a)->word, y = ((const gpr_landmark*)b)->word;
    return (x > y) - (x < y);
}

static inline void gpr_add_model(int number, const char* path) {
    FILE* file = gpr.models[number] = fopen(path, "rb");
    if (!file) gpr_fail("read", path);
    char block[GPR_STEP];
    long long size = 0;
    for (size_t count; (count = fread(block, 1, sizeof block, file)) > 0; size += (long long)count) {
        if (gpr.landmark_count % GPR_STEP == 0)
            gpr.landmarks = (gpr_landmark*)gpr_room(gpr.landmarks,
                                                    (gpr.landmark_count + GPR_STEP) * sizeof(gpr_landmark));
        const gpr_landmark landmark = {gpr_hash(block, 32), size, number};
        if (count >= 32) gpr.landmarks[gpr.landmark_count++] = landmark;
    }
    const char* name = path + strlen(path);
    while (name > path && !strchr("/\\", name[-1])) --name;
    gpr_say("[\"model\"");
    gpr_say_text(name);
    gpr_say(",%lld]\n", size);
}

static inline bool gpr_lies_at(FILE* file, long long position, const char* data, size_t size) {
    char block[GPR_STEP];
    if (position < 0 || gpr_seek(file, position, SEEK_SET)) return false;
    for (size_t at = 0; at < size; at += sizeof block) {
        const size_t count = size - at < sizeof block ? size - at : sizeof block;
        if (fread(block, 1, count, file) != count || memcmp(block, data + at, count)) return false;
    }
    return true;
}

// Bytes that lie in a model file hold one of its landmarks in each step. The first and the middle one are
// tried.
static inline bool gpr_find_in_models(const char* data, gpr_place* place) {
    const size_t size = (size_t)place->size;
    for (size_t i = 0; gpr.landmark_count && size >= 4 * GPR_STEP && i < 2 * GPR_STEP; ++i) {
        const size_t at = i < GPR_STEP ? i : size / 2 - GPR_STEP + i;
        const gpr_landmark wanted = {gpr_hash(data + at, 32), 0, 0};
        const gpr_landmark* found = (const gpr_landmark*)bsearch(&wanted, gpr.landmarks, gpr.landmark_count,
                                                                 sizeof wanted, gpr_by_word);
        if (!found || !gpr_lies_at(gpr.models[found->file], found->position - (long long)at, data, size))
            continue;
        place->file = found->file, place->position = found->position - (long long)at;
        return true;
    }
    return false;
}

// Equal bytes are written once.
static inline gpr_place gpr_store(const void* data, size_t size) {
    gpr_place place = {(long long)size, 0, gpr_hash(data, size), 0, -1};
    gpr_place* known = &gpr.known[place.hash % GPR_KNOWN];
    if (known->size == place.size && known->hash == place.hash) return *known;
    place.crc = gpr_crc(0, data, size);
    if (!gpr_find_in_models((const char*)data, &place)) {
        gpr_say("[\"bytes\",%lld,%u,%llu]\n", place.size, place.crc, place.hash);
        place.position = gpr.size;
        gpr_write(data, size);
    }
    return *known = place;
}

// The second pass adds to the file of the first, and refers to its bytes.
static inline void gpr_go_on_with(const char* path) {
    FILE* file = fopen(path, "rb");
    if (!file) gpr_fail("find its first pass in", path);
    for (char line[256]; fgets(line, sizeof line, file);) {
        gpr_place place = {0, gpr.size += (long long)strlen(line), 0, 0, -1};
        if (sscanf(line, "[\"bytes\",%lld,%u,%llu]", &place.size, &place.crc, &place.hash) != 3) continue;
        gpr.known[place.hash % GPR_KNOWN] = place;
        gpr_seek(file, gpr.size += place.size, SEEK_SET);
    }
    fclose(file);
}

static inline long long gpr_setting(const char* name, long long usual) {
    return getenv(name) && *getenv(name) ? atoll(getenv(name)) : usual;
}

static inline bool gpr_is_on(void) {
    const char *path = getenv("GGML_PARITY_RECORD"), *models = getenv("GGML_PARITY_RECORD_MODEL");
    if (gpr.started || !path || !*path) return gpr.started;
    gpr.started = true;
    gpr.pass = gpr_setting("GGML_PARITY_RECORD_PASS", 1) == 2 ? 2 : 1;
    gpr.most = gpr_setting("GGML_PARITY_RECORD_GRAPHS", INT64_MAX);
    gpr.known =
        (gpr_place*)memset(gpr_room(NULL, GPR_KNOWN * sizeof(gpr_place)), 0, GPR_KNOWN * sizeof(gpr_place));
    for (unsigned byte = 0; byte < 256; ++byte) {
        unsigned crc = byte;
        for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320u : 0);
        gpr.crc_table[byte] = crc;
    }
    if (gpr.pass == 2) gpr_go_on_with(path);
    if (!(gpr.out = fopen(path, gpr.pass == 2 ? "ab" : "wb"))) gpr_fail("write", path);
    if (gpr.pass == 1) {
        fprintf(stderr, "ggml-parity: recording to %s, which will hold parts of the program's input\n", path);
        gpr_say("[\"ggml-parity recording\",1]\n");
    }
    gpr_say("[\"pass\",%d,\"%s\"]\n", gpr.pass, GPR_MACHINE);
    for (int number = 0; models && *models && number < GPR_MODELS; ++number) {
        const size_t length = strcspn(models, "\n");
        char* model = (char*)memcpy(gpr_room(NULL, length), models, length);
        model[length] = 0;
        gpr_add_model(number, model);
        free(model);
        models += length + !!models[length];
    }
    if (gpr.landmark_count) qsort(gpr.landmarks, gpr.landmark_count, sizeof(gpr_landmark), gpr_by_word);
    return true;
}

// Tensors

static inline gpr_tensor gpr_root(gpr_tensor t) { return t->view_src ? t->view_src : t; }

// `names` has a space on each side of each.
static inline bool gpr_is(gpr_tensor t, const char* names) {
    char name[64];
    snprintf(name, sizeof name, " %s ", GPR_GGML(op_name)(t->op));
    return strstr(names, name) != NULL;
}

static inline bool gpr_is_repacked(gpr_tensor t) {
    const char* name = t->buffer ? GPR_GGML(backend_buffer_name)(t->buffer) : "";
    return strstr(name, "REPACK") || strstr(name, "AARCH64") || strstr(name, "KLEIDIAI") ||
           strstr(name, "AMX");
}

static inline int gpr_number(gpr_tensor t) {
    int number = gpr.entry_count - 1;
    while (number >= 0 && gpr.entries[number].tensor != t) --number;
    return number;
}

static inline gpr_entry* gpr_entry_of(gpr_tensor t) { return &gpr.entries[gpr_number(t)]; }

static inline bool gpr_reads(gpr_tensor t) {
    return gpr_number(t) >= 0 && gpr_entry_of(t)->is_node &&
           !gpr_is(t, " NONE VIEW RESHAPE PERMUTE TRANSPOSE ");
}

static inline bool gpr_computes(gpr_tensor t) { return gpr_reads(t) && GPR_GGML(nelements)(t); }

// What is no node of this graph counts only as memory.
static inline int gpr_describe(gpr_tensor t, bool is_node) {
    if (!t || (!is_node && gpr_number(t) >= 0)) return t ? gpr_number(t) : -1;
    const int root = gpr_describe(t->view_src, false);
    int sources[10];
    for (int i = 0; i < 10; ++i) {
        sources[i] = is_node && t->src[i] != t ? gpr_describe(t->src[i], false) : -1;
        if (sources[i] >= 0) gpr.entries[sources[i]].is_read = true;
    }
    if (gpr.entry_count % GPR_STEP == 0)
        gpr.entries =
            (gpr_entry*)gpr_room(gpr.entries, (size_t)(gpr.entry_count + GPR_STEP) * sizeof(gpr_entry));
    const gpr_entry entry = {t, is_node && t->op, false, false, false};
    gpr.entries[gpr.entry_count++] = entry;
    if (root >= 0 && gpr_computes(t)) gpr.entries[root].is_written = true;
    gpr_say("[\"%s\"", is_node ? "node" : "leaf");
    gpr_say_text(entry.is_node ? GPR_GGML(op_desc)(t) : "");
    gpr_say_text(GPR_GGML(type_name)(t->type));
    gpr_say_text(GPR_GGML(get_name)(t));
    gpr_say(",%d,%d", (int)t->flags, t->buffer ? (int)GPR_GGML(backend_buffer_get_usage)(t->buffer) : 0);
    gpr_say(",%llu,%d,%lld",
            (unsigned long long)((uintptr_t)t->data + (uintptr_t)t->buffer * 0x9E3779B97F4A7C15ull), root,
            (long long)t->view_offs);
    for (int i = 0; i < 4; ++i) gpr_say(",%lld", (long long)t->ne[i]);
    for (int i = 0; i < 4; ++i) gpr_say(",%lld", (long long)t->nb[i]);
    for (int i = 0; i < 16; ++i) gpr_say(",%d", (int)t->op_params[i]);
    for (int i = 0; i < 10; ++i) gpr_say(",%d", sources[i]);
    gpr_say("]\n");
    return gpr.entry_count - 1;
}

// A scheduler may reorder a graph and replace its sources as it starts, so this waits for the first node.
static inline void gpr_describe_graph(void) {
    if (gpr.entry_count) return;
    const int count = GPR_GGML(graph_n_nodes)(gpr.graph);
    bool flagged = false;
    for (int i = 0; i < count; ++i)
        flagged |= (GPR_GGML(graph_node)(gpr.graph, i)->flags & GPR_COMPUTED) != 0;
    for (int i = 0; i < count; ++i) {
        gpr_tensor node = GPR_GGML(graph_node)(gpr.graph, i);
        if (!flagged || node->flags & GPR_COMPUTED) gpr_describe(node, true);
    }
}

// Their bytes

static inline void gpr_holds(gpr_tensor root, size_t offset, gpr_place place) {
    gpr_say("[\"holds\",%d,%lld,%lld,%d,%lld,%u]\n", gpr_number(root), (long long)offset, place.size,
            place.file, place.position, place.crc);
}

static inline void gpr_read(gpr_tensor t, void* out, size_t offset, size_t size) {
    if (gpr_root(t)->buffer)
        GPR_GGML(backend_tensor_get)(gpr_root(t), out, t->view_offs + offset, size);
    else
        memcpy(out, (const char*)t->data + offset, size);
}

static inline void gpr_keep_bytes(gpr_tensor t, size_t offset, size_t size) {
    if (!size || gpr_is_repacked(gpr_root(t))) return;
    void* data = gpr_room(NULL, size);
    gpr_read(t, data, offset, size);
    gpr_holds(gpr_root(t), t->view_offs + offset, gpr_store(data, size));
    free(data);
}

static inline void gpr_keep_whole(gpr_tensor t) { gpr_keep_bytes(t, 0, GPR_GGML(nbytes)(t)); }

// The first, the last, and others between that fall on different places of a kernel's tiles.
static inline int64_t gpr_sampled(int64_t count, int i) {
    const int64_t even = i * (count - 1) / (GPR_ROWS - 1), gap = (count - 1) / (GPR_ROWS - 1);
    return i == GPR_ROWS - 1 ? even : even + i * i % gap;
}

// The rows of `shape` that have a sampled place along `dim`, as they lie in `t`, which has those or is
// packed.
static inline void gpr_keep_rows(gpr_tensor t, gpr_tensor shape, int dim) {
    const size_t row =
        GPR_GGML(row_size)(t->type, shape->ne[0] - shape->ne[0] % GPR_GGML(blck_size)(t->type));
    const bool in_rows = t == shape
                             ? t->nb[0] == GPR_GGML(type_size)(t->type)
                             : GPR_GGML(is_contiguous)(t) && shape->ne[0] % GPR_GGML(blck_size)(t->type) == 0;
    if (!dim || !in_rows) {
        gpr_keep_whole(t);
        return;
    }
    int64_t counts[4] = {0, shape->ne[1], shape->ne[2], shape->ne[3]}, at[4];
    counts[dim] = GPR_ROWS;
    size_t start = 0, size = 0;
    for (int64_t i = 0; i < counts[1] * counts[2] * counts[3]; ++i) {
        at[1] = i % counts[1], at[2] = i / counts[1] % counts[2], at[3] = i / counts[1] / counts[2];
        at[dim] = gpr_sampled(shape->ne[dim], (int)at[dim]);
        const size_t offset = t == shape ? at[1] * t->nb[1] + at[2] * t->nb[2] + at[3] * t->nb[3]
                                         : ((at[3] * shape->ne[2] + at[2]) * shape->ne[1] + at[1]) * row;
        if (offset != start + size) gpr_keep_bytes(t, start, size), start = offset, size = 0;
        size += row;
    }
    gpr_keep_bytes(t, start, size);
}

// A copy is sampled by the rows of its source.
static inline gpr_tensor gpr_shape_of(gpr_tensor node) {
    return gpr_is(node, " CPY CONT DUP ") ? node->src[0] : node;
}

// The dimension along which a node is sampled, or 0 to keep all of it.
static inline int gpr_dim_of(gpr_tensor node) {
    const int64_t* ne = gpr_shape_of(node)->ne;
    const int longest = ne[1] > ne[2] && ne[1] > ne[3] ? 1 : ne[2] > ne[3] ? 2 : 3;
    const int dim = gpr_is(node, " MUL_MAT SOFT_MAX GET_ROWS ")        ? 1
                    : gpr_is(node, " MUL_MAT_ID FLASH_ATTN_EXT ROPE ") ? 2
                                                                       : longest;
    const bool whole =
        node->type == GGML_TYPE_I32 || gpr_is(node, " SET_ROWS CUSTOM MAP_CUSTOM1 MAP_CUSTOM2 MAP_CUSTOM3 ");
    return whole || ne[dim] <= 2 * GPR_ROWS ? 0 : dim;
}

// The dimension of a source that runs along the node's, or 0 if all of it is needed.
static inline int gpr_dim_of_source(gpr_tensor node, int slot) {
    const int dim = gpr_dim_of(node);
    int own = 0;
    if (gpr_is(node, " MUL_MAT MUL_MAT_ID ")) own = slot == 1 ? dim : 0;
    if (gpr_is(node, " FLASH_ATTN_EXT ")) own = slot == 0 || slot == 3;
    if (gpr_is(node, " ROPE SOFT_MAX ")) own = slot == 0 ? dim : 0;
    if (gpr_is(node,
               " CPY CONT DUP UNARY GLU ADD SUB MUL DIV SCALE SQR SQRT LOG SIN COS CLAMP LEAKY_RELU NORM "
               "RMS_NORM L2_NORM SUM_ROWS MEAN "))
        own = dim;
    return dim && own && node->src[slot]->ne[own] == gpr_shape_of(node)->ne[dim] ? own : 0;
}

static inline void gpr_keep_leaf(gpr_tensor root) {
    if (gpr_entry_of(root)->is_kept) return;
    gpr_entry_of(root)->is_kept = true;
    size_t noted = gpr_is_repacked(root) ? gpr.weight_count : 0;
    while (noted && gpr.weights[noted - 1].tensor != root) --noted;
    if (noted) gpr_holds(root, 0, gpr.weights[noted - 1].place);
    gpr_keep_whole(root);
}

// Each query reads all keys and values, which would be most of a recording. Of large ones, two heads are
// kept.
static inline void gpr_keep_keys(gpr_tensor t) {
    const size_t row = GPR_GGML(row_size)(t->type, t->ne[0]);
    const int64_t rows = t->nb[1] == row ? t->ne[1] : 1;  // in one piece
    if (t->ne[2] <= 2 || t->ne[3] > 1 || GPR_GGML(nelements)(t) < GPR_MANY_KEYS) {
        gpr_keep_whole(t);
        return;
    }
    for (int64_t head = 0; head < t->ne[2]; head += t->ne[2] - 1)
        for (int64_t key = 0; key < t->ne[1]; key += rows)
            gpr_keep_bytes(t, head * t->nb[2] + key * t->nb[1], rows * row);
}

static inline void gpr_before(gpr_tensor node) {
    const int operands = gpr_is(node, " CPY ") ? 1 : gpr_is(node, " SET_ROWS ") ? 2 : 10;
    for (int slot = 0; slot < operands; ++slot) {
        gpr_tensor source = node->src[slot];
        if (!source) continue;
        gpr_entry* root = gpr_entry_of(gpr_root(source));
        // Layers that share one buffer for their keys show what lay in it at the first.
        const bool is_all = GPR_GGML(nbytes)(source) == GPR_GGML(nbytes)(root->tensor);
        const bool is_known = root->is_node || (root->is_written && root->is_kept && is_all);
        if (is_known && gpr.pass == 2) continue;
        if (is_known && (slot == 1 || slot == 2) && gpr_is(node, " FLASH_ATTN_EXT "))
            gpr_keep_keys(source);
        else if (root->is_node)
            gpr_keep_rows(source, source, gpr_dim_of_source(node, slot));
        else if (root->is_written)  // of a cache, only what is read
            gpr_keep_whole(source), root->is_kept |= is_all;
        else
            gpr_keep_leaf(root->tensor);
    }
}

// SET_ROWS writes into a cache, of which the span of its rows is kept.
static inline void gpr_keep_written_rows(gpr_tensor node) {
    gpr_tensor rows = node->src[1];
    const size_t size = GPR_GGML(nbytes)(rows), width = GPR_GGML(type_size)(rows->type);
    char* data = (char*)gpr_room(NULL, size);
    gpr_read(rows, data, 0, size);
    int64_t first = node->ne[1] - 1, last = 0;
    for (size_t at = 0; at < size; at += width) {
        int32_t row;  // the lower half of one of 64 bits
        memcpy(&row, data + at, sizeof row);
        if (row >= 0 && row < node->ne[1]) first = row < first ? row : first, last = row > last ? row : last;
    }
    free(data);
    const size_t span = (size_t)(last - first) * node->nb[1] + GPR_GGML(row_size)(node->type, node->ne[0]);
    for (int64_t i = 0; first <= last && i < node->ne[2] * node->ne[3]; ++i)
        gpr_keep_bytes(
            node, first * node->nb[1] + i % node->ne[2] * node->nb[2] + i / node->ne[2] * node->nb[3], span);
}

static inline void gpr_after(gpr_tensor node, const char* device) {
    const int dim = gpr_dim_of(node);
    gpr_say("[\"ran\",%d", gpr_number(node));
    gpr_say_text(device);
    gpr_say(",%d", dim);
    for (int i = 0; dim && i < GPR_ROWS; ++i)
        gpr_say(",%lld", (long long)gpr_sampled(gpr_shape_of(node)->ne[dim], i));
    gpr_say("]\n");
    if (gpr_is(node, " SET_ROWS "))
        gpr_keep_written_rows(node);
    else
        gpr_keep_rows(node, gpr_shape_of(node), dim);
}

// Graphs

// A scheduler's copy for another device has its original's name between two #.
static inline bool gpr_is_copied(gpr_tensor t) {
    char name[128];
    snprintf(name, sizeof name, "#%.40s%s", GPR_GGML(get_name)(t),
             strlen(GPR_GGML(get_name)(t)) > 40 ? "" : "#");
    for (int i = 0; i < gpr.entry_count; ++i)
        if (!gpr.entries[i].is_node && strstr(GPR_GGML(get_name)(gpr.entries[i].tensor), name)) return true;
    return false;
}

// A decoder repeats one graph for each token. Of each kind, the 1st, 2nd, 4th, 8th and so on are recorded.
static inline bool gpr_begin(struct ggml_cgraph* graph) {
    if (!gpr_is_on() || gpr.graphs++ >= gpr.most) return false;
    unsigned long long kind[2] = {0, 0};
    for (int i = 0; i < GPR_GGML(graph_n_nodes)(graph); ++i) {
        gpr_tensor node = GPR_GGML(graph_node)(graph, i);
        kind[1] = (unsigned)node->op << 16 | (unsigned)node->type << 1 | (node->ne[1] > 1);
        kind[0] = gpr_hash(kind, sizeof kind);
    }
    const size_t slot = kind[0] % GPR_KINDS;
    const unsigned long long count = gpr.kinds[slot].hash == kind[0] ? gpr.kinds[slot].count + 1 : 1;
    gpr.kinds[slot].hash = kind[0], gpr.kinds[slot].count = count;
    if (count & (count - 1)) return false;
    gpr_say("[\"graph\",%lld]\n", gpr.graphs - 1);
    gpr.graph = graph, gpr.entry_count = 0;
    return true;
}

// Both passes end with the graph's results, and with a sample of what it has copied into caches.
static inline enum ggml_status gpr_end(enum ggml_status status) {
    gpr_say("[\"results\"]\n");
    for (int i = 0; i < gpr.entry_count && status == GGML_STATUS_SUCCESS; ++i) {
        const gpr_entry entry = gpr.entries[i];
        gpr_tensor t = entry.tensor;
        if (!entry.is_node) continue;
        if (!gpr_entry_of(gpr_root(t))->is_node) {
            if (gpr_computes(t) && !gpr_is(t, " SET_ROWS ")) gpr_keep_rows(t, gpr_shape_of(t), gpr_dim_of(t));
        } else if (t->flags & GGML_TENSOR_FLAG_OUTPUT || (!entry.is_read && !gpr_is_copied(t))) {
            gpr_keep_whole(t);
        }
    }
    gpr_say("[\"end\",%d,%u]\n", (int)status, gpr.crc);
    gpr.crc = 0;
    if (fflush(gpr.out)) gpr_fail("write", getenv("GGML_PARITY_RECORD"));
    return status;
}

static inline bool gpr_on_node(gpr_tensor node, bool ask, void* unused) {
    (void)unused;
    gpr_describe_graph();
    if (ask && gpr_reads(node)) gpr_before(node);
    if (ask) return gpr.pass == 1 && gpr_computes(node);
    gpr_after(node, GPR_GGML(backend_name)(GPR_GGML(backend_sched_get_tensor_backend)(gpr.scheduler, node)));
    return true;
}

// With no scheduler to call back, each node is a graph of its own. `compute` waits for its results.
static inline enum ggml_status gpr_compute_with(gpr_compute compute, void* owner, struct ggml_cgraph* graph,
                                                const char* device) {
    if (!gpr_begin(graph)) return compute(owner, graph);
    gpr_describe_graph();
    const struct ggml_init_params settings = {GPR_GGML(graph_overhead_custom)(1, false), NULL, true};
    struct ggml_context* context = GPR_GGML(init)(settings);
    struct ggml_cgraph* piece = GPR_GGML(new_graph_custom)(context, 1, false);
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int i = 0; i < gpr.entry_count && status == GGML_STATUS_SUCCESS; ++i) {
        gpr_tensor node = gpr.entries[i].tensor;
        if (gpr_reads(node)) gpr_before(node);
        if (gpr.pass == 2 || !gpr_computes(node)) continue;
        GPR_GGML(graph_clear)(piece);
        GPR_GGML(graph_add_node)(piece, node);
        status = compute(owner, piece);
        gpr_after(node, device);
    }
    GPR_GGML(free)(context);
    return gpr_end(gpr.pass == 2 ? compute(owner, graph) : status);
}

static inline enum ggml_status gpr_on_backend(void* backend, struct ggml_cgraph* graph) {
    return GPR_GGML(backend_graph_compute)((ggml_backend_t)backend, graph);
}

// What a program calls

static inline enum ggml_status ggml_parity_backend_compute(ggml_backend_t backend,
                                                           struct ggml_cgraph* graph) {
    return gpr_compute_with(gpr_on_backend, backend, graph, GPR_GGML(backend_name)(backend));
}

// While it records, it takes the place of the scheduler's callback.
static inline enum ggml_status ggml_parity_sched_compute(ggml_backend_sched_t scheduler,
                                                         struct ggml_cgraph* graph) {
    if (!gpr_begin(graph)) return GPR_GGML(backend_sched_graph_compute)(scheduler, graph);
    gpr.scheduler = scheduler;
    GPR_GGML(backend_sched_set_eval_callback)(scheduler, gpr_on_node, NULL);
    const enum ggml_status status = GPR_GGML(backend_sched_graph_compute)(scheduler, graph);
    GPR_GGML(backend_sched_set_eval_callback)(scheduler, NULL, NULL);
    return gpr_end(status);
}

// `data` is the whole weight, as it is passed to ggml_backend_tensor_set.
static inline void ggml_parity_note_weight(struct ggml_tensor* weight, const void* data, size_t size) {
    if (!gpr_is_repacked(weight) || !gpr_is_on()) return;
    const gpr_weight noted = {weight, gpr_store(data, size)};
    gpr.weights = (gpr_weight*)gpr_room(gpr.weights, (gpr.weight_count + 1) * sizeof noted);
    gpr.weights[gpr.weight_count++] = noted;
}

#endif
