// Weights rearranged into the panels that routines.h describes, in their stored width.
#pragma once

#include <memory>

#include "routines.h"

namespace engine::tuned {

struct FreeAligned {
    void operator()(char* memory) const;
};
using AlignedBytes = std::unique_ptr<char[], FreeAligned>;

AlignedBytes allocate_aligned(size_t bytes);  // to 64, and left uninitialised
// Asks Linux for huge pages wherever one fits. A tile touches a small page for each of its rows.
void prefer_huge_pages(void* memory, size_t bytes);

class PackedMatrix {
public:
    PackedMatrix(const WeightType& type, int64_t width, int64_t depth, int64_t panel);

    // Packs the rows of one panel, given as GGUF stores them. A convolution's rows are
    // [channels][kernel_size], and become [kernel_size][channels], the order in which its input lies.
    void pack(int64_t panel, const char* rows, int64_t kernel_size = 1);

    size_t row_bytes() const;
    const Panels& panels() const { return panels_; }

private:
    template <class Element, int Group>
    void interleave(char* to, const char* rows, int64_t count, int64_t kernel_size) const;
    void interleave_blocks(char* to, const char* rows, int64_t count) const;

    int64_t panel_;
    Panels panels_;
    AlignedBytes memory_;
};

}  // namespace engine::tuned
