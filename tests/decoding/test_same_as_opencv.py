"""OpenCV's decoders, however they were imported."""

import copyreg
import functools
import os
import pickle
import sys
import tempfile
import threading
import types
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import cv2
import numpy as np
import pytest
from cv2 import imread
from cv2 import imread as renamed
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_dataperf import CachedDataset, DecodeCache
from tests.cache.support import Made
from tests.decoding.support import counts, write
from tests.decoding.test_same_as_pillow import attempt, files

pytestmark = pytest.mark.usefixtures("everything_pays")
FLAGS = [cv2.IMREAD_COLOR, cv2.IMREAD_GRAYSCALE, cv2.IMREAD_UNCHANGED, cv2.IMREAD_REDUCED_COLOR_2, 6, 129, "wrong"]
CALLS = {
    "imread": lambda path, flags: cv2.imread(str(path), flags),
    "imread by name": lambda path, flags: cv2.imread(filename=path, flags=flags),
    "imread of no file": lambda path, flags: cv2.imread(f"{path}.gone", flags),
    "imdecode": lambda path, flags: cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), flags),
    "imdecode of a column": lambda path, flags: cv2.imdecode(buf=np.fromfile(path, np.uint8)[:, None], flags=flags),
    "imdecode of bytes": lambda path, flags: cv2.imdecode(path.read_bytes(), flags),
    "imdecode of nothing": lambda path, flags: cv2.imdecode(np.empty(0, np.uint8), flags),
}


def observe(capfd, call, path, flags):
    result = attempt(CALLS[call], path, flags)
    printed = [line.partition("] ")[2] or line for line in capfd.readouterr().err.splitlines()]  # Without its time.
    if isinstance(result, np.ndarray):
        seen = type(result), result.dtype, result.shape, result.strides, result.tobytes()
        result[:] = 0  # Which must reach no other caller.
        return seen, printed
    return result, printed


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(sorted(files())), st.lists(st.tuples(st.sampled_from(sorted(CALLS)), st.sampled_from(FLAGS))))
def test_any_calls_on_any_file(capfd, name, calls):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "picture")).write_bytes(files()[name])
        with DecodeCache(folder):
            capfd.readouterr()
            seen = [observe(capfd, call, path, flags) for call, flags in calls[:3] * 3]
        capfd.readouterr()
        assert seen == [observe(capfd, call, path, flags) for call, flags in calls[:3]] * 3


def test_a_codecs_own_warning_is_printed_every_time(capfd):
    Path("damaged.jpg").write_bytes(files()["cut jpeg RGB"])
    with DecodeCache("cache") as cache:
        assert all(imread("damaged.jpg") is not None for _ in range(3))
    assert capfd.readouterr().err.count("Premature end") == 3 and counts(cache.stats()) == (0, 3)


def test_every_modules_reference_is_covered_and_then_put_back(monkeypatch):
    (path,) = write(1)
    stock, expected, reducers = imread, imread(path), dict(copyreg.dispatch_table)
    with DecodeCache("cache") as cache:
        monkeypatch.setitem(sys.modules, "later", later := types.ModuleType("later"))
        exec("from cv2 import imread\nclass Holder: read = imread", vars(later))
        readers = [imread, renamed, cv2.imread, later.imread, held := later.Holder().read]
        assert all(np.array_equal(read(path), expected) for read in readers) and imread.__doc__ == stock.__doc__
    assert np.array_equal(held(path), expected) and counts(cache.stats()) == (4, 1)
    assert stock is imread is renamed is cv2.imread is later.imread is pickle.loads(pickle.dumps(held))
    assert copyreg.dispatch_table == reducers


def test_a_reference_from_before_the_cache_can_be_sent_to_a_spawned_worker():
    earlier = functools.partial(imread, flags=1)
    with DecodeCache("cache"):
        assert pickle.loads(ForkingPickler.dumps(earlier)).func is pickle.loads(pickle.dumps(imread)) is cv2.imread
        assert pickle.loads(pickle.dumps([len, "a".upper]))[1]() == "A"


def test_a_librarys_replacement_is_kept_and_still_reaches_the_cache(monkeypatch):
    (path,) = write(1)
    monkeypatch.setattr(cv2, "imread", replacement := lambda path: imread(path)[::-1])
    with DecodeCache("cache") as cache:
        assert np.array_equal(cv2.imread(path), cv2.imread(path))
    assert counts(cache.stats()) == (1, 1) and cv2.imread is replacement


def test_a_rewritten_file_with_the_old_size_and_time_is_not_stale():
    first, second = write(2, suffix=".bmp")
    with DecodeCache("cache"):
        imread(first)
        status = os.stat(first)
        Path(first).write_bytes(Path(second).read_bytes())
        os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert np.array_equal(imread(first), imread(second))


def test_calls_go_on_while_the_cache_starts_and_ends():
    (path,) = write(1, size=(16, 16))
    expected, done, wrong = imread(path), threading.Event(), []

    def read():
        while not done.is_set():
            wrong.extend([] if np.array_equal(imread(path), expected) else [1])

    (thread := threading.Thread(target=read)).start()
    for _ in range(30):
        with DecodeCache("cache"):
            imread(path)
    assert thread.is_alive()
    done.set()
    thread.join()
    assert not wrong


def test_a_cached_dataset_finds_its_samples_with_the_decode_cache_on_or_off():
    paths = write(2)
    source = Made(lambda index: imread(paths[index]))
    list(CachedDataset(source, key="v1"))
    with DecodeCache("cache"):
        list(dataset := CachedDataset(source, key="v1"))
    assert counts(dataset.stats()) == (2, 0)
