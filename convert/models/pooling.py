"""How sentence-transformers makes one vector of a text's rows, as llama.cpp's pooling_type."""

import json

from convert.checkpoint import Checkpoint
from convert.checkpoint.settings import Known, Settings
from convert.checkpoint.side_files import read_text
from convert.errors import ConvertError
from convert.models import known

TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
KNOWN = Known(
    " ".join(["pooling_mode include_prompt", *_FLAGS]), "embedding_dimension word_embedding_dimension"
)


def pooling_type(checkpoint: Checkpoint) -> int:
    Settings.of(checkpoint, "sentence_bert_config.json").account(known.SENTENCE_MODULE)
    Settings.of(checkpoint, "config_sentence_transformers.json").account(known.SENTENCE_MODEL)
    listed = _listed_pooling(checkpoint)
    file = f"{listed or '1_Pooling'}/config.json"
    if not checkpoint.side_file(file):
        if listed:
            raise ConvertError(
                f"{checkpoint.label} lacks {file}, the pooling that modules.json lists. Copy it again."
            )
        checkpoint.note("no pooling config: the last token is pooled, as in the published model")
        return TYPES["lasttoken"]
    settings = Settings.of(checkpoint, file)
    settings.account(KNOWN)
    modes = settings.values.get("pooling_mode") or [
        mode for flag, mode in _FLAGS.items() if settings.values.get(flag)
    ]
    modes = list(map(str, modes if isinstance(modes, list) else [modes])) or ["mean"]
    if len(modes) > 1 or modes[0] not in TYPES:
        raise ConvertError(
            f"{checkpoint.label}: its {file} asks for {' and '.join(modes):.100} pooling, and llama.cpp has only one of "
            f"{', '.join(TYPES)}. Write ONNX, whose output is not pooled."
        )
    if modes != ["lasttoken"]:  # the others would skip a prompt's rows
        settings.expect(include_prompt=True)
    return TYPES[modes[0]]


def _listed_pooling(checkpoint: Checkpoint) -> str | None:
    """The pooling module's folder, if there is a list of modules. Normalising is left to the runtime."""
    path = checkpoint.side_file("modules.json")
    if path is None:
        return None
    try:
        modules = [(each["type"], each["path"]) for each in json.loads(read_text(path))]
        kinds = [
            kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
            for kind, _ in modules
        ]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ConvertError(f"{path} is not a list of modules. Copy it again from the model.") from error
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Normalize"}:
        raise ConvertError(
            f"{path} lists the modules {', '.join(kinds)!a:.200}, and the GGUF can hold only Transformer, Pooling and "
            "Normalize. Write ONNX, and apply the rest to its output."
        )
    folder = str(modules[1][1])
    if not folder.endswith("_Pooling") or not folder.replace("_", "").isalnum():
        raise ConvertError(
            f"{path} puts the pooling in {folder!r:.80}. Move it to 1_Pooling, and say so there."
        )
    return folder
