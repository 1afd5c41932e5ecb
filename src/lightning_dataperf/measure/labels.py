"""Labels that our own code puts on itself, so that the stack sampler can tell what it is doing.

Example::

    @labels.stage("dataset")
    def samples(dataset, indices):
        with labels.Fetch(indices) as fetch:
            return [dataset[index] for index in fetch.each(indices)]

A decorator records the code objects of a function, or of every method of a class, and returns it unchanged. So a label
costs nothing at run time, and survives a rename. This module imports nothing heavy: `dataperf run` loads it first.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, Literal, TypeVar

_T = TypeVar("_T")

Stage = Literal[
    "start",  # Starting or stopping workers.
    "sampler",
    "dataset",  # The user's dataset. The sampler splits this into reading, decoding and transforming.
    "collate",
    "transport",  # Packing or sending a batch.
    "receive",  # Waiting for workers while `parked`, and otherwise transport.
    "transfer",  # Pinning, or copying to the device.
    "idle",  # Left out of the profile, as when a worker has no request.
    "other",
    "cache_write",  # The decode cache storing an entry.
    "video_read",
    "video_decode",
]

# By `id`, since hashing a code object is slow. Each value holds its code object, so that no `id` is used again.
_stages: dict[int, tuple[Stage, CodeType]] = {}
_datamodules: dict[type, str] = {}
_fetches: dict[int, "Fetch"] = {}
user_modules: set[str] = set()
"""Our modules that count as the user's code, such as the demo. Each adds its `__name__`."""
on_tuned_loader: list[Callable[[type], None]] = []
"""Called with each class that `tuned_loader` labels."""


def stage(name: Stage) -> Callable[[_T], _T]:
    """The innermost labelled frame of a stack gives its stage. A method's own label overrides its class's."""

    def label(target: _T) -> _T:
        for code in _code_objects(target):
            _stages.setdefault(id(code), (name, code))
        return target

    return label


def stage_of(code: CodeType) -> Stage | None:
    return _stages[id(code)][0] if id(code) in _stages else None


class Mark:
    """A decorator for functions and classes. `code in mark` says whether it was applied to that code."""

    def __init__(self) -> None:
        self._marked: dict[int, CodeType] = {}

    def __call__(self, target: _T) -> _T:
        self._marked.update((id(code), code) for code in _code_objects(target))
        return target

    def __contains__(self, code: object) -> bool:
        return id(code) in self._marked


worker_target = Mark()
"""The `target` of a worker process, which gets a stack sampler of its own. Other child processes get none."""
worker_template = Mark()
"""The `target` of a process that forks workers."""
parked = Mark()
"""A function that blocks until another thread or process is done. It counts as the innermost frame only."""
cache = Mark()
"""Loading a sample through a cache."""
hidden = Mark()
"""A wrapper around a library's function. Stacks leave it out, with what it calls of ours, and so name the library."""
plain_loop = Mark()
"""A script with no Trainer asking its loader for a batch, under `dataperf run`."""


class Fetch:
    """While entered, publishes which sample this thread is loading. Enter it in a function of the stage "dataset".

    While `index` is `None`, as around a call of `__getitems__`, the sampler looks for it in the dataset's own frames.
    """

    __slots__ = ("_outer", "batch", "index", "position")

    def __init__(self, batch: object, index: object = None) -> None:
        self.batch, self.index, self.position = batch, index, 0

    def __enter__(self) -> "Fetch":
        thread = threading.get_ident()
        self._outer, _fetches[thread] = _fetches.get(thread), self
        return self

    def __exit__(self, *exception: object) -> None:
        if self._outer is None:
            _fetches.pop(threading.get_ident(), None)
        else:
            _fetches[threading.get_ident()] = self._outer

    def each(self, indices: Iterable[_T]) -> Iterator[_T]:
        """Publishes each index, and its position in the batch, as it yields it."""
        for position, index in enumerate(indices):
            self.index, self.position = index, position
            yield index


def fetch_of(thread: int) -> Fetch | None:
    return _fetches.get(thread)


def datamodule(name: Literal["speech", "video"]) -> Callable[[_T], _T]:
    """For the class of a datamodule's samplers or loaders, so that the advice can name that datamodule's options."""

    def label(target: Any) -> Any:
        _datamodules[target] = name
        return target

    return label


def datamodule_of(value: object) -> str | None:
    return next((name for kind, name in _datamodules.items() if issubclass(type(value), kind)), None)


def tuned_loader(target: type[_T]) -> type[_T]:
    """For a loader class that is no DataLoader, and that `dataperf run` must time too. It must use `LoopTimer`."""
    for listener in on_tuned_loader:
        listener(target)
    return target


def _code_objects(target: Any) -> Iterator[CodeType]:
    """Includes nested functions, since they may run on another thread."""
    if isinstance(target, type):
        parts = list(vars(target).values())
    elif isinstance(target, CodeType):
        yield target
        parts = list(target.co_consts)
    elif isinstance(target, property):
        parts = [target.fget, target.fset]
    else:  # A decorator's wrapper is shared with other functions, so only what it wraps is labelled.
        parts = [getattr(target, "__wrapped__", None) or getattr(target, "__code__", None)]
    for part in parts:
        if part is not None and not isinstance(part, type):
            yield from _code_objects(part)
