"""Quick readings of state that a dataset's code reaches, but that must stay out of its fingerprint.

A cached function may not have been called yet, and an environment variable may differ between ranks to no effect. So a
change in one of these does not mean that samples have changed. It is a reason to load some again and compare.
"""

import gc
import os
import pickle
import types
import zlib
from typing import Any

from lightning_dataperf.introspect.watch import SCALARS

_MAX_RESULTS, _MAX_OBJECTS, _MAX_VALUES, _MAX_TEXT = 4, 1000, 5000, 1000
_MAX_MANAGED_BYTES = 32 << 20
_CODE = (type, types.ModuleType, types.FunctionType, types.CodeType)


def cached_results(function: Any) -> list[str] | None:
    """What `functools.lru_cache` holds for an accessor such as `get_settings()`. One with many results holds data."""
    misses = getattr(function.cache_info(), "misses", 0)
    return _plain_values(function) if 0 < misses <= _MAX_RESULTS else None


def managed_value(proxy: Any) -> int | None:
    """A digest of what a `multiprocessing.Manager` holds, if it is still running. Of much data, only the length."""
    try:
        if hasattr(type(proxy), "__len__") and (length := len(proxy)):
            first = proxy[next(iter(proxy.keys())) if hasattr(type(proxy), "keys") else 0]
            if length * len(pickle.dumps(first)) > _MAX_MANAGED_BYTES:
                return length
        return zlib.crc32(pickle.dumps(proxy._getvalue()))
    except Exception:
        return None


def environment() -> list[tuple[str, str]]:
    """All of it, since code may compute a variable's name."""
    return sorted(os.environ.items())


def _plain_values(root: object) -> list[str]:
    """The nearest numbers and texts inside it. They are sorted, since a call reorders a cache."""
    pending, seen, values = [root], {id(root)}, list[str]()
    for holder in pending:
        if len(values) > _MAX_VALUES:
            break
        for value in gc.get_referents(holder):
            if type(value) in SCALARS:
                values.append(ascii(value[:_MAX_TEXT] if isinstance(value, (str, bytes)) else value))
            elif len(seen) < _MAX_OBJECTS and id(value) not in seen and not _is_code_or_data(value):
                seen.add(id(value))
                pending.append(value)
    return sorted(values)


def _is_code_or_data(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, _CODE) or (issubclass(kind, (list, tuple, dict, set)) and len(value) > _MAX_OBJECTS)
