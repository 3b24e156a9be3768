// Runs an encoder as one ggml graph on the CPU. Arguments are KEY=VALUE:
//
//   model=FILE                the GGUF
//   tokens=FILE               token ids as text, or
//   features=FILE             the front end's rows, as raw float32
//   audio=FILE                what the features were made from; not read
//   fault=ID at=TAP           a mistake, and the step that has it
//   edit=SEED truth=FILE      a random edit of one node, and where to describe it
//   rounding=off              no f16 in the graph
//   until=TAP                 end the graph there, as an unfinished port does
//   output=FILE               the result: its rows and channels as int64, and then float32
#include <cstdio>
#include <cstring>

#include "ggml-cpu.h"
#include "graph.h"

namespace {

using Arguments = std::map<std::string, std::string>;

Arguments parsed(int count, char** words) {
    Arguments arguments;
    for (const char* key : {"model", "tokens", "features", "audio", "fault", "at", "edit", "truth",
                            "rounding", "until", "output"}) {
        arguments[key] = "";
    }
    for (int i = 1; i < count; ++i) {
        const char* equals = std::strchr(words[i], '=');
        const std::string key(words[i], equals ? equals - words[i] : 0);
        if (!arguments.count(key)) fail(std::string("unknown argument ") + words[i]);
        arguments[key] = equals + 1;
    }
    return arguments;
}

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

File opened(Name path, const char* mode) {
    File file(std::fopen(path.c_str(), mode), std::fclose);
    if (!file) fail("cannot open '" + path + "'");
    return file;
}

Tensor tokens(Graph& g, Name path) {
    const File file = opened(path, "r");
    std::vector<int32_t> ids;
    for (int32_t id; std::fscanf(file.get(), "%d", &id) == 1;) ids.push_back(id);
    return g.integers(ids);
}

Tensor features(Graph& g, Name path, int width) {
    const File file = opened(path, "rb");
    std::vector<float> values;
    for (float value; std::fread(&value, sizeof value, 1, file.get()) == 1;) values.push_back(value);
    if (values.empty() || values.size() % width) fail(path + " is not rows of " + std::to_string(width));
    return g.floats(values, width);
}

Tensor encoder(Graph& g, const Arguments& arguments) {
    const std::string architecture = g.model.architecture(), path = arguments.at("features");
    if (architecture == "qwen3") return qwen3_embedding(g, tokens(g, arguments.at("tokens")));
    if (architecture == "sensevoice") return sensevoice(g, features(g, path, g.model.encoder("d_input")));
    if (architecture == "qwen3_asr") return qwen3_asr(g, features(g, path, g.model.encoder("num_mel_bins")));
    if (architecture == "whisper") return whisper(g, features(g, path, g.model.encoder("num_mel_bins")));
    fail("there is no port of " + architecture);
}

void save(Tensor result, Name path) {
    const int64_t shape[] = {ggml_nrows(result), result->ne[0]};
    std::vector<char> bytes(ggml_nbytes(result));
    ggml_backend_tensor_get(result, bytes.data(), 0, bytes.size());
    const File file = opened(path, "wb");
    std::fwrite(shape, sizeof shape, 1, file.get());
    std::fwrite(bytes.data(), 1, bytes.size(), file.get());
}

}  // namespace

int main(int count, char** words) {
    const Arguments arguments = parsed(count, words);
    const auto given = [&](Name key) { return !arguments.at(key).empty(); };
    const Settings settings{arguments.at("fault"), arguments.at("at"), arguments.at("rounding") != "off"};
    const ggml_backend_ptr backend(ggml_backend_cpu_init());
    ggml_backend_cpu_set_n_threads(backend.get(), 1);
    const Model model(arguments.at("model"), backend.get());

    Editor editor;
    if (given("edit")) {
        Graph unedited(model, editor, settings);
        editor.choose(std::stoull(arguments.at("edit")), unedited.finish(encoder(unedited, arguments)));
    }
    Graph g(model, editor, settings);
    Tensor result = encoder(g, arguments);
    if (given("until")) {
        if (!g.taps.count(arguments.at("until"))) fail("the port has no tap " + arguments.at("until"));
        result = g.taps.at(arguments.at("until"));
    }
    if (given("fault") && !g.made_fault)
        fail("the port never came to " + settings.fault + " at " + settings.at);
    if (given("edit") && given("truth"))
        std::fputs(editor.truth().c_str(), opened(arguments.at("truth"), "w").get());
    g.compute(backend.get(), g.finish(result));
    if (given("output")) save(result, arguments.at("output"));
}
