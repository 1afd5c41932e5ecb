"""`CachedDataset` around each library's dataset."""

import pytest

from lightning_dataperf import CachedDataset
from tests.libraries import leaves
from tests.libraries.case import CacheCase
from tests.libraries.cases import params
from tests.libraries.files import SAMPLES
from tests.libraries.loaders import vision


def read_twice(dataset):
    return [leaves.describe(dataset[index]) for _ in range(2) for index in range(len(dataset))]


def read_stock(case, data):
    return read_twice(case.dataset(data))


def read_cached(case, data):
    dataset = CachedDataset(case.dataset(data), key="v1")
    return read_twice(dataset), dataset.stats().hits


@pytest.mark.parametrize("case", params(CacheCase, "cache"))
def test_the_second_epoch_is_equal_and_comes_from_the_cache(case, data, shared):
    samples, hits = shared.once(f"{case.name} cached", read_cached, case, data)
    if difference := leaves.first_difference(samples, shared.once(f"{case.name} uncached", read_stock, case, data)):
        pytest.fail(difference)  # Not an AssertionError, so that a known lack of hits cannot hide it.
    assert hits == SAMPLES


def test_mosaics_are_refused_as_random(data, shared):
    with pytest.raises(ValueError, match="would freeze its random augmentation"):
        shared.once("mosaics cached", lambda: CachedDataset(vision.yolo_dataset(data, "train"))[0])
