"""Whether a kernel's result is the library's. Versions, builds and CPUs round differently."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from lightning_dataperf.kernels import pictures


def passes(run: Callable[..., Any], library: Callable[..., Any], examples: Iterable[tuple[Any, ...]]) -> bool:
    return all(same(run(*arguments), library(*arguments)) for arguments in examples)


def same(ours: Any, theirs: Any) -> bool:
    return type(ours) is type(theirs) and _contents(ours) == _contents(theirs)


def _contents(result: Any) -> Any:
    """Of a tensor, a picture or a picture's core. It has the fourth byte of each pixel, which `tobytes` can show."""
    if (torch := sys.modules.get("torch")) and isinstance(result, torch.Tensor):
        layout = result.shape, result.stride(), result.dtype, result.device, result.requires_grad
        return layout, result.clone().numpy().tobytes()
    if hasattr(result, "im"):
        return {**vars(result), "_im": _contents(result.im)}, result.readonly
    return result.mode, result.size, pictures.pixels(result).tobytes()
