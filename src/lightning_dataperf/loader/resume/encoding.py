"""Plain data as compact text, which a checkpoint holds under `weights_only=True`."""

import base64
import json
import sys
import zlib
from collections import deque
from typing import Any

import numpy as np
import torch

_SCALARS = frozenset({type(None), bool, int, float, str})
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, deque)}


def encode(value: Any) -> str:
    """Raises `TypeError` for other than numbers, text, arrays and containers of them. Equal texts are one object."""
    packed = zlib.compress(json.dumps(_tagged(value), separators=(",", ":")).encode(), 1)
    return sys.intern(base64.b64encode(packed).decode())


def decode(text: str) -> Any:
    return _untagged(json.loads(zlib.decompress(base64.b64decode(text))))


def looks_plain(value: Any) -> bool:
    """A quick guess at whether `encode` takes it, from the first member of each container."""
    if type(value) in (dict, *_SEQUENCES.values()):
        return looks_plain(next(iter(value.values() if type(value) is dict else value), None))
    return type(value) in _SCALARS or type(value) is torch.Tensor or isinstance(value, (np.ndarray, np.generic))


def _tagged(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is dict:
        return ["dict", _tagged(list(value)), _tagged(list(value.values()))]
    if kind in _SEQUENCES.values() and getattr(value, "maxlen", None) is None:
        return [kind.__name__, list(value) if set(map(type, value)) <= _SCALARS else list(map(_tagged, value))]
    if kind is torch.Tensor and value.is_cpu and not value.requires_grad:
        return ["tensor", _tagged(value.numpy())]
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        return ["array", value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
    raise TypeError(f"a {kind.__name__} is not plain data")


def _untagged(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    tag, *parts = value
    if tag == "dict":
        return dict(zip(*map(_untagged, parts), strict=True))
    if tag == "tensor":
        return torch.from_numpy(np.asarray(_untagged(parts[0])))
    if tag == "array":
        return np.frombuffer(base64.b64decode(parts[2]), parts[0]).reshape(parts[1]).copy()[()]
    return _SEQUENCES[tag](map(_untagged, parts[0]))
