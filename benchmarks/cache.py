"""CachedDataset beside no cache, and beside a thread-pool preload into each rank's memory.

A real Trainer has an empty step and batches of 8. A sample is one 4032x2268 JPEG or two 720p PNGs, as PIL images,
cropped at random to 256 pixels of `uint8`. Each side has the better of 0 and 2 persistent workers. `mallopt` is a
loader whose workers keep their freed memory, as ours do.

The first step is timed from building a dataset of 400 JPEGs or 800 pairs, with no workers. An epoch has 160 samples.
Memory is the growth in PSS of four processes that each hold 80 samples with all their pages read.
"""

import gc
import multiprocessing
import os
import random
import shutil
import statistics
import time
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

import lightning as L
import numpy as np
import psutil
import torch
from harness import apart, mark
from monitor import Empty
from torch.utils.data import DataLoader, Dataset
from workloads import open_image, quiet_trainer

from lightning_dataperf import CachedDataset
from lightning_dataperf.process import child

BATCH_SIZE, RANKS, SIDE, EPOCH_SAMPLES = 8, 4, 256, 160
WORKERS = (0, os.cpu_count())


@dataclass
class Case:
    suffix: str
    pictures: int
    """To a sample."""
    samples: int
    """For the first step, which is all that depends on their number. The other figures take `EPOCH_SAMPLES`."""
    later_target: float

    def paths(self, folder):
        """Copies of the eight photographs, each a file of its own."""
        originals = sorted(folder.glob(f"*{self.suffix}"))
        (folder / "copies").mkdir(exist_ok=True)
        copies = [
            shutil.copy(originals[number % len(originals)], folder / "copies" / f"{number}{self.suffix}")
            for number in range(self.samples * self.pictures)
        ]
        return [copies[first : first + self.pictures] for first in range(0, len(copies), self.pictures)]


CASES = {"JPEGs": Case(".jpg", 1, 400, 50), "PNG pairs": Case(".png", 2, 800, 20)}


