// A GGUF's settings, and its encoder's weights in a backend buffer.
#pragma once

#include <map>
#include <string>

#include "ggml-cpp.h"

using Tensor = ggml_tensor*;
using Name = const std::string&;

[[noreturn]] void fail(Name message);

class Model {
public:
    Model(Name path, ggml_backend_t backend);

    bool has(Name name) const { return weights_.count(name); }
    Tensor weight(Name name) const;
    std::string architecture() const;
    int integer(Name key) const;
    float real(Name key) const;
    int encoder(Name key) const { return integer("stt." + architecture() + ".encoder." + key); }

private:
    int64_t find(Name key) const;

    gguf_context_ptr file_;
    ggml_context_ptr context_;
    ggml_backend_buffer_ptr buffer_;
    std::map<std::string, Tensor> weights_;
};
