"""Rounding that is chosen by how the model is used on some audio or text."""

import functools
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convert.calibration import Calibrated, Rounding
from convert.checkpoint import Checkpoint
from convert.checkpoint.side_files import read_text
from convert.formats import blocks, seal, weight_check, weight_types
from convert.spec import row_chunks
from convert.system.files import refuse_overwrite
from dumps.architectures import ARCHITECTURES
from dumps.decoders import DECODERS
from dumps.decoders.speech import DecodeOptions
from dumps.format import Array
from dumps.spool import Spool
from dumps.weights import Unread
from parity.cache import Cache
from parity.errors import ParityError
from parity.inputs.kinds import files_in
from parity.progress import counted, log, waiting
from parity.studies.quant import rounding
from parity.studies.quant.covariances import covariances
from parity.studies.quant.error_feedback import Feedback
from parity.studies.quant.listeners import Listener, Speech, Text
from parity.subjects.reference import Reference
from parity.transcripts.pieces import pieces_of
from parity.transcripts.upstream import UpstreamTexts, digest

_HOLD_BACK = 4  # one piece in so many
_TOKENS = 512  # in a piece of text
_CAUTIONS = (1, 10, 100, 1000)  # each is tried if the one before strays further than a check accepts
_TEXTS = (".txt", ".md")


def split(pieces: Sequence[Array], shortest: int) -> tuple[list[Array], list[Array]]:
    """Those to calibrate on, and those that are held back."""
    pieces = list({digest(each): each for each in pieces}.values())
    pieces = np.array_split(pieces[0], 2) if len(pieces) == 1 else pieces
    if len(pieces) < 2 or len(pieces[-1]) < shortest:
        raise ParityError(
            "there is too little to calibrate on, and to hold some back.\nPass a few minutes' worth."
        )
    held = [(len(pieces) - 1 - number) % _HOLD_BACK == 0 for number in range(len(pieces))]
    heard, kept = (
        [each for each, back in zip(pieces, held, strict=True) if back == side] for side in (False, True)
    )
    return heard, kept


class Calibration:
    """The listener's first `heard` pieces are calibrated on. What has been rounded is kept, on disk."""

    def __init__(self, listener: Listener, checkpoint: Checkpoint, heard: int) -> None:
        self._listener, self._checkpoint, self._heard = listener, checkpoint, range(heard)
        self._bytes, self._tried = Spool(on_disk=True), set[Rounding]()
        self.gains: dict[str, float] = {}  # the share of plain rounding's error that is expected to be left

    def stored(self, source: str, type: str) -> Array | None:
        return self._bytes.get(f"{source} {type}")

    @torch.no_grad()
    def round(self, wanted: Collection[Rounding]) -> None:
        types: dict[str, list[str]] = {}
        for source, type in sorted(set(wanted) - self._tried):
            if type in blocks.TYPES and math.prod(
                self._checkpoint.shape(source)
            ) >= seal.BLOCKS * weight_types.block_size(type):
                types.setdefault(source, []).append(type)
        self._tried.update(wanted)
        with waiting("calibrating matrices", len(types)) as advance:
            for inputs in covariances(self._listener, self._heard, types) if types else ():
                feedback = functools.cache(
                    lambda caution, inputs=inputs: Feedback(inputs.covariance(caution))
                )
                for source in (each for each in inputs.matrices if each in types):
                    values = self._checkpoint.tensor(source)
                    self.gains[source] = float(
                        feedback(1).costs.mean() / inputs.covariance().diagonal().mean()
                    )
                    for type in types[source]:
                        if (data := self._sealed(values, type, feedback)) is not None:
                            self._bytes[f"{source} {type}"] = data
                    advance()

    def _sealed(self, values: Array, type: str, feedback: Callable[[float], Feedback]) -> Array | None:
        for caution in _CAUTIONS:
            data = feedback(caution).rounded(values, type)
            data = seal.sealed(values, data, type, self._checkpoint.base is not None)
            if weight_check.strays(values, data, type) < 0.95 * weight_check.CALIBRATED_SLACK:
                return data
        return None

    @torch.no_grad()
    def losses(
        self, numbers: Sequence[int], types: Mapping[str, str], calibrated: bool
    ) -> list[tuple[float, float]]:
        """With each matrix in its type, and activations rounded as ggml rounds them."""
        plain = Spool(on_disk=True)

        def data(source: str) -> Array:
            if calibrated and (found := self.stored(source, types[source])) is not None:
                return found
            if source not in plain:
                chunks = row_chunks(self._checkpoint.tensor(source))
                plain[source] = np.concatenate([weight_types.encode(rows, types[source]) for rows in chunks])
            return plain[source]

        def values(matrix: Unread, rows: Any) -> Array:
            return np.concatenate(
                [weight_types.decode(data(name)[rows], types[name]) for name in matrix.names]
            )

        layers = rounding.as_in_ggml(lambda matrix: types[matrix.name], values)
        return [
            self._listener.loss(number, *layers) for number in counted("trying what was held back", numbers)
        ]


def mean(losses: Sequence[tuple[float, float]]) -> float:
    return sum(total for total, _ in losses) / (sum(count for _, count in losses) or 1)


def _pieces(reference: Reference, paths: Sequence[Path]) -> tuple[list[Array], list[Path]]:
    if reference.architecture.name in DECODERS:
        clips = reference.inputs.clips(paths)
        return [piece for clip in clips for piece in pieces_of(clip, reference)], [
            clip.file for clip in clips if clip.file
        ]
    files = [
        each for path in paths for each in (files_in(path, _TEXTS, "texts") if path.is_dir() else [path])
    ]
    texts = list(filter(None, (read_text(path).strip() for path in files)))
    clips = reference.inputs.clips(texts) if texts else []
    return [
        each for clip in clips for each in np.array_split(clip.source, -(-len(clip.source) // _TOKENS))
    ], files


def calibrate(
    arch: str,
    checkpoint: Checkpoint,
    types: Mapping[str, str],
    paths: Sequence[str | os.PathLike[str]],
    outputs: Sequence[Path],
) -> Calibrated:
    """`types` has the type of each of the checkpoint's tensors."""
    reference = Reference(ARCHITECTURES[arch])
    reference.checkpoint = checkpoint
    pieces, files = _pieces(reference, list(map(Path, paths)))
    refuse_overwrite(outputs, files)
    heard, held = split(pieces, reference.architecture.input.shortest)
    log(f"calibrating on {len(heard)} of {len(heard + held)} pieces")
    with Cache() as store:
        listener = (
            Speech(UpstreamTexts(reference, DecodeOptions(), store), heard + held)
            if arch in DECODERS
            else Text(reference, heard + held)
        )
    calibration = Calibration(listener, checkpoint, len(heard))
    calibration.round(types.items())
    before, after = (
        mean(calibration.losses(range(len(heard), len(heard + held)), types, each)) for each in (False, True)
    )
    said = f"on what was held back ({len(held)} of {len(heard + held)} pieces), "
    said += f"{listener.measure} is {after:.2g} calibrated, and {before:.2g} plain"
    if after < before:
        return Calibrated(calibration.stored, f"calibrated: {said}")
    return Calibrated(lambda source, type: None, f"plain rounding is kept: {said}")
