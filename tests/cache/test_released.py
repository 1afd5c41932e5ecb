"""The digests of release 0.3.0, pinned by caches that it wrote."""

import shutil
import sys

import pytest

from lightning_dataperf import CachedDataset
from tests import support
from tests.cache.released import DATASETS


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a digest covers bytecode, and these are Python 3.11's")
@pytest.mark.parametrize("name", DATASETS)
def test_a_cache_from_release_0_3_0_still_hits(name):
    shutil.unpack_archive(support.ROOT / "tests/stored/datasets-0.3.0-py311.tar.gz")
    dataset = CachedDataset(
        DATASETS[name](), key="v1", cache_dir=name, **{"trust_key": True} if name == "trusted" else {}
    )
    assert list(dataset) == [dataset.dataset[index] for index in range(2)]
    assert (dataset.stats().hits, dataset.stats().misses) == (2, 0)
