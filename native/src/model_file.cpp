#include "model_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <gguf.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <utility>

#include "other_layouts.h"

namespace engine {
namespace {

constexpr uint64_t kMostEntries = 1 << 16;    // keys, and tensors; whisper-large has 1,261 tensors
constexpr uint64_t kLargestHeader = 1 << 28;  // a 152,000-token vocabulary takes 6 MB
constexpr uint64_t kLongestWord = 1024;       // longer strings, such as chat templates, are skipped
constexpr uint64_t kMostElements = 1ull << 40;

std::string shown(const Shape& shape) { return "[" + listed(shape) + "]"; }

// Names from a damaged file go into messages, which must be text.
std::string printable(std::string word) {
    std::replace_if(word.begin(), word.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
    return word;
}

uint64_t scalar_bytes(uint32_t type) {
    constexpr uint64_t sizes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};  // by gguf_type
    return type < std::size(sizes) ? sizes[type] : 0;
}

bool holds_reals(ggml_type type) {
    return type == GGML_TYPE_F32 || ggml_get_type_traits(type)->to_float != nullptr;
}

}  // namespace

// A cursor that checks every length against the file before it reads or allocates.
class ModelFile::Header {
public:
    Header(ModelFile& file, uint64_t size) : file_(file), size_(size) {}

    uint64_t position() const { return position_; }

    template <class T>
    T number() {
        T value{};
        take(sizeof value, reinterpret_cast<char*>(&value));
        return value;
    }

    std::string word() { return text_of(number<uint64_t>()); }

    std::string text_of(uint64_t length) {
        if (length > kLongestWord) return take(length, nullptr), "(too long)";
        std::string out(length, ' ');
        take(length, out.data());
        return printable(out);
    }

    Value value(const std::string& key) {
        switch (number<uint32_t>()) {
            case GGUF_TYPE_UINT8:
                return int64_t{number<uint8_t>()};
            case GGUF_TYPE_INT8:
                return int64_t{number<int8_t>()};
            case GGUF_TYPE_UINT16:
                return int64_t{number<uint16_t>()};
            case GGUF_TYPE_INT16:
                return int64_t{number<int16_t>()};
            case GGUF_TYPE_UINT32:
                return int64_t{number<uint32_t>()};
            case GGUF_TYPE_INT32:
                return int64_t{number<int32_t>()};
            case GGUF_TYPE_UINT64:
            case GGUF_TYPE_INT64:
                return number<int64_t>();
            case GGUF_TYPE_FLOAT32:
                return double{number<float>()};
            case GGUF_TYPE_FLOAT64:
                return number<double>();
            case GGUF_TYPE_BOOL:
                return number<uint8_t>() != 0;
            case GGUF_TYPE_STRING:
                return word();
            case GGUF_TYPE_ARRAY:
                return skip_array(key), Value{};
            default:
                file_.refuse("the header is damaged: key '", key, "' has an unknown type");
        }
    }

    Stored gguf_tensor() {
        const std::string name = word();
        const auto lengths = sizes<uint64_t>(number<uint32_t>());
        Stored out = tensor(name, lengths, number<uint32_t>());
        out.offset = number<uint64_t>();
        return out;
    }

    // Its data follows it, and is stepped over.
    Stored whisper_cpp_tensor() {
        const auto rank = number<uint32_t>(), length = number<uint32_t>(), type = number<uint32_t>();
        const auto lengths = sizes<uint32_t>(rank);
        return with_data(tensor(text_of(length), lengths, type));
    }

    Stored with_data(Stored tensor) {
        if (tensor.bytes > size_ - position_)
            file_.refuse("the file is truncated: it ends at byte ", size_, ", before the end of tensor '",
                         tensor.name, "'");
        tensor.offset = position_;
        data_ += tensor.bytes;
        file_.stream_.seekg(std::streamoff(position_ += tensor.bytes));
        return tensor;
    }

    // The fastest axis first. More than ggml allows are not read, and `tensor` refuses them.
    template <class T>
    std::vector<uint64_t> sizes(uint32_t rank) {
        std::vector<uint64_t> out(std::min<uint32_t>(rank, GGML_MAX_DIMS + 1));
        if (rank <= GGML_MAX_DIMS) std::generate(out.begin(), out.end(), [&] { return number<T>(); });
        return out;
    }

