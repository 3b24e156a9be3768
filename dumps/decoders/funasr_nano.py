"""Fun-ASR-Nano's prompt, which funasr's own methods write."""

from types import SimpleNamespace
from typing import Any

import torch

from convert.checkpoint import Checkpoint
from dumps.architectures import sanm
from dumps.decoders.qwen3 import Qwen3
from dumps.decoders.speech import AUDIO, DecodeOptions
from dumps.upstream import present

_LANGUAGES = {"zh": "中文", "en": "英文", "ja": "日文", "ko": "韩文"}  # the words that its authors ask with


class _Counted:
    """In place of the front end, which the prompt needs only for its number of frames."""

    fs, frame_shift, lfr_n = 16000, 10, 6

    def __init__(self, frames: int) -> None:
        self._frames = frames

    def __call__(self, *arguments: Any, **settings: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.zeros(1, self._frames, 1), torch.tensor([self._frames])


class FunAsrNano(Qwen3):
    library, takes = "funasr and transformers", ("prompt", "itn")

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        folder = checkpoint.funasr_name("llm_conf", "init_param_path") or "Qwen3-0.6B"
        super().__init__(
            checkpoint, config.get("text_config") or checkpoint.side_json(f"{folder}/config.json"), folder
        )
        self._upstream = sanm.funasr("models.fun_asr_nano.model").FunASRNano
        low_rate = present(config.get("audio_adaptor_conf")).get(
            "use_low_frame_rate", "text_config" in config
        )
        self._self = SimpleNamespace(use_low_frame_rate=low_rate)
        self._settings = present(config, "dataset_conf")

    def check(self, asked: DecodeOptions) -> None:
        """Any language will do, as it is only a word of the prompt."""

    def prompt(self, frames: int, asked: DecodeOptions) -> list[int]:
        upstream, hotwords = self._upstream, [asked.prompt] if asked.prompt else []
        language = _LANGUAGES.get((asked.language or "").lower(), asked.language)
        request = upstream.get_prompt(None, hotwords, language, asked.itn)
        turns = upstream.data_template(None, upstream.generate_chatml(None, request, torch.zeros(1)))
        found = upstream.data_load_speech(
            self._self, turns, self.tokenizer, _Counted(frames), {}, **self._settings
        )
        ids: list[int] = found["source_ids"][0].tolist()
        start, count = int(found["fbank_beg"]), int(found["fake_token_len"])
        return [*ids[:start], *[AUDIO] * count, *ids[start + count :]]
