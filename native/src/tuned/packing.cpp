#include "packing.h"

#include <algorithm>
#include <cstring>
#include <new>

namespace engine::tuned {
namespace {

constexpr size_t kQ8BlockBytes = 2 + kQuantum;  // an f16 scale, then the values

size_t quantum_bytes(Storage storage) {
    return storage == Storage::q8_0 ? kQ8BlockBytes : kQuantum * (storage == Storage::f32 ? 4 : 2);
}

}  // namespace

void FreeAligned::operator()(char* memory) const { ::operator delete(memory, std::align_val_t(64)); }

AlignedBytes allocate_aligned(size_t bytes) {
    return AlignedBytes(static_cast<char*>(::operator new(bytes, std::align_val_t(64))));
}

PackedMatrix::PackedMatrix(Storage storage, int64_t width, int64_t depth, int64_t panel) : panel_(panel) {
    const size_t quantum = quantum_bytes(storage) * panel,
                 panel_bytes = (depth + kQuantum - 1) / kQuantum * quantum;
    memory_ = allocate_aligned((width + panel - 1) / panel * panel_bytes);
    panels_ = {memory_.get(), storage, width, depth, quantum, panel_bytes};
}

size_t PackedMatrix::row_bytes() const { return quantum_bytes(panels_.storage) * panels_.depth / kQuantum; }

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

void PackedMatrix::pack(int64_t panel, const char* rows, int64_t kernel_size) {
    char* to = memory_.get() + panel * panels_.panel_bytes;
    const int64_t count = std::min(panel_, panels_.width - panel * panel_);
    std::memset(to, 0, panels_.panel_bytes);
    if (panels_.storage == Storage::f32) return interleave<uint32_t, 1>(to, rows, count, kernel_size);
    if (panels_.storage == Storage::f16) return interleave<uint16_t, 1>(to, rows, count, kernel_size);
    if (panels_.storage == Storage::bf16) return interleave<uint16_t, 2>(to, rows, count, kernel_size);
    for (int64_t block = 0; block < panels_.depth / kQuantum; ++block, to += panels_.quantum_bytes)
        for (int64_t column = 0; column < count; ++column) {
            const char* from = rows + column * row_bytes() + block * kQ8BlockBytes;
            std::memcpy(to + kQuantum * panel_ + 2 * column, from, 2);
            for (int64_t group = 0; group < kQuantum / 4; ++group) {
                uint32_t four;
                std::memcpy(&four, from + 2 + 4 * group, 4);
                four ^= 0x80808080;
                std::memcpy(to + 4 * (group * panel_ + column), &four, 4);
            }
        }
}

}  // namespace engine::tuned
