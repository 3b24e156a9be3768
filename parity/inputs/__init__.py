"""What a job feeds to both sides."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from dumps.upstream import Architecture
from parity.errors import ParityError
from parity.inputs import audio, signals
from parity.jobs.job import Job
from parity.models.model import Model

DEFAULT_TEXT = audio.SPEECH.with_suffix(".txt")


@dataclass(frozen=True, eq=False)
class Clip:
    name: str
    source: Array  # 16 kHz mono float32 samples, or int64 token ids
    job: Job  # the job that runs this input alone

    @property
    def digest(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.source).data).hexdigest()

    def windows(self, architecture: Architecture) -> list["Clip"]:
        """The pieces that are judged one by one; nothing is left out."""
        size, length = architecture.window, len(self.source)
        if size is None or length <= size:
            return [self]
        return [
            replace(
                self,
                name=f"{self.name} [{start / SAMPLE_RATE:g}-{min(start + size, length) / SAMPLE_RATE:g} s]",
                source=self.source[start : start + size],
            )
            for start in range(0, length, size)
        ]


def signal(job: Job, model: Model, name: str) -> Clip:
    vocabulary = model.vocabulary if job.architecture.tokenize else None
    return Clip(name, signals.make(name, vocabulary), replace(job.without_inputs(), signal=(name,)))


def clips(job: Job, model: Model) -> list[Clip]:
    """The job's inputs, or the bundled one if it names none."""
    architecture, alone = job.architecture, job.without_inputs()
    default = not (job.audio or job.text or job.signal)
    found = [Clip(str(path), audio.decode(path), replace(alone, audio=(path,))) for path in job.audio]
    if architecture.tokenize:
        for text in (DEFAULT_TEXT.read_text(encoding="utf-8").strip(),) if default else job.text:
            if not text:
                raise ParityError("--text is empty.\nGive it something to encode.")
            if any("\ud800" <= char <= "\udfff" for char in text):
                raise ParityError("--text holds bytes that are not UTF-8.\nConvert it to UTF-8 first.")
            ids = architecture.tokenize(model.checkpoint, text)
            name = text if len(text) <= 40 else text[:37] + "..."
            found.append(Clip(name, ids, alone if default else replace(alone, text=(text,))))
    elif default:
        found.append(Clip(audio.SPEECH.name, audio.decode(audio.SPEECH), alone))
    found += [signal(job, model, name) for name in job.signal]
    for clip in found:
        if len(clip.source) < architecture.shortest:
            raise ParityError(
                f"{clip.name} has {len(clip.source)} samples at 16 kHz, and {job.arch} needs at least "
                f"{architecture.shortest}.\nPass a longer recording."
            )
    return found
