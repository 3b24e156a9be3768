// The Python module native._engine, which only the package `native` itself calls.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "encoder.h"
#include "tuned/dispatch.h"

namespace nb = nanobind;
using namespace engine;

namespace {

using Inputs = std::vector<nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>>;
using Names = std::vector<std::string>;

// The arrays' types say what they hold: int64 ids, float32 vectors of samples, float32 matrices of features.
Request request_of(const Inputs& arrays, const Names& taps, const Options& options) {
    Request request{Request::Kind::samples, {}, taps, options};
    for (const auto& array : arrays) {
        const bool ids = array.dtype() == nb::dtype<int64_t>(), matrix = array.ndim() == 2;
        request.kind = ids      ? Request::Kind::tokens
                       : matrix ? Request::Kind::features
                                : Request::Kind::samples;
        request.inputs.push_back(
            {array.data(), int64_t(array.shape(0)), matrix ? int64_t(array.shape(1)) : 1});
    }
    return request;
}

auto run_unlocked(Encoder& encoder, const Request& request, std::vector<Timing>* profile) {
    nb::gil_scoped_release release;
    return encoder.run(request, profile);
}

nb::list run(Encoder& encoder, const Inputs& arrays, const Names& taps, const Options& options) {
    nb::list results;
    for (auto& utterance : run_unlocked(encoder, request_of(arrays, taps, options), nullptr)) {
        nb::list tensors;
        for (Array& array : utterance) {
            const std::vector<size_t> shape(array.shape.begin(), array.shape.end());
            float* data = array.data.release();
            const nb::capsule owner(data, [](void* p) noexcept { delete[] static_cast<float*>(p); });
            tensors.append(nb::ndarray<nb::numpy, float>(data, shape.size(), shape.data(), owner));
        }
        results.append(tensors);
    }
    return results;
}

nb::list profile(Encoder& encoder, const Inputs& arrays, const Names& taps, const Options& options) {
    std::vector<Timing> timings;
    run_unlocked(encoder, request_of(arrays, taps, options), &timings);
    nb::list out;
    for (const Timing& timing : timings)
        out.append(nb::make_tuple(timing.operation, timing.seconds, timing.flops));
    return out;
}

nb::list devices() {
    nb::list out;
    for (const Device& device : Device::all()) {
        size_t free = 0, total = 0;
        ggml_backend_dev_memory(device.handle(), &free, &total);
        out.append(nb::make_tuple(device.name(), device.kind(), device.description(), free, total));
    }
    return out;
}

// Backends throw exceptions of their own, and a path in a message need not be UTF-8.
void raise_engine_error(const std::exception_ptr& thrown, void* type) {
    std::string message;
    try {
        std::rethrow_exception(thrown);
    } catch (const Error& error) {
        message = error.what();
    } catch (const std::bad_alloc&) {
        message = "out of memory. Use a smaller model, shorter audio or a smaller batch.";
    } catch (const std::exception& error) {
        message = text("ggml failed: ", error.what());
    }
    const auto decoded =
        nb::steal(PyUnicode_DecodeUTF8(message.data(), Py_ssize_t(message.size()), "replace"));
    PyErr_SetObject(static_cast<PyObject*>(type), decoded.ptr());
}

}  // namespace

NB_MODULE(_engine, m) {
    nb::set_leak_warnings(false);
    nb::object error = nb::module_::import_("native.errors").attr("EngineError");
    nb::register_exception_translator(raise_engine_error, error.release().ptr());

    nb::class_<Encoder>(m, "Encoder")
        .def("__init__",
             [](Encoder* self, const std::filesystem::path& path, std::string device, int threads, bool flash,
                bool f16_sums, std::string kernels) {
                 nb::gil_scoped_release release;
                 new (self) Encoder(path, {device, threads, flash, f16_sums, kernels});
             })
        .def_prop_ro("arch", &Encoder::arch)
        .def_prop_ro("taps", &Encoder::taps)
        .def_prop_ro("precision", [](const Encoder& e) { return e.kernels().precision(); })
        .def_prop_ro("on_cpu", [](const Encoder& e) { return e.device().is_cpu(); })
        .def_prop_ro(
            "device",
            [](const Encoder& e) { return text(e.device().name(), " (", e.device().description(), ")"); })
        .def_prop_ro("kernels", [](const Encoder& e) { return e.kernels().name(); })
        .def_prop_ro("flash", [](const Encoder& e) { return e.kernels().flash(); })
        .def_prop_ro("window_samples", [](const Encoder& e) { return e.architecture().window_samples(); })
        .def("cpu_fallbacks", &Encoder::cpu_fallbacks, nb::call_guard<nb::gil_scoped_release>())
        .def("decoder_tokens",
             [](const Encoder& e, int64_t rows) { return e.architecture().decoder_tokens(rows); })
        .def("run", run)
        .def("profile", profile);
    m.def("devices", devices);
    m.def("fma_peak", tuned::fma_peak, nb::call_guard<nb::gil_scoped_release>());
    m.def("instruction_sets", [] {
        Names names;
        for (const tuned::Routines* routines : tuned::runnable_routines()) names.push_back(routines->name);
        return names;
    });
    m.def("ggml_version", ggml_version);
}
