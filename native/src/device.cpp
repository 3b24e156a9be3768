#include "device.h"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "error.h"

namespace engine {
namespace {

std::string lower(std::string word) {
    for (char& c : word) c = char(std::tolower(static_cast<unsigned char>(c)));
    return word;
}

void start_ggml() {
    // Failures reach the caller as exceptions, so ggml's log would only repeat them.
    if (!std::getenv("GGML_PARITY_LOG")) ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all();  // a ggml built with GGML_BACKEND_DL
}

}  // namespace

const char* precision_name(Precision precision) {
    constexpr const char* names[] = {"f32", "f16", "bf16", "q8"};
    return names[int(precision)];
}

std::vector<Device> Device::all() {
    static std::once_flag once;
    std::call_once(once, start_ggml);
    std::vector<Device> out;
    for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
        ggml_backend_dev_t handle = ggml_backend_dev_get(i);
        // Accelerators such as BLAS run a few operations, not a graph.
        if (ggml_backend_dev_type(handle) != GGML_BACKEND_DEVICE_TYPE_ACCEL) out.push_back(Device(handle));
    }
    return out;
}

Device Device::find(const std::string& wanted) {
    std::vector<Device> devices = all();
    const auto rank = [](const Device& device) {
        if (device.is_software()) return 3;
        if (device.is_cpu()) return 2;
        return ggml_backend_dev_type(device.handle_) == GGML_BACKEND_DEVICE_TYPE_GPU ? 0 : 1;
    };
    std::stable_sort(devices.begin(), devices.end(), [&](auto& a, auto& b) { return rank(a) < rank(b); });
    const std::string key = lower(wanted);
    std::vector<std::string> names;
    for (const Device& device : devices) {
        if (key == "auto" || key == device.kind() || key == lower(device.name())) return device;
        names.push_back(device.name());
    }
    for (const char* backend : {"cuda", "vulkan", "metal"})
        if (key.rfind(backend, 0) == 0)
            fail("there is no device '", wanted, "': ggml sees only ", listed(names),
                 ". Check the driver, and build ggml for it with `make run BACKEND=", backend,
                 "` or `scripts/install-ggml ", backend, "`.");
    fail("unknown device '", wanted, "'. Choose cpu, auto, cuda, vulkan, metal, or one of: ", listed(names),
         ".");
}

std::string Device::kind() const {
    const std::string backend = lower(ggml_backend_reg_name(ggml_backend_dev_backend_reg(handle_)));
    return backend == "mtl" ? "metal" : backend;
}

bool Device::is_software() const {
    const std::string described = lower(ggml_backend_dev_description(handle_));
    return described.find("llvmpipe") != std::string::npos ||
           described.find("swiftshader") != std::string::npos;
}

std::string Device::description() const {
    return text(is_software() ? "software Vulkan, " : "", ggml_backend_dev_description(handle_));
}

bool Device::computes_in_f32() const {
    if (kind() == "vulkan") return std::getenv("GGML_VK_DISABLE_F16") != nullptr;
    return is_cpu();
}

Precision Device::product_precision(ggml_type weights) const {
    if (ggml_is_quantized(weights)) return Precision::q8;
    if (weights == GGML_TYPE_BF16) return Precision::bf16;
    return weights == GGML_TYPE_F32 && computes_in_f32() ? Precision::f32 : Precision::f16;
}

Precision Device::flash_precision() const { return computes_in_f32() ? Precision::f32 : Precision::f16; }

}  // namespace engine
