"""What the check costs, and what the fixed placement gains. Run as a script, it times the library tier's datasets.

Inspection is the scan and the check: how much later than the stock loader's the first batch comes, both with one
forked worker. The target is 0.2 s plus three batches' loads. The fixed placement loads an `IterableDataset` of
64x3x224x224 floats for a 5 ms step, at the stock loader's worker count.
"""

import hashlib
import itertools
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import workloads
from harness import apart, mark, print_table
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_dataperf import TunedLoader
from lightning_dataperf.loader import wrappers

INSPECTION_S, INSPECTION_LOADS = 0.2, 3
FIXED_TARGET = 2.5
INSPECTION_HEADER = ["Dataset", "A batch's load", "Inspection", "Target"]


class Paths(Dataset):
    """A million (path, label) pairs, as `ImageFolder` holds them."""

    def __init__(self):
        self.samples = [(f"train/{number // 1000:04}/{number:07}.jpg", number // 1000) for number in range(10**6)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return torch.rand(3, 32, 32) + len(path), label


class Stream(IterableDataset):
    def __init__(self):
        self.images = torch.rand(256, 3, 224, 224)

    def __iter__(self):
        return (self.images[index] for _ in itertools.count() for index in torch.randperm(256).tolist())


def sampling(loader):
    return (
        {"batch_sampler": loader.batch_sampler}
        if loader.batch_sampler is not None
        else {"sampler": loader.sampler, "batch_size": None}
    )


def load_s(make):
    loader = make()
    batches = iter(DataLoader(loader.dataset, collate_fn=loader.collate_fn, **sampling(loader)))
    next(batches)
    began = time.perf_counter()
    count = len(list(itertools.islice(batches, 3)))
    return (time.perf_counter() - began) / count


def first_batch_s(make, tuned):
    loader = make()
    loader.num_workers, loader.prefetch_factor = 1, 2
    began = time.perf_counter()
    batches = iter(wrapped := TunedLoader(loader, 1, 1) if tuned else loader)
    next(batches)
    seconds = time.perf_counter() - began
    assert not tuned or not [decision for decision in wrapped.decisions if decision.workers != 1]
    return seconds


def inspection_row(name, make, repeats):
    """How much later than the stock loader's the first batch comes, both with one worker."""
    load = apart(load_s, make)
    extra_s = statistics.median(
        apart(first_batch_s, make, True) - apart(first_batch_s, make, False) for _ in range(2 * repeats + 1)
    )
    target_s = INSPECTION_S + INSPECTION_LOADS * load
    cells = [name, f"{load * 1e3:.0f} ms", f"{extra_s * 1e3:.0f} ms{mark(extra_s <= target_s)}"]
    return [*cells, f"{target_s * 1e3:.0f} ms"], extra_s <= target_s


def loader_of(name, folder):
    if name == "paths":
        return DataLoader(Paths(), 64, shuffle=True)
    workload = workloads.WORKLOADS[name](folder)
    return DataLoader(workload.train, workload.batch_size, shuffle=True)


def inspection_rows(folder, repeats):
    for name, label in (("paths", "A million paths"), ("jpeg", "`jpeg`"), ("large", "`large`")):
        yield inspection_row(label, partial(loader_of, name, folder), repeats)


def stream_rate(tuned, workers, seconds):
    torch.manual_seed(0)
    stock = DataLoader(Stream(), 64, num_workers=workers)
    batches = iter(TunedLoader(stock) if tuned else stock)
    digest = hashlib.sha256()
    for batch in itertools.islice(batches, 20):
        digest.update(batch.numpy())
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        next(batches)
        time.sleep(workloads.STEP_S)
        count += 1
    return count / (time.perf_counter() - began), digest.hexdigest()


def rows(folder, options):
    for workers in (1, 2):
        runs = [
            [apart(stream_rate, tuned, workers, options.seconds) for tuned in (True, False)]
            for _ in range(options.repeats)
        ]
        ratio = statistics.median(ours[0] / stock[0] for ours, stock in runs)
        equal = all(ours[1] == stock[1] for ours, stock in runs)
        met = equal and ratio >= FIXED_TARGET
        result = f"{ratio:.1f}×, {'equal' if equal else 'different'} bytes{mark(met)}"
        yield [f"Fixed placement against stock, `num_workers={workers}`", result, "2.5×"], met


def library_rows(folder, repeats):
    from tests.libraries import cases, files

    apart(files.write_all, folder)
    for case in cases.CASES:
        if isinstance(case, cases.LoaderCase) and case.placement is cases.ELASTIC and not case.faults:
            yield inspection_row(case.name, partial(library_loader, cases.CASES.index(case), folder), repeats)


def library_loader(number, folder):
    """For a wrapper or subclass, a plain loader of the same parts, since some start loading as they are built."""
    from tests.libraries import cases

    loader = cases.CASES[number].loader(folder)
    if wrappers.is_bare(loader):
        return loader
    (inner,) = wrappers.inner_loaders(loader)
    return DataLoader(inner.dataset, collate_fn=inner.collate_fn, **sampling(inner))


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent.parent))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if print_table(INSPECTION_HEADER, library_rows(Path(scratch), 1)) else 1)
