"""Whether a stored sample is the one that the dataset gives now."""

import dataclasses
from typing import Any

import numpy as np
import torch

from lightning_dataperf.introspect.kinds import is_picture
from lightning_dataperf.util.batch import attributes, bytes_of

_ROUNDING_STEPS = 128
"""Floats may differ by this many times their precision: a worker's one thread adds in another order than several do."""


def same(one: Any, other: Any) -> bool:
    """For two samples that `SampleCodec` has rebuilt.

    A tensor subclass's attributes are left out, since MONAI's hold the address of each transform.
    """
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        one, other = (torch.Tensor.as_subclass(each, torch.Tensor) for each in (one, other))
    if isinstance(one, (torch.Tensor, np.ndarray, np.generic)):
        return (one.dtype, one.shape) == (other.dtype, other.shape) and _same_values(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(value, other[key]) for key, value in one.items())
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(same, one, other))
    if is_picture(one):
        return same(*((each.mode, each.size, each.getpalette(), each.tobytes()) for each in (one, other)))
    if dataclasses.is_dataclass(one):
        return same(attributes(one), attributes(other))
    return bool(one == other) or repr(one) == repr(other) == "nan"


def _same_values(one: Any, other: Any) -> bool:
    if isinstance(one, np.generic):
        one, other = np.asarray(one), np.asarray(other)
    if np.array_equal(bytes_of(one), bytes_of(other)):
        return True
    if str(one.dtype).removeprefix("torch.") not in ("float32", "float64"):
        return False
    one, other = np.asarray(one), np.asarray(other)
    tolerance, sizes = _ROUNDING_STEPS * np.finfo(one.dtype).eps, np.abs(one[np.isfinite(one) & (one != 0)])
    typical = np.median(sizes) if sizes.size else 0.0  # A sum that is near zero has the error of its terms.
    return bool(np.allclose(one, other, tolerance, tolerance * typical, equal_nan=True))
