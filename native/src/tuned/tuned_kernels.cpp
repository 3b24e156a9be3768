#include "tuned_kernels.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>

#include "dispatch.h"

namespace engine {
namespace {

constexpr int64_t kRowsPerTask = 32;

// Threads take tasks from a shared counter, so one that is held up does not hold up the node.
struct Job {
    std::function<void(float*, int64_t, void*)> task;
    int64_t tasks;
    char* scratch;
    std::atomic<int64_t> next{0};

    static void run(Tensor node, int thread, int threads, void* self) {
        Job& job = *static_cast<Job*>(self);
        int64_t i;
        while ((i = job.next++) < job.tasks)
            job.task(static_cast<float*>(node->data), i, job.scratch + thread * tuned::kScratchBytes);
        if (i == job.tasks + threads - 1) job.next = 0;  // the last thread out rewinds it for the next run
    }
};

const float* row_of(Tensor x, int64_t row = 0) {
    return x ? reinterpret_cast<const float*>(static_cast<const char*>(x->data) + row * x->nb[1]) : nullptr;
}

tuned::Rows rows_of(Tensor x, int64_t row = 0, int64_t column = 0) {
    return x ? tuned::Rows{row_of(x, row) + column, int64_t(x->nb[1] / sizeof(float))} : tuned::Rows{};
}

int64_t row_tasks(Tensor x) { return (x->ne[1] + kRowsPerTask - 1) / kRowsPerTask; }

// A task that calls `make(row, y_row)` for its rows of a result shaped like x.
template <class Make>
auto each_row(Tensor x, Make make) {
    return [=](float* y, int64_t i, void*) {
        for (int64_t row = i * kRowsPerTask; row < std::min((i + 1) * kRowsPerTask, x->ne[1]); ++row)
            make(row, y + row * x->ne[0]);
    };
}

std::vector<tuned::Patch> patches_of(const Convolution& shape) {
    std::vector<tuned::Patch> out;
    int64_t first = 0;
    for (int64_t width : shape.widths) {
        for (int64_t line = 0; line < shape.height; line += shape.stride)
            for (int64_t column = 0; column < width; column += shape.stride) {
                int32_t* row = out.emplace_back().rows;
                for (int64_t y = line - shape.planar; y <= line + shape.planar; ++y)
                    for (int64_t x = column - 1; x <= column + 1; ++x)
                        *row++ = y < 0 || y >= shape.height || x < 0 || x >= width
                                     ? -1
                                     : int32_t(first + y * width + x);
            }
        first += width * shape.height;
    }
    return out;
}

tuned::WeightType weight_type(ggml_type type) {
    using tuned::Storage;
    static const std::map<ggml_type, Storage> storages{
        {GGML_TYPE_F32, Storage::f32},   {GGML_TYPE_F16, Storage::f16},   {GGML_TYPE_BF16, Storage::bf16},
        {GGML_TYPE_Q8_0, Storage::q8_0}, {GGML_TYPE_Q5_0, Storage::q5_0}, {GGML_TYPE_Q5_1, Storage::q5_1},
        {GGML_TYPE_Q4_0, Storage::q4_0}, {GGML_TYPE_Q4_1, Storage::q4_1}, {GGML_TYPE_Q6_K, Storage::q6_k},
        {GGML_TYPE_Q5_K, Storage::q5_k}, {GGML_TYPE_Q4_K, Storage::q4_k}, {GGML_TYPE_Q3_K, Storage::q3_k},
        {GGML_TYPE_Q2_K, Storage::q2_k}};
    return {storages.count(type) ? storages.at(type) : Storage::other, ggml_blck_size(type),
            int64_t(ggml_type_size(type)), ggml_get_type_traits(type)->to_float};
}

Precision precision_of(const tuned::Routines& routines, const tuned::WeightType& type) {
    if (tuned::holds_codes(type.storage) && routines.whole != tuned::Whole::none) return Precision::q8;
    return type.storage == tuned::Storage::bf16 && routines.rounds_bf16 ? Precision::bf16 : Precision::f32;
}

}  // namespace

TunedKernels::TunedKernels(const Device& device, bool flash, int threads)
    : Kernels(device, flash),
      stock_(device, /*flash=*/true),
      routines_(tuned::chosen_routines()),
      threads_(threads),
      scratch_(tuned::allocate_aligned(threads * tuned::kScratchBytes)) {}

Tensor TunedKernels::operation(Scope m, Work work, const Stock& stock, const Shape& shape,
                               std::vector<Tensor> inputs, int64_t tasks, Task task) {
    const std::shared_ptr<Job> job(new Job{std::move(task), tasks, scratch_.get()});
    inputs.erase(std::remove(inputs.begin(), inputs.end(), nullptr), inputs.end());
    Tensor y = ggml_custom_4d(m, GGML_TYPE_F32, shape[1], shape[0], 1, 1, inputs.data(), int(inputs.size()),
                              Job::run, GGML_N_TASKS_MAX, job.get());
    m.graph().owned.push_back(job);
    m.graph().work[y] = work;
    // Parity's capture library has this function, so the description is built only while that looks on.
    static const auto describe =
        reinterpret_cast<void (*)(Tensor, Tensor)>(dlsym(RTLD_DEFAULT, "ggml_parity_describe"));
    if (describe) {
        m.graph().weights.describing = true;
        describe(y, stock());
        m.graph().weights.describing = false;
    }
    return ggml_set_name(y, work.name);
}

const tuned::PackedMatrix& TunedKernels::packed(Scope m, const Shape& shape) {
    ModelFile& file = m.graph().weights.file();
    const Stored& stored = file.tensor(m.name("weight"), shape);
    const tuned::WeightType type = weight_type(stored.type);
    rounds_to(precision_of(routines_, type));

    const int64_t width = shape[0],
                  kernel_size = shape.size() == 2   ? 1
                                : shape.size() == 3 ? 3
                                                    : 9,
                  panel = routines_.panel;
    const auto [entry, is_new] =
        matrices_.try_emplace(stored.name, type, width, shape[1] * kernel_size, panel);
    tuned::PackedMatrix& matrix = entry->second;
    if (is_new)
        m.graph().weights.on_load([&file, &stored, &matrix, width, kernel_size, panel] {
            std::vector<char> rows(panel * matrix.row_bytes());
            for (int64_t first = 0; first < width; first += panel) {
                file.read(stored, first * matrix.row_bytes(),
                          std::min(panel, width - first) * matrix.row_bytes(), rows.data());
                matrix.pack(first / panel, rows.data(), kernel_size);
            }
        });
    return matrix;
}

Tensor TunedKernels::product(Scope m, const tuned::PackedMatrix& matrix, Tensor x, const Out& out,
                             std::vector<tuned::Patch> patches, const Stock& stock) {
    const tuned::Panels weights = matrix.panels();
    const int64_t rows = patches.empty() ? x->ne[1] : int64_t(patches.size());
    const tuned::Storage storage = weights.type.storage;
    const auto tasks = tuned::product_tasks(routines_, rows, out.width, threads_);
    const Work work{patches.empty() ? "product" : "convolution",
                    2.0 * double(rows) * double(out.width * weights.depth),
                    tuned::holds_codes(storage) || storage == tuned::Storage::bf16,
                    precision_of(routines_, weights.type) != Precision::f32};
    Tensor bias = out.bias ? m.floats("bias", {out.width}) : nullptr;
    return operation(m, work, stock, {rows, out.width}, {x, bias, out.residual}, int64_t(tasks.size()),
                     [=, patches = std::move(patches)](float* y, int64_t i, void* scratch) {
                         const tuned::Product product{weights,
                                                      rows_of(x),
                                                      patches.empty() ? nullptr : patches.data(),
                                                      weights.depth / x->ne[0],
                                                      row_of(bias),
                                                      out.activation,
                                                      rows_of(out.residual),
                                                      y};
                         routines_.product(product, tasks[i], scratch);
                     });
}

Tensor TunedKernels::linear(Scope m, Tensor x, const Out& out) {
    return product(m, packed(m, {out.width, x->ne[0]}), x, out, {}, [&] { return stock_.linear(m, x, out); });
}

Tensor TunedKernels::convolution(Scope m, Tensor x, const Convolution& shape, const Out& out) {
    return product(m, packed(m, shape.weight_shape(x->ne[0], out.width)), x, out, patches_of(shape),
                   [&] { return stock_.convolution(m, x, shape, out); });
}

Tensor TunedKernels::layer_norm(Scope m, Tensor x, float epsilon) {
    Tensor gain = m.floats("weight", {x->ne[0]});
    Tensor bias = m.floats("bias", {x->ne[0]});
    const Stock stock = [&] { return stock_.layer_norm(m, x, epsilon); };
    return operation(m, {"layer norm", 0}, stock, {x->ne[1], x->ne[0]}, {x, gain, bias}, row_tasks(x),
                     each_row(x, [=](int64_t row, float* y) {
                         routines_.layer_norm(row_of(x, row), row_of(gain), row_of(bias), epsilon, x->ne[0],
                                              y);
                     }));
}

Tensor TunedKernels::attention(Scope m, Tensor q, Tensor k, Tensor v, const Attention& shape) {
    const int64_t width = q->ne[0] / shape.heads, group = shape.heads / shape.key_heads;
    if (!flash() || width > tuned::kWidestHead) return Kernels::attention(m, q, k, v, shape);

    struct Block {
        int64_t first_row, length, first_query, queries;
    };
    std::vector<Block> blocks;
    double pairs = 0;
    int64_t first = 0;
    for (int64_t length : shape.segments) {
        const int64_t step = tuned::queries_a_task(routines_, length, shape.heads, threads_);
        for (int64_t query = 0; query < length; query += step)
            blocks.push_back({first, length, query, std::min(step, length - query)});
        pairs += double(length) * (shape.causal ? double(length + 1) / 2 : double(length));
        first += length;
    }
    const int64_t count = int64_t(blocks.size());
    const bool causal = shape.causal;
    // Queries from a product that rounds are far coarser already than 16 bits make them.
    const auto source = m.graph().work.find(q->view_src ? q->view_src : q);
    const Work* product = source == m.graph().work.end() || causal ? nullptr : &source->second;
    const bool coarse = product && product->rounds && routines_.coarse_attention;
    const auto attend = coarse ? routines_.coarse_attention : routines_.attention;
    // What it says is the same on every processor, so a frozen graph is too. Its sums are never in f16.
    const Stock stock = [&] {
        if (!product || !product->may_round) return stock_.attention(m, q, k, v, shape);
        const auto rounded = [&](Tensor x) {
            return ggml_cast(m, ggml_cast(m, x, GGML_TYPE_F16), GGML_TYPE_F32);
        };
        return stock_.attention(m, rounded(q), rounded(k), rounded(v), shape);
    };
    return operation(m, {"attention", 4 * pairs * double(q->ne[0])}, stock, {q->ne[1], q->ne[0]}, {q, k, v},
                     count * shape.heads, [=](float* y, int64_t i, void* scratch) {
                         const Block& block = blocks[i % count];
                         const int64_t head = i / count, row = block.first_row,
                                       key_column = head / group * width;
                         attend({rows_of(q, row, head * width), rows_of(k, row, key_column),
                                 rows_of(v, row, key_column), y + row * q->ne[0] + head * width, q->ne[0],
                                 width, block.length, block.first_query, block.queries, causal},
                                scratch);
                     });
}

Tensor TunedKernels::fsmn(Scope m, Tensor v, const Memory& shape, Tensor residual) {
    const int64_t width = v->ne[0], kernel_size = shape.kernel_size, left = shape.left;
    ModelFile& file = m.graph().weights.file();
    const Stored& stored = file.tensor(m.name("weight"), {width, 1, kernel_size});
    const auto [entry, is_new] = filters_.try_emplace(stored.name, width * kernel_size);
    float* filter = entry->second.data();
    if (is_new)
        m.graph().weights.on_load([=, &file, &stored] {
            const std::vector<float> by_channel = file.floats(stored);
            for (int64_t i = 0; i < width * kernel_size; ++i)
                filter[i % kernel_size * width + i / kernel_size] = by_channel[i];
        });

    Segments edges{0};
    for (int64_t length : shape.segments) edges.push_back(edges.back() + length);
    const Stock stock = [&] { return stock_.fsmn(m, v, shape, residual); };
    return operation(m, {"fsmn", 2.0 * double(kernel_size * width * v->ne[1])}, stock, {v->ne[1], width},
                     {v, residual}, row_tasks(v), each_row(v, [=](int64_t row, float* y) {
                         const auto end = std::upper_bound(edges.begin(), edges.end(), row);
                         routines_.fsmn({rows_of(v, row), filter, row_of(residual, row), y, width,
                                         kernel_size, left, row - end[-1], *end - row - 1});
                     }));
}

Tensor TunedKernels::log_softmax(Scope m, Tensor x) {
    const Stock stock = [&] { return stock_.log_softmax(m, x); };
    return operation(
        m, {"log softmax", 0}, stock, {x->ne[1], x->ne[0]}, {x}, row_tasks(x),
        each_row(x, [=](int64_t row, float* y) { routines_.log_softmax(row_of(x, row), x->ne[0], y); }));
}

}  // namespace engine
