"""Settings that a fingerprint could miss: beside a counter, in reloaded code, inside C objects, and edited in place."""

import collections
import dataclasses
import functools
import gc
import hashlib
import importlib
import multiprocessing
import operator
import sys
import threading
import types
import weakref
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset

from lightning_dataperf import CachedDataset
from lightning_dataperf.cache.samples import cache
from lightning_dataperf.introspect import watch
from tests.cache.support import LARGE, SMALL, Made


@dataclasses.dataclass(eq=False)
class Config:
    size: int

    def resize(self, size):
        self.size = size


class Prefix:
    def __init__(self, size):
        self.size = size

    def extend(self, index):
        return self.size


def dataset_with(body, more=""):
    """A function from attributes to a dataset, with `body` as its `__getitem__` and `more` as another method."""
    scope = {"__name__": "data", "Dataset": Dataset, "np": np, "torch": torch}
    exec(
        f"""
class Photos(Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): {body}
    {more}
""",
        scope,
    )

    def make(**attributes):
        vars(dataset := scope["Photos"]()).update(attributes)
        return dataset

    return make


def stats(**counters):
    return types.SimpleNamespace(**counters)


def event(is_set):
    made = threading.Event()
    if is_set:
        made.set()
    return made


HIDDEN = {
    "a counter of the same name": (
        dataset_with("self.stats.size += 1; return self.size"),
        lambda size: {"size": size, "stats": stats(size=0)},
    ),
    "a counter in the same dict": (
        dataset_with("self.state['loads'] += 1; return self.state['size']"),
        lambda size: {"state": {"loads": 0, "size": size}},
    ),
    "a setting that is counted up rarely": (
        dataset_with("\n        if index == 99: self.size += 1\n        return self.size"),
        lambda size: {"size": size},
    ),
    "a setting that a helper reads": (
        dataset_with("self.stats.size += 1; return self.read()", "def read(self): return self.size"),
        lambda size: {"size": size, "stats": stats(size=0)},
    ),
    "a setting that a decorated helper reads": (
        dataset_with(
            "self.stats.size += 1; return self.read()", "@torch.no_grad()\n    def read(self): return self.size"
        ),
        lambda size: {"size": size, "stats": stats(size=0)},
    ),
    "a setting that indexes a counter": (
        dataset_with("counts = np.zeros(9); counts[CONFIG.size] += 1; return int(counts.argmax())"),
        None,
    ),
    "a shared value that another method counts up": (
        dataset_with("return self.epoch.value", "def advance(self): self.epoch.value += 1"),
        lambda size: {"epoch": multiprocessing.Value("i", size)},
    ),
    "a setter, and a computed name": (
        dataset_with("return getattr(self, self.field)", "def resize(self, size): self.size = size"),
        lambda size: {"size": size, "field": "size"},
    ),
    "a setter, and a library that gets the dataset": (
        dataset_with("return '{0.size}'.format(self)", "def resize(self, size): self.size = size"),
        lambda size: {"size": size},
    ),
    "a setter, and a library that gets the config": (
        dataset_with("return self.get(self.config)"),
        lambda size: {"config": Config(size), "get": operator.attrgetter("size")},
    ),
    "a counter of the same name, and a library that gets the config": (
        dataset_with("self.stats.size += 1; return repr(self.config)"),
        lambda size: {"config": Config(size), "stats": stats(size=0)},
    ),
    "a method named like a list's": (
        dataset_with("return self.prefix.extend(index)"),
        lambda size: {"prefix": Prefix(size)},
    ),
    "a weak reference": (
        dataset_with("return self.config().size"),
        lambda size, kept={}: {"config": weakref.ref(kept.setdefault(size, Config(size)))},
    ),
    "an event": (
        dataset_with("return self.large.is_set()"),
        lambda size: {"large": event(size == 5)},
    ),
    "a module named like a logger": (
        dataset_with("return self.config.size"),
        lambda size: {"config": type("Config", (), {"__module__": "logging_setup", "size": size})()},
    ),
    "a C object with a name": (
        dataset_with("return self.salt.hexdigest()"),
        lambda size: {"salt": hashlib.sha256(bytes(size))},
    ),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_two_datasets_that_differ_in_one_setting_get_their_own_samples(name):
    make, attributes = HIDDEN[name]
    samples = []
    for size in (3, 5):
        dataset = make(**attributes(size)) if attributes else make()
        type(dataset).__getitem__.__globals__["CONFIG"] = stats(size=size)
        samples.append(CachedDataset(dataset, key="v1")[0])
        assert samples[-1] == dataset[0]
    assert samples[0] != samples[1]


def test_a_setting_beside_a_counter_can_be_changed_after_many_loads():
    source = HIDDEN["a counter in the same dict"][0](state={"loads": 0, "size": 3})
    dataset = CachedDataset(source)
    assert list(dataset) == list(dataset) == [3, 3] and source.state["loads"] == 2 + 1
    source.state["size"] = 5
    assert list(dataset) == [5, 5]


NOTEBOOK = """
import functools
def scale(index, by=1): return by * 1
class Photos:
    def __len__(self): return 2
    def __getitem__(self, index):
        import helpers
        return scale(index) * self.side * getattr(self, "boost", 1) * helpers.gain()
    @property
    def side(self): return 1
"""
RELOADS = {
    "autoreload swaps a method's code": "Photos.__getitem__.__code__ = (lambda self, index: 2).__code__",
    "autoreload swaps a function's code": "scale.__code__ = (lambda index, by=1: 2).__code__",
    "autoreload swaps a property's code": "Photos.side.fget.__code__ = (lambda self: 2).__code__",
    "autoreload swaps a default": "scale.__defaults__ = (2,)",
    "autoreload swaps the class": "source.__class__ = type('Photos', (Photos,), {'side': 2})",
    "a cell defines a function again": "def scale(index): return 2",
    "a cell replaces a method": "Photos.__getitem__ = lambda self, index: 2",
    "a cell adds a class attribute": "Photos.boost = 2",
    "a module is reloaded": "Path('helpers.py').write_text('def gain(): return 2.0'); reload(modules['helpers'])",
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", RELOADS)
@pytest.mark.forks
def test_code_that_a_notebook_reloads_takes_effect(name, workers, monkeypatch, tmp_path, request):
    def run_notebook():
        Path("helpers.py").write_text("def gain(): return 1")
        sys.modules.pop("helpers", None)
        importlib.import_module("helpers")
        scope = {"__name__": "notebook", "Path": Path, "reload": importlib.reload, "modules": sys.modules}
        exec(NOTEBOOK + "source = Photos()", scope)
        return scope, DataLoader(CachedDataset(scope["source"], key="v1"), None, num_workers=workers)

    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("helpers"))
    scope, loader = run_notebook()
    assert list(loader) == [1, 1]
    exec(RELOADS[name], scope)
    assert list(loader) == list(loader) == [2, 2] and loader.dataset.stats().hits == 2
    assert list(run_notebook()[1]) == [1, 1]


class Equalised(Dataset):
    def __init__(self, clip):
        self.clahe = cv2.createCLAHE(clip)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return int(self.clahe.apply((np.arange(65536) % 60).astype("u1").reshape(256, 256)).sum())


@pytest.mark.parametrize("options", [{}, {"key": "v1"}, {"files": __file__}, {"files": __file__, "key": "v1"}], ids=str)
@pytest.mark.forks
def test_state_that_cannot_be_seen_is_shared_with_workers_alone(options, said):
    for clip in (1.0, 8.0):
        loader = DataLoader(CachedDataset(Equalised(clip), **options), None, num_workers=1)
        assert list(loader) == list(loader) == [Equalised(clip)[0]] * 2 and loader.dataset.stats().hits == 2
    assert len(said("`Equalised.clahe`")) == len(said("`trust_key=True`")) == 2
    assert not list(Path("home").rglob("samples-*")), "such a cache ends with its job"


def test_trust_key_shares_it_for_as_long_as_the_key_is_the_same(said):
    hits = []
    for clip, key in ((1.0, "v1"), (1.0, "v1"), (8.0, "v2")):
        dataset = CachedDataset(Equalised(clip), key=key, trust_key=True)
        assert dataset[0] == Equalised(clip)[0]
        hits.append(dataset.stats().hits)
    assert hits == [0, 1, 0] and not said("cannot see")


@pytest.mark.parametrize("trust_key", [False, True])
def test_an_unseen_object_that_is_replaced_refreshes_the_samples(trust_key):
    dataset = CachedDataset(source := Equalised(1.0), key="v1", trust_key=trust_key)
    for clip in (1.0, 8.0, 4.0):
        source.clahe = cv2.createCLAHE(clip)
        assert list(dataset) == [Equalised(clip)[0]] * 2
    assert CachedDataset(Equalised(1.0), key="v1", trust_key=trust_key)[0] == Equalised(1.0)[0]


def test_an_unseen_object_that_is_added_later_is_not_shared():
    for clip in (1.0, 8.0):
        source = Equalised(clip)
        clahe, source.clahe = source.clahe, None
        dataset = CachedDataset(source, key="v1")
        source.clahe = clahe
        assert dataset[0] == source[0]


def test_a_managers_value_cannot_be_seen():
    with multiprocessing.Manager() as manager:
        make = dataset_with("return self.size.value")
        assert [CachedDataset(make(size=manager.Value("i", size)), key="v1")[0] for size in (3, 5)] == [3, 5]


def tokenizer():
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.enable_truncation(3)
    return made


def setting(*steps):
    """A function that reads `held[steps[0]][steps[1]]...`, and one that sets it to 5."""

    def edit(held):
        functools.reduce(operator.getitem, steps[:-1], held)[steps[-1]] = 5

    return lambda held: functools.reduce(operator.getitem, steps, held), edit


IN_PLACE = {
    "a tokenizer": (tokenizer, lambda held: len(held.encode("a " * 9).ids), lambda held: held.enable_truncation(5)),
    "a deque": (lambda: collections.deque([3]), *setting(0)),
    "a ctypes value": (lambda: multiprocessing.RawArray("i", [3]), *setting(0)),
    "one of many records": (lambda: [{"size": 3} for _ in range(100)], *setting(70, "size")),
    "one of many paths": (lambda: [3] * 5000, *setting(70)),
    "a table": (
        lambda: pd.DataFrame({"size": [3], "path": ["a"]}),
        lambda held: held.at[0, "size"],
        lambda held: held.replace(3, 5, inplace=True),
    ),
    "an array past 32 MB": (lambda: np.full(33 << 20, 3, np.uint8), *setting(70)),
    "one of thousands of settings": (
        lambda: [[{"size": 3} for _ in range(60)] for _ in range(60)],
        *setting(59, 59, "size"),
    ),
}


def wrapped(name, side=SMALL):
    make, read, edit = IN_PLACE[name]
    held = make()
    source = Made(lambda index: np.full((side, side), read(held), np.uint8), 6)
    return CachedDataset(source, lambda sample: int(sample[0, 0]), key="v1"), lambda: edit(held)


@pytest.fixture
def checks(monkeypatch):
    """A scripted clock for the 1% rule. Each check takes `checks.cost_s`, and no time passes unless `now` is set."""
    clock = types.SimpleNamespace(now=0.0, cpu_s=0.0, cost_s=0.001)

    def thread_time():
        clock.cpu_s += clock.cost_s
        return clock.cpu_s

    monkeypatch.setattr(watch, "time", types.SimpleNamespace(perf_counter=lambda: clock.now, thread_time=thread_time))
    return clock


@pytest.mark.parametrize("name", IN_PLACE)
def test_an_edit_in_place_takes_effect_and_does_not_reach_the_next_run(name, checks):
    dataset, edit = wrapped(name)
    assert [dataset[index] for index in range(3)] == [3] * 3
    edit()
    assert (dataset[0], dataset[4]) == (5, 5)
    assert list(wrapped(name)[0]) == [3] * 6


@pytest.mark.parametrize("side", [SMALL, LARGE])
@pytest.mark.parametrize("then", ["time passes", "another instance opens", "it is dropped"])
def test_samples_from_between_two_costly_checks_are_dropped_if_there_was_an_edit(checks, then, side, monkeypatch):
    checks.cost_s = 10.0
    dataset, edit = wrapped("a tokenizer", side)
    assert [dataset[index] for index in (0, 1, 2, 1)] == [3] * 4
    edit()
    assert (dataset[0], dataset[4]) == (3, 5), "within a pass, the edit is not seen yet"
    if then != "another instance opens":
        monkeypatch.setattr(cache, "confirm_all", lambda: None)
    if then == "time passes":
        checks.now += 100 * checks.cost_s
        assert dataset[5] == 5
    elif then == "it is dropped":
        del dataset
        gc.collect()
    later = wrapped("a tokenizer", side)[0]
    assert (later[0], later[4], later.stats().hits) == (3, 3, 1)


@pytest.mark.parametrize("name", ["a tokenizer", "one of many records", "a table"])
@pytest.mark.parametrize("loader", ["a subset", "a rank's share"])
def test_an_edit_between_epochs_shows_at_once_however_costly_a_check_is(checks, name, loader):
    checks.cost_s = 10.0
    dataset, edit = wrapped(name)
    sampler = DistributedSampler(dataset, 2, 0) if loader == "a rank's share" else None
    batches = DataLoader(dataset if sampler else Subset(dataset, range(3)), None, sampler=sampler)
    assert list(batches) == list(batches) == [3] * 3 and dataset.warm(0, progress=False)
    edit()
    if sampler:
        sampler.set_epoch(1)
    assert list(batches) == [5] * 3


def test_samples_from_between_two_costly_checks_stay_if_there_was_no_edit(checks):
    checks.cost_s = 10.0
    first = wrapped("a tokenizer")[0]
    assert list(first) == list(second := wrapped("a tokenizer")[0]) and second.stats().misses == 0


@pytest.mark.parametrize("cost_s", [0.001, 10.0])
def test_what_loading_keeps_writing_into_records_is_no_edit(checks, cost_s):
    def load(index):
        return records[index].setdefault("decoded", index)

    checks.cost_s, records = cost_s, [{} for _ in range(100)]
    dataset = CachedDataset(Made(load, 100))
    for _ in range(2):
        assert list(dataset) == list(range(100))
        checks.now += 100 * cost_s
    assert dataset.stats().misses == 100
