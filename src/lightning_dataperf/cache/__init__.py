"""The two caches, and the storage beneath both."""

import importlib
import sys
from types import ModuleType
from typing import Any


class _MovedToSamples(ModuleType):
    """A checkpoint of 0.4.0 may hold a pickled `CachedDataset`, which names the modules of that release."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("CachedDataset", "Cache", "Counters", "Sources"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"{__name__}.samples.{self.__name__.rpartition('.')[2]}"), name)


for _module in ("dataset", "cache", "counters", "sources"):
    sys.modules[f"{__name__}.{_module}"] = _MovedToSamples(f"{__name__}.{_module}")