class Pictures(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return [open_image(path) for path in self.paths[index]]


def crop(pictures):
    left, top = (random.randrange(extent - SIDE) for extent in pictures[0].size)
    return [torch.from_numpy(np.array(each.crop((left, top, left + SIDE, top + SIDE)))) for each in pictures]


class Cropped(Dataset):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return crop(self.source[index])


def build(way, paths, folder):
    pictures = Pictures(paths)
    if way == "preload":
        with ThreadPool(os.cpu_count()) as pool:
            return Cropped(pool.map(pictures.__getitem__, range(len(pictures))))
    return CachedDataset(pictures, crop, "paths", cache_dir=folder / "cache") if way == "ours" else Cropped(pictures)


class Epochs(L.Callback):
    def __init__(self):
        self.ends = []

    def on_train_epoch_end(self, trainer, pl_module):
        self.ends.append(time.perf_counter())


def fit(way, paths, folder, workers, epochs, steps=-1):
    """Seconds from building the dataset to the first step and to the first epoch's end, and for a later epoch."""
    if way == "none, memory kept":
        child.keep_large_allocations()
    model, trainer = Empty(), quiet_trainer(max_epochs=epochs, max_steps=steps, callbacks=[ends := Epochs()])
    began = time.perf_counter()
    dataset = build(way, paths, folder)
    trainer.fit(model, DataLoader(dataset, BATCH_SIZE, True, num_workers=workers, persistent_workers=workers > 0))
    later_s = statistics.median(np.diff(ends.ends)) if epochs > 1 else None
    return {"step": model.starts[0] - began, "first": ends.ends[0] - began, "later": later_s}


def drop_from_page_cache(folder):
    os.sync()
    for path in folder.rglob("*.sample"):
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(paths, folder):
    seen = {(f"{way}, all", 0): apart(fit, way, paths, folder, 0, 1, 1) for way in ("ours", "preload")}
    paths = paths[:EPOCH_SAMPLES]
    for workers in WORKERS:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        for way, epochs in (("none", 1), ("none, memory kept", 1), ("ours", 6)):
            os.sync()
            seen[way, workers] = apart(fit, way, paths, folder, workers, epochs)
        os.sync()
        seen["later run", workers] = apart(fit, "ours", paths, folder, workers, 1)
        drop_from_page_cache(folder)
        seen["cold run", workers] = apart(fit, "ours", paths, folder, workers, 1)
    shutil.rmtree(folder / "cache")
    seen["preload", 0] = apart(fit, "preload", paths, folder, 0, 6)
    return seen


def held_bytes(way, paths, folder):
    """What four ranks' proportional memory grows by, while each holds every sample with all its pages read."""

    def rank():
        torch.set_num_threads(1)
        stages.wait(), stages.wait()
        dataset = build(way, paths, folder)
        if way == "ours":
            dataset.transform = None
            dataset.warm(workers=0, progress=False)
        held = list(dataset if way == "ours" else dataset.source)
        for pictures in held:
            for picture in pictures:
                picture.getextrema()
        stages.wait(), stages.wait()

    gc.freeze()
    context = multiprocessing.get_context("fork")
    stages, sizes = context.Barrier(RANKS + 1), []
    ranks = [context.Process(target=rank) for _ in range(RANKS)]
    for process in ranks:
        process.start()
    for _ in range(2):
        stages.wait(600)
        sizes.append(sum(psutil.Process(process.pid).memory_full_info().pss for process in ranks))
        stages.wait()
    for process in ranks:
        process.join()
    return sizes[1] - sizes[0]


def rows(folder, repeats):
    for name, case in CASES.items():
        paths = case.paths(folder)
        rounds = [one_round(paths, folder) for _ in range(repeats)]

        def best(way, figure, only=WORKERS, rounds=rounds):
            settings = [setting for setting in rounds[0] if setting[0] == way and setting[1] in only]
            return min(statistics.median(seen[setting][figure] for seen in rounds) for setting in settings)

        def row(label, ours_s, peer_s, target=None, slower=False, name=name):
            ratio = ours_s / peer_s if slower else peer_s / ours_s
            met = target is None or (ratio <= target if slower else ratio >= target)
            result = f"{ratio:.2f}× the time" if slower else f"{ratio:.3g}× faster"
            return [name, label, f"{ours_s:.3g} s", f"{peer_s:.3g} s", result + mark(met), f"{target or '-'}"], met

        plain_s = best("none", "first")
        yield row("First step, against the preload", best("ours, all", "step"), best("preload, all", "step"), 20)
        yield row("First epoch, against no cache", best("ours", "first"), plain_s, 1.25, slower=True)
        yield row(
            "The same, with no workers", best("ours", "first", [0]), best("none", "first", [0]), 1.25, slower=True
        )
        yield row("The same, against `mallopt`", best("ours", "first"), best("none, memory kept", "first"), slower=True)
        yield row("Later epochs, against no cache", best("ours", "later"), plain_s, case.later_target)
        yield row("A later run, against no cache", best("later run", "first"), plain_s, case.later_target)
        yield row("The same, from a cold disk", best("cold run", "first"), plain_s)
        yield row("Later epochs, against the preload", best("ours", "later"), best("preload", "later"), slower=True)
        few = paths[: EPOCH_SAMPLES // 2]
        one_copy = sum(4 * picture.width * picture.height for picture in Pictures(few)[0]) * len(few)
        ours, theirs = (apart(held_bytes, way, few, folder) / one_copy for way in ("ours", "preload"))
        shutil.rmtree(folder / "cache")
        cells = [f"{ours:.2f} copies{mark(ours <= 1.2)}", f"{theirs:.2f} copies", f"{theirs / ours:.1f}× less", "1.2"]
        yield [name, "Memory of four ranks, against the preload", *cells], ours <= 1.2
