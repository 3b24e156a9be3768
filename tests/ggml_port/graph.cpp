#include "graph.h"

constexpr size_t kTensors = GGML_DEFAULT_GRAPH_SIZE;

Graph::Graph(const Model& model, Editor& editor, const Settings& settings)
    : model(model),
      editor(editor),
      settings(settings),
      ctx(ggml_init({kTensors * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true})),
      owner_(ctx) {}

bool Graph::wrong(Name fault) {
    const bool here = fault == settings.fault && step == settings.at;
    made_fault |= here;
    return here;
}

Tensor Graph::input(ggml_type type, int64_t width, int64_t rows, const void* data) {
    const std::string bytes(static_cast<const char*>(data), ggml_row_size(type, width) * rows);
    for (const auto& [tensor, known] : inputs_) {
        if (tensor->type == type && tensor->ne[0] == width && known == bytes) return tensor;
    }
    Tensor tensor = ggml_new_tensor_2d(ctx, type, width, rows);
    ggml_set_input(tensor);
    inputs_.emplace_back(tensor, bytes);
    return tensor;
}

Tensor Graph::integers(const std::vector<int32_t>& values) {
    return input(GGML_TYPE_I32, values.size(), 1, values.data());
}

Tensor Graph::floats(const std::vector<float>& values, int64_t width, ggml_type type) {
    if (type == GGML_TYPE_F32) return input(type, width, values.size() / width, values.data());
    std::vector<ggml_fp16_t> halves(values.size());
    ggml_fp32_to_fp16_row(values.data(), halves.data(), values.size());
    return input(type, width, values.size() / width, halves.data());
}

Tensor Graph::table(int64_t width, int64_t rows, const std::function<float(int, int)>& value,
                    ggml_type type) {
    std::vector<float> values(width * rows);
    for (size_t i = 0; i < values.size(); ++i) values[i] = value(i % width, i / width);
    return floats(values, width, type);
}

ggml_cgraph* Graph::finish(Tensor result) {
    ggml_set_output(result);
    ggml_cgraph* graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, result);
    return graph;
}

void Graph::compute(ggml_backend_t backend, ggml_cgraph* graph) {
    allocator_.reset(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend)));
    if (!ggml_gallocr_alloc_graph(allocator_.get(), graph)) fail("cannot allocate the graph");
    for (const auto& [tensor, bytes] : inputs_) {
        // A dropped node may have been an input's only reader.
        if (tensor->buffer) ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
    }
    if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) fail("cannot compute the graph");
}
