"""Jobs where tuning has little to gain, or is easily misled, against the stock loader with the same arguments.

Run it in the library tier's environment, which has TorchIO and rasterio. Name jobs as arguments to run only those.

Each job is a plain loop under `TunedLoader`.
"""

import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import torch
import torchio
from harness import apart, mark, print_table
from torch.utils.data import DataLoader

from lightning_dataperf import TunedLoader

REPEATS = 3


class Samples:
    def __init__(self, length, asleep_s=0.0, products=0):
        self.length, self.asleep_s, self.products, self.rows = length, asleep_s, products, torch.rand(1024, 32)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.asleep_s:
            time.sleep(self.asleep_s)
        sum(number * number for number in range(self.products))
        return self.rows[index % 1024], index


class InMemory(Samples):
    def __getitem__(self, index):
        return self.rows[index % 1024], index


class Windows:
    """Of open rasters. GDAL keeps the blocks that it has decoded."""

    def __init__(self, folder):
        self.rasters = [rasterio.open(path) for path in sorted(folder.glob("*.tif"))]

    def __len__(self):
        return 8 * 64

    def __getitem__(self, index):
        top, left = (256 * each for each in divmod(index // 8, 8))
        return self.rasters[index % 8].read(window=((top, top + 128), (left, left + 128)))


def write_rasters(folder):
    layout = {"width": 2048, "height": 2048, "count": 3, "dtype": "uint16", "compress": "lzw", "tiled": True}
    for number in range(8):
        with rasterio.open(folder / f"{number}.tif", "w", "GTiff", **layout) as file:
            file.write(np.random.default_rng(number).integers(0, 200, (3, 2048, 2048), np.uint16))


def queue():
    image = partial(torch.rand, 1, 64, 64, 64)
    subjects = [torchio.Subject(image=torchio.ScalarImage(tensor=image())) for _ in range(32)]
    dataset = torchio.SubjectsDataset(subjects, torchio.RandomBlur())
    return torchio.SubjectsLoader(torchio.Queue(dataset, 64, 8, torchio.UniformSampler(16)), batch_size=4)


def spin():
    while True:
        pass


def epochs_s(make, tuned, epochs, step_s, busy=0):
    others = [multiprocessing.get_context("fork").Process(target=spin, daemon=True) for _ in range(busy)]
    for each in others:
        each.start()
    torch.manual_seed(0)
    loader, began = make(), time.perf_counter()
    loader = TunedLoader(loader) if tuned else loader
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step_s)
    seconds = time.perf_counter() - began
    for each in others:
        each.kill()
    return seconds


def first_batch_s(workers, tuned):
    loader, began = DataLoader(Samples(64, 0.5), 4, num_workers=workers), time.perf_counter()
    next(batches := iter(TunedLoader(loader) if tuned else loader))
    seconds = time.perf_counter() - began
    del batches
    return seconds


def accumulating(tuned):
    """The wait, and the most workers. Each batch sleeps 20 ms, and each has 30 ms of the step."""
    optimiser, waited_s = torch.optim.SGD([torch.zeros(1, requires_grad=True)]), 0.0
    loader = DataLoader(Samples(10**6, 0.005), 4)
    batches = iter(loader := TunedLoader(loader) if tuned else loader)
    for _ in range(30 if tuned else 5):
        began = time.perf_counter()
        group = list(itertools.islice(batches, 16))
        waited_s += time.perf_counter() - began
        time.sleep(0.03 * len(group))
        optimiser.step()
    return waited_s / (30 if tuned else 5), max((each.workers for each in getattr(loader, "decisions", ())), default=0)


def pairs(function, *arguments, **options):
    """Ours and the stock loader's, in turn."""
    return [[apart(function, *arguments, tuned, **options) for tuned in (True, False)] for _ in range(REPEATS)]


def time_row(name, make, **options):
    ratio = statistics.median(ours / stock for ours, stock in pairs(epochs_s, make, **options))
    return [name, f"{ratio:.2f}× its time{mark(ratio <= 1.1)}", "1.1× at most"], ratio <= 1.1


def busy_loader():
    return DataLoader(Samples(1600, products=60_000), 8, num_workers=2)


def raster_loader(folder):
    return DataLoader(Windows(folder), 8, shuffle=True)


def in_memory_loader():
    return DataLoader(InMemory(32 * 400), 32, shuffle=True)


def rows(folder, names):
    if "busy" in names:
        yield time_row("Beside two busy processes", busy_loader, epochs=2, step_s=0.003, busy=2)
    if "torchio" in names:
        yield time_row("TorchIO's `Queue`", queue, epochs=5, step_s=0.003)
    if "rasterio" in names:
        apart(write_rasters, folder)
        yield time_row("Open rasterio handles", partial(raster_loader, folder), epochs=10, step_s=0.003)
    if "accumulating" in names:
        (ours_s, workers), (stock_s, _) = (apart(accumulating, tuned) for tuned in (True, False))
        met = workers <= 6 and ours_s <= stock_s / 4
        result = f"{workers} workers at most, {1 - ours_s / stock_s:.0%} of the wait gone{mark(met)}"
        yield ["Accumulating 16 batches", result, "6 at most, 75%"], met
    for workers in (0, 2) if "first" in names else ():
        later_s = apart(first_batch_s, workers, True) - apart(first_batch_s, workers, False)
        result = f"{later_s:.1f} s later{mark(later_s <= 2)}"
        yield [f"First batch, samples of 0.5 s, `num_workers={workers}`", result, "2 s at most"], later_s <= 2
    if "memory" in names:
        rate = statistics.median(
            stock / ours for ours, stock in pairs(epochs_s, in_memory_loader, epochs=2, step_s=0.003)
        )
        yield (
            ["In-memory samples, no workers, 3 ms step", f"{rate:.2f}× its rate{mark(rate >= 0.97)}", "0.97×"],
            rate >= 0.97,
        )


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["busy", "torchio", "rasterio", "accumulating", "first", "memory"]
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if print_table(["Job", "Result", "Target"], rows(Path(scratch), chosen)) else 1)
