#include "other_layouts.h"

namespace engine {
namespace {

using Renames = std::initializer_list<std::pair<const char*, const char*>>;

// The first rule for a name's start applies, and then the first for a part of the rest.
void rename(ModelFile& file, Renames starts, Renames parts) {
    file.rename_tensors([&](std::string name) {
        for (const auto& [theirs, ours] : starts) {
            if (name.rfind(theirs, 0) != 0) continue;
            name.replace(0, std::string(theirs).size(), ours);
            for (const auto& [part, our_part] : parts)
                if (const size_t at = name.find(part); at != std::string::npos)
                    return name.replace(at, std::string(part).size(), our_part);
            break;
        }
        return name;
    });
}

// Neither runtime lets a file choose these.
void put_front_end(ModelFile& file, int64_t mels) {
    file.put("stt.frontend.num_mels", mels);
    file.put("stt.frontend.sample_rate", int64_t{16000});
    file.put("stt.frontend.n_fft", int64_t{400});
    file.put("stt.frontend.win_length", int64_t{400});
    file.put("stt.frontend.hop_length", int64_t{160});
}

}  // namespace

void adopt_whisper_cpp(ModelFile& file) {
    const Metadata theirs(file, "");
    const auto put = [&](const char* key, int64_t value) {
        file.put(text("stt.whisper.encoder.", key), value);
    };
    put("n_layers", theirs.integer("n_audio_layer"));
    put("d_model", theirs.integer("n_audio_state"));
    put("n_heads", theirs.divisor("n_audio_head", theirs.integer("n_audio_state")));
    put("ffn_dim", 4 * theirs.integer("n_audio_state"));
    put("max_source_positions", theirs.integer("n_audio_ctx"));
    put("num_mel_bins", theirs.integer("n_mels"));
    put_front_end(file, theirs.integer("n_mels"));
    file.put("general.architecture", std::string("whisper"));
    rename(file,
           {{"encoder.conv1.", "enc.conv.0."},
            {"encoder.conv2.", "enc.conv.1."},
            {"encoder.positional_embedding", "enc.pos_emb.weight"},
            {"encoder.ln_post.", "enc.final_norm."},
            {"encoder.", "enc."}},
           {{".attn_ln.", ".norm_attn."},
            {".query.", ".q."},
            {".key.", ".k."},
            {".value.", ".v."},
            {".mlp_ln.", ".norm_ffn."},
            {".mlp.0.", ".ffn.fc1."},
            {".mlp.2.", ".ffn.fc2."}});
}

void adopt_llama_cpp_projector(ModelFile& file) {
    const Metadata theirs(file, "clip.audio.");
    const Metadata kind = theirs.has("projector_type") ? theirs : Metadata(file, "clip.");
    if (!kind.has("projector_type") || kind.word("projector_type") != "qwen3a")
        fail(file.name(),
             " is a projector of llama.cpp, but not Qwen3-ASR's, which is the one that the engine runs.");
    theirs.expect_real("attention.layer_norm_epsilon", double{1e-5f});
    const auto put = [&](const char* key, int64_t value) {
        file.put(text("stt.qwen3_asr.encoder.", key), value);
    };
    put("n_layers", theirs.integer("block_count"));
    put("d_model", theirs.integer("embedding_length"));
    put("n_heads", theirs.divisor("attention.head_count", theirs.integer("embedding_length")));
    put("ffn_dim", theirs.integer("feed_forward_length"));
    put("output_dim", theirs.integer("projection_dim"));
    put("num_mel_bins", theirs.integer("num_mel_bins"));
    put("downsample_hidden", file.tensor_rows("a.conv2d.1.weight"));
    put("n_window", 50);
    put("n_window_infer", 800);
    put_front_end(file, theirs.integer("num_mel_bins"));
    file.put("general.architecture", std::string("qwen3_asr"));
    rename(file,
           {{"a.conv2d.1.", "enc.conv.0."},
            {"a.conv2d.2.", "enc.conv.1."},
            {"a.conv2d.3.", "enc.conv.2."},
            {"a.conv_out.", "enc.conv_out."},
            {"a.blk.", "enc.blocks."},
            {"a.post_ln.", "enc.ln_post."},
            {"mm.a.mlp.", "enc.proj"}},
           {{".ln1.", ".norm_attn."},
            {".attn_", ".attn."},
            {".ln2.", ".norm_ffn."},
            {".ffn_up.", ".ffn.fc1."},
            {".ffn_down.", ".ffn.fc2."}});
}

}  // namespace engine
