"""An in-memory table, which needs no call for each row."""

import cProfile

import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_dataperf import TunedLoader
from tests.libraries import leaves

ROWS = 32 * 256


def read_table(tuned):
    """The batches, and how many times the dataset was indexed."""
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.rand(ROWS, 8), torch.arange(ROWS)), 256, shuffle=True)
    with cProfile.Profile() as profile:
        batches = list(TunedLoader(loader, max_workers=0) if tuned else loader)
    reads = sum(entry.callcount for entry in profile.getstats() if entry.code is TensorDataset.__getitem__.__code__)
    return list(map(leaves.describe, batches)), reads


def test_the_batches_are_the_stock_ones(shared):
    (tuned, _), (stock, reads) = (shared.once(f"table {tuned}", read_table, tuned) for tuned in (True, False))
    assert leaves.first_difference(tuned, stock) is None
    assert reads == ROWS


def test_it_is_read_a_batch_at_a_time(shared):
    _, reads = shared.once("table True", read_table, True)
    assert reads < ROWS // 4  # A few batches may be read both ways, as a check.
