"""Whether `CachedDataset` can wrap a loader's dataset as it is. In doubt the answer is no.

It reads classes and `__dict__`s alone, so none of the user's code runs.
"""

import functools
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils import data

from lightning_dataperf.measure.sampling import transforms
from lightning_dataperf.util import generators, walk

_WHOLE_NUMBERS = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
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
    for number, value in enumerate(walk.reachable(dataset, _parts)):
        if number == walk.MAX_OBJECTS or issubclass(type(value), generators.TYPES):
            return True
        if type(value) is CodeType and (transforms.draws(value) or not _MORE_DRAWS.isdisjoint(value.co_names)):
            return True
    return False


def _parts(value: Any) -> list[object]:
    """An object's members, and the code that it may run."""
    if (kind := type(value)) is CodeType:
        return [each for each in value.co_consts if type(each) is CodeType]
    if kind in (MethodType, property, staticmethod, classmethod):
        return [getattr(value, name, None) for name in ("__self__", "__func__", "fget")]
    if kind is FunctionType and _is_followed(value.__module__):
        names, cells = value.__code__.co_names, [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__code__, *cells, *map(value.__globals__.get, names)]
        return used + [vars(each).get(name) for each in used if type(each) is ModuleType for name in names]
    if issubclass(kind, type):
        bases = (base for base in value.__mro__ if _is_followed(base.__module__))
        return [each for base in bases for name, each in vars(base).items() if name != "__init__"]
    if kind in (list, tuple, dict, BuiltinFunctionType, functools.partial):
        return walk.members(value)
    return [kind, *walk.members(value)] if _is_followed(kind.__module__) or issubclass(kind, data.Dataset) else []


def _is_followed(module: str) -> bool:
    return module not in _OF_TORCH and str(module).partition(".")[0] not in _NOT_FOLLOWED
