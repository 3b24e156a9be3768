"""A module that the user's code gives: an object in memory, a name in a file, or an entry point."""

import contextlib
import importlib
import inspect
import sys
import traceback
import types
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

_NAME = "ggml_parity_model"  # of the file, as a module
_siblings: set[str] = set()  # what the last file imported from its own folder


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

    @property
    def stored(self) -> dict[str, LazyTensor]:
        return {
            name: LazyTensor(tuple(tensor.shape), str(tensor.dtype), partial(as_array, tensor, name))
            for name, tensor in self.subject.tensors.items()
        }


def in_file(path: Path, name: str) -> Any:
    """The file and the modules beside it are read anew each time, since they may have been edited."""
    folder = path.resolve().parent
    for stale in _siblings:
        sys.modules.pop(stale, None)
    importlib.invalidate_caches()
    before, module = set(sys.modules), types.ModuleType(_NAME)
    module.__file__, sys.modules[_NAME] = str(path), module
    # Which an edit within a second would outlive.
    cached, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # it stays, for what the model imports as it runs
    sys.path.insert(0, str(folder))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = cached
        _siblings.clear()
        _siblings.update(new for new in set(sys.modules) - before if _lies_in(new, folder))
    if name not in vars(module):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == _NAME]
        raise DumpError(f"{path} defines no {name}.\nName one of its own: {', '.join(own) or 'it has none'}.")
    return vars(module)[name]


def files_beside() -> list[Path]:
    """What the last file imported from its own folder."""
    return sorted(Path(vars(sys.modules[name])["__file__"]) for name in _siblings if name in sys.modules)


def _lies_in(module: str, folder: Path) -> bool:
    file, top = vars(sys.modules[module]).get("__file__"), module.partition(".")[0]
    return isinstance(file, str) and any(
        Path(file).is_relative_to(folder / each) for each in (top, f"{top}.py")
    )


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
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__]
        where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise DumpError(
            f"{what} fails{where}: {type(error).__name__}: {' '.join(str(error).split()):.400}\n"
            "It must give a torch.nn.Module, or one with its inputs. A function is given --model, if there is one."
        ) from error
