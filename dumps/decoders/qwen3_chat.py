"""The chat that Qwen3-ASR was trained on, as text."""

from collections.abc import Mapping

from dumps.decoders.speech import DecodeOptions

AUDIO_PAD, _TEXT_FOLLOWS = "<|audio_pad|>", "<asr_text>"


def language_names() -> Mapping[str, str]:
    from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

    return dict(LANGUAGE_CODE_TO_NAME)


def chat(asked: DecodeOptions, audio: str) -> str:
    """What its published chat template writes. A language is asked for by starting the reply with it."""
    start = f"language {language_names()[asked.language]}{_TEXT_FOLLOWS}" if asked.language else ""
    return (
        f"<|im_start|>system\n{asked.prompt or ''}<|im_end|>\n"
        f"<|im_start|>user\n{audio}<|im_end|>\n<|im_start|>assistant\n{start}"
    )


def reply(text: str) -> tuple[str, str | None]:
    """The transcript, and the code of the language that the reply names. A loop is left in it, to be seen."""
    head, found, rest = text.partition(_TEXT_FOLLOWS)
    if not found:
        return text.strip(), None
    return rest.strip(), next((code for code, name in language_names().items() if name in head), None)
