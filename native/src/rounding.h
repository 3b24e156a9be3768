// The rounding that a backend really applies in its operations.
//
// On a GPU that depends on the card, the driver and the environment, so it is measured on a small case. A
// measurement can only tighten what ggml's source allows: a faulty backend cannot earn itself looser limits.
#pragma once

#include "device.h"

namespace engine {

enum class Precision { f32, f16, bf16, q8 };  // finest first; TF32 counts as f16

// What flash attention keeps its weighted sum of values in. Some kernels use f16, whatever they are asked
// for.
enum class Sums { f32, f16, coarser };  // the last is further off than the limits for f16 sums allow

// Over more keys than this an f16 sum stops growing, as 2,048 + 1 is 2,048.
constexpr int64_t kMostKeysInF16 = 2048;

const char* precision_name(Precision precision);

// For a product or a flash attention.
void ask_for_f32_sums(ggml_tensor* node);
// Whether large products of f16 weights get them without that.
bool sums_in_f32_unasked(const Device& device);

Precision product_precision(const Device& device, ggml_type weights);
Precision flash_precision(const Device& device, int64_t head_width);
Sums flash_sums(const Device& device, int64_t head_width);

}  // namespace engine
