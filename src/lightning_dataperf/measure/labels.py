"""Labels that our own code puts on itself, so that the stack sampler can tell what it is doing.

Example::

    @labels.stage("dataset")
    def samples(dataset, indices):
        with labels.Fetch(dataset, indices) as fetch:
            return [dataset[index] for index in fetch.each()]

A decorator records the code objects of a function, or of every method of a class, and returns it unchanged. So a label
costs nothing at run time, and survives a rename. This module imports nothing heavy: `dataperf run` loads it first.
"""

import threading
from collections.abc import Callable, Iterator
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
    "dataperf",  # Our own checks and self-tests.
    "cache",  # The decode cache's files.
]
OWN_WORK = ("dataperf", "cache")
"""Whatever code with one of these stages calls is our cost too, so its stack ends there."""

# By `id`, since hashing a code object is slow. Each value holds its code object, so that no `id` is used again.
_stages: dict[int, tuple[Stage, CodeType]] = {}
_datamodules: dict[type, str] = {}
_fetches: dict[int, "Fetch"] = {}
user_modules: set[str] = set()
"""Our modules that count as the user's code, such as the demo. Each adds its `__name__`."""
on_tuned_loader: list[Callable[[type], None]] = []
"""Called with each class that `tuned_loader` labels."""
on_generator_loader: list[Callable[[type], None]] = []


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
    """While entered, publishes which sample this thread is loading. The sampler reads no frame's variables."""

    __slots__ = ("_outer", "batch", "dataset", "decoded", "index")

    def __init__(self, dataset: object, batch: Any, index: object = None) -> None:
        """`batch` has the indices, if samples are batched. `index` is `None` while it is not known."""
        self.dataset, self.batch, self.index = dataset, batch, index
        self.decoded: tuple[object, int] = (None, 0)
        """An index, and the bytes of the pictures that have been decoded for it."""

    def __enter__(self) -> "Fetch":
        thread = threading.get_ident()
        self._outer, _fetches[thread] = _fetches.get(thread), self
        return self

    def __exit__(self, *exception: object) -> None:
        if self._outer is None:
            _fetches.pop(threading.get_ident(), None)
        else:
            _fetches[threading.get_ident()] = self._outer

    def each(self) -> Iterator[Any]:
        """Publishes each index of the batch as it yields it."""
        for index in self.batch:
            self.index = index
            yield index
        self.index = None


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


def generator_loader(target: type[_T]) -> type[_T]:
    """Likewise, for a loader class whose `__iter__` is a generator function."""
    for listener in on_generator_loader:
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
