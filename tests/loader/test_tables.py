"""In-memory tables, which are gathered a batch at a time."""

import cProfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate, random_split

from lightning_dataperf import TunedLoader
from lightning_dataperf.loader import tables
from lightning_dataperf.loader.transport.collate import nowhere
from tests.support import seed


def table(rows=96, start=0):
    features = torch.rand(600, rows).T  # Not contiguous, and large enough for shared memory.
    return TensorDataset(features, torch.arange(start, start + rows), torch.rand(rows) > 0.5)


class Named(TensorDataset):
    classes = ("cat", "dog")


class Doubling(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * column for column in super().__getitem__(index))


def read(loader):
    """The batches, and how many rows were read one by one."""
    seed()
    with cProfile.Profile() as profile:
        batches = list(loader)
    code = TensorDataset.__getitem__.__code__
    return batches, sum(entry.callcount for entry in profile.getstats() if entry.code is code)


def assert_equal(ours, stock):
    assert list(map(type, ours)) == list(map(type, stock))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, check_stride=True)


GATHERED = {
    "table": table,
    "subclass": lambda: Named(*table().tensors),
    "random_split": lambda: random_split(table(128), [96, 32])[0],
    "array": lambda: Subset(table(), np.arange(95, -1, -1)),
    "tensor": lambda: Subset(table(), torch.randperm(96)),
    "nested": lambda: Subset(ConcatDataset([Subset(table(), range(32, 96)), table(start=100)]), range(0, 128, 2)),
}
ROW_BY_ROW = {
    "own __getitem__": lambda: Doubling(*table().tensors),
    "negative": lambda: Subset(table(), range(-96, 0)),
    "mixed types": lambda: ConcatDataset([TensorDataset(torch.rand(48)), TensorDataset(torch.rand(48).double())]),
    "channels last": lambda: TensorDataset(torch.rand(32, 2, 4, 4, 3).permute(0, 1, 4, 2, 3)),
}


@pytest.mark.parametrize("name", [*GATHERED, *ROW_BY_ROW])
def test_the_batches_are_the_stock_ones(name):
    loader = DataLoader((GATHERED | ROW_BY_ROW)[name](), 32, shuffle=True)
    (ours, reads), (stock, _) = read(TunedLoader(loader, max_workers=0)), read(loader)
    assert_equal(ours, stock)
    assert reads == (0 if name in GATHERED else len(loader.dataset))


def test_in_workers():
    loader = DataLoader(GATHERED["nested"](), 32, shuffle=True, num_workers=1)
    with TunedLoader(loader, min_workers=2) as tuned:
        assert_equal(read(tuned)[0], read(loader)[0])


def test_another_collate_fn_gets_its_rows():
    assert next(iter(TunedLoader(DataLoader(table(), 32, collate_fn=len)))) == 32


def test_an_index_past_the_end_raises_the_stock_error():
    with pytest.raises(IndexError, match="index 96 is out of bounds"):
        list(TunedLoader(DataLoader(table(), 16, sampler=range(88, 104))))


def test_an_edit_between_batches_shows():
    dataset = Subset(table(), list(range(96)))
    batches = iter(TunedLoader(DataLoader(dataset, 32), max_workers=0))
    next(batches)
    dataset.indices.reverse()
    assert next(batches)[1].tolist() == list(range(63, 31, -1))


@given(st.lists(st.integers(0, 20), min_size=1, max_size=3).filter(sum), st.data())
def test_any_rows_of_any_concatenation(lengths, data):
    dataset = ConcatDataset([TensorDataset(torch.arange(length) + 100 * length) for length in lengths])
    indices = data.draw(st.lists(st.integers(0, len(dataset) - 1), min_size=24, max_size=40))
    stock = default_collate([dataset[index] for index in indices])
    assert_equal(tables.gather(dataset, default_collate, indices, nowhere), stock)
