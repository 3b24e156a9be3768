// A reader of GGUF, and of whisper.cpp's format, that survives damaged files. ggml's own aborts on an empty
// key or a mistyped alignment, divides by a zero dimension, and holds every tokenizer string in memory.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "error.h"

namespace engine {

using Shape = std::vector<int64_t>;  // PyTorch order: the slowest axis first

// Where a tensor lies in the file.
struct Stored {
    std::string name;
    ggml_type type;
    Shape shape;
    uint64_t offset;
    uint64_t bytes;
    bool used = false;
    size_t part = 0;  // which file, of a model that is split
};

class ModelFile {
public:
    using Value = std::variant<std::monostate, int64_t, double, bool, std::string>;  // arrays are skipped

    // Reads the header, and checks that every tensor's data lies inside the file.
    // A split model is opened by its first part, which opens each other as that `part`.
    explicit ModelFile(const std::filesystem::path& path, size_t part = 0);

    const Value* value(const std::string& key) const;
    bool has_tensor(const std::string& name) const { return tensors_.count(name) > 0; }
    int64_t tensor_rows(const std::string& name) { return find(name).shape[0]; }

    // The tensor `name`, which must have this shape and hold real numbers.
    const Stored& tensor(const std::string& name, const Shape& shape);
    void read(const Stored& tensor, uint64_t first_byte, uint64_t bytes, void* out);
    std::vector<float> floats(const Stored& tensor);
    // Its bytes, mapped for as long as the result lives. They take no memory until they are read.
    std::shared_ptr<void> mapped(const Stored& tensor) const;

    // For files of other runtimes. Messages keep the file's own name for a tensor that it has.
    void put(const std::string& key, Value value) { values_[key] = std::move(value); }
    void rename_tensors(const std::function<std::string(std::string)>& new_name);

    // An encoder tensor that the graph never asked for means that the metadata describes another model.
    void refuse_unused_tensors() const;

    template <class... Parts>
    [[noreturn]] void refuse(const Parts&... parts) const {
        fail(name_, ": ", parts..., ". Download or convert the model again.");
    }
    const std::string& name() const { return name_; }

private:
    class Header;
    void read_gguf(Header& header, uint64_t size);
    void read_whisper_cpp(Header& header, uint64_t size);
    void join_parts();
    void add(const std::string& name, const Stored& tensor);
    Stored& find(const std::string& name);

    std::string name_;
    std::ifstream stream_;
    std::vector<std::ifstream> other_parts_;
    std::vector<std::filesystem::path> paths_;  // of every part
    std::map<std::string, Value> values_;
    std::map<std::string, Stored> tensors_;
};

// Typed, bounded access to the keys under one prefix.
class Metadata {
public:
    static constexpr int64_t kLargest = 1 << 20;

    Metadata(ModelFile& file, std::string prefix) : file_(&file), prefix_(std::move(prefix)) {}

    bool has(const char* key) const { return file_->value(prefix_ + key) != nullptr; }
    int64_t integer(const char* key, int64_t least = 1, int64_t most = kLargest) const;
    int64_t divisor(const char* key, int64_t of) const;
    double positive(const char* key) const;
    bool flag(const char* key, bool absent) const;
    std::string word(const char* key) const;

    // For settings that the engine implements one way: refuses a file that asks for another.
    void expect_word(const char* key, const char* only) const;
    void expect_flag(const char* key, bool only) const;
    void expect_integer(const char* key, int64_t only) const;
    void expect_real(const char* key, double only) const;

private:
    template <class T>
    const T& get(const char* key, const char* kind) const;

    ModelFile* file_;
    std::string prefix_;
};

}  // namespace engine
