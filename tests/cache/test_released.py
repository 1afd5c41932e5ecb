"""The digests of release 0.3.0, pinned by caches that it wrote."""

import pickle
import shutil
import sys

import pytest

from lightning_dataperf import CachedDataset
from lightning_dataperf.cache.samples import fingerprint
from tests import support
from tests.cache.released import DATASETS, Plain, Wrapping


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a digest covers bytecode, and these are Python 3.11's")
@pytest.mark.parametrize("name", DATASETS)
def test_a_cache_from_release_0_3_0_still_hits(name):
    shutil.unpack_archive(support.ROOT / "tests/stored/datasets-0.3.0-py311.tar.gz")
    dataset = CachedDataset(
        DATASETS[name](), key="v1", cache_dir=name, **{"trust_key": True} if name == "trusted" else {}
    )
    assert list(dataset) == [dataset.dataset[index] for index in range(2)]
    assert (dataset.stats().hits, dataset.stats().misses) == (2, 0)


def test_a_dataset_that_holds_a_cached_one_has_its_released_name(monkeypatch):
    hashed, stock = [], fingerprint._hash
    monkeypatch.setattr(fingerprint, "_hash", lambda *parts: hashed.extend(parts) or stock(*parts))
    fingerprint.fingerprint(Wrapping(CachedDataset(Plain())))
    assert [part for part in hashed if "CachedDataset" in str(part)] == [
        "lightning_dataperf.cache.dataset:CachedDataset"
    ]


def test_a_pickle_with_the_module_names_of_0_4_0_still_loads():
    list(dataset := CachedDataset(Plain(), files=__file__))
    data = pickle.dumps(dataset, protocol=2)
    assert data.count(b".cache.samples.") >= 4
    loaded = pickle.loads(data.replace(b".cache.samples.", b".cache."))
    assert list(loaded) == [0, 3] and loaded.stats().hits == 2
