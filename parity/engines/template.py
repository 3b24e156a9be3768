"""A user's command with placeholders. It is an argument list, never a shell, so a file's name stays one argument."""

import re
import shlex
from collections.abc import Mapping, Sequence

from convert.formats.llama_pair_reader import PROJECTOR, TEXT
from parity.engines.base import Task
from parity.errors import ParityError
from parity.flags import FILE_SPELLINGS

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PARTS = {PROJECTOR: "projector", TEXT: "text model"}


class Template:
    def __init__(self, text: str, flag: str) -> None:
        self.text, self.flag, self.used = text, flag, set(_PLACEHOLDER.findall(text))
        self._for_file = self.used & {"file", *FILE_SPELLINGS, *_PARTS}

    @property
    def needs_file(self) -> bool:
        return bool(self._for_file)

    def require(self, inputs: Sequence[str], *others: str) -> None:
        """One of `inputs`, and all the `others`."""
        self.filled({})
        names = (next((name for name in inputs if name in self.used), inputs[0]), *others)
        if missing := [f"{{{name}}}" for name in names if name not in self.used]:
            example = " ".join(f"{{{name}}}" for name in ("file", *names))
            raise ParityError(
                f"{self.flag} does not use {' or '.join(missing)}.\nFor example: {self.flag} './engine {example}'"
            )

    def files(self, task: Task) -> dict[str, str]:
        """The values of the placeholders that stand for the model."""
        parts = task.file.format.parts(task.path) if task.file and self._for_file else {}
        if lacking := sorted(self._for_file & _PARTS.keys() - parts.keys()):
            raise ParityError(
                f"{self.flag} needs the {_PARTS[lacking[0]]} of llama.cpp's pair, and none goes with {task.path}.\n"
                "Keep the two in one folder, as NAME.gguf and mmproj-NAME.gguf, and pass one as --file."
            )
        return {name: str(parts.get(name, task.path).absolute()) for name in self._for_file}

    def filled(self, values: Mapping[str, str]) -> list[str]:
        try:
            words = shlex.split(self.text)
        except ValueError as error:
            raise ParityError(
                f"{self.flag} cannot be split into arguments: {error}.\nCheck its quotes."
            ) from error
        return [_PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), word) for word in words]
