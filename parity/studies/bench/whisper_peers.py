"""The peers that run Whisper alone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convert.formats import whisper_cpp
from dumps.format import Array
from parity.cache import Cache
from parity.errors import ParityError
from parity.studies.bench.export import made_once
from parity.studies.bench.peer import Peer, first_of
from parity.studies.bench.work import Work

_FORMAT = whisper_cpp.WhisperCpp()


class _WhisperPeer(Peer):
    @classmethod
    def runs(cls, arch: str) -> bool:
        return _FORMAT.holds(arch)


class CTranslate2(_WhisperPeer):
    """faster-whisper's runtime. Its one quantized type, int8, stands beside each of ours."""

    name = package = "ctranslate2"

    @classmethod
    def settings(cls, work: Work) -> Sequence[str]:
        return ["int8" if work.precision == "q8" else "f32"]

    @classmethod
    def prepare(cls, work: Work, store: Cache) -> tuple[Any, ...]:
        return *super().prepare(work, store), made_once(_ForCTranslate2, "model.bin", work, store).parent

    def __init__(self, work: Work, folder: Path) -> None:
        import ctranslate2

        self.count_memory_from_here()
        self._model = ctranslate2.models.Whisper(
            str(folder), compute_type=work.setting.replace("f32", "float32"), intra_threads=work.threads
        )
        self._features, self._batch = np.ascontiguousarray(work.batched.transpose(0, 2, 1)), work.batch
        self._view = ctranslate2.StorageView.from_array(self._features)

    def output(self) -> Array:
        return first_of(np.array(self._model.encode(self._view)), self._batch)


class _ForCTranslate2:
    """Its own converter, on upstream's encoder. It needs a decoder too, and gets a small one that never runs."""

    def __init__(self, work: Work, out: Path) -> None:
        from ctranslate2.converters.transformers import WhisperLoader
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        upstream = work.upstream()
        if upstream.library != "transformers":
            raise ParityError("its converter takes only the checkpoints of transformers")
        encoder: Any = upstream.model
        small = {"decoder_layers": 1, "decoder_ffn_dim": 8, "vocab_size": 8, "pad_token_id": 0}
        heads = {"decoder_attention_heads": encoder.config.encoder_attention_heads}
        whole = WhisperForConditionalGeneration(WhisperConfig(**encoder.config.to_dict() | small | heads))
        whole.model.encoder = encoder
        spec = WhisperLoader().get_model_spec(whole)
        spec.register_vocabulary([str(token) for token in range(small["vocab_size"])])
        spec.validate()
        spec.optimize()
        spec.save(str(out.parent))


class WhisperCpp(_WhisperPeer):
    """`whisper_encode`, which also computes the decoder's keys and values, and shows no output."""

    name, package = "whisper-cpp", "pywhispercpp"

    @classmethod
    def settings(cls, work: Work) -> Sequence[str]:
        return [_FORMAT.default_type if work.type in ("f32", "bf16") else work.type]

    @classmethod
    def prepare(cls, work: Work, store: Cache) -> tuple[Any, ...]:
        super().prepare(work, store)
        if work.batch > 1:
            raise ParityError("it is timed on one recording only")
        if "+" in work.setting:
            raise ParityError("its files cannot mix types")
        return (replace(work.reference).convert(_FORMAT, work.setting, store).path,)

    def __init__(self, work: Work, path: Path) -> None:
        import _pywhispercpp as library

        self.count_memory_from_here()
        self._library, self._threads = library, work.threads
        settings = library.whisper_context_default_params()
        settings.use_gpu = False
        self._context = library.whisper_init_from_file_with_params(str(path), settings)
        library.whisper_set_mel(self._context, np.ascontiguousarray(work.start.T), *work.start.shape)

    def version(self) -> str:
        return f"of {self.package} {super().version()}"

    def output(self) -> None:
        if self._library.whisper_encode(self._context, 0, self._threads):
            raise ParityError("whisper_encode failed")
