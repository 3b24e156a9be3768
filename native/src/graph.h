// A graph under construction, and the handle through which an architecture builds it.
//
// Activations are float32 matrices of one row per time step (ggml's ne = [channels, rows]). A batch is its
// utterances' rows end to end, with no padding; `Segments` holds their lengths.
#pragma once

#include <memory>

#include "weights.h"

namespace engine {

using Segments = std::vector<int64_t>;

int64_t total(const Segments& segments);

class Kernels;

struct Tap {
    std::string name;
    Tensor tensor;
    Segments lengths;  // each utterance's share of the slowest axis
    int rank;
};

// What a node does that ggml knows only as a custom operation.
struct Work {
    const char* name;
    double flops;
    bool may_round = false, rounds = false;  // its input: on some processor, and on this one
};

struct Graph {
    Graph(Weights& weights, Kernels& kernels) : weights(weights), kernels(kernels) {}

    Weights& weights;
    Kernels& kernels;
    bool rescaled = false;  // whether products bring their inputs into f16's range first
    std::vector<ggml_context_ptr> contexts;
    std::vector<Tap> taps;
    std::map<std::string, std::string> aliases;
    std::vector<std::pair<Tensor, std::vector<char>>> constants;  // uploaded before each run
    std::map<std::string, Tensor> shared;                         // constants that several layers use
    std::map<Tensor, Work> work;
    std::vector<std::shared_ptr<void>> owned;  // arguments of custom operations
};

// A place in the model's tree of weights: `m["blocks"][3]["ffn"]`. It converts to the context that ggml's
// own functions take, so `ggml_add(m, x, y)` works.
class Scope {
public:
    explicit Scope(Graph& graph, std::string prefix = "") : graph_(&graph), prefix_(std::move(prefix)) {}

    Scope operator[](const char* child) const { return Scope(*graph_, prefix_ + child + "."); }
    Scope operator[](int index) const { return (*this)[std::to_string(index).c_str()]; }
    operator ggml_context*() const { return context_with_room(graph_->contexts); }

    Graph& graph() const { return *graph_; }
    std::string name(const char* leaf) const { return prefix_ + leaf; }
    Tensor matrix(const char* leaf, const Shape& shape) const {
        return graph_->weights.matrix(name(leaf), shape);
    }
    Tensor floats(const char* leaf, const Shape& shape) const {
        return graph_->weights.floats(name(leaf), shape);
    }

    // Values computed on the host, as rows of `width`. Layers that ask for the same ones share them.
    template <class T>
    Tensor constant(ggml_type type, const std::vector<T>& values, int64_t width) const {
        const char* first = reinterpret_cast<const char*>(values.data());
        std::vector<char> bytes(first, first + values.size() * sizeof(T));
        for (const auto& [known, held] : graph_->constants)
            if (known->type == type && known->ne[0] == width && held == bytes) return known;
        Tensor tensor = ggml_new_tensor_2d(*this, type, width, int64_t(values.size()) / width);
        graph_->constants.emplace_back(tensor, std::move(bytes));
        ggml_set_input(tensor);
        return tensor;
    }

    // Names `x` so that a caller can ask for it. The last tap is the model's output.
    Tensor tap(std::string name, Tensor x, Segments lengths, int rank = 2) const {
        graph_->taps.push_back({std::move(name), x, std::move(lengths), rank});
        return x;
    }
    // Gives the latest tap a second name.
    void alias(const std::string& name) const { graph_->aliases[name] = graph_->taps.back().name; }

private:
    Graph* graph_;
    std::string prefix_;
};

}  // namespace engine