    Stored tensor(const std::string& name, const std::vector<uint64_t>& lengths, uint32_t type) {
        Stored out{name, GGML_TYPE_F32, {}, 0, 0};
        const auto require = [&](bool holds, const char* what) {
            if (!holds) file_.refuse("the header is damaged: tensor '", out.name, "' has ", what);
        };
        require(lengths.size() <= GGML_MAX_DIMS, "more than 4 axes");
        uint64_t elements = 1;
        for (const uint64_t length : lengths) {
            require(length > 0 && length <= kMostElements / elements, "an impossible shape");
            elements *= length;
            out.shape.insert(out.shape.begin(), int64_t(length));
        }
        if (lengths.empty()) out.shape = {1};
        require(type < GGML_TYPE_COUNT && ggml_blck_size(ggml_type(type)) > 0, "an unknown type");
        out.type = ggml_type(type);
        require(out.shape.back() % ggml_blck_size(out.type) == 0, "rows that its block size does not divide");
        out.bytes = ggml_row_size(out.type, int64_t(elements));
        return out;
    }

private:
    void take(uint64_t bytes, char* out) {
        if (bytes > size_ - position_) file_.refuse("the file is truncated or damaged inside its header");
        position_ += bytes;
        if (position_ - data_ > kLargestHeader)
            file_.refuse("the header is larger than the limit of 256 MiB");
        out ? file_.stream_.read(out, std::streamsize(bytes)) : file_.stream_.ignore(std::streamsize(bytes));
        if (!file_.stream_) file_.refuse("the header could not be read");
    }

    void skip_array(const std::string& key, int depth = 0) {
        const auto type = number<uint32_t>();
        const auto count = number<uint64_t>();
        if (type == GGUF_TYPE_ARRAY && depth < 8) {
            for (uint64_t i = 0; i < count; ++i) skip_array(key, depth + 1);
            return;
        }
        if (count > kLargestHeader || (type != GGUF_TYPE_STRING && scalar_bytes(type) == 0))
            file_.refuse("the header is damaged: array '", key, "' has an impossible type or length");
        if (type != GGUF_TYPE_STRING) return take(count * scalar_bytes(type), nullptr);
        for (uint64_t i = 0; i < count; ++i) take(number<uint64_t>(), nullptr);
    }

