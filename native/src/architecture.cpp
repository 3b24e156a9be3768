#include "architecture.h"

namespace engine {

using Open = std::unique_ptr<Architecture>(ModelFile&);
Open open_whisper, open_qwen3_asr, open_sensevoice, open_funasr_nano, open_qwen3_embedding;

const Registered& architecture_of(ModelFile& file) {
    static const Registered registry[] = {
        {"whisper", "whisper", open_whisper},
        {"qwen3-asr", "qwen3_asr", open_qwen3_asr},
        {"sensevoice", "sensevoice", open_sensevoice},
        {"funasr-nano", "funasr_nano", open_funasr_nano},
        {"qwen3-embedding", "qwen3", open_qwen3_embedding},
    };
    const std::string found = Metadata(file, "general.").word("architecture");
    std::vector<std::string> known;
    for (const Registered& entry : registry) {
        if (found == entry.in_file) return entry;
        known.push_back(entry.in_file);
    }
    fail(file.name(), " holds the architecture '", found, "'. The engine runs: ", listed(known), ".");
}

}  // namespace engine
