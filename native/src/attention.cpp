// Attention from stock operations: how a batch is grouped, and flash or manual attention on each group.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "kernels.h"

namespace engine {
namespace {

constexpr int64_t kMostScores = 1 << 27;  // that a GPU holds at once, in a mask or in manual attention
constexpr int64_t kMostInGroup = 4096;    // CUDA's grid ends at 65,535
constexpr int64_t kAlwaysPadded = 512;    // up to this length, padding costs less than another launch
constexpr int64_t kLongestPadded = kMostKeysInF16;

// Segments that one batched attention takes, each padded to `length`.
struct Group {
    int64_t length;
    Segments firsts, lengths;

    int64_t count() const { return int64_t(lengths.size()); }
    bool padded() const { return lengths.back() < length; }
    bool in_place() const { return !padded() && firsts.back() - firsts[0] == (count() - 1) * length; }
};

// The CPU joins only neighbours of one length. A GPU, where each operation has a fixed cost, pads.
std::vector<Group> groups_of(const Attention& shape, bool pad) {
    const Segments& segments = shape.segments;
    Segments firsts(segments.size()), order(segments.size());
    std::exclusive_scan(segments.begin(), segments.end(), firsts.begin(), int64_t{0});
    std::iota(order.begin(), order.end(), 0);
    if (pad)
        std::stable_sort(order.begin(), order.end(),
                         [&](auto a, auto b) { return segments[a] > segments[b]; });
    const auto takes = [&](const Group& group, int64_t length) {
        const bool equal = length == group.length;
        if (!pad) return equal;
        const bool near =
            group.length <= kAlwaysPadded || (group.length <= kLongestPadded && 2 * length >= group.length);
        const bool masked = shape.causal || !equal;
        return (equal || near) && group.count() < kMostInGroup &&
               (!masked || group.length * group.length * group.count() < kMostScores);
    };
    std::vector<Group> groups;
    for (int64_t i : order) {
        if (groups.empty() || !takes(groups.back(), segments[i])) groups.push_back({segments[i], {}, {}});
        groups.back().firsts.push_back(firsts[i]);
        groups.back().lengths.push_back(segments[i]);
    }
    return groups;
}

// The group's rows of q, k and v, each segment filled up with its own last row.
void pad_group(Scope m, const Group& group, std::initializer_list<Tensor*> inputs) {
    std::vector<int32_t> indices;
    for (int64_t i = 0; i < group.count(); ++i)
        for (int64_t t = 0; t < group.length; ++t)
            indices.push_back(int32_t(group.firsts[i] + std::min(t, group.lengths[i] - 1)));
    std::map<Tensor, Tensor> gathered;  // columns of one joined product are gathered together
    for (Tensor* input : inputs) {
        Tensor x = *input, whole = ggml_is_contiguous(x) ? x : x->view_src;
        if (!gathered.count(whole)) gathered[whole] = gather(m, whole, indices);
        *input = whole == x ? gathered[x]
                            : columns(m, gathered[whole], int64_t(x->view_offs / x->nb[0]), x->ne[0]);
    }
}

Tensor causal_mask(Scope m, int64_t length) {
    Tensor& mask = m.graph().shared[text("causal mask ", length)];
    if (mask) return mask;
    std::vector<ggml_fp16_t> values(length * length, ggml_fp32_to_fp16(-INFINITY));
    for (int64_t i = 0; i < length; ++i) std::fill_n(&values[i * length], i + 1, ggml_fp32_to_fp16(0));
    return mask = m.constant(GGML_TYPE_F16, values, length);
}

// A causal mask hides the padding too. CUDA reads past the end of a mask that several segments share, so on a
// GPU each has its own.
Tensor mask_of(Scope m, const Group& group, bool causal, bool on_gpu) {
    if (!causal && !group.padded()) return nullptr;
    const int64_t length = group.length, count = group.count();
    if (causal && (count == 1 || !on_gpu)) return causal_mask(m, length);
    Tensor& mask = m.graph().shared[text("mask ", causal, " of ", listed(group.lengths))];
    if (mask) return mask;
    if (causal) {
        mask = ggml_cast(m, causal_mask(m, length), GGML_TYPE_F32);
    } else {
        std::vector<float> keys(length * count, -INFINITY);
        for (int64_t i = 0; i < count; ++i) std::fill_n(&keys[i * length], group.lengths[i], 0.0f);
        mask = ggml_reshape_4d(m, m.constant(GGML_TYPE_F32, keys, length), length, 1, 1, count);
    }
    return mask = ggml_cast(m, ggml_repeat_4d(m, mask, length, length, 1, count), GGML_TYPE_F16);
}

// Vulkan's flash attention clamps an overflow to 65,504, which would pass for a result. This makes values
// from 2^15 on infinite, so that the overflow shows, and leaves the others exactly as they are.
Tensor unclamped(Scope m, Tensor y) { return ggml_scale(m, ggml_scale(m, y, 0x1p113f), 0x1p-113f); }

// Before ggml 0.18.1, CUDA's softmax reuses shared memory between its two reductions with no barrier.
bool softmax_races(const Device& device) { return device.kind() == "cuda" && ggml_is_before(0, 18, 1); }

Tensor softmax_in_steps(Scope m, Tensor x, Tensor mask, float scale) {
    x = ggml_scale(m, x, scale);
    if (mask) x = ggml_add(m, x, ggml_cast(m, mask, GGML_TYPE_F32));
    x = ggml_exp(m, less_row_maxima(m, x));
    return ggml_div(m, x, ggml_sum_rows(m, x));
}

// `count` queries' part of q or of a mask.
Tensor of_queries(Scope m, Tensor x, int64_t first, int64_t count) {
    if (!x || count == x->ne[1]) return x;
    return ggml_cont(m, ggml_view_4d(m, x, x->ne[0], count, x->ne[2], x->ne[3], x->nb[1], x->nb[2], x->nb[3],
                                     first * x->nb[1]));
}

float scale_of(Tensor q) { return 1 / std::sqrt(float(q->ne[0])); }

}  // namespace

// In these two, q, k and v have ne = [head width, rows, heads, segments], and the result has [head width,
// heads, rows, segments]. This one gives null where it is not to be used.
Tensor Kernels::flash_attention(Scope m, Tensor q, Tensor k, Tensor v, Tensor mask) {
    if (!wants_flash_ || m.graph().rescaled) return nullptr;
    Tensor y = ggml_flash_attn_ext(m, q, k, v, mask, scale_of(q), 0, 0);
    ask_for_f32_sums(y);
    const int64_t width = q->ne[0];
    const bool supported = device_.supports(y), forced = std::getenv("GGML_PARITY_FORCE_FLASH");
    if (supported && !flashes_.count(width))
        flashes_[width] = {flash_precision(device_, width), flash_sums(device_, width)};
    const auto [precision, sums] = supported ? flashes_.at(width) : Flash{};
    const bool declared = sums == Sums::f16 && wants_f16_sums_;
    if (!supported || !(sums == Sums::f32 || declared || forced)) {
        flash_ = false;
        return nullptr;
    }
    if (declared && !forced && k->ne[1] > kMostKeysInF16) return nullptr;
    f16_sums_ |= declared;
    rounds_to(declared ? Precision::f16 : precision);
    return device_.is_cpu() || device_.kind() == "cuda" ? y : unclamped(m, y);
}

Tensor Kernels::manual_attention(Scope m, Tensor q, Tensor k, Tensor v, Tensor mask) {
    const int64_t rows = q->ne[1], scores_a_row = k->ne[1] * q->ne[2] * q->ne[3];
    const int64_t step = device_.is_cpu() ? rows : std::max<int64_t>(1, kMostScores / scores_a_row);
    // The rescaled graph is rare and slow anyway. It takes the steps too, so that every backend's tests run
    // them.
    const bool in_steps = softmax_races(device_) || m.graph().rescaled;
    q = ggml_cont(m, q);
    k = ggml_cont(m, k);
    v = ggml_cont(m, ggml_transpose(m, v));
    std::vector<Tensor> parts;
    for (int64_t first = 0; first < rows; first += step) {
        const int64_t count = std::min(step, rows - first);
        Tensor scores = product(m, k, of_queries(m, q, first, count));
        Tensor hidden = of_queries(m, mask, first, count);
        Tensor weights = in_steps ? softmax_in_steps(m, scores, hidden, scale_of(q))
                                  : ggml_soft_max_ext(m, scores, hidden, scale_of(q), 0);
        parts.push_back(ggml_cont(m, ggml_permute(m, product(m, v, weights), 0, 2, 1, 3)));
    }
    return join_rows(m, parts, /*axis=*/2);
}

Tensor Kernels::attention(Scope m, Tensor q, Tensor k, Tensor v, const Attention& shape) {
    const int64_t width = q->ne[0] / shape.heads;
    std::vector<Tensor> parts;
    std::vector<int32_t> places(q->ne[1]);  // of each row, among the parts' rows
    int64_t next = 0;
    for (const Group& group : groups_of(shape, !device_.is_cpu())) {
        Tensor queries = q, keys = k, values = v;
        if (!group.in_place()) pad_group(m, group, {&queries, &keys, &values});
        const auto heads = [&](Tensor x, int64_t n) {
            const size_t row = x->nb[1];
            return ggml_view_4d(m, x, width, group.length, n, group.count(), row, width * x->nb[0],
                                row * group.length, group.in_place() ? row * group.firsts[0] : 0);
        };
        queries = heads(queries, shape.heads);
        keys = heads(keys, shape.key_heads);
        values = heads(values, shape.key_heads);
        Tensor mask = mask_of(m, group, shape.causal, !device_.is_cpu());
        Tensor y = flash_attention(m, queries, keys, values, mask);
        if (!y) y = manual_attention(m, queries, keys, values, mask);
        parts.push_back(ggml_reshape_2d(m, y, q->ne[0], group.length * group.count()));
        for (int64_t i = 0; i < group.count(); ++i, next += group.length)
            std::iota(&places[group.firsts[i]], &places[group.firsts[i]] + group.lengths[i], int32_t(next));
    }
    Tensor y = join_rows(m, parts);
    return next == q->ne[1] && std::is_sorted(places.begin(), places.end()) ? y : gather(m, y, places);
}

}  // namespace engine
