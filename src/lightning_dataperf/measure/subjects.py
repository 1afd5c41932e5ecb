"""What the advice must know of a loop's loader, its batches and the framework that runs it."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Sized
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch

from lightning_dataperf.measure.records import BatchFacts, LoaderFacts
from lightning_dataperf.util import datasets, walk
from lightning_dataperf.util.batch import batch_size, map_tensors

_SHARDING_LIBRARIES = frozenset({"datasets", "litdata", "webdataset", "streaming", "timm"})
_TRAINERS = {"transformers.trainer": "transformers", "ultralytics.engine": "ultralytics", "mmengine.runner": "mmengine"}
_MAX_WRAPPERS, _MAX_COMPARED_OBJECTS = 8, 200


def of_loader(loader: Any) -> LoaderFacts:
    """Each fact is left at its default if the loader cannot give it."""
    facts = LoaderFacts()
    with contextlib.suppress(Exception):
        layers = datasets.layers(loader.dataset, through_joins=False)
        dataset = layers[-1]
        facts = replace(
            facts,
            dataset=f"{type(dataset).__module__}.{type(dataset).__name__}",
            libraries=list(dict.fromkeys(package for each in layers for package in _packages(type(each)))),
            iterable=isinstance(layers[0], torch.utils.data.IterableDataset),
        )
        if facts.iterable:
            facts = replace(facts, splits_itself=not _SHARDING_LIBRARIES.isdisjoint(facts.libraries))
            if "datasets" in facts.libraries:
                facts = replace(facts, shards=int(dataset.n_shards))
    return facts


def state_of(dataset: object) -> int:
    """A hash that changes when an attribute of the dataset is set, or one of an object near it such as a transform."""
    values: list[object] = []
    with contextlib.suppress(Exception):
        for each in itertools.islice(walk.reachable(dataset, walk.members), _MAX_COMPARED_OBJECTS):
            values += [id(each), *(it for it in walk.attributes(each).values() if type(it) in (bool, int, float, str))]
    return hash(repr(values))


def lengths(loader: Any) -> tuple[int, int]:
    """Its batches and its samples, or 0 where asking could have an effect.

    torch's samplers ask a map-style dataset for its length anyway. Any other `__len__` may read a whole file, draw
    random numbers or fix a length that is only a guess.
    """
    batches = samples = 0
    with contextlib.suppress(Exception):  # A loader may have no dataset, and a dataset no length.
        if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            samples = len(loader.dataset)
            samplers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
            while len(samplers) < _MAX_WRAPPERS and (inner := vars(samplers[-1]).get("sampler")) is not None:
                samplers.append(inner)
            sized = [each for each in samplers if isinstance(each, Sized)]  # Ultralytics' outermost one is endless.
            if all(map(_has_torchs_length, sized)):
                batches = len(sized[0])
    return batches, samples


def sample_counter(loader: Any) -> Callable[[Any], int]:
    """Counts the samples in a batch of this loader. Its first tensor may have a row for each box, node or token."""
    full, last = 0, None
    with contextlib.suppress(Exception):
        full = int(loader.batch_size or loader.batch_sampler.batch_size)
        if not isinstance(loader.dataset, torch.utils.data.IterableDataset) and _has_torchs_length(loader.sampler):
            last = len(loader.sampler) % full or full
    # With a batch size of 1, each of the dataset's items is often a whole batch.
    return partial(batch_size, full=full, last=last) if full > 1 else batch_size


def _has_torchs_length(sampler: Any) -> bool:
    return bool(type(sampler).__len__.__module__.startswith("torch."))


def _packages(kind: type) -> list[str]:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return [package for package in packages if package not in sys.stdlib_module_names]


def of_batch(batch: Any) -> BatchFacts:
    found: list[tuple[int, str]] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append((tensor.nbytes, str(tensor.dtype).removeprefix("torch.")))
        return tensor

    with contextlib.suppress(Exception):  # An object of the user's that cannot be walked.
        map_tensors(batch, note)
    return BatchFacts(len(found), sum(size for size, _ in found), max(found, default=(0, ""))[1])


def calling_trainer(batches_an_epoch: int) -> tuple[str, int]:
    """The library whose trainer is on this thread's stack, and how many batches it is set to train on, if known."""
    frame: FrameType | None = sys._getframe()
    name, planned = "", 0
    while frame is not None and not planned:
        module = ".".join(str(frame.f_globals.get("__name__")).split(".")[:2])
        if module in _TRAINERS:
            name = _TRAINERS[module]
            with contextlib.suppress(Exception):  # Not the trainer's own method, or another version of it.
                planned = _planned_batches(name, frame.f_locals["self"], batches_an_epoch)
        frame = frame.f_back
    return name, planned


def _planned_batches(name: str, trainer: Any, batches_an_epoch: int) -> int:
    if name == "transformers":
        return int(trainer.state.max_steps * trainer.args.gradient_accumulation_steps)
    return int(trainer.epochs * batches_an_epoch if name == "ultralytics" else trainer.max_iters)
