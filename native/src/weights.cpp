#include "weights.h"

#include <algorithm>
#include <numeric>

namespace engine {

ggml_context* context_with_room(std::vector<ggml_context_ptr>& contexts) {
    const size_t size = 1024 * ggml_tensor_overhead(), margin = 32 * ggml_tensor_overhead();
    if (contexts.empty() || ggml_used_mem(contexts.back().get()) + margin > size)
        contexts.emplace_back(ggml_init({size, nullptr, /*no_alloc=*/true}));
    return contexts.back().get();
}

Weights::Weights(ModelFile& file) : file_(file) {}

Tensor Weights::matrix(const std::string& name, const Shape& shape) {
    const Stored& stored = file_.tensor(name, shape);
    if (!describing) return declare(stored, stored.type);
    Tensor& tensor = declared_[stored.name + " in the file"];
    if (!tensor) {
        tensor = shaped_like(stored, stored.type, unloaded_);
        tensor->data = mappings_.emplace_back(file_.mapped(stored)).get();
    }
    return tensor;
}

Tensor Weights::floats(const std::string& name, const Shape& shape) {
    return declare(file_.tensor(name, shape), GGML_TYPE_F32);
}

Tensor Weights::joined_matrix(const std::vector<Part>& parts, int64_t width) {
    std::vector<const Stored*> all;
    int64_t rows = 0;
    for (const Part& part : parts) {
        all.push_back(&file_.tensor(part.name, {part.rows, width}));
        if (all.back()->type != all[0]->type) return nullptr;
        rows += part.rows;
    }
    Tensor& tensor = declared_[parts[0].name + " joined"];
    if (tensor) return tensor;
    tensor = ggml_new_tensor_2d(context_with_room(contexts_), all[0]->type, width, rows);
    on_load([this, all, tensor] {
        size_t offset = 0;
        for (const Stored* stored : all) {
            upload(*stored, tensor, offset);
            offset += stored->bytes;
        }
    });
    return tensor;
}

Tensor Weights::joined_floats(const std::vector<Part>& parts) {
    std::string name;
    for (const Part& part : parts) name += part.name + " ";
    Tensor& tensor = declared_[name];
    if (tensor) return tensor;
    std::vector<float> values;
    for (const Part& part : parts) {
        const auto more = part.name.empty() ? std::vector<float>(part.rows)
                                            : file_.floats(file_.tensor(part.name, {part.rows}));
        values.insert(values.end(), more.begin(), more.end());
    }
    tensor = ggml_new_tensor_1d(context_with_room(contexts_), GGML_TYPE_F32, int64_t(values.size()));
    on_load([values, tensor] { ggml_backend_tensor_set(tensor, values.data(), 0, ggml_nbytes(tensor)); });
    return tensor;
}

Tensor Weights::shaped_like(const Stored& stored, ggml_type type, std::vector<ggml_context_ptr>& contexts) {
    const Shape& shape = stored.shape;
    const int64_t rows = shape.size() > 1 ? shape[0] : 1;
    const int64_t elements = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
    Tensor tensor = ggml_new_tensor_2d(context_with_room(contexts), type, elements / rows, rows);
    return ggml_set_name(tensor, stored.name.c_str());
}

Tensor Weights::declare(const Stored& stored, ggml_type type) {
    Tensor& tensor = declared_[stored.name];
    if (tensor) return tensor;
    tensor = shaped_like(stored, type, contexts_);
    on_load([this, &stored, tensor] { upload(stored, tensor, 0); });
    return tensor;
}

void Weights::upload(const Stored& stored, Tensor tensor, size_t offset) {
    if (tensor->type != stored.type)
        return ggml_backend_tensor_set(tensor, file_.floats(stored).data(), 0, ggml_nbytes(tensor));
    if (ggml_backend_buffer_is_host(tensor->buffer))
        return file_.read(stored, 0, stored.bytes, static_cast<char*>(tensor->data) + offset);
    std::vector<char> staged(stored.bytes);
    file_.read(stored, 0, stored.bytes, staged.data());
    ggml_backend_tensor_set(tensor, staged.data(), offset, stored.bytes);
}

void Weights::keep(ggml_backend_buffer_t buffer, const char* device) {
    if (!buffer)
        fail(file_.name(), ": ", device,
             " is out of memory for the weights. Free some, or convert the model to a smaller --type.");
    buffers_.emplace_back(buffer);
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
}

void Weights::load(ggml_backend_t backend) {
    for (const auto& context : contexts_) {
        bool any_left = false;
        for (Tensor x = ggml_get_first_tensor(context.get()); x; x = ggml_get_next_tensor(context.get(), x)) {
            if (ggml_backend_supports_op(backend, x)) {
                any_left = true;
                continue;
            }
            // Too large for the device to address, say. There, ggml's scheduler would abort on it.
            keep(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), ggml_nbytes(x)), "CPU");
            ggml_backend_tensor_alloc(buffers_.back().get(), x,
                                      ggml_backend_buffer_get_base(buffers_.back().get()));
        }
        if (any_left)
            keep(ggml_backend_alloc_ctx_tensors(context.get(), backend), ggml_backend_name(backend));
    }
    for (const auto& read : readers_) read();
    readers_.clear();
}

}  // namespace engine