    ModelFile& file_;
    uint64_t size_;
    uint64_t position_ = 0;
    uint64_t data_ = 0;  // the bytes before `position_` that are tensors' values
};

ModelFile::ModelFile(const std::filesystem::path& path, size_t part) : name_(path.u8string()), paths_{path} {
    std::error_code problem;
    const uint64_t size = std::filesystem::file_size(path, problem);
    if (!problem) stream_.open(path, std::ios::binary);
    if (problem || !stream_)
        fail("cannot open ", name_, ": ", problem ? problem.message() : std::strerror(errno),
             ". Pass the path of a GGUF file; `convert` writes one.");

    Header header(*this, size);
    const uint32_t magic = size < 4 ? 0 : header.number<uint32_t>();
    if (magic == 0x67676d6c) {  // "lmgg"
        read_whisper_cpp(header, size);
        adopt_whisper_cpp(*this);
    } else if (magic == 0x46554747) {  // "GGUF"
        read_gguf(header, size);
        if (part == 0) {
            join_parts();
            adopt_gguf(*this);
        }
    } else {
        fail(name_, " is not a GGUF file, nor one of whisper.cpp. `convert` writes one from a checkpoint.");
    }
}

void ModelFile::join_parts() {
    const Metadata split(*this, "split.");
    const int64_t count = split.has("count") ? split.integer("count", 0, 65535) : 0;
    if (count < 2) return;
    const auto ending = [count](int64_t number) {
        return text("-", std::to_string(100000 + number).substr(1), "-of-",
                    std::to_string(100000 + count).substr(1), ".gguf");
    };
    const size_t stem = name_.rfind(ending(1));
    if (split.integer("no", 0) != 0 || stem == std::string::npos || name_.substr(stem) != ending(1))
        fail(name_, " is one of ", count, " parts. Pass NAME", ending(1), ", with the others beside it.");
    for (int64_t number = 1; number < count; ++number) {
        const auto path = std::filesystem::u8path(name_.substr(0, stem) + ending(number + 1));
        if (std::error_code ignored; !std::filesystem::exists(path, ignored))
            fail(path.u8string(), " is missing. Put all ", count, " parts of the model in one folder.");
        ModelFile other(path, size_t(number));
        Metadata(other, "split.").integer("no", number, number);
        for (auto& [name, tensor] : other.tensors_) {
            tensor.part = size_t(number);
            add(name, tensor);
        }
        other_parts_.push_back(std::move(other.stream_));
        paths_.push_back(path);
    }
}

void ModelFile::read_whisper_cpp(Header& header, uint64_t size) {
    for (const char* key : {"n_vocab", "n_audio_ctx", "n_audio_state", "n_audio_head", "n_audio_layer",
                            "n_text_ctx", "n_text_state", "n_text_head", "n_text_layer", "n_mels", "ftype"})
        put(key, int64_t{header.number<int32_t>()});
    if (values_["n_vocab"] == Value(int64_t{0}))
        refuse("it is not a GGUF file, nor a Whisper model of whisper.cpp");
    const int64_t type =
        Metadata(*this, "").integer("ftype", 0);  // its thousands are the version of the blocks
    const auto mels = header.number<uint32_t>(), bins = header.number<uint32_t>();
    add("frontend.mel_filterbank",
        header.with_data(header.tensor("the filterbank", {bins, mels}, GGML_TYPE_F32)));
    for (auto tokens = header.number<uint32_t>(); tokens > 0; --tokens)
        header.text_of(header.number<uint32_t>());
    while (header.position() < size) {
        if (tensors_.size() > kMostEntries) refuse("it has more tensors than the limit of ", kMostEntries);
        const Stored tensor = header.whisper_cpp_tensor();
        if (ggml_is_quantized(tensor.type) && type / 1000 != GGML_QNT_VERSION)
            refuse("its blocks are of quantization version ", type / 1000, ", not ", GGML_QNT_VERSION);
        add(tensor.name, tensor);
    }
}

void ModelFile::add(const std::string& name, const Stored& tensor) {
    if (!tensors_.emplace(name, tensor).second) refuse("tensor '", tensor.name, "' appears twice");
}

void ModelFile::rename_tensors(const std::function<std::string(std::string)>& new_name) {
    for (auto [name, tensor] : std::exchange(tensors_, {})) {
        // Both runtimes give a convolution's bias the axes that it is broadcast over.
        const bool bias = name.size() > 5 && name.compare(name.size() - 5, 5, ".bias") == 0;
        while (bias && tensor.shape.size() > 1 && tensor.shape.back() == 1) tensor.shape.pop_back();
        // CrispASR leaves out the depthwise kernel's axis of inputs.
        if (name.find(".fsmn.") != std::string::npos && tensor.shape.size() == 2)
            tensor.shape.insert(tensor.shape.begin() + 1, 1);
        add(new_name(name), tensor);
    }
}

void ModelFile::read_gguf(Header& header, uint64_t size) {
    const auto version = header.number<uint32_t>();
    if (version == 2 << 24 || version == 3 << 24)
        fail(name_,
             " is a GGUF for big-endian machines, not little-endian ones. Convert its checkpoint again.");
    if (version != 2 && version != 3)
        refuse("GGUF version ", version, " is not little-endian version 2 or 3");
    const auto n_tensors = header.number<uint64_t>();
    const auto n_keys = header.number<uint64_t>();
    if (std::max(n_tensors, n_keys) > kMostEntries)
        refuse("the header lists ", n_tensors, " tensors and ", n_keys, " keys; the limit is ", kMostEntries);

    for (uint64_t i = 0; i < n_keys; ++i) {
        const std::string key = header.word();
        if (!values_.emplace(key, header.value(key)).second) refuse("key '", key, "' appears twice");
    }
    for (uint64_t i = 0; i < n_tensors; ++i) {
        const Stored tensor = header.gguf_tensor();
        add(tensor.name, tensor);
    }

    const Metadata general(*this, "general.");
    const uint64_t alignment =
        general.has("alignment") ? general.integer("alignment") : GGUF_DEFAULT_ALIGNMENT;
    const uint64_t start = (header.position() + alignment - 1) / alignment * alignment;
    std::vector<Stored*> in_order;
    for (auto& entry : tensors_) in_order.push_back(&entry.second);
    std::stable_sort(in_order.begin(), in_order.end(), [](auto a, auto b) { return a->offset < b->offset; });
    uint64_t end = 0;
    for (Stored* tensor : in_order) {
        if (tensor->offset < end || tensor->offset % alignment != 0)
            refuse("the header is damaged: tensor '", tensor->name, "' overlaps another or is misaligned");
        if (tensor->offset > size || start + tensor->offset + tensor->bytes > size)
            refuse("the file is truncated: it ends at byte ", size, ", before the end of tensor '",
                   tensor->name, "'");
        end = tensor->offset + tensor->bytes;
        tensor->offset += start;
    }
}

const ModelFile::Value* ModelFile::value(const std::string& key) const {
    const auto found = values_.find(key);
    return found == values_.end() ? nullptr : &found->second;
}

Stored& ModelFile::find(const std::string& name) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) refuse("tensor '", name, "' is missing");
    return found->second;
}

