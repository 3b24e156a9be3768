// SenseVoice: four prefix rows, the SAN-M encoder, a CTC head.
#include "sanm.h"

namespace engine {
namespace {

class SenseVoice : public Sanm {
public:
    explicit SenseVoice(ModelFile& file)
        : Sanm(file, "stt.sensevoice.encoder."),
          prefixes_(file.tensor_rows("enc.embed.weight")),
          classes_(file.tensor_rows("ctc.head.weight")) {
        const Metadata special(file, "stt.sensevoice.special.");
        const auto row = [&](const std::string& key) {
            return int32_t(special.integer(key.c_str(), 0, prefixes_ - 1));
        };
        for (const std::string& language : languages()) language_[language] = row("lang_" + language);
        with_itn_ = row("withitn");
        without_itn_ = row("woitn");
        if (prefixes_ < 3) file.refuse("tensor 'enc.embed.weight' has no rows for the event and the emotion");
        event_ = special.has("event_speech") ? row("event_speech") : 1;
        emotion_ = special.has("emotion_neutral") ? row("emotion_neutral") : 2;
    }

    std::map<std::string, std::vector<std::string>> options() const override {
        return {{"language", languages()}, {"itn", {"true"}}};
    }

    void build(Scope m, Tensor features, const Segments& frames, const Options& options) const override {
        const int32_t count = int32_t(frames.size());
        Tensor table = m.floats("enc.embed.weight", {prefixes_, feature_width()});
        const auto prefix = [&](const char* name, const std::vector<int32_t>& ids) {
            std::vector<int32_t> each;
            for (int32_t i = 0; i < count; ++i) each.insert(each.end(), ids.begin(), ids.end());
            return m.tap(name, gather(m, table, each), Segments(count, int64_t(ids.size())));
        };
        m.tap("frontend_out", features, frames);
        Tensor language =
            prefix("prefix_lid", {language_.at(options.count("language") ? options.at("language") : "auto")});
        Tensor event_emotion = prefix("prefix_event_emo", {event_, emotion_});
        Tensor text_norm = prefix("prefix_textnorm", {options.count("itn") ? with_itn_ : without_itn_});

        // Each utterance's four prefix rows go in front of its own features.
        Segments rows;
        std::vector<int32_t> order;
        for (int32_t i = 0, next = 4 * count; i < count; ++i) {
            order.insert(order.end(), {i, count + 2 * i, count + 2 * i + 1, 3 * count + i});
            for (int64_t t = 0; t < frames[i]; ++t) order.push_back(next++);
            rows.push_back(4 + frames[i]);
        }
        Tensor x = gather(m, join_rows(m, {language, event_emotion, text_norm, features}), order);
        x = encode(m["enc"], m.tap("input_with_prefix", x, rows), rows);
        x = m.tap("ctc_logits", linear(m["ctc.head"], x, Out(classes_)), rows);
        m.tap("ctc_log_probs", log_softmax(m, x), rows);
    }

private:
    static std::vector<std::string> languages() {
        return {"auto", "zh", "en", "yue", "ja", "ko", "nospeech"};
    }

    int64_t prefixes_, classes_;
    std::map<std::string, int32_t> language_;  // this and the next four are rows of the prefix table
    int32_t with_itn_, without_itn_, event_, emotion_;
};

}  // namespace

std::unique_ptr<Architecture> open_sensevoice(ModelFile& file) { return std::make_unique<SenseVoice>(file); }

}  // namespace engine
