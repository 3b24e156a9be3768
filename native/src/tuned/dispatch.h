// Which routines this processor runs, and how their work is cut into tasks.
#pragma once

#include <string>
#include <vector>

#include "routines.h"

namespace engine::tuned {

// Slowest first.
std::vector<const Routines*> runnable_routines();
// The fastest, unless the environment variable GGML_PARITY_ISA names another.
const Routines& chosen_routines();

std::vector<ProductTask> product_tasks(const Routines& routines, int64_t rows, int64_t width, int threads);

// How many of a segment's queries go into one task. Each task gathers and rounds all its head's keys again.
int64_t queries_a_task(const Routines& routines, int64_t length, int64_t heads, int threads);

// The GFLOP/s that `threads` threads reach together on multiply-adds alone, by the instruction that
// products use at this precision.
double fma_peak(int threads, const std::string& precision);

}  // namespace engine::tuned
