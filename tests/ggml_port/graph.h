// A graph that is being built, and the macros that build its nodes. Shapes are ggml's: [channels, rows].
#pragma once

#include <functional>

#include "editor.h"

// ggml's `function`, on the graph `g`. It expands in place, so that a backtrace gives the caller's line for
// the node, edited or not. The arguments must build no node themselves.
#define NODE(function, ...)                                                                     \
    ({                                                                                          \
        g.editor.begin(__FILE__, __LINE__, #function, g.step);                                  \
        Tensor node = g.editor.result(g.ctx, g.editor.operation(function)(g.ctx, __VA_ARGS__)); \
        if (g.editor.adds("ggml_scale")) node = ggml_scale(g.ctx, node, 1.01f);                 \
        if (g.editor.adds("ggml_clamp")) node = ggml_clamp(g.ctx, node, -1, 1);                 \
        if (g.editor.added()) node = g.editor.added()(g.ctx, node);                             \
        node;                                                                                   \
    })
// What an edit may change: the order of two operands, and a float.
#define PAIR(a, b) g.editor.operand(a, b), g.editor.operand(b, a)
#define FLOAT(value) g.editor.parameter(value)

struct Settings {
    std::string fault, at;  // an id of the catalogue, and the tap of the only step that has it
    bool rounds = true;     // to f16, where ports usually do
};

struct Graph {
    Graph(const Model& model, Editor& editor, const Settings& settings);

    // Whether to make this mistake here.
    bool wrong(Name fault);
    ggml_type half() const { return settings.rounds ? GGML_TYPE_F16 : GGML_TYPE_F32; }
    Tensor weight(Name name) const { return model.weight(name); }

    // Inputs that the host makes. Equal ones are shared.
    Tensor integers(const std::vector<int32_t>& values);
    Tensor floats(const std::vector<float>& values, int64_t width, ggml_type type = GGML_TYPE_F32);
    Tensor table(int64_t width, int64_t rows, const std::function<float(int column, int row)>& value,
                 ggml_type type = GGML_TYPE_F32);

    ggml_cgraph* finish(Tensor result);
    void compute(ggml_backend_t backend, ggml_cgraph* graph);

    const Model& model;
    Editor& editor;
    const Settings& settings;
    ggml_context* const ctx;
    std::string step;
    std::map<std::string, Tensor> taps;
    bool made_fault = false;

private:
    Tensor input(ggml_type type, int64_t width, int64_t rows, const void* data);

    ggml_context_ptr owner_;
    ggml_gallocr_ptr allocator_;
    std::vector<std::pair<Tensor, std::string>> inputs_;
};

Tensor qwen3_embedding(Graph& g, Tensor tokens);
Tensor qwen3_asr(Graph& g, Tensor mel);
Tensor sensevoice(Graph& g, Tensor features);
Tensor whisper(Graph& g, Tensor mel);
