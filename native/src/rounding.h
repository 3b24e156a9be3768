// The rounding that a backend really applies to the inputs of its operations.
//
// On a GPU that depends on the card, the driver and the environment, so it is measured on a small case. A
// measurement can only tighten what ggml's source allows: a faulty backend cannot earn itself looser limits.
#pragma once

#include <optional>

#include "device.h"

namespace engine {

enum class Precision { f32, f16, bf16, q8 };  // finest first; TF32 counts as f16

const char* precision_name(Precision precision);

Precision product_precision(const Device& device, ggml_type weights);
// Nothing where flash attention keeps its running sum in f16, whatever it is asked for: over a long input
// that errs far more than rounding to f16 does, so no precision describes it.
std::optional<Precision> flash_precision(const Device& device, int64_t head_width);

}  // namespace engine
