#include "model.h"

#include <cstdio>
#include <cstdlib>
#include <vector>

void fail(Name message) {
    std::fprintf(stderr, "error: %s\n", message.c_str());
    std::exit(2);
}

Model::Model(Name path, ggml_backend_t backend) {
    ggml_context* described = nullptr;
    file_.reset(gguf_init_from_file(path.c_str(), {true, &described}));
    if (!file_) fail("cannot read " + path);
    const ggml_context_ptr owner(described);

    // The copies have no names.
    context_.reset(ggml_init({gguf_get_n_tensors(file_.get()) * ggml_tensor_overhead(), nullptr, true}));
    for (Tensor t = ggml_get_first_tensor(described); t; t = ggml_get_next_tensor(described, t)) {
        const std::string name = ggml_get_name(t);
        if (name.find("dec.") != 0 && name.find("frontend.") != 0) {
            weights_[name] = ggml_dup_tensor(context_.get(), t);
        }
    }
    buffer_.reset(ggml_backend_alloc_ctx_tensors(context_.get(), backend));
    ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    FILE* in = std::fopen(path.c_str(), "rb");
    for (const auto& [name, tensor] : weights_) {
        const size_t offset =
            gguf_get_tensor_offset(file_.get(), gguf_find_tensor(file_.get(), name.c_str()));
        std::vector<char> bytes(ggml_nbytes(tensor));
        std::fseek(in, gguf_get_data_offset(file_.get()) + offset, SEEK_SET);
        if (std::fread(bytes.data(), 1, bytes.size(), in) != bytes.size()) fail(name + " is cut short");
        ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
    }
    std::fclose(in);
}

Tensor Model::weight(Name name) const {
    if (!has(name)) fail("the file has no tensor " + name);
    return weights_.at(name);
}

int64_t Model::find(Name key) const {
    const int64_t id = gguf_find_key(file_.get(), key.c_str());
    if (id < 0) fail("the file has no key " + key);
    return id;
}

std::string Model::architecture() const {
    return gguf_get_val_str(file_.get(), find("general.architecture"));
}

int Model::integer(Name key) const {
    const int64_t id = find(key);
    if (gguf_get_kv_type(file_.get(), id) == GGUF_TYPE_INT32) return gguf_get_val_i32(file_.get(), id);
    return gguf_get_val_u32(file_.get(), id);
}

float Model::real(Name key) const { return gguf_get_val_f32(file_.get(), find(key)); }
