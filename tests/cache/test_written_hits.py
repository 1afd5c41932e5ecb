"""A hit is mapped while the program only reads it, and copied once it overwrites its hits."""

import sys

import cv2
import numpy as np
import psutil
import pytest

from lightning_dataperf import CachedDataset, DecodeCache
from lightning_dataperf.cache.storage import files
from lightning_dataperf.cache.storage.buffers import Buffers
from tests.cache.support import Made
from tests.decoding.support import everything_pays, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages were written to")


@pytest.fixture(params=["decoders", "samples"])
def read(request, monkeypatch):
    """Gives a hit of 3 MB."""
    everything_pays(monkeypatch.setattr)
    monkeypatch.setattr(files, "_COPIES_AFTER_A_WRITE", 4)
    (path,) = write(1, size=(1000, 1000), suffix=".bmp")
    if request.param == "samples":
        dataset = CachedDataset(Made(lambda index: cv2.imread(path), 1), key="v1", cache_dir="cache")
        dataset[0], dataset[0]
        yield lambda: dataset[0]
    else:
        with DecodeCache("cache"):
            cv2.imread(path)
            yield lambda: cv2.imread(path)


def is_mapped(array):
    for each in psutil.Process().memory_maps(grouped=False):
        start, end = (int(address, 16) for address in each.addr.split("-"))
        if start <= array.ctypes.data < end:
            return "/cache/" in each.path
    raise AssertionError("no mapping holds it")


@pytest.mark.parametrize("held", [False, True])
def test_hits_are_copied_while_they_are_overwritten(read, held):
    expected, mapped, kept = read().copy(), [], []
    for number in range(8):
        hit = read()
        assert np.array_equal(hit, expected)
        mapped.append(is_mapped(hit))
        if number < 5:
            hit[:] = number
        kept += [hit[:2, :2]] * held
        del hit
    assert mapped == [True, False, False, False, False, True, True, True]
    assert all((crop == number).all() for number, crop in enumerate(kept[:5]))


def test_a_crop_that_is_edited_in_place_stays_mapped(read):
    for top in range(0, 800, 160):
        hit = read()
        hit[top : top + 200, :200] = 0
        assert is_mapped(hit)


def test_memory_is_lent_again_only_when_its_last_view_has_gone():
    buffers = Buffers()
    view = buffers.lend(1000)[10:].view(np.uint16)[::2]
    address, other = view.ctypes.data - 10, buffers.lend(1000)
    assert other.ctypes.data != address and buffers.lend(1000, most=2) is None
    del view
    assert buffers.lend(10).ctypes.data != address == buffers.lend(900).ctypes.data
