"""Whether `CachedDataset` can wrap a loader's dataset as it is. In doubt the answer is no.

It reads classes and `__dict__`s alone, so none of the user's code runs.
"""

import functools
import itertools
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils import data

from lightning_dataperf.measure.sampling import transforms
from lightning_dataperf.util import generators

_WHOLE_NUMBERS = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
_MAX_OBJECTS, _ITEMS_LOOKED_AT = 2000, 32
_NOT_FOLLOWED = frozenset({"builtins", "abc", "typing", "os", "pathlib", "logging", "numpy", "h5py", "PIL", "cv2"})
"""If these packages draw, the names in their caller's code show it."""
_OF_TORCH = ("torch", "torch.serialization", "torch.utils.data.dataset")
_MORE_DRAWS = frozenset({"default_rng", "multinomial", "bernoulli", "uuid4", "urandom", "secrets", "randu"})


def is_repeatable(loader: Any) -> bool:
    """Its indices are whole numbers, its samples are what torch can stack, and no code in reach names randomness."""
    try:
        plain = type(loader.batch_sampler) is data.BatchSampler and loader.collate_fn is data.default_collate
        return plain and type(loader.sampler) in _WHOLE_NUMBERS and not _may_draw(loader.dataset)
    except Exception:  # Not a DataLoader, or an object that cannot be looked into.
        return False


def _may_draw(dataset: object) -> bool:
    found, seen = [dataset], {id(dataset)}
    for value in found:
        if len(found) > _MAX_OBJECTS or issubclass(type(value), generators.TYPES):
            return True
        if type(value) is CodeType and (transforms.draws(value) or not _MORE_DRAWS.isdisjoint(value.co_names)):
            return True
        new = {id(part): part for part in _parts(value) if id(part) not in seen}
        seen.update(new)
        found += new.values()
    return False


def _parts(value: Any) -> Iterable[object]:
    if (kind := type(value)) in (list, tuple, dict):
        return itertools.islice(value.values() if kind is dict else value, _ITEMS_LOOKED_AT)
    if kind is CodeType:
        return [each for each in value.co_consts if type(each) is CodeType]
    if kind in (MethodType, BuiltinFunctionType, functools.partial, property, staticmethod, classmethod):
        return [getattr(value, name, None) for name in ("__self__", "__func__", "func", "fget")]
    if kind is FunctionType and _is_followed(value.__module__):
        names, cells = value.__code__.co_names, [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__code__, *cells, *map(value.__globals__.get, names)]
        return used + [vars(each).get(name) for each in used if type(each) is ModuleType for name in names]
    if issubclass(kind, type):
        bases = (base for base in value.__mro__ if _is_followed(base.__module__))
        return [each for base in bases for name, each in vars(base).items() if name != "__init__"]
    if _is_followed(kind.__module__) or issubclass(kind, data.Dataset):
        return [kind, *(object.__getattribute__(value, "__dict__").values() if kind.__dictoffset__ else ())]
    return ()


def _is_followed(module: str) -> bool:
    return module not in _OF_TORCH and str(module).partition(".")[0] not in _NOT_FOLLOWED
