"""`Image.transpose`, from left to right."""

import operator
from collections.abc import Iterator
from typing import Any

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.vectors import LANES, flipped, load, store

_LEFT_RIGHT = 0


def run(image: Any, /, method: Any) -> Any:
    if operator.index(method) != _LEFT_RIGHT or (core := pictures.core_of(image)) is None:
        return None
    result = pictures.blank(core.size)
    _flip(pictures.pixels(core), result)
    return image._new(pictures.as_core(result))


def examples() -> Iterator[tuple[Any, ...]]:
    yield pictures.example(75, 61), _LEFT_RIGHT


@jit.entry("void(int32[:, ::1], int32[:, ::1])")
def _flip(source: Any, target: Any) -> None:
    last = source.shape[1] - LANES
    for y in range(len(source)):
        for x in range(0, source.shape[1], LANES):
            store(target, (y, min(x, last)), flipped(load(source, (y, last - min(x, last)), LANES)))
