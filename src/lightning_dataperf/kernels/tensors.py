"""Tensors as arrays. `Tensor.numpy()` would leave the user's tensor with a storage that cannot be resized."""

from typing import Any

import numpy as np
import torch

from lightning_dataperf.kernels import jit, memory
from lightning_dataperf.kernels.vectors import LANES, cast

_MIN_VALUES = 3 * LANES * LANES
_MAX_VALUES_BESIDE_THREADS = 1 << 18  # torch shares larger work among its threads, and a kernel has one.
_TYPES = {torch.float32: "=f4", torch.uint8: "=u1"}


def fits(values: int) -> bool:
    return values >= _MIN_VALUES and (values <= _MAX_VALUES_BESIDE_THREADS or torch.get_num_threads() == 1)


def is_picture(tensor: Any, dtype: torch.dtype) -> bool:
    """Three channels in the CPU's memory with no gaps, one after the other or interleaved, and with no gradient."""
    if type(tensor) is not torch.Tensor or tensor.dtype is not dtype or not tensor.is_cpu or tensor.requires_grad:
        return False
    channels, height, width = tensor.shape if tensor.ndim == 3 else (0, 0, 0)
    if channels != 3 or min(height, width) < 2 or not fits(3 * height * width) or tensor.is_neg():
        return False
    return tensor.data_ptr() != 0 and tensor.stride() in ((height * width, width, 1), (1, 3 * width, 3))


def values(tensor: torch.Tensor) -> np.ndarray:
    """Of a tensor with no gaps, in the order of its memory."""
    return memory.array_at(tensor.data_ptr(), (tensor.numel(),), _TYPES[tensor.dtype], tensor)


def example(dtype: torch.dtype, interleaved: bool) -> torch.Tensor:
    generator, shape = np.random.default_rng(0), (37, 29, 3)
    found = generator.integers(0, 256, shape, np.uint8) if dtype is torch.uint8 else generator.random(shape, np.float32)
    tensor = torch.from_numpy(found).permute(2, 0, 1)
    return tensor if interleaved else tensor.contiguous()


@jit.helper
def over_255(values: Any) -> Any:
    """What division gives for each value of a byte: 1 / 255 is 0.010101... in hexadecimal."""
    digits = cast(values, np.float32) * (0x010101 / (1 << 24))
    return digits + digits * (1 / (1 << 24))
