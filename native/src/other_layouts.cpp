#include "other_layouts.h"

#include <cstdlib>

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

// Each of CrispASR's keys under `from`, as one of ours under `to`.
void copy_sizes(ModelFile& file, const std::string& from, const std::string& to, Renames keys) {
    const Metadata theirs(file, from);
    for (const auto& [key, ours] : keys) file.put(to + ours, theirs.integer(key, 0));
}

// Its filterbank and window are left to their formulas, against which `parity verify` holds them.
void adopt_crispasr_qwen3_asr(ModelFile& file) {
    const Metadata theirs(file, "qwen3asr.");
    const std::string encoder = "stt.qwen3_asr.encoder.";
    copy_sizes(file, "qwen3asr.", "stt.frontend.",
               {{"n_mels", "num_mels"},
                {"sample_rate", "sample_rate"},
                {"n_fft", "n_fft"},
                {"win_length", "win_length"},
                {"hop_length", "hop_length"}});
    copy_sizes(file, "qwen3asr.", encoder,
               {{"n_mels", "num_mel_bins"},
                {"audio.n_layers", "n_layers"},
                {"audio.d_model", "d_model"},
                {"audio.ff_dim", "ffn_dim"},
                {"audio.conv_channels", "downsample_hidden"},
                {"audio.proj_dim", "output_dim"}});
    file.put(encoder + "n_heads", theirs.divisor("audio.n_heads", theirs.integer("audio.d_model")));
    file.put(encoder + "n_window", int64_t{50});
    file.put(encoder + "n_window_infer", int64_t{800});
    file.put("general.architecture", std::string("qwen3_asr"));
    rename(file,
           {{"audio.conv.1.", "enc.conv.0."},
            {"audio.conv.2.", "enc.conv.1."},
            {"audio.conv.3.", "enc.conv.2."},
            {"audio.mel_", "frontend.unread_"},
            {"audio.blk.", "enc.blocks."},
            {"audio.", "enc."},
            {"blk.", "dec.blk."}},
           {{".attn_norm.", ".norm_attn."},
            {".attn_", ".attn."},
            {".ffn_norm.", ".norm_ffn."},
            {".ffn_up.", ".ffn.fc1."},
            {".ffn_down.", ".ffn.fc2."}});
}

// The front end and the encoder that SenseVoice and Fun-ASR-Nano share. `root` starts their keys and names.
void adopt_crispasr_sanm(ModelFile& file, const std::string& root, const std::string& encoder) {
    const Metadata theirs(file, root);
    copy_sizes(
        file, root, "stt.frontend.",
        {{"n_mels", "num_mels"}, {"sample_rate", "sample_rate"}, {"lfr_m", "lfr_m"}, {"lfr_n", "lfr_n"}});
    file.put("stt.frontend.win_length", 16 * theirs.integer("frame_length_ms"));
    file.put("stt.frontend.hop_length", 16 * theirs.integer("frame_shift_ms"));
    copy_sizes(file, root, encoder,
               {{"n_blocks_base", "n_blocks"},
                {"n_blocks_tp", "tp_blocks"},
                {"d_model", "d_model"},
                {"ffn_dim", "d_ff"},
                {"sanm_kernel", "kernel_size"}});
    file.put(encoder + "n_heads", theirs.divisor("n_heads", theirs.integer("d_model")));
    file.put(encoder + "d_input", theirs.integer("n_mels") * theirs.integer("lfr_m"));
    file.put(encoder + "sanm_shift", int64_t{0});

    // Its blocks are numbered through, where ours are in three stacks.
    const int64_t first_tier = theirs.integer("n_blocks_base");
    file.rename_tensors([&](std::string name) {
        if (name.rfind(root, 0) != 0) return name;
        name.erase(0, root.size());
        if (const size_t end = name.rfind('.'); end != std::string::npos && end + 2 == name.size())
            name += name.back() == 'w' ? "eight" : name.back() == 'b' ? "ias" : "";
        const std::string block = "enc.blk.";
        if (name.rfind(block, 0) != 0) return name;
        char* rest = nullptr;
        const int64_t number = std::strtol(name.c_str() + block.size(), &rest, 10);
        if (number <= 0) return text("enc.encoders0.", number, rest);
        return number < first_tier ? text("enc.encoders.", number - 1, rest)
                                   : text("enc.tp_encoders.", number - first_tier, rest);
    });
    rename(file,
           {{"enc.", "enc."},
            {"adaptor.blk.", "adaptor.blocks."},
            {"query_embed.", "enc.embed."},
            {"ctc.", "ctc.head."},
            {"cmvn_", "frontend.cmvn."},
            {"blk.", "dec.blk."}},
           {{".norm1.", ".norm_attn."}, {".norm2.", ".norm_ffn."}, {".ffn.l", ".ffn.fc"}});
}

void adopt_crispasr_sensevoice(ModelFile& file) {
    adopt_crispasr_sanm(file, "sensevoice.", "stt.sensevoice.encoder.");
    file.put("stt.frontend.normalize", std::string("per_feature"));
    copy_sizes(file, "sensevoice.", "stt.sensevoice.special.",
               {{"lang_auto", "lang_auto"},
                {"lang_zh", "lang_zh"},
                {"lang_en", "lang_en"},
                {"lang_yue", "lang_yue"},
                {"lang_ja", "lang_ja"},
                {"lang_ko", "lang_ko"},
                {"lang_nospeech", "lang_nospeech"},
                {"event_query", "event_speech"},
                {"emo_query", "emotion_neutral"},
                {"textnorm_withitn", "withitn"},
                {"textnorm_woitn", "woitn"}});
}

void adopt_crispasr_funasr_nano(ModelFile& file) {
    const std::string adaptor = "stt.funasr_nano.adaptor.";
    adopt_crispasr_sanm(file, "funasr.", "stt.funasr_nano.encoder.");
    file.put("stt.frontend.normalize", std::string("none"));
    copy_sizes(file, "funasr.", adaptor,
               {{"ada_n_layers", "n_blocks"},
                {"ada_d_out", "llm_dim"},
                {"ada_ffn", "pre_ffn_dim"},
                {"ada_ffn_inner", "block_ffn_dim"}});
    file.put(adaptor + "use_low_frame_rate", Metadata(file, "funasr.").flag("use_low_frame_rate", true));
    // CrispASR lets no file choose these.
    file.put(adaptor + "n_heads", int64_t{8});
    file.put(adaptor + "downsample_rate", int64_t{1});
    file.put(adaptor + "layer_norm_eps", 1e-12);
    file.put("general.architecture", std::string("funasr_nano"));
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

void adopt_gguf(ModelFile& file) {
    const auto holds = [&](const char* architecture) {
        const ModelFile::Value* found = file.value("general.architecture");
        return found && *found == ModelFile::Value(std::string(architecture));
    };
    if (holds("clip")) adopt_llama_cpp_projector(file);
    if (holds("qwen3asr")) adopt_crispasr_qwen3_asr(file);
    if (holds("funasr")) adopt_crispasr_funasr_nano(file);
    if (holds("sensevoice") && file.value("sensevoice.d_model")) adopt_crispasr_sensevoice(file);
}

}  // namespace engine
