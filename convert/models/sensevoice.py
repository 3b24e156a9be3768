"""SenseVoiceSmall, as funasr saves it."""

import re
from pathlib import Path

import numpy as np

from convert.checkpoint.settings import Settings
from convert.checkpoint.side_files import read_bytes, read_text
from convert.errors import ConvertError
from convert.models import bpe, known, random_weights, sanm
from convert.spec import Converter, Naming, Plan
from convert.system.imports import quiet_import

FUNASR = Naming("funasr", "", ("encoder.encoders0", "encoder.tp_norm"))
TOKENIZER = "chn_jpn_yue_eng_ko_spectok.bpe.model"
# Rows of embed.weight, fixed in funasr's class.
PREFIX_ROWS = {"lang_auto": 0, "event_speech": 1, "emotion_neutral": 2}
PREFIX_ROWS |= {"lang_zh": 3, "lang_en": 4, "lang_yue": 7}
PREFIX_ROWS |= {"lang_ja": 11, "lang_ko": 12, "lang_nospeech": 13, "withitn": 14, "woitn": 15}
LANGUAGES = ["zh", "yue", "en", "ja", "ko"]


def model(plan: Plan) -> None:
    config = Settings.of(plan.checkpoint)
    config.expect(**known.SENSEVOICE.fixed, tokenizer="SentencepiecesTokenizer")
    config.section("model_conf").account(known.SENSEVOICE)  # funasr passes both to the class
    inputs, width = sanm.funasr_encoder(plan, config.section("encoder_conf"), "encoder")
    rows = max(plan.shape("embed.weight", 2)[0], 16)
    plan.add("enc.embed.weight", "embed.weight", (rows, inputs), "f32")
    plan.module("ctc.head", "ctc.ctc_lo", plan.shape("ctc.ctc_lo.weight", 2)[0], width)
    sanm.funasr_frontend(plan, inputs, "per_feature")
    cmvn(plan, inputs)
    plan.put("stt.sensevoice.special", **PREFIX_ROWS)
    plan.put("stt.capability", lang_detect=True)
    plan.labels |= {"stt.variant": "sensevoice-small", "general.languages": LANGUAGES}


def cmvn(plan: Plan, inputs: int) -> None:
    path = plan.checkpoint.cmvn_file()
    if path is None:
        raise ConvertError(
            f"{plan.checkpoint.label} has no am.mvn that funasr would use. Put it beside the weights (and in "
            "configuration.json, if there is one), or name the model that it was tuned from with --base."
        )
    text = read_text(path)
    for name, tag in (("shift", "<AddShift>"), ("scale", "<Rescale>")):
        found = re.search(r"\[([^]]*)]", text.partition(tag)[2][: 64 * inputs])
        try:
            with np.errstate(over="ignore"):
                values = np.array(found[1].split() if found else [], np.float64).astype(np.float32)
        except ValueError:
            values = np.empty(0, np.float32)
        if len(values) != inputs or not np.isfinite(values).all():
            raise ConvertError(
                f"{path} lacks {inputs} finite numbers after {tag}. Copy it again from the model."
            )
        plan.give(f"frontend.cmvn.{name}", values)


def tokenizer(plan: Plan) -> None:
    checkpoint = plan.checkpoint
    path = checkpoint.side_file(checkpoint.funasr_name("tokenizer_conf", "bpemodel") or TOKENIZER)
    if not checkpoint.side.file("configuration.json"):  # then funasr looks for this name
        path = checkpoint.side.file("bpe.model") or path
    if path is None:
        raise ConvertError(f"{checkpoint.label} has no SentencePiece model ({TOKENIZER}). {bpe.BASE_FIX}")
    try:
        import sentencepiece
    except ImportError:
        raise ConvertError(f"reading {path} needs sentencepiece. Run: pip install sentencepiece") from None
    try:
        pieces = sentencepiece.SentencePieceProcessor()
        pieces.LoadFromSerializedProto(read_bytes(path))
        ids = list(range(pieces.GetPieceSize()))
        tokens = pieces.IdToPiece(ids)
    except (RuntimeError, ValueError) as error:
        raise ConvertError(
            f"{path} is not a whole SentencePiece model. Copy it again from the model."
        ) from error
    classes = checkpoint.shape("ctc.ctc_lo.weight")[0]
    if len(tokens) > classes:
        raise ConvertError(
            f"{path} has {len(tokens)} pieces, but the CTC head has {classes}. Use the model's own."
        )

    types = [bpe.CONTROL if re.fullmatch(r"<\|.*\|>", token) else bpe.NORMAL for token in tokens]
    tests = {2: pieces.IsUnknown, 3: pieces.IsControl, 5: pieces.IsUnused, 6: pieces.IsByte}
    for code, test in tests.items():
        types = [code if flag else old for flag, old in zip(test(ids), types, strict=True)]
    spare = range(len(tokens), classes)
    plan.put("tokenizer.ggml", model="bpe", tokens=tokens + [f"<|unused_{index}|>" for index in spare])
    scores = pieces.GetScore(ids) + [0.0] * len(spare)
    plan.put("tokenizer.ggml", token_type=types + [5] * len(spare), scores=scores)
    roles = {"unknown": pieces.unk_id(), "bos": pieces.bos_id(), "eos": pieces.eos_id(), "blank": 0}
    plan.put("tokenizer.ggml", **{f"{role}_token_id": index for role, index in roles.items() if index >= 0})


