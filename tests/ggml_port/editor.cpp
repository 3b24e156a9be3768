#include "editor.h"

#include <cstring>

#define NAMED(function) {#function, function}

namespace {

const std::map<std::string, Editor::Unary> kAdditions = {
    NAMED(ggml_tanh),        NAMED(ggml_abs),         NAMED(ggml_relu), NAMED(ggml_neg),
    {"ggml_scale", nullptr}, {"ggml_clamp", nullptr},  // these take parameters, so NODE calls them itself
};

bool is_view(Tensor t) {
    return t->op == GGML_OP_VIEW || t->op == GGML_OP_RESHAPE || t->op == GGML_OP_PERMUTE ||
           t->op == GGML_OP_TRANSPOSE;
}

// Casts are left alone, so that a seed gives the same edit with and without rounding.
bool is_computed(Tensor t) { return !is_view(t) && t->op != GGML_OP_CPY && t->op != GGML_OP_IM2COL; }

// The operand that can take a node's place.
Tensor stand_in(Tensor node) {
    for (Tensor t : node->src) {
        if (t && t->type == node->type && ggml_are_same_shape(t, node) && ggml_is_contiguous(t)) return t;
    }
    return nullptr;
}

std::vector<Tensor> readers(ggml_cgraph* graph, Tensor tensor) {
    std::vector<Tensor> found;
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        for (Tensor source : ggml_graph_node(graph, i)->src) {
            if (source == tensor) found.push_back(ggml_graph_node(graph, i));
        }
    }
    return found;
}

// An in-place reader would then overwrite what others read, which is more than one edit.
bool can_drop(ggml_cgraph* graph, Tensor node) {
    if (!is_computed(node) || !stand_in(node)) return false;
    for (Tensor reader : readers(graph, node)) {
        const bool in_place = reader->view_src && !is_view(reader);
        if (in_place && readers(graph, stand_in(node)).size() > 1) return false;
    }
    return true;
}

}  // namespace

uint64_t Editor::random(uint64_t count) {
    for (int round = 0; round < 3; ++round) {
        state_ = (state_ ^ (state_ >> 29)) * 6364136223846793005u + 1442695040888963407u;
    }
    return (state_ >> 33) % count;
}

// A line is drawn first, so that rare operations are edited too. No call comes twice until all have come.
int Editor::draw(uint64_t turn) {
    std::map<std::string, std::vector<int>> lines;
    for (;; --turn) {
        if (lines.empty()) {
            for (size_t i = 0; i < calls_.size(); ++i) {
                if (calls_[i].allows[kind_]) lines[calls_[i].place].push_back(i);
            }
        }
        if (lines.empty()) fail("no node allows this kind of edit");
        const auto line = std::next(lines.begin(), random(lines.size()));
        const auto call = line->second.begin() + random(line->second.size());
        if (turn == 0) return *call;
        line->second.erase(call);
        if (line->second.empty()) lines.erase(line);
    }
}

void Editor::choose(uint64_t seed, ggml_cgraph* graph) {
    constexpr int kRound = 3 * kKinds;  // each kind, in each of three models
    state_ = seed % kRound;
    kind_ = Kind(seed % kKinds);
    for (Call& call : calls_) {
        call.allows[kAdded] = is_computed(call.result);
        call.allows[kDropped] = can_drop(graph, call.result);
    }
    chosen_ = draw(seed / kRound);
    current_ = -1;

    places_ = {calls_[chosen_].place};
    if (kind_ == kDropped) add_readers(graph, calls_[chosen_].result);
    if (kind_ == kAdded) change_ = std::next(kAdditions.begin(), random(kAdditions.size()))->first;
}

// A view reads nothing itself, so its readers count too.
void Editor::add_readers(ggml_cgraph* graph, Tensor tensor) {
    for (Tensor reader : readers(graph, tensor)) {
        places_.insert(calls_[call_of_.at(reader)].place);
        if (is_view(reader)) add_readers(graph, reader);
    }
}

std::string Editor::truth() const {
    const char* kinds[] = {"operation", "parameter", "dropped", "added", "swapped"};
    const Call& call = calls_.at(chosen_);
    std::string places = '"' + call.place + '"';
    for (Name place : places_) places += place == call.place ? "" : ", \"" + place + '"';
    return std::string("{\"kind\": \"") + kinds[kind_] + "\", \"operation\": \"" + call.function +
           "\", \"change\": \"" + change_ + "\", \"tap\": \"" + call.step + "\", \"places\": [" + places +
           "]}\n";
}

void Editor::begin(const char* file, int line, const char* function, Name step) {
    ++current_;
    if (chosen_ >= 0) return;
    const char* slash = std::strrchr(file, '/');
    calls_.push_back({std::string(slash ? slash + 1 : file) + ":" + std::to_string(line), function, step});
}

bool Editor::offer(Kind kind) {
    if (chosen_ < 0) calls_.back().allows[kind] = true;
    return edits(kind);
}

template <class Function>
Function Editor::another(Function honest, const std::vector<std::map<std::string, Function>>& families) {
    for (auto family : families) {
        if (family.erase(calls_[current_].function) && offer(kOperation)) {
            const auto other = std::next(family.begin(), random(family.size()));
            change_ = other->first;
            return other->second;
        }
    }
    return honest;
}

Editor::Unary Editor::operation(Unary honest) {
    return another(honest, {
                               {NAMED(ggml_gelu_erf), NAMED(ggml_silu), NAMED(ggml_relu), NAMED(ggml_tanh),
                                NAMED(ggml_sigmoid)},
                               {NAMED(ggml_relu_inplace), NAMED(ggml_gelu_erf_inplace),
                                NAMED(ggml_silu_inplace), NAMED(ggml_tanh_inplace)},
                               {NAMED(ggml_soft_max_inplace), NAMED(ggml_sigmoid_inplace)},
                               {NAMED(ggml_log), NAMED(ggml_sqrt)},
                           });
}

Editor::Binary Editor::operation(Binary honest) {
    return another(honest,
                   {
                       {NAMED(ggml_add), NAMED(ggml_sub), NAMED(ggml_mul)},
                       {NAMED(ggml_add_inplace), NAMED(ggml_sub_inplace), NAMED(ggml_mul_inplace)},
                       {NAMED(ggml_swiglu_split), NAMED(ggml_reglu_split), NAMED(ggml_geglu_erf_split)},
                   });
}

Editor::WithFloat Editor::operation(WithFloat honest) {
    return another(honest, {{NAMED(ggml_norm), NAMED(ggml_rms_norm)}});
}

float Editor::parameter(float honest) {
    if (!offer(kParameter)) return honest;
    const bool up = random(2);
    change_ = up ? "+0.1%" : "-0.1%";
    return honest * (up ? 1.001f : 0.999f);
}

Tensor Editor::operand(Tensor honest, Tensor other) {
    const bool fits = ggml_are_same_shape(honest, other) || calls_[current_].function == "ggml_concat";
    return fits && offer(kSwapped) ? other : honest;
}

Tensor Editor::result(ggml_context* ctx, Tensor honest) {
    if (chosen_ >= 0) return edits(kDropped) ? stand_in(honest) : honest;
    calls_.back().result = honest;
    // One call may build several nodes.
    Tensor t = newest_ ? ggml_get_next_tensor(ctx, newest_) : ggml_get_first_tensor(ctx);
    for (; t; t = ggml_get_next_tensor(ctx, t)) call_of_[newest_ = t] = current_;
    return honest;
}

Editor::Unary Editor::added() const { return edits(kAdded) ? kAdditions.at(change_) : nullptr; }
