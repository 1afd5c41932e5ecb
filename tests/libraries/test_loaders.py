"""Each library's loader under `TunedLoader` and `WorkerTuner`, held against its stock run."""

import h5py
import pytest
from torch.utils.data import DataLoader

from lightning_dataperf import TunedLoader
from tests import support
from tests.libraries import comparison, leaves, placement
from tests.libraries.case import LoaderCase
from tests.libraries.cases import params
from tests.libraries.runs import FORCED_WORKERS, Runs


@pytest.fixture
def runs(case, loop, data, shared):
    return Runs(case, loop, data, shared)


@pytest.mark.parametrize(("case", "loop"), params(LoaderCase, "same batches"))
def test_the_batches_are_the_stock_ones(case, runs):
    tuned, stock = runs.tuned(), runs.stock()
    if tuned.refusal is not None:
        assert "prepare" in tuned.refusal
    elif case.sample_ids is None:
        assert comparison.changed_data(tuned, stock) is None
    else:
        assert comparison.changed_samples(tuned, stock) is None
        if tuned.batches != stock.batches:  # Its own random numbers must come from the seed alone.
            assert leaves.first_difference(runs.tuned(FORCED_WORKERS - 2).batches, tuned.batches) is None


@pytest.mark.parametrize(("case", "loop"), params(LoaderCase, "no stall"))
def test_tuning_does_not_stall(runs):
    assert comparison.stall(runs.tuned(), runs.stock()) is None


@pytest.mark.parametrize(("case", "loop"), params(LoaderCase, "placement"))
def test_the_placement_is_the_expected_one(case, runs):
    assert placement.observed(runs.tuned(), runs.stock()) is case.placement, runs.tuned().log


@pytest.mark.parametrize("workers", [0, 2])
def test_an_hdf5_file_that_the_loop_writes_can_be_opened_again_at_once(tmp_path, workers):
    with TunedLoader(DataLoader(support.Located(), 4, num_workers=workers), 2, 2) as loader:
        for _ in range(2):
            with h5py.File(tmp_path / "features.h5", "w") as file:
                batches = list(loader)
                file["rows"] = support.column(batches, 0)
            assert support.from_workers(batches)
        with h5py.File(tmp_path / "features.h5") as file:
            assert list(file["rows"]) == list(range(48))
