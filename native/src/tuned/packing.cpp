#include "packing.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "error.h"

namespace engine::tuned {
namespace {

constexpr int64_t kFloatsPerQuantum = 32;

// Where a block's f16 scales lie, in bytes.
struct Scales {
    int64_t first, bytes;
};

Scales scales_of(const WeightType& type) {
    // One scale or two, so that the rest is whole words.
    const int64_t bytes = type.bytes % 4 ? 2 : 4;
    const bool last =
        type.storage == Storage::q6_k || type.storage == Storage::q3_k || type.storage == Storage::q2_k;
    return {last ? type.bytes - bytes : 0, bytes};
}

}  // namespace

void FreeAligned::operator()(char* memory) const { ::operator delete(memory, std::align_val_t(64)); }

AlignedBytes allocate_aligned(size_t bytes) {
    AlignedBytes memory(static_cast<char*>(::operator new(bytes, std::align_val_t(64))));
    prefer_huge_pages(memory.get(), bytes);
    return memory;
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
    constexpr size_t huge = 2 << 20;
    if (std::align(huge, huge, memory, bytes)) madvise(memory, bytes / huge * huge, MADV_HUGEPAGE);
#endif
}

bool holds_codes(Storage storage) { return storage >= Storage::q8_0 && storage < Storage::other; }

PackedMatrix::PackedMatrix(const WeightType& type, int64_t width, int64_t depth, int64_t panel)
    : panel_(panel) {
    if (kLongestBlock % type.values != 0)
        fail("the tuned kernels cannot read blocks of ", type.values, " weights. Use the stock kernels.");
    const int64_t quantum = std::max(type.values, kFloatsPerQuantum);
    const size_t quantum_bytes = quantum / type.values * type.bytes * panel,
                 panel_bytes = (depth + quantum - 1) / quantum * quantum_bytes;
    memory_ = allocate_aligned((width + panel - 1) / panel * panel_bytes);
    panels_ = {memory_.get(), type, width, depth, quantum, quantum_bytes, panel_bytes};
}

size_t PackedMatrix::row_bytes() const { return panels_.depth / panels_.type.values * panels_.type.bytes; }

template <class Element, int Group>
void PackedMatrix::interleave(char* to, const char* rows, int64_t count, int64_t kernel_size) const {
    const int64_t depth = panels_.depth, channels = depth / kernel_size;
    for (int64_t k = 0; k < depth; ++k) {
        const char* from = rows + (k % channels * kernel_size + k / channels) * sizeof(Element);
        char* line = to + (k / Group * Group * panel_ + k % Group) * sizeof(Element);
        for (int64_t column = 0; column < count; ++column)
            std::memcpy(line + column * Group * sizeof(Element), from + column * depth * sizeof(Element),
                        sizeof(Element));
    }
}

void PackedMatrix::interleave_blocks(char* to, const char* rows, int64_t count) const {
    const int64_t bytes = panels_.type.bytes;
    const Scales scales = scales_of(panels_.type);
    const int64_t words = (bytes - scales.bytes) / 4, first_word = scales.first ? 0 : scales.bytes;
    for (int64_t k = 0; k < panels_.depth; k += panels_.quantum, rows += bytes, to += panels_.quantum_bytes)
        for (int64_t column = 0; column < count; ++column) {
            const char* from = rows + column * row_bytes();
            for (int64_t i = 0; i < words; ++i)
                std::memcpy(to + 4 * (i * panel_ + column), from + first_word + 4 * i, 4);
            for (int64_t i = 0; i < scales.bytes / 2; ++i)
                std::memcpy(to + 4 * words * panel_ + 2 * (i * panel_ + column), from + scales.first + 2 * i,
                            2);
        }
}

void PackedMatrix::pack(int64_t panel, const char* rows, int64_t kernel_size) {
    char* to = memory_.get() + panel * panels_.panel_bytes;
    const int64_t count = std::min(panel_, panels_.width - panel * panel_);
    const WeightType& type = panels_.type;
    std::memset(to, 0, panels_.panel_bytes);
    if (type.storage == Storage::f32) return interleave<uint32_t, 1>(to, rows, count, kernel_size);
    if (type.storage == Storage::f16) return interleave<uint16_t, 1>(to, rows, count, kernel_size);
    if (type.storage == Storage::bf16) return interleave<uint16_t, 2>(to, rows, count, kernel_size);
    if (holds_codes(type.storage)) return interleave_blocks(to, rows, count);
    for (int64_t block = 0; block < panels_.depth / type.values; ++block)
        for (int64_t column = 0; column < count; ++column)
            std::memcpy(to + (block * panel_ + column) * type.bytes,
                        rows + column * row_bytes() + block * type.bytes, type.bytes);
}

}  // namespace engine::tuned
