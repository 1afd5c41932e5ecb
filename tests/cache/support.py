"""Datasets that say when they are read, in any process."""

import os
import time
from pathlib import Path

import numpy as np
from torch.utils.data import Dataset

from lightning_dataperf import CachedDataset

SMALL, LARGE = 8, 600
"""Sides of arrays that go into the pack, and into files of their own."""


def note_load(index):
    with open("loads.txt", "a") as file:
        file.write(f"{index} {os.getpid()}\n")


def loads(column=0):
    """The indices that were loaded since the last call, in order of size. An instance's first hit is among them."""
    log = Path("loads.txt")
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return sorted(int(line.split()[column]) for line in lines)


def write_arrays(count=6, side=SMALL):
    paths = [f"{index}.npy" for index in range(count)]
    for index, path in enumerate(paths):
        np.save(path, expected(index, side))
    return paths


def expected(index, side=SMALL):
    return np.random.default_rng(index).integers(0, 255, (side, side), np.uint8)


class Arrays(Dataset):
    def __init__(self, paths, offset=0, delay_s=0.0):
        self.paths, self.offset, self.delay_s = paths, offset, delay_s

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        note_load(index)
        time.sleep(self.delay_s)
        return np.load(self.paths[index]) + np.uint8(self.offset)


class Made(Dataset):
    def __init__(self, make, length=2):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def cached(paths, **options):
    return CachedDataset(Arrays(paths), **{"files": "paths", "cache_dir": "cache", **options})


def all_right(samples, side=SMALL):
    return all(np.array_equal(np.squeeze(sample), expected(index, side)) for index, sample in enumerate(samples))


def stored_files():
    return [path for path in Path("cache").rglob("*") if path.is_file()]
