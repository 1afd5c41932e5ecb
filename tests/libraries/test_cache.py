"""`CachedDataset` around each library's dataset."""

import monai
import pytest

from lightning_dataperf import CachedDataset
from tests.libraries import leaves
from tests.libraries.case import CacheCase
from tests.libraries.cases import params
from tests.libraries.files import SAMPLES
from tests.libraries.loaders import scientific, vision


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


def monai_with(data, *more):
    dataset = scientific.monai_dataset(data)
    dataset.transform = monai.transforms.Compose([*dataset.transform.transforms, *more])
    return CachedDataset(dataset, key="v1")


def test_a_rare_monai_augmentation_is_refused(data, shared):
    with pytest.raises(ValueError, match="would freeze its random augmentation"):
        shared.once("rare flips", lambda: monai_with(data, monai.transforms.RandFlipd("image", prob=0.001))[0])


def test_monais_settings_decide_which_cache_a_later_run_uses(data, shared):
    def read(spacing):
        dataset = monai_with(data, monai.transforms.Spacingd("image", spacing))
        return dataset[0]["image"].pixdim[0].item(), dataset.stats().hits

    runs = [shared.once(f"spacing {run}", read, spacing) for run, spacing in enumerate((2.0, 4.0, 2.0))]
    assert runs == [(2.0, 0), (4.0, 0), (2.0, 1)]


def test_the_addresses_in_monais_record_of_its_transforms_are_no_difference(data, shared):
    def read():
        both = [monai_with(data, monai.transforms.Spacingd("image", 3.0)) for _ in range(2)]
        addresses = {each.dataset[0]["image"].applied_operations[-1]["id"] for each in both}
        both = [monai_with(data, monai.transforms.Spacingd("image", 3.0)) for _ in range(2)]
        return len(addresses), [(each[0], each.stats().hits)[1] for each in both]

    assert shared.once("two spacings", read) == (2, [0, 1])


@pytest.mark.parametrize("workers", [0, 1])
def test_monais_own_loader_which_reseeds_the_transforms_gets_hits(workers, data, shared):
    def read():
        loader = monai.data.DataLoader(dataset := monai_with(data), workers, batch_size=4)
        return [len(list(loader)) for _ in range(2)], dataset.stats().hits

    assert shared.once(f"MONAI's loader, {workers}", read) == ([SAMPLES // 4] * 2, SAMPLES)


def hits_after_monai_seeds_its_workers(data):
    cached = CachedDataset(scientific.monai_dataset(data), cache_dir="cache")
    for workers in (0, 2):
        list(monai.data.DataLoader(cached, batch_size=4, num_workers=workers))
    return cached.stats().hits, cached.stats().misses


def test_a_new_generator_after_loading_keeps_the_samples(shared, data):
    """MONAI's reader keeps its last file's name, and its loader gives each worker's `Compose` a new generator."""
    assert shared.once("seeded workers", hits_after_monai_seeds_its_workers, data) == (24, 24)
