"""Training runs with one known cause each, and healthy ones. The tests and the benchmark share them.

A comment of the form `# culprit: NAME` marks the line that a finding must name.
"""

import os
import random
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, default_collate

from lightning_dataperf import WorkerTuner
from tests import support

SLOW_INDICES = (37, 101, 170, 233)


def write_pictures(folder):
    noise = np.random.default_rng(0).integers(0, 255, (90, 160, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((1280, 720)).save(folder / "photo.png")
    Image.fromarray(noise).resize((2560, 1440)).save(folder / "photo.jpg", quality=92)


def load_image(path):
    with Image.open(path) as image:
        return image.convert("RGB")  # culprit: decode


def busy(seconds):
    """Plain Python that takes this much CPU time on any machine."""
    until = time.thread_time() + seconds
    while time.thread_time() < until: sum(range(200))  # fmt: skip # noqa: E701 # culprit: busy


class Samples(Dataset):
    def __init__(self, length, load=None):
        self.length, self.load = length, load

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.load:
            self.load(index)
        return torch.zeros(4)


class Pictures(Samples):
    def __init__(self, length, path):
        super().__init__(length)
        self.path = path

    def __getitem__(self, index):
        return torch.from_numpy(np.array(load_image(self.path).crop((0, 0, 32, 32))))


class Remote(Samples):
    """Each read waits for a reply that takes its time, as from a network file system."""

    def __getitem__(self, index):
        near, far = socket.socketpair()
        with near, far:
            threading.Timer(0.02, far.send, [b"x"]).start()
            near.recv(1)  # culprit: recv
        return torch.zeros(4)


def read_slowly(index):
    time.sleep(0.01)  # culprit: sleep


def read_quickly(index):
    time.sleep(0.002)


def augment(index):
    busy(0.01)


def stall_rarely(index):
    time.sleep(0.4 if index in SLOW_INDICES else 0.0005)  # culprit: stall


def read_ever_more_slowly(index):
    time.sleep(0.001 + index * 0.0003)  # culprit: growing


def multiply(index):
    matrix = np.ones((500, 500))
    for _ in range(4):
        matrix @ matrix  # culprit: multiply


def start_many_threads(worker):
    import threadpoolctl

    threadpoolctl.threadpool_limits(4 * os.cpu_count(), "blas")


def confine(worker):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def connect(worker):
    time.sleep(0.4)  # culprit: connect


def collate_slowly(samples):
    busy(0.03)
    return default_collate(samples)


class Stream(IterableDataset):
    def __iter__(self):
        for index in range(200):
            read_slowly(index)
            yield torch.zeros(4)


class Scattered(Samples):
    """Each of a batch's tensors crosses from a stock worker in a shared-memory file of its own."""

    def __getitem__(self, index):
        return dict.fromkeys(map(str, range(100)), index)


class Balancing(Sampler):
    def __len__(self):
        return 40

    def __iter__(self):
        busy(0.3)
        return iter(random.sample(range(40), 40))


class Hoarding(Samples):
    def __init__(self, length):
        super().__init__(length)
        self.kept = []

    def __getitem__(self, index):
        self.kept.append(np.ones(1 << 18))
        return torch.zeros(4)


class Preloaded(Samples):
    """Decodes pictures for two seconds at the start, on a pool of threads."""

    def __init__(self, path):
        super().__init__(80)
        self.sizes, until = [], time.monotonic() + 2
        with ThreadPoolExecutor(2) as pool:
            while time.monotonic() < until:
                self.sizes += pool.map(lambda _: load_image(path).size, range(40))


class Model(pl.LightningModule):
    """Sleeps through each step, which leaves the cores free as an accelerator does."""

    def __init__(self, step_s=0.003):
        super().__init__()
        self.weight, self.step_s = torch.nn.Parameter(torch.zeros(1)), step_s

    def forward(self, batch):
        time.sleep(self.step_s)
        return self.weight.sum()

    def training_step(self, batch, batch_index):
        return self(batch)

    def validation_step(self, batch, batch_index):
        time.sleep(self.step_s)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Normalising(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        time.sleep(0.04)  # culprit: hook
        return batch


class Preloading(pl.LightningDataModule):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def setup(self, stage):
        self.dataset = Preloaded(self.path)

    def train_dataloader(self):
        return DataLoader(self.dataset, 4)


class SlowCallback(pl.Callback):
    def on_train_batch_start(self, *args):
        time.sleep(0.02)

    on_train_batch_end = on_train_batch_start


@dataclass
class Job:
    data: object
    model: Model = field(default_factory=Model)
    val: DataLoader | None = None
    epochs: int = 1
    callbacks: tuple = ()

    def fit(self, *callbacks, **options):
        trainer = support.trainer(*callbacks, *self.callbacks, max_epochs=self.epochs, **options)
        trainer.fit(self.model, self.data, self.val)
        return trainer


@dataclass
class Case:
    job: Callable[[Path], Job]
    code: str
    culprit: str | None = None
    stage: str | None = None
    call: str | None = None
    advice: str = ""
    """How the advice begins. Without it, there must be none."""

    @property
    def where(self):
        """The end of the `where` that the finding must have."""
        lines = Path(__file__).read_text().splitlines()
        number = next(number for number, line in enumerate(lines) if line.endswith(f"# culprit: {self.culprit}"))
        function = next(line for line in lines[number::-1] if line.lstrip().startswith("def "))
        return f"planted.py:{number + 1} {function.split()[1].partition('(')[0]}"


def loader(dataset, workers=0, **options):
    return DataLoader(dataset, 4, num_workers=workers, **options)


CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
FEW = min(CORES, 2)

CAUSES = {
    "PNG decoding in the main process": Case(
        lambda folder: Job(loader(Pictures(80, folder / "photo.png"))),
        *("cpu_bound", "decode", "decode", "PIL.Image.Image.convert", "Add `WorkerTuner()`"),
    ),
    "JPEG decoding in stock workers": Case(
        lambda folder: Job(loader(Pictures(160, folder / "photo.jpg"), FEW)),
        *("cpu_bound", "decode", "decode", "PIL.Image.Image.convert"),
    ),
    "JPEG decoding in our workers": Case(
        lambda folder: Job(loader(Pictures(240, folder / "photo.jpg")), callbacks=(WorkerTuner(FEW, FEW),)),
        *("cpu_bound", "decode", "decode", "PIL.Image.Image.convert"),
    ),
    "a Python transform in stock workers": Case(
        lambda folder: Job(loader(Samples(320, augment), FEW)), "cpu_bound", "busy", "transform"
    ),
    "a slow collate_fn": Case(
        lambda folder: Job(loader(Samples(200), collate_fn=collate_slowly)),
        "cpu_bound",
        "busy",
        "collate",
        advice="Add `WorkerTuner()`",
    ),
    "slow storage in the main process": Case(
        lambda folder: Job(loader(Samples(160, read_slowly))),
        *("io_bound", "sleep", "read", "time.sleep", "Add `WorkerTuner()`"),
    ),
    "a slow server, from stock workers": Case(
        lambda folder: Job(loader(Remote(200), 2)),
        "io_bound",
        "recv",
        "read",
        "near.recv",
        "Add `WorkerTuner()`",
    ),
    "slow storage under an IterableDataset": Case(
        lambda folder: Job(loader(Stream())), "io_bound", "sleep", "read", "time.sleep"
    ),
    "slow storage in validation alone": Case(
        lambda folder: Job(loader(Samples(200)), val=loader(Samples(160, read_slowly))),
        "io_bound",
        "sleep",
        "read",
        advice="Add `WorkerTuner()`",
    ),
    "a slow batch-transfer hook": Case(
        lambda folder: Job(loader(Samples(160)), Normalising()), "transfer_bound", "hook", "transfer", "time.sleep"
    ),
    "a hundred tensors a batch, from stock workers": Case(
        lambda folder: Job(loader(Scattered(120), FEW)),
        "transfer_bound",
        stage="transport",
        advice="Add `FastLoading()`",
    ),
    "workers that start again each epoch": Case(
        lambda folder: Job(loader(Samples(40), 2, worker_init_fn=connect), epochs=5),
        *("epoch_start", "connect", "start", "time.sleep", "Pass `persistent_workers=True`"),
    ),
    "a sampler that is slow to start": Case(
        lambda folder: Job(loader(Samples(40), sampler=Balancing()), epochs=5),
        *("epoch_start", "busy", "sampler"),
    ),
    "four slow samples, in the main process": Case(
        lambda folder: Job(loader(Samples(280, stall_rarely), shuffle=True)), "slow_samples", "stall", "read"
    ),
    "four slow samples, in stock workers": Case(
        lambda folder: Job(loader(Samples(280, stall_rarely), 2)), "slow_samples", "stall", "read"
    ),
    "reads that get ever slower": Case(
        lambda folder: Job(loader(Samples(120, read_ever_more_slowly))),
        "slowing_down",
        "growing",
        "read",
    ),
    "decoding everything in setup": Case(
        lambda folder: Job(Preloading(folder / "photo.jpg")),
        *("slow_startup", "decode", "decode", "PIL.Image.Image.convert"),
    ),
    "workers confined to one core": Case(
        lambda folder: Job(loader(Samples(240, augment), 3, worker_init_fn=confine)), "one_core", "busy"
    ),
    "a BLAS thread pool in each worker": Case(
        lambda folder: Job(loader(Samples(16, multiply), 2, worker_init_fn=start_many_threads)),
        *("thread_oversubscription", "multiply"),
    ),
    "a list that grows in each worker": Case(
        lambda folder: Job(loader(Hoarding(200), 1), Model(0.06)), "worker_memory"
    ),
}

HEALTHY = {
    "data in memory": Case(lambda folder: Job(loader(Samples(160)), Model(0.04)), "compute_bound"),
    "decoding that workers hide": Case(
        lambda folder: Job(loader(Pictures(48, folder / "photo.png"), 2), Model(0.25)), "compute_bound"
    ),
    "slow storage that workers hide": Case(
        lambda folder: Job(loader(Samples(160, read_slowly), 4), Model(0.04)), "compute_bound"
    ),
    "a slow callback": Case(lambda folder: Job(loader(Samples(160)), callbacks=(SlowCallback(),)), "compute_bound"),
    "short epochs with persistent workers": Case(
        lambda folder: Job(loader(Samples(40, read_quickly), 2, persistent_workers=True), Model(0.05), epochs=4),
        "compute_bound",
    ),
}
