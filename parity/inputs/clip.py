"""One input, ready for both sides."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from dumps.upstream import Architecture


@dataclass(frozen=True, eq=False)
class Clip:
    name: str
    source: Array  # 16 kHz mono float32 samples, int64 token ids, or a record of named arrays
    settings: Mapping[str, Any] = field(default_factory=dict)  # the flags that ask for this input alone
    file: Path | None = None  # what it was decoded from
    # The model's own, where it may differ from its architecture's.
    window: Callable[[], int | None] = lambda: None
    text: str | None = None  # that its token ids were made of

    @cached_property
    def digest(self) -> str:
        fields = repr(self.source.dtype.descr).encode() if self.source.dtype.names else b""
        return hashlib.sha256(fields + self.source.tobytes()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        """A child process gets the window, and not the way to find it."""
        return Clip, (
            self.name,
            self.source,
            self.settings,
            self.file,
            partial(int, self.window() or 0),
            self.text,
        )

    def with_window(self, window: int | None) -> "Clip":
        return replace(self, window=lambda: window)

    def windows(self, architecture: Architecture) -> list["Clip"]:
        """The pieces that are judged one by one; nothing is left out."""
        size, length = self.window() or architecture.input.window, len(self.source)
        if size is None or length <= size:
            return [self]
        spans = [(start, min(start + size, length)) for start in range(0, length, size)]
        names = [f"{self.name} [{start / SAMPLE_RATE:g}-{end / SAMPLE_RATE:g} s]" for start, end in spans]
        return [
            replace(self, name=n, source=self.source[a:b]) for n, (a, b) in zip(names, spans, strict=True)
        ]
