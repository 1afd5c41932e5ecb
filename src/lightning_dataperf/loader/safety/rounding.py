"""Spotting arithmetic whose last bits depend on the number of threads.

torch splits a long sum among its threads, and a worker has one thread where the main process has many.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SPLIT_ABOVE = 32768  # Elements; ATen's grain size.
_SUMS = frozenset({"sum", "nansum", "mean", "nanmean", "std", "var", "std_mean", "var_mean", "prod", "dot"})


class LongSums(TorchFunctionMode):
    """While active, notes the first long floating-point sum down to one number."""

    found: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := getattr(func, "__name__", "")) in _SUMS and args and isinstance(args[0], torch.Tensor):
            total = result[0] if isinstance(result, tuple) else result
            if args[0].numel() > _SPLIT_ABOVE and total.is_floating_point() and total.numel() == 1:
                self.found = self.found or name
        return result
