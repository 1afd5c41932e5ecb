"""The workloads, and one timed run of one of them through a real Trainer."""

import random
import time
from dataclasses import dataclass

import lightning as L
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

from lightning_dataperf import AutoPinMemory, DataTimeMonitor, WorkerTuner
from lightning_dataperf.cli.photographs import write_photographs

STEP_S = 0.005


class Storage(Dataset):
    """Each sample sleeps, as a read from a network file system does."""

    def __init__(self, length, latency_s):
        self.length, self.latency_s = length, latency_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.latency_s)
        return torch.full((3, 32, 32), float(index)), index


class Crops(Dataset):
    """The steps of torchvision's ImageFolder with RandomCrop and ToTensor."""

    def __init__(self, paths, length):
        self.paths, self.length = paths, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return to_tensor(random_crop(open_image(self.paths[index % len(self.paths)]))), index


class HeldCrops(Crops):
    """The same, but the whole image lives until the sample is done. glibc then happens to keep its memory."""

    def __getitem__(self, index):
        with Image.open(self.paths[index % len(self.paths)]) as file:
            image = file.convert("RGB")
        return to_tensor(random_crop(image)), index


def open_image(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


def random_crop(image):
    left, top = random.randrange(image.width - 256), random.randrange(image.height - 256)
    return image.crop((left, top, left + 256, top + 256))


def to_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 255


class Repeated(Dataset):
    def __init__(self, images, length):
        self.images, self.length = images, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.images[index % len(self.images)], index


@dataclass
class Workload:
    train: Dataset
    batch_size: int
    val: Dataset | None = None


def table(rows, *shape):
    return TensorDataset(torch.rand(rows, *shape), torch.arange(rows))


def write_images(folder):
    write_photographs(folder, (1280, 720), ".png")
    write_photographs(folder, (4032, 2268), ".jpg")


WORKLOADS = {
    "storage": lambda folder: Workload(Storage(20_000, 0.005), 8),
    "png": lambda folder: Workload(Crops(sorted(folder.glob("*.png")), 4000), 4),
    "jpeg": lambda folder: Workload(Crops(sorted(folder.glob("*.jpg")), 1706), 4),
    "jpeg-held": lambda folder: Workload(HeldCrops(sorted(folder.glob("*.jpg")), 1706), 4),
    "large": lambda folder: Workload(Repeated(torch.rand(256, 3, 224, 224), 64_000), 64),
    "tiny": lambda folder: Workload(table(16_000, 8), 16),
    "epochs": lambda folder: Workload(Storage(160, 0.002), 8, val=Storage(40, 0.002)),
}


class Accelerator(L.LightningModule):
    """Sleeps through each step, which leaves the cores free as a fast accelerator does."""

    def __init__(self, seconds):
        super().__init__()
        self.automatic_optimization = False
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seconds, self.began, self.ends = seconds, time.perf_counter(), []

    def training_step(self, batch, batch_index):
        time.sleep(STEP_S)
        self.ends.append(time.perf_counter() - self.began)
        self.trainer.should_stop = self.ends[-1] >= self.seconds

    def validation_step(self, batch, batch_index):
        time.sleep(STEP_S)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def quiet_trainer(**options):
    plain = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(accelerator="cpu", enable_model_summary=False, **plain, **options)


def measure(workload, folder, seconds, make_loader, tuned):
    """Training steps a second: over the whole run from the call to `fit`, and over its second half."""
    train = make_loader(workload.train, workload.batch_size, True)
    val = None if workload.val is None else make_loader(workload.val, workload.batch_size, False)
    tuner = WorkerTuner()
    callbacks = [DataTimeMonitor(folder), tuner, AutoPinMemory()] if tuned else []
    trainer = quiet_trainer(max_epochs=-1, callbacks=callbacks)
    model = Accelerator(seconds)
    trainer.fit(model, train, val)
    ends = model.ends
    late = [end for end in ends if end >= ends[-1] / 2]
    settled = [decision.workers for decision in tuner.decisions if decision.loader == "train"]
    return {
        "whole": len(ends) / ends[-1],
        "steady": (len(late) - 1) / (late[-1] - late[0]) if len(late) > 1 else 0.0,
    } | ({"workers": settled[-1]} if settled else {})
