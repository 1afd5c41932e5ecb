"""What an entry is tied to, and datasets that must not be cached."""

import argparse
import functools
import logging
import multiprocessing
import os
import random
import re
import sqlite3
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import albumentations
import cv2
import datasets
import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, Subset

from lightning_dataperf import CachedDataset
from lightning_dataperf.cache.samples.fingerprint import fingerprint
from tests import support
from tests.cache.support import LARGE, SMALL, Arrays, Made, all_right, cached, expected, loads, write_arrays


@pytest.mark.parametrize("side", [SMALL, LARGE])
@pytest.mark.parametrize("change", ["time", "size"])
def test_a_changed_file_refreshes_its_sample_alone(side, change):
    paths = write_arrays(side=side)
    dataset = cached(paths)
    assert all_right(dataset, side) and loads() == list(range(6))
    held, before, size = dataset[2], os.stat(paths[2]), dataset.stats().bytes
    np.save(paths[2], new := expected(99, side - (change == "size")))
    os.utime(paths[2], ns=(0, before.st_mtime_ns - (change == "time")))
    for reader in (dataset, cached(paths)):
        assert np.array_equal(list(reader)[2], new)
    assert loads() == [0, 2, 2] and np.array_equal(held, expected(2, side)) and dataset.stats().bytes <= size


def test_a_file_that_changes_during_its_load_is_not_stored():
    def read(index):
        text = Path("label").read_text()
        Path("label").write_text("newer")
        os.utime("label", (1, 1))
        return text

    Path("label").write_text("old")
    dataset = CachedDataset(Made(read, 1), files="label")
    assert (dataset[0], dataset.stats().bytes, dataset[0]) == ("old", 0, "newer")


def paths_of(index):
    return f"{index}.npy"


@pytest.mark.parametrize(
    "files",
    [
        lambda paths: "paths",
        lambda paths: np.array(paths),
        lambda paths: pd.Series(paths, index=range(10, 16)),
        lambda paths: [(Path(path), 3) for path in paths],
        lambda paths: [{"image": path, "label": "absent.txt", "depth": None} for path in paths],
        lambda paths: paths_of,
        lambda paths: f"{__name__}.paths_of",
    ],
    ids=["attribute", "array", "column", "with labels", "several", "function", "dotted path"],
)
def test_each_way_to_name_the_files(files):
    paths = write_arrays()
    assert all_right(cached(paths, files=files(paths))) and loads()
    os.utime(paths[4], (1, 1))
    assert all_right(cached(paths, files=files(paths))) and loads() == [0, 4]


def test_an_optional_file_that_appears_refreshes_its_sample_and_a_deleted_one_is_not_served():
    paths = write_arrays()
    dataset = cached(paths, files=[[path, f"{path}.label"] for path in paths])
    assert all_right(dataset) and loads()
    Path("1.npy.label").touch()
    assert all_right(dataset) and loads() == [0, 1]
    os.remove("1.npy")
    with pytest.raises(FileNotFoundError, match=r"1\.npy"):
        dataset[1]


def test_with_a_key_alone_the_cache_outlives_the_data(said):
    paths = write_arrays()
    assert all_right(cached(paths, files=None, key="v1")) and loads()
    os.remove(paths[0])
    assert all_right(cached(paths, files=None, key="v1")) and loads() == [0] and len(said("served unchecked")) == 1
    assert all_right(cached(write_arrays(), files=None, key="v2")) and len(loads()) == 6


def test_other_settings_get_a_cache_of_their_own_and_say_why(said):
    paths = write_arrays()
    for offset in (0, 1, 0):
        assert CachedDataset(Arrays(paths, offset), files=paths)[0][0, 0] == expected(0)[0, 0] + offset
    assert loads() == [0, 0, 0] and len(said("starts a new cache")) == 2 and said("differs in `offset`")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_setting_that_changes_between_epochs_takes_effect(workers):
    source = Arrays(write_arrays())
    loader = DataLoader(CachedDataset(source, files="paths"), None, num_workers=workers)
    for source.offset in (0, 0, 1, 1):
        assert all_right([sample - source.offset for sample in loader])
    assert loads() == sorted([0, *range(6)] * 2)


def test_a_default_that_loading_fills_in_can_still_be_set():
    settings = argparse.Namespace(size=None)

    def make(index):
        settings.size = settings.size or 8
        return settings.size

    dataset = CachedDataset(Made(make, 3))
    assert list(dataset) == [8] * 3
    settings.size = 12
    assert list(dataset) == [12] * 3