def seed(folder: Path, full: bool) -> None:
    with quiet_import():
        from funasr.models.sense_voice.model import SenseVoiceSmall

    classes, encoder = 25055 if full else 331, sanm.seed_config(full)
    config = {"encoder": "SenseVoiceEncoderSmall", "encoder_conf": encoder}
    shapes = random_weights.shapes_of(lambda: SenseVoiceSmall(**config, input_size=560, vocab_size=classes))
    random_weights.save_weights(
        folder / "model.pt", sanm.seed_weights(shapes, {"^embed": 20.0, "ctc_lo": 3.0})
    )

    pieces = {"bpemodel": None, "unk_symbol": "<unk>", "split_with_space": True}
    config |= {"model": "SenseVoiceSmall", "model_conf": {"sos": 1, "eos": 2, "ignore_id": -1}}
    config |= {"tokenizer": "SentencepiecesTokenizer", "tokenizer_conf": pieces}
    files = {"tokenizer_conf": {"bpemodel": TOKENIZER}, "frontend_conf": {"cmvn_file": "am.mvn"}}
    sanm.save_config(folder, config, files)
    lines = ["<Nnet> ", "<Splice> 560 560", "[ 0 ]"]
    for tag, mean, spread in (("<AddShift>", -12.0, 1.5), ("<Rescale>", 0.15, 0.01)):
        row = "".join(f"{mean + spread * float(value):.6f} " for value in random_weights.noise(tag, (80,)))
        lines += [f"{tag} 560 560 ", f"<LearnRateCoef> 0 [ {row * 7}]"]
    random_weights.save_text(folder / "am.mvn", "\n".join([*lines, "</Nnet> \n"]))
    seed_tokenizer(folder / TOKENIZER, classes)


def seed_tokenizer(path: Path, classes: int) -> None:
    """Made-up syllables, with the tags at their published distance from the end."""
    from sentencepiece import sentencepiece_model_pb2

    tags = {24884: "zh", 24885: "en", 24888: "yue", 24892: "ja", 24896: "ko"}
    tags |= {24992: "nospeech", 24993: "Speech"}
    tags |= {25001: "HAPPY", 25002: "SAD", 25003: "ANGRY", 25004: "NEUTRAL", 25016: "withitn", 25017: "woitn"}
    syllables = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    proto.trainer_spec.model_type = proto.trainer_spec.BPE
    for piece, kind in (("<unk>", "UNKNOWN"), ("<s>", "CONTROL"), ("</s>", "CONTROL")):
        proto.pieces.add(piece=piece, score=0.0, type=kind)
    for index in range(3, classes):
        word = "".join(syllables[index // 60**place % 60] for place in range(3) if index >= 60**place)
        tag = tags.get(index + 25055 - classes)
        proto.pieces.add(piece=f"<|{tag}|>" if tag else f"▁{word}", score=float(-index))
    path.write_bytes(proto.SerializeToString(deterministic=True))


_PUBLISHED, _NEEDS = "FunAudioLLM/SenseVoiceSmall", ("funasr", "sentencepiece")
CONVERTER = Converter("sensevoice", _PUBLISHED, (FUNASR,), model, tokenizer, seed, _NEEDS)
