"""A user's Python file, with the modules that it imports and the files that it reads. Each has its own."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from dumps.errors import DumpError
from dumps.traced import opened

_NAME = "ggml_parity_model"  # of the file, as a module


class Workspace:
    """Only one is in `sys.modules` and `sys.path` at a time, so a new one reads every file anew."""

    _active: ClassVar["Workspace | None"] = None

    def __init__(self, file: Path, others: Iterable[Path] = ()) -> None:
        """`others` are further folders in which it may keep files."""
        self._file, self._folder = file, file.resolve().parent
        self._roots = list(dict.fromkeys([self._folder, *(each.resolve() for each in others)]))
        self._modules: dict[str, types.ModuleType] = {}
        self._hidden: dict[str, types.ModuleType] = {}  # the caller's, under names that this folder has too
        self._paths, self._read = [str(self._folder)], set[Path]()

    @property
    def files(self) -> list[Path]:
        """All that it has read so far."""
        found = {each.parent.resolve() / each.name for each in self._read if each.is_file()}
        return sorted(each for each in found if self._is_the_users(each))

    def find(self, name: str) -> Any:
        module = types.ModuleType(_NAME)
        module.__file__ = str(self._file)
        sys.modules[_NAME] = self._modules[_NAME] = module
        exec(compile(self._file.read_bytes(), self._file, "exec"), vars(module))
        if name not in vars(module):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == _NAME]
            raise DumpError(
                f"{self._file} defines no {name}.\nName one of its own: {', '.join(own) or 'it has none'}."
            )
        return vars(module)[name]

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with self.running(), opened.by_libraries(self._read, self._roots):
            yield

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._activate()
        modules, path, cached = dict(sys.modules), list(sys.path), sys.dont_write_bytecode
        sys.path[:0], sys.dont_write_bytecode = (
            self._paths,
            True,
        )  # bytecode would outlive an edit within a second
        try:
            with opened.by_python(self._read):
                yield
        finally:
            new = (name for name in sys.modules.keys() - modules.keys() if sys.modules[name])
            self._modules |= {name: sys.modules[name] for name in new if self._is_own(sys.modules[name])}
            self._paths = [
                each for each in dict.fromkeys(sys.path) if each in self._paths or each not in path
            ]
            sys.path[:], sys.dont_write_bytecode = path, cached

    def _activate(self) -> None:
        if (other := Workspace._active) is self:
            return
        if other:
            for name in other._modules:
                sys.modules.pop(name, None)
            sys.modules.update(other._hidden)
        clashing = {
            name
            for name, module in list(sys.modules.items())
            if name != "__main__" and "." not in name and self._shadows(name, module)
        }
        names = [name for name in sys.modules if name.partition(".")[0] in clashing]
        self._hidden, Workspace._active = {name: sys.modules.pop(name) for name in names}, self
        sys.modules.update(self._modules)
        importlib.invalidate_caches()

    def _shadows(self, name: str, module: object) -> bool:
        own = [self._folder / f"{name}.py", self._folder / name / "__init__.py"]
        return self._is_own(module) and _place(module) not in own and any(each.is_file() for each in own)

    def _is_own(self, module: object) -> bool:
        """Compiled modules cannot be imported twice."""
        place = _place(module)
        return bool(place and place.suffix in (".py", "") and self._is_the_users(place))

    def _is_the_users(self, path: Path) -> bool:
        return any(opened.is_the_users(path, root) for root in self._roots)


def _place(module: object) -> Path | None:
    """Its file, or the folder of a package that has none."""
    spec = vars(module).get("__spec__") if isinstance(module, types.ModuleType) else None
    places = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
    with contextlib.suppress(KeyError):  # such a package looks for its parent
        return next((Path(each).resolve() for each in places or ()), None)
    return None
