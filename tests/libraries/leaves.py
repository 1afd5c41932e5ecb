"""Describes a batch leaf by leaf, so that batches from different processes can be compared."""

import enum
import hashlib
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch
from torch_geometric.data import Data

_PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, np.generic, torch.dtype)


class Leaf(NamedTuple):
    path: str
    kind: str
    """The type, with an array's dtype and shape, or a container's length."""
    value: str = ""
    """A plain value, or the digest of an array."""
    size: int = 0


def describe(batch) -> list[Leaf]:
    return [_leaf(path, part) for path, part in walk(batch)]


def walk(value, path="batch"):
    """Every container and leaf in a batch, with its path."""
    yield path, value
    for key, part in _parts(value):
        yield from walk(part, f"{path}[{key!r}]")


def structure(leaves):
    return [Leaf(leaf.path, leaf.kind) for leaf in leaves]


def first_difference(batches, expected) -> str | None:
    """Where two lists of described batches first differ, if they do."""
    if len(batches) != len(expected):
        return f"{len(batches)} batches, and not {len(expected)}"
    for number, pair in enumerate(zip(batches, expected, strict=True)):
        for leaf, wanted in itertools.zip_longest(*pair):
            if leaf != wanted:
                return f"batch {number} has {leaf}, and not {wanted}"
    return None


def _parts(value):
    if isinstance(value, Data):
        return value.to_dict().items()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, torch.Tensor):
        # The metadata of a MetaTensor or a tv_tensor. MONAI's log of transforms is left out: it holds memory addresses.
        return [(name, part) for name, part in vars(value).items() if name != "_applied_operations"]
    return ()


def _leaf(path, value):
    kind = f"{type(value).__module__}.{type(value).__qualname__}"
    if isinstance(value, (Data, Mapping, list, tuple)):
        return Leaf(path, f"{kind} of {len(value)}")
    if isinstance(value, _PLAIN):
        return Leaf(path, kind, repr(value))
    if isinstance(value, torch.Tensor):
        array = value.as_subclass(torch.Tensor).numpy()
    elif isinstance(value, PIL.Image.Image):
        kind, array = f"picture {value.mode}", np.asarray(value)
    elif isinstance(value, np.ndarray):
        array = value
    else:
        raise NotImplementedError(f"{path} is a {kind}, which this file cannot compare yet")
    return Leaf(path, f"{kind} {array.dtype}{list(array.shape)}", hashlib.sha1(array.tobytes()).hexdigest(), array.size)
