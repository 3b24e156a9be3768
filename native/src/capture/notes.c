#include "notes.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// An open-addressed table. Programs build their graphs in the same memory again, so it stays small.
typedef struct {
    uintptr_t key;
    const char* name;  // of a function, whose key is its caller; kObserver for a scheduler; NULL for a tensor
    void* function;
    Observer observer;
    Note note;
} Entry;

static const char kObserver[] = "";
static Entry* entries;
static size_t capacity, used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void out_of_memory(void) {
    fputs("ggml-parity's capture library is out of memory\n", stderr);
    _Exit(1);
}

static Entry* slot(uintptr_t key, const char* name) {
    size_t i = (key * kScatter >> 24) % capacity;
    while (entries[i].key && (entries[i].key != key || entries[i].name != name)) i = (i + 1) % capacity;
    return &entries[i];
}

static Entry get(const void* key, const char* name) {
    pthread_mutex_lock(&lock);
    const Entry found = capacity ? *slot((uintptr_t)key, name) : (Entry){0};
    pthread_mutex_unlock(&lock);
    return found;
}

static void grow(void) {
    Entry* old = entries;
    const size_t count = capacity;
    capacity = count ? 2 * count : 4096;
    if (!(entries = calloc(capacity, sizeof(Entry)))) out_of_memory();
    for (size_t i = 0; i < count; ++i)
        if (old[i].key) *slot(old[i].key, old[i].name) = old[i];
    free(old);
}

static void put(Entry entry) {
    pthread_mutex_lock(&lock);
    if (2 * used >= capacity) grow();
    Entry* place = slot(entry.key, entry.name);
    used += !place->key;
    *place = entry;
    pthread_mutex_unlock(&lock);
}

Note note_of(const Tensor* tensor) {
    const Note note = get(tensor, NULL).note;
    return memcmp(note.ne, tensor->ne, sizeof note.ne) ? (Note){0} : note;
}

void keep_note(const Tensor* tensor, Note note) {
    memcpy(note.ne, tensor->ne, sizeof note.ne);
    put((Entry){.key = (uintptr_t)tensor, .note = note});
}

Observer observer_of(const void* scheduler) { return get(scheduler, kObserver).observer; }

void keep_observer(const void* scheduler, Observer observer) {
    if (scheduler) put((Entry){.key = (uintptr_t)scheduler, .name = kObserver, .observer = observer});
}

void* remembered_function(const char* name, const void* caller) {
    void* function = get(caller, name).function;
    if (!function) {
        function = real_function(name, caller);
        put((Entry){.key = (uintptr_t)caller, .name = name, .function = function});
    }
    return function;
}

Place mapped_at(const void* address) {
    static _Thread_local char* latest;  // notes point to it, so it is never freed
    Place found = {0};
    FILE* maps = fopen("/proc/self/maps", "re");
    char line[PATH_MAX + 128], rights[5];
    while (maps && fgets(line, sizeof line, maps)) {
        unsigned long long first, end, offset, at = (uintptr_t)address;
        if (sscanf(line, "%llx-%llx %4s %llx", &first, &end, rights, &offset) != 4 || at < first || at >= end)
            continue;
        line[strcspn(line, "\n")] = 0;
        const char* path = strchr(line, '/');
        if (!path || rights[1] == 'w' || strstr(path, " (deleted)") || strchr(path, '\\')) break;
        if (!latest || strcmp(latest, path)) latest = strdup(path);
        found = (Place){latest, (long long)(offset + at - first)};
        break;
    }
    if (maps) fclose(maps);
    return found;
}

const char* capture_folder(void) { return getenv("GGML_PARITY_CAPTURE"); }

bool is_repacked(const char* buffer) {
    return strstr(buffer, "REPACK") || strstr(buffer, "AARCH64") || strstr(buffer, "KLEIDIAI") ||
           strstr(buffer, "AMX");
}
