"""A module that the user's code gives: an object in memory, a name in a file, or an entry point."""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from convert.checkpoint import LazyTensor
from dumps.errors import DumpError, out_of_memory
from dumps.format import Array
from dumps.importers import as_array
from dumps.traced import nested
from dumps.traced.subject import Subject
from dumps.traced.workspace import Workspace


@dataclass(frozen=True)
class UserModule:
    subject: Subject
    example: Mapping[str, Array] | None = None

    @classmethod
    def of(cls, module: Any, inputs: Any, what: str) -> "UserModule":
        """`inputs` is a tensor, a tuple of arguments or a mapping of keywords. Only their arrays can be exchanged."""
        if not isinstance(module, nn.Module):
            raise DumpError(f"{what} is of the type {type(module).__name__}.\nPass a torch.nn.Module.")
        if inputs is None:
            return cls(Subject(module))
        args: tuple[Any, ...]
        if isinstance(inputs, Mapping):
            args, kwargs = (), dict(inputs)
        else:
            args, kwargs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        given = {names[n] if n < len(names) else f"arr_{n}": each for n, each in enumerate(args)} | kwargs
        arrays = {
            ".".join(path): as_array(leaf, f"the input {'.'.join(path)}")
            for path, leaf in nested.leaves(given)
            if isinstance(leaf, Tensor | np.ndarray)
        }
        if not arrays:
            raise DumpError(
                f"the inputs of {what} hold no tensor.\nPass a tensor, a tuple or a mapping of keywords."
            )

        def call(module: nn.Module, tensors: Mapping[str, Tensor]) -> Any:
            left, names = dict(tensors), iter(arrays)
            filled = nested.mapped(given, (Tensor, np.ndarray), lambda _: left.pop(next(names), None))
            values = list(filled.items())
            return module(*(value for _, value in values[: len(args)]), **dict(values[len(args) :]) | left)

        return cls(Subject(module, call), arrays)

    @classmethod
    def built(cls, find: Callable[[], Any], what: str, source: str | None) -> "UserModule":
        """From a module, a module with its inputs, or a function that gives either. It is handed `source`."""
        with _users_code(what):
            made = find()
            if callable(made) and not isinstance(made, nn.Module):
                made, source = made(*filter(None, [source])), None
        if source:
            raise DumpError(f"{what} is no function, so it cannot be given --model.\nLeave that out.")
        module, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        return cls.of(module, inputs, f"what {what} gives")

    @classmethod
    def in_file(cls, workspace: Workspace, name: str, what: str, source: str | None) -> "UserModule":
        with workspace.building():
            made = cls.built(partial(workspace.find, name), what, source)
        plainly = made.subject.call

        def call(module: nn.Module, tensors: Mapping[str, Tensor]) -> Any:
            with workspace.running():
                return plainly(module, tensors)

        made.subject.call = call
        return made

    @property
    def stored(self) -> dict[str, LazyTensor]:
        return {
            name: LazyTensor(tuple(tensor.shape), str(tensor.dtype), partial(as_array, tensor, name))
            for name, tensor in self.subject.tensors.items()
        }


@contextlib.contextmanager
def _users_code(what: str) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except DumpError:
        raise
    except (Exception, SystemExit) as error:  # it may raise anything
        if out_of_memory(error):
            raise
        frames = [
            each
            for each in traceback.extract_tb(error.__traceback__)
            if Path(each.filename).parent != Path(__file__).parent
        ]
        where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise DumpError(
            f"{what} fails{where}: {type(error).__name__}: {' '.join(str(error).split()):.400}\n"
            "It must give a torch.nn.Module, or one with its inputs. A function is given --model, if there is one."
        ) from error
