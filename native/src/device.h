// The devices in ggml's registry, and the rounding that each backend really applies.
#pragma once

#include <ggml-backend.h>

#include <string>
#include <vector>

namespace engine {

// The coarsest rounding applied to the inputs of products, convolutions and attention; finest first.
enum class Precision { f32, f16, bf16, q8 };

const char* precision_name(Precision precision);

class Device {
public:
    static std::vector<Device> all();
    // "cpu", "auto", a backend ("cuda", "vulkan", "metal") or one of ggml's device names ("Vulkan0").
    static Device find(const std::string& wanted);

    ggml_backend_dev_t handle() const { return handle_; }
    std::string name() const { return ggml_backend_dev_name(handle_); }
    std::string kind() const;  // the backend, in lower case
    std::string description() const;
    bool is_cpu() const { return ggml_backend_dev_type(handle_) == GGML_BACKEND_DEVICE_TYPE_CPU; }
    bool supports(const ggml_tensor* node) const { return ggml_backend_dev_supports_op(handle_, node); }

    Precision product_precision(ggml_type weights) const;
    Precision flash_precision() const;

private:
    explicit Device(ggml_backend_dev_t handle) : handle_(handle) {}
    bool is_software() const;
    bool computes_in_f32() const;

    ggml_backend_dev_t handle_;
};

}  // namespace engine
