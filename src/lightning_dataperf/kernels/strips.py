"""Strips of `LANES` rows, transposed, so that a kernel can work along a row with a vector for each column."""

from typing import Any

from lightning_dataperf.kernels import jit
from lightning_dataperf.kernels.vectors import LANES, copy_transposed


@jit.helper
def read_strip(picture: Any, y: int, strip: Any) -> None:
    for x in range(0, len(strip), LANES):
        x = min(x, len(strip) - LANES)
        copy_transposed(picture, (y, x), strip, (x, 0))


@jit.helper
def write_strip(strip: Any, picture: Any, y: int) -> None:
    for x in range(0, len(strip), LANES):
        x = min(x, len(strip) - LANES)
        copy_transposed(strip, (x, 0), picture, (y, x))
