"""The user's own modules, which a remote node does not have.

A module that this process has imported is not run again there. It starts empty, and gets the present values of what the
loading code names. The source goes too, for a module that is first imported as a sample loads.
"""

import contextlib
import dis
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from lightning_dataperf.introspect import kinds

_SCRIPT = ("__main__", "__mp_main__")


class ModuleSource(NamedTuple):
    """One module. A namespace package has no file."""

    file: str | None
    text: bytes
    is_package: bool


class Outline(NamedTuple):
    """A module that this process has imported, without its values."""

    file: str | None
    package: str | None
    path: list[str] | None
    names: frozenset[str]
    modules: dict[str, str]
    """The names that stand for another of the user's modules."""


def is_own(module_name: str) -> bool:
    package = kinds.package_of(module_name)
    installed = package in sys.stdlib_module_names or package in kinds.FRAMEWORKS or kinds.is_library(module_name)
    return package in _SCRIPT or (package in sys.modules and not installed)


def loaded() -> list[ModuleType]:
    found = [(name, module) for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)]
    return [module for name, module in found if is_own(name) and _is_python(vars(module)) and module.__name__ == name]


def outlines(names: Iterable[str]) -> dict[str, Outline]:
    found = {}
    for name in names:
        if (values := values_of(name)) is not None:
            path = list(values["__path__"]) if "__path__" in values else None
            modules = {key: value.__name__ for key, value in values.items() if is_own_module(value)}
            found[name] = Outline(values.get("__file__"), values.get("__package__"), path, frozenset(values), modules)
    return found


def is_own_module(value: object) -> bool:
    """Whether it is an imported module of the user's: Python code, or a namespace package."""
    if not issubclass(type(value), ModuleType) or sys.modules.get(name := vars(value).get("__name__", "")) is not value:
        return False
    return is_own(name) and (_is_python(vars(value)) or name in _SCRIPT or _is_namespace(vars(value)))


def values_of(name: str) -> dict[str, Any] | None:
    """Of one of the user's modules, if it has been imported."""
    return vars(module) if is_own_module(module := sys.modules.get(name)) else None


def code_of(name: str) -> tuple[CodeType, str] | None:
    """Of one of the user's modules, and its package."""
    with contextlib.suppress(SyntaxError):
        if source := _read(name):
            return _compile(source), name if source.is_package else name.rpartition(".")[0]
    return None


def imported_by(code: CodeType, package: str | None) -> Iterator[str]:
    """Everything that its import statements may mean, with the packages above. `a.*` is all that `a` has."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                parts = importlib.util.resolve_name("." * level.argval + step.argval, package).split(".")
                yield from (".".join(parts[: end + 1]) for end in range(len(parts)))
                yield from (".".join([*parts, member]) for member in members.argval or ())


def nested(code: CodeType) -> Iterator[CodeType]:
    """It, and the functions and classes in it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested(each)


def sources(names: Iterable[str]) -> dict[str, ModuleSource]:
    """Of these modules, and of all the user's that they import. The script's own is never run again, so it stays."""
    found: dict[str, ModuleSource] = {}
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

    def __init__(self, sent: dict[str, ModuleSource], imported: dict[str, Outline]) -> None:
        self._sources = sent
        sys.meta_path.insert(0, self)
        sys.modules.update({name: self._empty(name, outline) for name, outline in imported.items()})
        for name, outline in imported.items():
            links = {key: sys.modules[other] for key, other in outline.modules.items() if other in imported}
            vars(sys.modules[name]).update(links)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (source := self._sources.get(name)) is None:
            return None
        spec = ModuleSpec(name, self, origin=source.file, is_package=source.is_package)
        spec.has_location = source.file is not None
        return spec

    def exec_module(self, module: ModuleType) -> None:
        exec(_compile(self._sources[module.__name__]), vars(module))

    def _empty(self, name: str, outline: Outline) -> ModuleType:
        """If code reaches a value that it does not name, the source runs for that. What was sent stays."""

        def run_source(key: str) -> object:
            if name not in self._sources or key not in outline.names:
                raise AttributeError(f"module {name!r} has no attribute {key!r}")
            del vars(module)["__getattr__"]
            sent = dict(vars(module))
            self.exec_module(module)
            vars(module).update(sent)
            return getattr(module, key)

        spec = outline.file and importlib.util.spec_from_file_location(name, outline.file)
        module = importlib.util.module_from_spec(spec or ModuleSpec(name, None))
        vars(module).update(__getattr__=run_source, __package__=outline.package)
        if outline.path is not None:
            module.__path__ = outline.path
        return module


def _compile(source: ModuleSource) -> CodeType:
    return compile(source.text, source.file or "", "exec", dont_inherit=True)


def _is_namespace(attributes: dict[str, object]) -> bool:
    return "__path__" in attributes and not attributes.get("__file__")


def _is_python(attributes: dict[str, object]) -> bool:
    return str(attributes.get("__file__")).endswith(".py")


def _read(name: str) -> ModuleSource | None:
    if name in _SCRIPT:
        file, is_package = getattr(sys.modules.get(name), "__file__", None), False
    elif (spec := _find(name)) is not None:
        file, is_package = spec.origin, spec.submodule_search_locations is not None
    else:
        return None
    if file is None:
        return ModuleSource(None, b"", is_package)
    with contextlib.suppress(OSError):
        return ModuleSource(file, Path(file).read_bytes(), is_package) if file.endswith(".py") else None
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


def _imports(name: str, source: ModuleSource) -> Iterator[str]:
    """Wherever the statements stand."""
    with contextlib.suppress(SyntaxError):  # The file was edited during the run.
        for code in nested(_compile(source)):
            yield from imported_by(code, name if source.is_package else name.rpartition(".")[0])
