import collections
import dataclasses
import types

import numpy as np
import pytest
import torch

from lightning_dataperf.util.batch import batch_size, map_tensors

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    inner: object


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"name": "x", "images": [torch.zeros(5, 2)]}, 5),
        (Frozen(np.zeros(3)), 3),
        (torch.tensor(1), 1),
        (torch.nested.nested_tensor([torch.zeros(1), torch.zeros(2)], layout=torch.jagged), 2),
        (["a", "b"], 2),
        (None, 0),
        (object(), 0),
    ],
)
def test_batch_size(batch, expected):
    assert batch_size(batch) == expected


@pytest.mark.parametrize(
    ("rows", "last", "expected"),
    [((200, 8), 3, 8), ((200, 3), 3, 3), ((3, 8), 3, 8), ((200, 1), 3, 8), ((200, 5), None, 5), ((200,), None, 8)],
)
def test_batch_size_goes_by_the_loaders(rows, last, expected):
    assert batch_size({number: torch.zeros(number) for number in rows}, full=8, last=last) == expected


def test_map_tensors_reaches_into_any_object_and_leaves_the_original():
    one = torch.tensor(1)
    space = types.SimpleNamespace(value=one)
    batch = collections.UserDict(pair=Pair([one], Frozen((one, "text"))), space=space)
    space.cycle = space
    mapped = map_tensors(batch, lambda tensor: tensor + 1)
    assert mapped["pair"] == Pair([2], Frozen((2, "text"))) and mapped["space"].value == 2
    assert batch["pair"] == Pair([1], Frozen((1, "text"))) and space.value == 1
    assert type(mapped) is collections.UserDict
