// The weights that a graph uses. A dry run of the graph declares each one with its expected shape; `load`
// then reads only those, so a decoder in the same file is never touched.
#pragma once

#include <ggml-cpp.h>

#include <functional>

#include "model_file.h"

namespace engine {

using Tensor = ggml_tensor*;

class Weights {
public:
    explicit Weights(ModelFile& file);

    ModelFile& file() { return file_; }
    size_t count() const { return declared_.size(); }

    // In its stored type, as a matrix of shape[0] rows.
    Tensor matrix(const std::string& name, const Shape& shape);
    // Widened to float32, as a vector or as a matrix of shape[0] rows.
    Tensor floats(const std::string& name, const Shape& shape);

    // While this is set, `matrix` gives tensors that lie in the file, for graphs that are never computed.
    bool describing = false;

    // Several tensors end to end, kept in place of each one. A part with no name is zeros.
    struct Part {
        std::string name;
        int64_t rows;
    };
    Tensor joined_matrix(const std::vector<Part>& parts, int64_t width);  // null if their types differ
    Tensor joined_floats(const std::vector<Part>& parts);

    // For kernels that keep weights in a layout of their own: `read` runs during `load`.
    void on_load(std::function<void()> read) { readers_.push_back(std::move(read)); }

    // Onto the backend, except a tensor that it cannot take: that stays on the CPU, and so does its
    // operation.
    void load(ggml_backend_t backend);

private:
    Tensor declare(const Stored& stored, ggml_type type);
    Tensor shaped_like(const Stored& stored, ggml_type type, std::vector<ggml_context_ptr>& contexts);
    void upload(const Stored& stored, Tensor tensor, size_t offset);
    void keep(ggml_backend_buffer_t buffer, const char* device);

    ModelFile& file_;
    std::vector<ggml_context_ptr> contexts_, unloaded_;
    std::vector<std::shared_ptr<void>> mappings_;
    std::vector<ggml_backend_buffer_ptr> buffers_;
    std::map<std::string, Tensor> declared_;
    std::vector<std::function<void()>> readers_;
};

// The last of `contexts`, or a new one when that is nearly full: ggml aborts when a context overflows.
ggml_context* context_with_room(std::vector<ggml_context_ptr>& contexts);

}  // namespace engine
