"""What all traced references share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dumps.format import Array
from dumps.traced.tokenizer import Tokenizer
from parity.inputs.arguments import Arguments
from parity.inputs.kinds import Inputs
from parity.progress import log
from parity.subjects.reference import Reference

if TYPE_CHECKING:
    from dumps.reference import HookedModel
    from dumps.traced.subject import Subject
    from parity.subjects.file import ModelFile


_LENGTHS = (1, 2, 7, 8, 9, 31, 32, 33, 127, 128, 129)


class TracedReference(Reference):
    @property
    def inputs(self) -> Inputs:
        return Arguments(self.architecture, self, self.folder)

    def arguments(self, **what: Any) -> Mapping[str, Array]:
        raise NotImplementedError

    def subject(self) -> Subject:
        raise NotImplementedError

    @property
    def ids_argument(self) -> str | None:
        """The name of its token ids, if it is a model of those."""
        raise NotImplementedError

    @property
    def predicts_tokens(self) -> bool:
        return True

    @property
    def pools(self) -> bool:
        """Whether it is an embedder, with the modules that make it one."""
        return False

    @property
    def tokenizer(self) -> Tokenizer | None:
        return None

    def embedding_shape(self) -> tuple[int, ...]:
        """Of its largest table, if it has one."""
        from dumps.traced.text_model import embedding_of

        return tuple(table.shape) if (table := embedding_of(self.hooked().upstream.model)) is not None else ()

    def sweep(self) -> list[tuple[str, int]]:
        raise NotImplementedError

    def lengths(self) -> list[int]:
        return list(_LENGTHS)

    def hooked(self, file: ModelFile | None = None) -> HookedModel:
        if None not in self._hooked:
            log(f"loading the {self.architecture.name} reference")
            from dumps.traced.model import TracedModel

            self._hooked[None] = TracedModel(self.architecture, self.subject())
        return self._hooked[None]
