#include "executor.h"

#include <algorithm>
#include <chrono>

#include "log.h"

namespace engine {
namespace {

bool computes(const ggml_tensor* node) {
    const ggml_op layout_only[] = {GGML_OP_NONE, GGML_OP_VIEW, GGML_OP_RESHAPE, GGML_OP_PERMUTE,
                                   GGML_OP_TRANSPOSE};
    return std::find(std::begin(layout_only), std::end(layout_only), node->op) == std::end(layout_only);
}

// Lists the nodes in tap order, up to the last wanted tap.
void order_nodes(Plan& plan) {
    size_t size = plan.graph.weights.count();
    for (const auto& context : plan.graph.contexts)
        size += ggml_used_mem(context.get()) / ggml_tensor_overhead();
    plan.graph.contexts.emplace_back(ggml_init({ggml_graph_overhead_custom(size, false), nullptr, true}));
    plan.nodes = ggml_new_graph_custom(plan.graph.contexts.back().get(), size, false);
    for (const Tap* tap : plan.wanted)
        for (Tensor x = tap->tensor; x; x = x->view_src) ggml_set_output(x);  // or its memory would be reused
    const Tap* last = *std::max_element(plan.wanted.begin(), plan.wanted.end());
    for (const Tap* tap = plan.graph.taps.data(); tap <= last; ++tap)
        ggml_build_forward_expand(plan.nodes, tap->tensor);
}

Work work_of(const Graph& graph, Tensor node) {
    if (const auto custom = graph.work.find(node); custom != graph.work.end()) return custom->second;
    double depth = 0;
    if (node->op == GGML_OP_MUL_MAT) depth = double(node->src[0]->ne[0]);
    if (node->op == GGML_OP_FLASH_ATTN_EXT) depth = 2 * double(node->src[1]->ne[1]);
    return {ggml_op_desc(node), 2 * depth * double(ggml_nelements(node))};
}

struct Stopwatch {
    const Graph& graph;
    std::vector<Timing>& profile;
    std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now();

    static bool on_node(Tensor node, bool asking, void* self) {
        if (asking) return computes(node);
        auto& watch = *static_cast<Stopwatch*>(self);
        const auto now = std::chrono::steady_clock::now();
        const Work work = work_of(watch.graph, node);
        watch.profile.push_back(
            {work.name, std::chrono::duration<double>(now - watch.started).count(), work.flops});
        watch.started = now;
        return true;
    }
};

}  // namespace

Executor::Executor(const Device& device, int threads) : device_(device) {
    backends_.push_back(device.start(threads));
    if (!device.is_cpu()) backends_.push_back(Device::find("cpu").start(threads));
}

void Executor::place(Plan& plan) {
    order_nodes(plan);
    const size_t size = size_t(ggml_graph_size(plan.nodes));
    if (!scheduler_ || size > capacity_) {
        std::vector<ggml_backend_t> backends;
        for (const auto& backend : backends_) backends.push_back(backend.get());
        scheduler_.reset();
        scheduler_.reset(
            ggml_backend_sched_new(backends.data(), nullptr, int(backends.size()), size, false, false));
        capacity_ = size;
    }
    ggml_backend_sched_reset(scheduler_.get());
    // Left to itself, the scheduler keeps inputs on the CPU, and with them the first operations.
    const auto on_device = [&](Tensor x) {
        ggml_backend_sched_set_tensor_backend(scheduler_.get(), x, backend());
    };
    on_device(plan.input);
    const bool indexes_with_int = device_.kind() == "cuda";
    for (const auto& constant : plan.graph.constants) on_device(constant.first);
    for (int i = 0; i < ggml_graph_n_nodes(plan.nodes); ++i) {
        Tensor node = ggml_graph_node(plan.nodes, i);
        if (computes(node) && device_.supports(node)) on_device(node);
        if (indexes_with_int && ggml_nelements(node) > INT32_MAX)
            fail("this input needs a tensor of ", ggml_nelements(node),
                 " values, and ggml's CUDA kernels take at most ", INT32_MAX,
                 ". Use shorter inputs or a smaller batch.");
    }
}

void Executor::prepare(const std::function<std::unique_ptr<Plan>()>& build) {
    plan_.reset();
    // Only reserving reports a lack of memory safely, and it uses up the graph that it is given.
    std::unique_ptr<Plan> plan = build();
    place(*plan);
    bool fits = ggml_backend_sched_reserve(scheduler_.get(), plan->nodes);
    if (fits) {
        plan = build();
        place(*plan);
        fits = ggml_backend_sched_alloc_graph(scheduler_.get(), plan->nodes);
    }
    if (!fits) {
        scheduler_.reset();
        fail(device_.name(),
             " is out of memory for this input. Use shorter audio, a smaller batch or fewer taps",
             device_.is_cpu() && !plan->graph.kernels.flash() ? ", or flash attention." : ".");
    }
    plan_ = std::move(plan);
}

void Executor::run(const void* input, std::vector<Timing>* profile) {
    const auto upload = [](Tensor tensor, const void* data) {
        if (tensor->buffer) ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor));  // unless cut off
    };
    upload(plan_->input, input);
    for (auto& [tensor, bytes] : plan_->graph.constants) {
        upload(tensor, bytes.data());
        if (!tensor->buffer) tensor->data = bytes.data();  // what a tuned kernel says it computes may read it
    }

    std::vector<Timing> unused;
    Stopwatch watch{plan_->graph, profile ? *profile : unused};
    ggml_backend_sched_set_eval_callback(scheduler_.get(), profile ? Stopwatch::on_node : nullptr, &watch);
    const ggml_status status = ggml_backend_sched_graph_compute(scheduler_.get(), plan_->nodes);
    if (status != GGML_STATUS_SUCCESS)
        fail(device_.name(), " could not run the graph: ", ggml_status_to_string(status), ggml_errors(), ".");
}

std::map<std::string, int> Executor::cpu_fallbacks() const {
    std::map<std::string, int> counts;
    for (int i = 0; plan_ && i < ggml_graph_n_nodes(plan_->nodes); ++i) {
        Tensor node = ggml_graph_node(plan_->nodes, i);
        if (computes(node) && ggml_backend_sched_get_tensor_backend(scheduler_.get(), node) != backend())
            ++counts[ggml_op_desc(node)];
    }
    return counts;
}

}  // namespace engine
