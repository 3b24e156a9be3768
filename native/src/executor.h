// Runs graphs on a device through ggml's scheduler, keeping its buffers from one graph to the next.
#pragma once

#include "device.h"
#include "graph.h"

namespace engine {

struct Timing {
    std::string operation;
    double seconds;
    double flops;
};

// A graph, cut off after the last tap that was asked for.
struct Plan {
    Plan(Weights& weights, Kernels& kernels) : graph(weights, kernels) {}

    Graph graph;
    Tensor input = nullptr;
    std::vector<const Tap*> wanted;
    ggml_cgraph* nodes = nullptr;
};

class Executor {
public:
    Executor(const Device& device, int threads);

    ggml_backend_t backend() const { return backends_[0].get(); }

    // Finds memory for the plan that `build` makes, in place of the previous one.
    void prepare(const std::function<std::unique_ptr<Plan>()>& build);
    const Plan& plan() const { return *plan_; }
    // With `profile`, nodes run one at a time and their timings are added to it.
    void run(const void* input, std::vector<Timing>* profile);
    // Operations of the current plan that the scheduler left on the CPU, if the device is another.
    std::map<std::string, int> cpu_fallbacks() const;

private:
    void place(Plan& plan);

    const Device& device_;
    std::vector<ggml_backend_ptr> backends_;  // the device, then the CPU if that is another
    ggml_backend_sched_ptr scheduler_;
    size_t capacity_ = 0;
    std::unique_ptr<Plan> plan_;
};

}  // namespace engine
