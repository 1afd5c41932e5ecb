"""The DALI pipelines that decode clips, and whether DALI can be used at all."""

import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from lightning_dataperf.video.input.metadata import Orientation
from lightning_dataperf.video.loading.colour import Matrix

Size = tuple[int, int]
_OLDEST_DALI = (2, 4)


def dali_fault() -> str | None:
    """Why DALI cannot be used, if it cannot."""
    try:
        version = str(getattr(importlib.import_module("nvidia.dali"), "__version__", "0"))
    except (ImportError, OSError, RuntimeError) as error:
        missing = isinstance(error, ModuleNotFoundError) and (error.name or "nvidia") in ("nvidia", "nvidia.dali")
        return "DALI is not installed" if missing else f"DALI cannot be imported ({error})"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_DALI:
        return f"DALI {version} is older than {'.'.join(map(str, _OLDEST_DALI))}"
    return None


class DaliPipeline:
    """A pipeline that is fed and run synchronously, so it holds no data between calls."""

    def __init__(
        self, define: Callable[[], Any], batch_size: int, threads: int, gpu: int | None, seed: int = 0
    ) -> None:
        from nvidia.dali import Pipeline

        settings = {"prefetch_queue_depth": 1, "exec_dynamic": True}
        self._pipeline = Pipeline(batch_size, threads, gpu, seed, **settings)
        with self._pipeline:
            self._pipeline.set_outputs(define())
        self._pipeline.build()

    def run(self, **inputs: Sequence[Any]) -> Any:
        for name, samples in inputs.items():
            self._pipeline.feed_input(name, samples)
        return self._pipeline.run()[0]

    def close(self) -> None:
        """Its threads end now, even if a traceback still holds this object."""
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None and hasattr(pipeline, "_shutdown"):
            pipeline._shutdown()


def for_clips(encoded: bool, turn: int, size: Size | None, matrix: Matrix | None, gpu: int | None) -> DaliPipeline:
    """For one clip at a time: clips differ too much in cost to share a batch's threads well."""
    from nvidia.dali import fn, types

    def define() -> Any:
        if encoded:
            data, numbers = (fn.external_source(name=name, no_copy=True) for name in ("data", "numbers"))
            device = {"device": "cpu"} if gpu is None else {"device": "mixed", "affine": False}
            frames = fn.decoders.video(data, frames=numbers, pad_mode="none", **device)
        else:
            frames = fn.external_source(name="frames", layout="FHWC", dtype=types.UINT8, no_copy=True)
            frames = frames if gpu is None else frames.gpu()
        if size is not None:
            frames = fn.resize(frames, size=size[::-1] if turn & Orientation.TRANSPOSE else size)
        if matrix is not None:
            frames = fn.coord_transform(frames, M=list(matrix), dtype=types.UINT8)
        if turn & Orientation.TRANSPOSE:
            frames = fn.transpose(frames, perm=[0, 2, 1, 3], transpose_layout=False)
        if turn & ~Orientation.TRANSPOSE:
            across, down = (int(bool(turn & flip)) for flip in (Orientation.FLIP_ACROSS, Orientation.FLIP_DOWN))
            frames = fn.flip(frames, horizontal=across, vertical=down)
        return frames

    return DaliPipeline(define, 1, 1, gpu)
