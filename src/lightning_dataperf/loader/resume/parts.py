"""The state that a loader keeps from pass to pass: its generators, and the plain attributes of its samplers."""

import contextlib
import functools
import hashlib
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, Subset

from lightning_dataperf.compat import accelerate, lightning
from lightning_dataperf.introspect.scan import find_generators
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.planned import PlannedLoader
from lightning_dataperf.loader.resume import encoding
from lightning_dataperf.loader.resume.random_state import Named
from lightning_dataperf.loader.sharding import samplers_of
from lightning_dataperf.loader.sources.indices import index_sampler
from lightning_dataperf.util import datasets

_MAX_OWNERS = 64


class LoaderParts:
    """Finds that state. An attribute is saved only if it has changed since we first saw the loader."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.own_state = accelerate.keeps_own_state(loader)
        self.inner = wrappers.inner_loaders(loader)
        self._plain = [each for each in self.inner if not isinstance(each, PlannedLoader)]
        self._dataset_generators: Named | None = None
        layers = [layer for each in self._plain for layer in datasets.layers(each.dataset)]
        self.split = [zlib.crc32(np.asarray(each.indices).tobytes()) for each in layers if isinstance(each, Subset)]
        """A digest of the samples that each `Subset` had when we first saw it."""
        self._first_seen = {name: _digest(pickled) for name, pickled in self._attributes().items()}

    def order_generators(self) -> Named:
        """Those of the samplers, and of any wrapper."""
        roots: list[tuple[object, str]] = []
        for each in self._plain:
            roots += [(each.generator, "generator"), (index_sampler(each), "sampler")]
        if not (self.own_state or wrappers.is_dataloader(self._loader)):
            roots.append((self._loader, "loader"))
        return find_generators(roots, [part for each in self.inner for part in (each, each.dataset)])

    def forget_dataset_generators(self) -> None:
        """The user may have replaced one."""
        self._dataset_generators = None

    def dataset_generators(self) -> Named:
        if self._dataset_generators is None:
            roots = [(getattr(each, name), name) for each in self._plain for name in ("dataset", "collate_fn")]
            self._dataset_generators = find_generators(roots, [])
        return self._dataset_generators

    def changed_attributes(self) -> dict[str, bytes]:
        """Copies, as pickles that never leave this process."""
        return {name: each for name, each in self._attributes().items() if _digest(each) != self._first_seen.get(name)}

    def set_attributes(self, texts: Mapping[str, str]) -> None:
        owners = self._owners()
        for name, text in texts.items():
            owner, _, attribute = name.rpartition(".")
            if owner in owners:
                vars(owners[owner])[attribute] = encoding.decode(text)

    def terms(self) -> dict[str, Any]:
        """What a position in a pass depends on, by its name in messages."""
        if self.own_state:
            return {}
        sizes = [getattr(part, "batch_size", None) for each in self.inner for part in (each, *samplers_of(each))]
        return {
            "the dataset's length": [_length(each.dataset) for each in self.inner] or [_length(self._loader)],
            "the batch size": [size for size in sizes if type(size) is int][:1],
        }

    def _attributes(self) -> dict[str, bytes]:
        found = {}
        for label, owner in self._owners().items():
            # Only a sampler of the user's or a library's can keep an order from pass to pass.
            kind = type(owner)
            whole = label.startswith("sampler") and not (lightning.defines(kind) or kind.__module__[:6] == "torch.")
            for name, value in vars(owner).items():
                small = type(value) in (bool, int, float)
                if (small or (whole and encoding.looks_plain(value))) and not self._is_dataset(value):
                    with contextlib.suppress(Exception):  # A later member of it is no plain data.
                        found[f"{label}.{name}"] = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        return found

    def _owners(self) -> dict[str, Any]:
        if self.own_state:
            return {}
        owners = {} if wrappers.is_dataloader(self._loader) else {"loader": self._loader}
        samplers = list(map(index_sampler, self._plain))
        for sampler in samplers:
            inside = [member for member in getattr(sampler, "__dict__", {}).values() if self._is_sampler(member)]
            samplers += [each for each in inside if not any(each is known for known in samplers)]
            del samplers[_MAX_OWNERS:]
        streams = [each.dataset for each in self._plain if isinstance(each.dataset, IterableDataset)]
        for label, objects in (("sampler", samplers), ("dataset", streams)):
            owners |= {f"{label} {number} {type(each).__name__}": each for number, each in enumerate(objects)}
        return {label: owner for label, owner in owners.items() if hasattr(owner, "__dict__")}

    def _is_sampler(self, value: Any) -> bool:
        """Lightning shards a sampler of the user's by wrapping it in a dataset."""
        if isinstance(value, Dataset):
            return lightning.defines(type(value))
        iterable = isinstance(value, Sampler) or (hasattr(type(value), "__iter__") and hasattr(value, "__dict__"))
        return iterable and not isinstance(value, (torch.Tensor, Mapping)) and not self._is_dataset(value)

    def _is_dataset(self, value: Any) -> bool:
        return any(value is each.dataset for each in self.inner)


def encoded_attributes(pickles: Mapping[str, bytes]) -> dict[str, str]:
    """One that turns out not to be plain data is left out. A resume then finds that the order differs."""
    texts = {}
    for name, pickled in pickles.items():
        with contextlib.suppress(TypeError):
            texts[name] = _encoded(pickled)
    return texts


@functools.lru_cache(maxsize=8)
def _encoded(pickled: bytes) -> str:
    """A shuffled list of a million indices takes half a second, and each state of an epoch has it."""
    return encoding.encode(pickle.loads(pickled))


def _digest(pickled: bytes) -> bytes:
    return hashlib.sha1(pickled, usedforsecurity=False).digest()


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
