"""Arrays on another library's memory."""

from types import SimpleNamespace

import numpy as np


def array_at(address: int, shape: tuple[int, ...], dtype: str, owner: object) -> np.ndarray:
    """It keeps `owner` alive. `dtype` is as in "=f4"."""
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
