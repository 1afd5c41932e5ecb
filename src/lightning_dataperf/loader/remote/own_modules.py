"""The user's own modules, which a remote node does not have.

Their classes and functions travel by value. Their source goes too, for code that imports one as it runs, and so that a
batch which holds an instance of such a class can be pickled by that class's name.
"""

import ast
import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from lightning_dataperf.introspect import kinds

_SCRIPT = ("__main__", "__mp_main__")


class Source(NamedTuple):
    """One module. A namespace package has no file."""

    file: str | None
    text: bytes
    is_package: bool


def is_own(module_name: str) -> bool:
    package = kinds.package_of(module_name)
    installed = package in sys.stdlib_module_names or package in kinds.FRAMEWORKS or kinds.is_library(module_name)
    return package in _SCRIPT or (package in sys.modules and not installed)


def loaded() -> list[ModuleType]:
    found = [(name, module) for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)]
    return [module for name, module in found if is_own(name) and _is_python(vars(module)) and module.__name__ == name]


def sources(names: Iterable[str]) -> dict[str, Source]:
    """Of these modules, and of all the user's that they import. The script's own is never run again, so it stays."""
    found: dict[str, Source] = {}
    pending, seen = list(names), set[str]()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if source := _read(name):
            found[name] = source
            pending += [name.rpartition(".")[0], *_imports(name, source)]
    return {name: source for name, source in found.items() if name not in _SCRIPT}


class SourceFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """In a remote worker: imports the modules that were sent, ahead of any file that the node has."""

    def __init__(self, sent: dict[str, Source]) -> None:
        self._sources, self._classes = sent, list[type]()
        sys.meta_path.insert(0, self)

    def adopt(self, classes: list[type]) -> None:
        """These came by value. Each takes the place of its namesake, in modules that are imported later too."""
        self._classes = [each for each in classes if each.__qualname__.isidentifier()]
        for name in {each.__module__ for each in self._classes} & sys.modules.keys():
            self._put_classes(name)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (source := self._sources.get(name)) is None:
            return None
        spec = ModuleSpec(name, self, origin=source.file, is_package=source.is_package)
        spec.has_location = source.file is not None
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Pickle imports a module only to find a class that it has already, so such a one waits for another need."""

        def run_first(name: str) -> object:
            if name.startswith("__") and name != "__all__":
                raise AttributeError(name)
            del vars(module)["__getattr__"]
            self._run(module)
            return getattr(module, name)

        if any(f"{each.__module__}.".startswith(f"{module.__name__}.") for each in self._classes):
            vars(module)["__getattr__"] = run_first
            self._put_classes(module.__name__)
        else:
            self._run(module)

    def _run(self, module: ModuleType) -> None:
        source = self._sources[module.__name__]
        exec(compile(source.text, source.file or "", "exec", dont_inherit=True), vars(module))
        self._put_classes(module.__name__)

    def _put_classes(self, name: str) -> None:
        vars(sys.modules[name]).update({each.__qualname__: each for each in self._classes if each.__module__ == name})


def _is_python(attributes: dict[str, object]) -> bool:
    return str(attributes.get("__file__")).endswith(".py")


def _read(name: str) -> Source | None:
    if name in _SCRIPT:
        file, is_package = getattr(sys.modules.get(name), "__file__", None), False
    elif (spec := _find(name)) is not None:
        file, is_package = spec.origin, spec.submodule_search_locations is not None
    else:
        return None
    if file is None:
        return Source(None, b"", is_package)
    with contextlib.suppress(OSError):
        return Source(file, Path(file).read_bytes(), is_package) if file.endswith(".py") else None
    return None


def _find(name: str) -> ModuleSpec | None:
    """The spec of one of the user's modules, found without running any."""
    parent = name.rpartition(".")[0]
    if not name or kinds.package_of(name) in (*sys.stdlib_module_names, *kinds.FRAMEWORKS):
        return None
    spec: ModuleSpec | None = getattr(sys.modules.get(name), "__spec__", None)
    with contextlib.suppress(ImportError, KeyError, ValueError):
        if spec is None and not parent:
            spec = importlib.util.find_spec(name)
        elif spec is None and (package := _find(parent)) and package.submodule_search_locations:
            spec = PathFinder.find_spec(name.rpartition(".")[2], list(package.submodule_search_locations))
    place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return spec if place and not kinds.is_library_file(place) else None


def _imports(name: str, source: Source) -> Iterator[str]:
    """Everything that its import statements may mean, wherever they stand."""
    package = name if source.is_package else name.rpartition(".")[0]
    with contextlib.suppress(SyntaxError):  # The file was edited during the run.
        for node in ast.walk(ast.parse(source.text)):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with contextlib.suppress(ImportError):
                    module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (module, *(f"{module}.{each.name}" for each in node.names))
