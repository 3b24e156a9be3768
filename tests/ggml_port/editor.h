// One random edit of one node. The graph is built once as it is, to learn which edits each call allows, and
// then again with the chosen one.
#pragma once

#include <set>
#include <vector>

#include "model.h"

class Editor {
public:
    using Unary = Tensor (*)(ggml_context*, Tensor);
    using Binary = Tensor (*)(ggml_context*, Tensor, Tensor);
    using WithFloat = Tensor (*)(ggml_context*, Tensor, float);

    // Picks an edit of the graph that was just built. The next one built has it.
    void choose(uint64_t seed, ggml_cgraph* graph);
    // As JSON: the edit, and the lines that a checker may name for it.
    std::string truth() const;

    // The rest serves NODE. Each gives what it is given, unless this call has the edit.
    void begin(const char* file, int line, const char* function, Name step);
    Unary operation(Unary honest);
    Binary operation(Binary honest);
    WithFloat operation(WithFloat honest);
    template <class Function>
    Function operation(Function honest) {
        return honest;
    }
    float parameter(float honest);
    Tensor operand(Tensor honest, Tensor other);
    Tensor result(ggml_context* ctx, Tensor honest);
    bool adds(Name function) const { return edits(kAdded) && change_ == function; }
    Unary added() const;

private:
    enum Kind { kOperation, kParameter, kDropped, kAdded, kSwapped, kKinds };
    struct Call {
        std::string place, function, step;
        bool allows[kKinds] = {};
        Tensor result = nullptr;
    };

    bool edits(Kind kind) const { return chosen_ >= 0 && current_ == chosen_ && kind == kind_; }
    bool offer(Kind kind);
    uint64_t random(uint64_t count);
    int draw(uint64_t turn);
    template <class Function>
    Function another(Function honest, const std::vector<std::map<std::string, Function>>& families);
    void add_readers(ggml_cgraph* graph, Tensor tensor);

    std::vector<Call> calls_;
    std::map<Tensor, int> call_of_;
    Tensor newest_ = nullptr;
    int current_ = -1, chosen_ = -1;
    Kind kind_ = kOperation;
    uint64_t state_ = 0;
    std::string change_;
    std::set<std::string> places_;
};
