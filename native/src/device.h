// The devices in ggml's registry.
#pragma once

#include <ggml-cpp.h>

#include <string>
#include <vector>

namespace engine {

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
    bool is_software() const;
    bool supports(const ggml_tensor* node) const { return ggml_backend_dev_supports_op(handle_, node); }

    ggml_backend_ptr start(int threads) const;

private:
    explicit Device(ggml_backend_dev_t handle) : handle_(handle) {}

    ggml_backend_dev_t handle_;
};

// Of the ggml library that is loaded.
bool ggml_is_before(int major, int minor, int patch);

}  // namespace engine
