#include "device.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "error.h"
#include "log.h"

namespace engine {
namespace {

std::string lower(std::string word) {
    for (char& c : word) c = char(std::tolower(static_cast<unsigned char>(c)));
    return word;
}

void start_ggml() {
    capture_ggml_log();
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all();  // a ggml built with GGML_BACKEND_DL
    // Before ggml 0.16 this gives cuBLAS f16 inputs with f32 sums. Kernels measures whether it does.
    if (ggml_backend_reg_by_name("CUDA") && !std::getenv("GGML_CUDA_FORCE_CUBLAS_COMPUTE_16F"))
        setenv("GGML_CUDA_FORCE_CUBLAS_COMPUTE_32F", "1", /*overwrite=*/0);
}

}  // namespace

bool ggml_is_before(int major, int minor, int patch) {
    std::array<int, 3> loaded{};
    std::sscanf(ggml_version(), "%d.%d.%d", &loaded[0], &loaded[1], &loaded[2]);
    return loaded < std::array<int, 3>{major, minor, patch};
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
        if (key == "auto" || key == device.kind() || key == lower(device.name())) {
            // Mesa's software driver gets the edge of a product wrong with cooperative matrices.
            if (device.is_software()) setenv("GGML_VK_DISABLE_COOPMAT", "1", /*overwrite=*/0);
            return device;
        }
        names.push_back(device.name());
    }
    for (const char* backend : {"cuda", "vulkan", "metal"})
        if (key.rfind(backend, 0) == 0)
            fail("there is no device '", wanted, "': ggml sees only ", listed(names), ggml_errors(),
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

ggml_backend_ptr Device::start(int threads) const {
    ggml_backend_ptr backend(ggml_backend_dev_init(handle_, nullptr));
    if (!backend)
        fail("ggml could not start ", name(), ggml_errors(), ". Set GGML_PARITY_LOG=1 to see its whole log.");
    void* set_threads = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(handle_),
                                                          "ggml_backend_set_n_threads");
    if (set_threads) reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(backend.get(), threads);
    return backend;
}

}  // namespace engine
