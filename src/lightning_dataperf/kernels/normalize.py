"""torchvision's `normalize`, of both versions, in one pass.

It multiplies by the reciprocal in double precision, which is quicker than dividing and rounds to the same single: a
quotient of two singles is never within 2 ** -49 of a tie, unless it is too small to be a normal number.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_dataperf.kernels import jit, tensors
from lightning_dataperf.kernels.vectors import LANES, cast, load, store

_PERIOD = 3 * LANES
_LIMIT = 1e9


def normalize(tensor: Any, /, mean: Any, std: Any, inplace: Any = False) -> Any:
    if inplace is not False or not tensors.is_picture(tensor, torch.float32):
        return None
    mean, std = _numbers(mean), _numbers(std)
    for shift, divisor in zip(mean, std, strict=True):
        # A mean of some size leaves no tiny differences, and a divisor below 2 gives no ties even for those.
        if not (1 / _LIMIT < divisor < _LIMIT and abs(shift) < _LIMIT and (abs(shift) > 1 / _LIMIT or divisor < 1.9)):
            return None
    result = torch.empty_like(tensor)
    _normalize(tensors.values(tensor), mean, std, not tensor.is_contiguous(), tensors.values(result))
    return result


def examples() -> Iterator[tuple[Any, ...]]:
    for interleaved in (False, True):
        tensor = tensors.example(torch.float32, interleaved)
        yield tensor, (0.485, 0.456, 0.406), [0.229, 0.224, 0.225]
        yield tensor, torch.tensor([0.5, 0.0, -3.0]), torch.tensor([57.0, 0.3, 1.0])
        yield tensor, [0.5], [2]


def _numbers(given: Any) -> tuple[float, ...]:
    """One for each channel. Raises for anything but one or three plain numbers."""
    if type(given) is np.ndarray or (type(given) is torch.Tensor and given.is_cpu and not given.requires_grad):
        given = given.tolist()
    if type(given) not in (tuple, list) or not all(isinstance(each, (int, float)) for each in given):
        raise TypeError(given)
    red, green, blue = given * 3 if len(given) == 1 else given
    return float(red), float(green), float(blue)


@jit.entry("void(float32[::1], UniTuple(float64, 3), UniTuple(float64, 3), boolean, float32[::1])")
def _normalize(source: Any, mean: Any, std: Any, interleaved: bool, target: Any) -> None:
    shifts, factors = np.empty(_PERIOD, np.float32), np.empty(_PERIOD)
    planes = 1 if interleaved else 3
    length = len(source) // planes
    for plane in range(planes):
        for lane in range(_PERIOD):
            channel = lane % 3 if interleaved else plane
            shifts[lane], factors[lane] = mean[channel], 1 / np.float64(np.float32(std[channel]))
        shift, factor = load(shifts, (0,), _PERIOD), load(factors, (0,), _PERIOD)
        for x in range(0, length, _PERIOD):
            x = plane * length + min(x, length - _PERIOD)
            store(target, (x,), cast(cast(load(source, (x,), _PERIOD) - shift, np.float64) * factor, np.float32))
