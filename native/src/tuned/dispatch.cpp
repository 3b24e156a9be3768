#include "dispatch.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>

#include "error.h"

#if defined(ROUTINES_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace engine::tuned {
namespace {

int64_t pieces(int64_t whole, int64_t each) { return (whole + each - 1) / each; }

// The fewest parts to cut each of `count` jobs into, so that the threads have even shares.
int64_t even_cut(int64_t count, int64_t parts, int64_t most, int threads) {
    while (parts < most && count * parts % threads != 0 && count * parts < 8 * threads) ++parts;
    return parts;
}

}  // namespace

std::vector<const Routines*> runnable_routines() {
    std::vector<const Routines*> out{&portable};
#ifdef ROUTINES_X86
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return out;
    out.push_back(&avx2);
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl"))
        return out;
    out.push_back(&avx512);
    if (!__builtin_cpu_supports("avx512vnni")) return out;
    out.push_back(&avx512_vnni);
#ifndef ROUTINES_EMULATE_BF16
    if (!__builtin_cpu_supports("avx512bf16")) return out;
#endif
    out.push_back(&avx512_bf16);
#elif defined(ROUTINES_ARM) && defined(__APPLE__)
    out.push_back(&neon_dot);
#elif defined(ROUTINES_ARM) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) out.push_back(&neon_dot);
#endif
    return out;
}

const Routines& chosen_routines() {
    const auto runnable = runnable_routines();
    const char* forced = std::getenv("GGML_PARITY_ISA");
    if (!forced || !*forced) return *runnable.back();
    std::vector<std::string> names;
    for (const Routines* routines : runnable) {
        if (names.emplace_back(routines->name) == forced) return *routines;
    }
    fail("GGML_PARITY_ISA is '", forced, "', but this processor runs only: ", listed(names), ".");
}

std::vector<ProductTask> product_tasks(const Routines& routines, int64_t rows, int64_t width, int threads) {
    const int64_t tiles = pieces(rows, routines.tile_rows), panels = pieces(width, routines.panel);
    const int64_t blocks = pieces(rows, routines.block_rows);
    const int64_t groups = even_cut(blocks, 1, panels, threads);  // each repeats the copy of x
    std::vector<ProductTask> tasks;
    for (int64_t b = 0; b < blocks; ++b) {
        const int64_t first = tiles * b / blocks * routines.tile_rows;
        const int64_t end = std::min(rows, tiles * (b + 1) / blocks * routines.tile_rows);
        for (int64_t g = 0; g < groups; ++g)
            tasks.push_back(
                {first, end - first, panels * g / groups, panels * (g + 1) / groups - panels * g / groups});
    }
    return tasks;
}

int64_t queries_a_task(const Routines& routines, int64_t length, int64_t heads, int threads) {
    const int64_t panels = pieces(length, routines.panel);
    return pieces(panels, even_cut(heads, pieces(length, routines.block_queries), panels, threads)) *
           routines.panel;
}

double fma_peak(int threads, const std::string& precision) {
    const Routines& routines = chosen_routines();
    const Spin narrow = precision == "q8"     ? routines.spin_whole
                        : precision == "bf16" ? routines.spin_bf16
                                              : nullptr;
    const Spin spin = narrow ? narrow : routines.spin_f32;
    double best = 0;
    for (int attempt = 0; attempt < 12; ++attempt) {
        const auto started = std::chrono::steady_clock::now();
        std::vector<std::future<double>> spinners;
        for (int i = 0; i < threads; ++i) spinners.push_back(std::async(std::launch::async, spin, 1 << 23));
        double flops = 0;
        for (auto& spinner : spinners) flops += spinner.get();
        best = std::max(
            best, flops / std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
    }
    return best / 1e9;
}

}  // namespace engine::tuned
