"""Each check fails on a loader that deserves it. If it did not, its passes would prove nothing."""

import pickle
from dataclasses import replace
from operator import itemgetter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors

from lightning_dataperf import TunedLoader
from tests.libraries import comparison, leaves, placement
from tests.libraries.calls import STALL
from tests.libraries.case import LoaderCase, two_epochs
from tests.libraries.loaders import vision
from tests.libraries.placement import Placement
from tests.libraries.runs import Runs


def plain_loader(data, **options):
    return DataLoader(vision.image_folder_v1(data, augment=True), 4, **{"shuffle": True, "num_workers": 2, **options})


@pytest.fixture
def stock_run(data, shared):
    """The stock run of a plain loader, with some of its case changed."""

    def stock_run(name="as it is", **changes):
        case = replace(LoaderCase("checks", name, plain_loader, Placement.ELASTIC, itemgetter(1)), **changes)
        return Runs(case, "TunedLoader", data, shared).stock()

    return stock_run


def edited(edit):
    return lambda loader: map(edit, two_epochs(loader))


def one_bit_off(batch):
    batch[0].view(torch.int32)[-1, -1, -1, -1] ^= 1
    return batch


def draws_a_number(batch):
    torch.rand(())
    return batch


SPOILED = {
    "a tuple": (edited(tuple), "builtins.tuple"),
    "a subclass": (edited(lambda batch: [tv_tensors.Image(batch[0]), batch[1]]), "tv_tensors"),
    "a dtype": (edited(lambda batch: [batch[0].view(torch.int32), batch[1]]), "int32"),
    "an order": (edited(lambda batch: [part.flip(0) for part in batch]), "batch 0 has"),
    "a lost batch": (lambda loader: list(two_epochs(loader))[:-1], "11 batches"),
    "a random number": (lambda loader: map(draws_a_number, list(two_epochs(loader))), "random state"),
}


@pytest.mark.parametrize("compare", [comparison.changed_data, comparison.changed_samples])
@pytest.mark.parametrize("name", SPOILED)
def test_both_comparisons_notice(name, compare, stock_run):
    iterate, words = SPOILED[name]
    assert words in compare(stock_run(name, iterate=iterate), stock_run())


def test_only_the_exact_comparison_notices_one_bit(stock_run):
    run = stock_run("one bit", iterate=edited(one_bit_off))
    assert "batch[0]" in comparison.changed_data(run, stock_run())
    assert comparison.changed_samples(run, stock_run()) is None


def test_workers_with_one_seed_count_as_repeats(stock_run):
    run = stock_run("one seed", loader=lambda data: plain_loader(data, worker_init_fn=lambda _: torch.manual_seed(0)))
    assert "only 3 of 12" in comparison.changed_samples(run, stock_run())


def test_metadata_is_compared(shared):
    def boxes(side):
        return leaves.describe(tv_tensors.BoundingBoxes(np.ones((1, 4)), format="XYXY", canvas_size=(side, side)))

    assert "canvas_size" in shared.once("metadata", lambda: leaves.first_difference([boxes(8)], [boxes(9)]))


def test_needless_work_is_a_stall(stock_run):
    def work_first(loader):
        for _ in range(STALL + 1000):
            (lambda: None)()
        return two_epochs(loader)

    assert "Python calls" in comparison.stall(stock_run("needless work", iterate=work_first), stock_run())


class PickledBatch:
    """Reaches the main process as the batch, by another way than torch's shared memory."""

    def __init__(self, samples):
        self.pickled = pickle.dumps([part.clone() for part in default_collate(samples)])

    def __reduce__(self):
        return pickle.loads, (self.pickled,)


def test_fixed_needs_the_users_workers_and_another_transport(stock_run):
    def observed(name, **options):
        return placement.observed(stock_run(name, loader=lambda data: plain_loader(data, **options)), stock_run())

    assert observed("another transport", collate_fn=PickledBatch) is Placement.FIXED
    assert observed("another count", collate_fn=PickledBatch, num_workers=3) is None
    assert observed("not tuned") is None
    assert observed("no workers", num_workers=0) is Placement.MAIN_PROCESS


def test_our_transport_is_not_torchs_shared_memory(stock_run):
    run = stock_run("our transport", iterate=lambda loader: two_epochs(TunedLoader(loader, 2, 2)))
    assert placement.observed(run, stock_run()) is Placement.FIXED