const Stored& ModelFile::tensor(const std::string& name, const Shape& shape) {
    Stored& tensor = find(name);
    Shape padded = tensor.shape;  // ggml's writer drops leading axes of length 1
    if (padded.size() < shape.size()) padded.insert(padded.begin(), shape.size() - padded.size(), 1);
    if (padded != shape)
        refuse("tensor '", tensor.name, "' has shape ", shown(tensor.shape), ", not ", shown(shape));
    if (!holds_reals(tensor.type))
        refuse("tensor '", name, "' has type ", ggml_type_name(tensor.type), ", which cannot hold weights");
    tensor.shape = padded;
    tensor.used = true;
    return tensor;
}

void ModelFile::read(const Stored& tensor, uint64_t first_byte, uint64_t bytes, void* out) {
    std::ifstream& stream = tensor.part ? other_parts_[tensor.part - 1] : stream_;
    stream.seekg(std::streamoff(tensor.offset + first_byte));
    if (!stream.read(static_cast<char*>(out), std::streamsize(bytes)))
        refuse("tensor '", tensor.name, "' could not be read");
}

std::shared_ptr<void> ModelFile::mapped(const Stored& tensor) const {
    const size_t lead = tensor.offset % size_t(sysconf(_SC_PAGESIZE)), size = lead + tensor.bytes;
    const int file = open(paths_[tensor.part].c_str(), O_RDONLY);
    void* pages = mmap(nullptr, size, PROT_READ, MAP_SHARED, file, off_t(tensor.offset - lead));
    close(file);
    if (pages == MAP_FAILED) refuse("tensor '", tensor.name, "' could not be mapped");
    return {static_cast<char*>(pages) + lead, [pages, size](void*) { munmap(pages, size); }};
}

std::vector<float> ModelFile::floats(const Stored& tensor) {
    std::vector<float> out(tensor.bytes / ggml_type_size(tensor.type) * ggml_blck_size(tensor.type));
    if (tensor.type == GGML_TYPE_F32) return read(tensor, 0, tensor.bytes, out.data()), out;
    std::vector<char> raw(tensor.bytes);
    read(tensor, 0, tensor.bytes, raw.data());
    ggml_get_type_traits(tensor.type)->to_float(raw.data(), out.data(), int64_t(out.size()));
    return out;
}

void ModelFile::refuse_unused_tensors() const {
    for (const auto& [name, tensor] : tensors_)
        for (const char* prefix : {"enc.", "adaptor.", "blk."})
            if (!tensor.used && name.rfind(prefix, 0) == 0)
                refuse("tensor '", tensor.name, "' has no place in the encoder that the metadata describes");
}

template <class T>
const T& Metadata::get(const char* key, const char* kind) const {
    const ModelFile::Value* value = file_->value(prefix_ + key);
    if (!value) file_->refuse("key '", prefix_, key, "' is missing");
    if (!std::holds_alternative<T>(*value)) file_->refuse("key '", prefix_, key, "' is not ", kind);
    return std::get<T>(*value);
}

int64_t Metadata::integer(const char* key, int64_t least, int64_t most) const {
    const int64_t value = get<int64_t>(key, "an integer");
    if (value < least || value > most)
        file_->refuse("key '", prefix_, key, "' is ", value, ", but must be ",
                      least == most ? text(least) : text("from ", least, " to ", most));
    return value;
}

int64_t Metadata::divisor(const char* key, int64_t of) const {
    const int64_t value = integer(key);
    if (of % value != 0) file_->refuse("key '", prefix_, key, "' is ", value, ", which does not divide ", of);
    return value;
}

double Metadata::positive(const char* key) const {
    const double value = get<double>(key, "a real number");
    if (!(value > 0 && value < 1e30))
        file_->refuse("key '", prefix_, key, "' is ", value, ", but must be positive and finite");
    return value;
}

bool Metadata::flag(const char* key, bool absent) const {
    return has(key) ? get<bool>(key, "a boolean") : absent;
}

std::string Metadata::word(const char* key) const { return get<std::string>(key, "a string"); }

void Metadata::expect_word(const char* key, const char* only) const {
    if (has(key) && word(key) != only)
        file_->refuse("key '", prefix_, key, "' is '", word(key), "', but the engine runs only '", only, "'");
}

void Metadata::expect_integer(const char* key, int64_t only) const {
    if (has(key)) integer(key, only, only);
}

void Metadata::expect_real(const char* key, double only) const {
    if (has(key) && get<double>(key, "a real number") != only)
        file_->refuse("key '", prefix_, key, "' must be ", only);
}

void Metadata::expect_flag(const char* key, bool only) const {
    if (flag(key, only) != only) file_->refuse("key '", prefix_, key, "' must be ", only ? "true" : "false");
}

}  // namespace engine
