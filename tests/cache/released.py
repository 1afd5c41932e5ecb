"""Datasets whose caches release 0.3.0 wrote into tests/stored. Each must go on hitting.

A cache's name is a digest of this code and of this module's name. So never edit or move what is here: add to it.
"""

import argparse
import collections
import dataclasses
import functools
import logging
import multiprocessing
import re
import sqlite3
import threading
import types
import weakref
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import Dataset

SIDE, LOADED, CALLS, LAST = 3, [], 0, None
STATS = types.SimpleNamespace(loads=0)


class Plain(Dataset):
    def __init__(self, value=1):
        self.value = value

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return index * SIDE


class Calling(Plain):
    def __getitem__(self, index):
        return self.value(index)


class Wrapping(Plain):
    def __getitem__(self, index):
        return self.value[index]


class Counting(Plain):
    everywhere = 0

    def __init__(self):
        self.calls, self.log, self.each, self.last = 0, [], collections.Counter(), None
        self.shared, self.stats = multiprocessing.Value("i"), types.SimpleNamespace(hits=0)

    def __getitem__(self, index):
        self.calls += 1
        self.each[index] += 1
        self.stats.hits += 1
        type(self).everywhere += 1
        self.log.append(index)
        self.last = index % len(self)
        with self.shared.get_lock():
            self.shared.value += 1
        return index

    def summary(self):
        return self.calls, self.shared.value, self.stats.hits


class CountingInGlobals(Plain):
    def __getitem__(self, index):
        global CALLS, LAST
        CALLS += 1
        STATS.loads += 1
        LOADED.append(index)
        LAST = index
        return index


class CountingTransform:
    def __init__(self):
        self.calls, self.scale = 0, 2

    def __call__(self, index):
        self.calls += 1
        return index * self.scale


class WithUnusedEpoch(Plain):
    def __init__(self):
        self.epoch, self.handle = 0, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index + getattr(self, "offset", 0) + super(WithUnusedEpoch, self).__getitem__(index)  # noqa: UP008


class WithSharedSetting(Plain):
    def __getitem__(self, index):
        return self.value.value


class Module(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.side, self.batch_size = 5, 32

    def load(self, index):
        return self.side + index


@dataclasses.dataclass
class Record:
    path: str
    box: list


def counting_closure():
    calls, log = 0, []

    def load(index):
        nonlocal calls
        calls += 1
        log.append(index)
        return index

    return load


def with_a_back_reference():
    dataset = Plain()
    dataset.value = types.SimpleNamespace(parent=weakref.ref(dataset))
    return dataset


DATASETS = {
    "plain": Plain,
    "settings": lambda: Plain([argparse.Namespace(size=2), {"a": {1, 2}}, Path("a"), re.compile("b"), torch.int8]),
    "arrays": lambda: Plain([np.arange(5, dtype="<i4"), torch.ones(2)]),
    "long-lists": lambda: Plain([[f"{n}.jpg" for n in range(999)], [{"box": [n]} for n in range(99)]]),
    "records": lambda: Plain([Record(str(n), [n]) for n in range(99)]),
    "c-objects": lambda: Plain([collections.deque([1]), bytearray(b"a"), collections.OrderedDict(a=1)]),
    "no-settings": lambda: Plain(
        [threading.Lock(), threading.Event(), logging.getLogger("a"), np.random.default_rng()]
    ),
    "back-reference": with_a_back_reference,
    "function": lambda: Calling(functools.partial(lambda scale, index, shift=1: index * scale + shift, 2)),
    "datamodule": lambda: Calling(Module().load),
    "shared-setting": lambda: WithSharedSetting(multiprocessing.Value("i", 4)),
    "unused-epoch": WithUnusedEpoch,
    "counters": Counting,
    "wrapped-counters": lambda: Wrapping(Counting()),
    "global-counters": CountingInGlobals,
    "closure-counters": lambda: Calling(counting_closure()),
    "transform-counter": lambda: Calling(CountingTransform()),
    "trusted": lambda: Plain(sqlite3.connect(":memory:")),
}