def test_a_hugging_face_transform_that_is_set_later_takes_effect():
    source = datasets.Dataset.from_dict({"x": [1]})
    dataset = CachedDataset(source, key="v1")
    assert dataset[0] == {"x": 1}
    source.set_transform(lambda rows: {"x": [2]})
    assert dataset[0] == {"x": 2}


def test_a_label_that_is_edited_in_place_takes_effect():
    labels = [1, 2]
    dataset = CachedDataset(Made(lambda index: labels[index]))
    assert list(dataset) == [1, 2]
    labels[1] = 5
    assert list(dataset) == [1, 5]


def holding(value):
    return Made(functools.partial(print, value))


SETTINGS = {
    "number": lambda n: n,
    "type": lambda n: (1, 1.0)[n],
    "namespace": lambda n: argparse.Namespace(size=n),
    "long list": lambda n: [Path(str(number * (number != 777 or n))) for number in range(1000)],
    "records": lambda n: [{"box": [0, 1], "tags": {"a", "b", str(number == 70 and n)}} for number in range(100)],
    "array": lambda n: np.arange(10**5) == n,
    "tensor": lambda n: torch.full((2, 2), n, dtype=torch.bfloat16).T,
    "table": lambda n: pd.DataFrame({"path": ["a", "b"], "label": [0, n]}),
    "text column": lambda n: pd.Series(["a", str(n)]),
    "arrow": lambda n: datasets.Dataset.from_dict({"label": [n]}),
    "pattern": lambda n: re.compile(str(n)),
    "closure": lambda n: lambda: n,
    "default": lambda n: lambda size=n: size,
    "module": lambda n: torch.nn.Upsample(n + 1),
    "albumentations": lambda n: albumentations.Compose([albumentations.Resize(n + 1, 1)]),
    "subset": lambda n: Subset([7, 8], [n]),
    "dtype": lambda n: (torch.uint8, torch.int8)[n],
    "enum": lambda n: list(re.RegexFlag)[n],
    "library function": lambda n: (np.sin, np.cos)[n],
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_fingerprint_follows_each_kind_of_setting(name):
    first, again, other = (fingerprint(holding(SETTINGS[name](n))).digest for n in (0, 0, 1))
    assert first == again != other


@pytest.mark.slow
def test_the_fingerprint_is_the_same_in_another_process():
    code = f"from {__name__} import *\nprint([fingerprint(holding(make(0))).digest for make in SETTINGS.values()])"
    os.environ["PYTHONHASHSEED"] = "1234"
    theirs = support.run([sys.executable, "-c", code]).stdout
    assert theirs == f"{[fingerprint(holding(make(0))).digest for make in SETTINGS.values()]}\n"


SOURCE = """
import helpers
SIZE, CALLS = 4, []
class Crop:
    def __init__(self): self.margin = 1
def resize(value): return value * SIZE + Crop().margin + resize.scale
resize.scale = 1
class Photos:
    side, reads = 2, 0
    def __init__(self): self.calls, self.seen = 0, {0: 0}
    def __getitem__(self, index):
        from late import LATE
        self.calls += 1; self.seen[index] += 1; Photos.reads += 1; CALLS.append(index)
        return resize(index + 3) + self.side + helpers.SHIFT + LATE
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("index + 3", "index + 4", True),
        ("value * SIZE", "value + SIZE", True),
        ("= 4, []", "= 5, []", True),
        ("= 2, 0", "= 3, 0", True),
        ("margin = 1", "margin = 2", True),
        ("SHIFT = 1", "SHIFT = 2", True),
        ("LATE = 1", "LATE = 22", True),
        ("scale = 1", "scale = 2", True),
        ("UNUSED = 1", "UNUSED = 2", False),
        ("class Photos", "# A comment.\nclass Photos", False),
        ("= 4, []", "= 4, [1]", False),
        ("= 2, 0", "= 2, 9", False),
    ],
)
def test_the_fingerprint_follows_the_code_and_not_its_counters(monkeypatch, tmp_path, old, new, matters):
    def digest(edit):
        helpers, scope = types.ModuleType("helpers"), {"__name__": "data"}
        monkeypatch.setitem(sys.modules, "helpers", helpers)
        exec(edit("SHIFT = 1; UNUSED = 1"), vars(helpers))
        Path("late.py").write_text(edit("LATE = 1"))
        exec(edit(SOURCE), scope)
        before = fingerprint(dataset := scope["Photos"]()).digest
        dataset[0]
        del sys.modules["late"]
        assert fingerprint(dataset).digest == before
        return before

    monkeypatch.syspath_prepend(tmp_path)
    assert (digest(str) != digest(lambda text: text.replace(old, new))) == matters


@pytest.mark.parametrize("lookup", ["getattr(ops, name)", "globals()[name]"])
def test_code_that_is_looked_up_by_name_counts(lookup):
    def digest(size):
        ops = types.ModuleType("ops")
        scope = {"__name__": "data", "ops": ops}
        exec(f"def small(): return {size}", vars(ops) if "ops" in lookup else scope)
        return fingerprint(Made(eval(f"lambda name: {lookup}()", scope))).digest

    assert digest(1) == digest(1) != digest(2)


def test_locks_loggers_generators_and_unread_parts_of_a_datamodule_are_no_settings():
    class Module(pl.LightningDataModule):
        def load(self, index):
            return self.side

    def digest(side, number):
        module = Module()
        module.side, module.batch_size = side, number
        extras = (
            threading.Lock(),
            logging.getLogger(str(number)),
            random.Random(number),
            multiprocessing.Value("i", number),
        )
        return fingerprint(holding((module.load, extras))).digest

    assert digest(1, 1) == digest(1, 2) != digest(2, 1)


class Counting(Made):
    def __init__(self):
        super().__init__(None, 8)
        self.size, self.calls, self.each = multiprocessing.Value("i", 1), multiprocessing.Value("i"), np.zeros(8)

    def __getitem__(self, index):
        with self.calls.get_lock():
            self.calls.value += 1
        self.each[index] += 1
        return self.size.value

    def total(self):
        return self.calls.value + self.each.sum()


def test_a_shared_value_is_a_setting_unless_it_counts_the_loads():
    source = Counting()
    loader = DataLoader(CachedDataset(source), None, num_workers=2, persistent_workers=True)
    assert list(loader) == list(loader) == list(CachedDataset(source)) == [1] * 8 and source.calls.value == 8 + 2
    source.size.value = 2
    assert list(loader) == [2] * 8


def test_datasets_that_differ_only_where_we_cannot_see_do_not_share_a_jobs_cache():
    def reading(number):
        connection = sqlite3.connect(":memory:")
        connection.execute(f"create table numbers as select {number}")
        return CachedDataset(Made(lambda index: connection.execute("select * from numbers").fetchone()))

    assert [reading(number)[0] for number in (1, 2)] == [(1,), (2,)]


def test_what_loading_itself_changes_is_no_setting():
    class Lazy(Arrays):
        def __getitem__(self, index):
            self.last, self.memo = index, {**getattr(self, "memo", {}), index: getattr(self, "last", 0)}
            return super().__getitem__(index)

    dataset = CachedDataset(Lazy(write_arrays()), files="paths")
    assert all_right(dataset) and all_right(dataset) and loads() == [0, *range(6)]


RESIZE = albumentations.Compose([albumentations.Resize(4, 4)])
RARE = albumentations.Compose([albumentations.VerticalFlip(p=0.001)])
FLIP = albumentations.HorizontalFlip(p=0.5)
DRAWS = {
    "random": lambda index: random.random() < 0.001,
    "numpy": lambda index: np.random.rand() < 0.001,
    "torch": lambda index: torch.rand(1) < 0.001,
    "a later sample": lambda index: index == 3 and random.random() < 0.001,
    "a generator of its own": lambda index, own=np.random.default_rng(0): own.random() < 0.5,  # noqa: B008
    "a new generator": lambda index: np.random.default_rng().random(),
    "a later sample's new generator": lambda index: index == 3 and np.random.default_rng().random(),
    "Python's new generator": lambda index: random.Random().random(),
    "OpenCV": lambda index: cv2.randn(np.zeros(4), 0, 1),
    "albumentations, built in place": lambda index: albumentations.RandomCrop(2, 2)(image=expected(index))["image"],
    "albumentations, for a later sample": lambda index: (FLIP if index == 3 else RESIZE)(image=expected(0))["image"],
    "albumentations, rarely": lambda index: RARE(image=expected(index))["image"],
    "albumentations": lambda index: FLIP(image=expected(index))["image"],
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_dataset_that_draws_is_refused(name):
    support.seed()
    FLIP.set_random_seed(0)
    with pytest.raises(ValueError, match=r"freeze its random augmentation.*transform="):
        list(CachedDataset(Made(DRAWS[name], 4), key="test"))


@pytest.mark.parametrize("how", ["workers", "warm"])
@pytest.mark.slow
def test_the_refusal_comes_from_workers_too_and_nothing_is_stored(how):
    dataset = CachedDataset(Made(DRAWS["torch"]), key="test")
    with pytest.raises(ValueError, match="freeze its random augmentation"):
        dataset.warm(progress=False) if how == "warm" else list(DataLoader(dataset, num_workers=1))
    assert dataset.stats().bytes == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda index: np.random.default_rng(index).random(),
        lambda index: torch.manual_seed(index) and torch.rand(1).item(),
        lambda index: RESIZE(image=expected(index))["image"].tolist(),
    ],
    ids=["a generator from the index", "seeded by the index", "albumentations"],
)
def test_draws_that_always_give_the_same_are_allowed(make, said):
    dataset = CachedDataset(Made(make, 4))
    assert list(dataset) == list(dataset) == list(map(make, range(4))) and dataset.stats().hits == 4
    assert not said("freezes")


@pytest.mark.parametrize("held", [np.random.default_rng(0), None])
def test_a_rare_draw_from_a_held_or_a_new_generator_gets_one_warning(said, held):
    assert list(CachedDataset(Made(lambda index: np.random.default_rng(held).random() < 1e-9, 4))) == [False] * 4
    assert len(said("freezes")) == 1


def test_the_models_draws_are_not_blamed_on_a_loading_thread():
    dataset = CachedDataset(Arrays(write_arrays(), delay_s=0.002))
    with ThreadPoolExecutor(3) as pool:
        reads = [pool.submit(list, dataset) for _ in range(3)]
        while not all(read.done() for read in reads):
            torch.rand(1)
    assert all(all_right(read.result()) for read in reads)


def test_the_transform_draws_at_every_access_exactly_as_with_no_cache():
    def jitter(sample):
        return sample.sum() + random.random() + np.random.rand() + torch.rand(1).item()

    source = Arrays(write_arrays())
    dataset, results = CachedDataset(source, jitter), []
    for read in (dataset.__getitem__, lambda index: jitter(source[index])):
        support.seed()
        results.append([read(index) for index in (0, 1, 0, -1)])
    assert results[0] == results[1] and len(set(results[0])) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": ChainDataset([])}, "`dataset` must be map-style"),
        ({"transform": 3}, "`transform` must be a function"),
        ({"transform": "no.such"}, "`transform`: cannot import"),
        ({"files": "path"}, "Arrays has no attribute 'path'.*Its lists are: paths"),
        ({"files": ["0.npy"]}, "`files` has 1 entries, and the dataset 6"),
        ({"files": iter([])}, "`files` must be a sequence"),
        ({"files": range(6)}, "for sample 0 it gives 0"),
        ({"files": ["other.npy"] * 6}, "other.npy for sample 0, which is not a file"),
        ({"files": ["."] * 6}, "Give the files in it"),
        ({"files": "."}, "gives the folder"),
        ({"key": ["v1"]}, "`key` must be"),
        ({"trust_key": "false"}, "`trust_key` must be True or False"),
        ({"max_bytes": "10GB"}, "`max_bytes` must be a whole number"),
        ({"max_bytes": 0.5}, "`max_bytes` must be a whole number"),
        ({"max_bytes": -1}, "`max_bytes` must be 0 or more"),
        ({"cache_dir": "0.npy"}, "`cache_dir` must be a folder"),
        ({"cache_dir": "s3://bucket"}, "`cache_dir` must be a folder on this machine"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        CachedDataset(**{"dataset": Arrays(write_arrays()), **options})


def test_indices():
    dataset = cached(write_arrays())
    assert all_right([dataset[index] for index in (-6, np.int64(1), torch.tensor(2))])
    for index, error in ((6, IndexError), (-7, IndexError), ([0, 1], TypeError), ("a", TypeError)):
        with pytest.raises(error):
            dataset[index]
    assert list(CachedDataset([], files=[]).warm()) == []
