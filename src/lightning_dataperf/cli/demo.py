"""`dataperf demo`: everyday pictures, stock and fast; then large photographs, stock, tuned and cached."""

import contextlib
import datetime
import hashlib
import logging
import random
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
import torch
import xxhash
from PIL import Image, ImageFilter
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

from lightning_dataperf.callbacks.auto_pin_memory import AutoPinMemory
from lightning_dataperf.callbacks.data_time_monitor import DataTimeMonitor
from lightning_dataperf.callbacks.decode_cache import DecodeCache
from lightning_dataperf.callbacks.fast_loading import FastLoading
from lightning_dataperf.callbacks.worker_tuner import WorkerTuner
from lightning_dataperf.cli.photographs import decode, write_everyday_pictures
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.records import LoopReport
from lightning_dataperf.report.schema import Finding
from lightning_dataperf.util import folders
from lightning_dataperf.util.log import count, duration, table

labels.user_modules.add(__name__)

_CLASSES, _BATCH_SIZE, _SIDE = 8, 8, 48
_SAMPLES = 50_000
_REPORTS = "lightning_logs/demo"
_EVERYDAY_PICTURES, _EVERYDAY_BATCH_SIZE, _EVERYDAY_SIDE, _EVERYDAY_WORKERS = 256, 32, 224, 2
_EVERYDAY_EPOCHS_A_SECOND = 0.6


class PicturePatches(Dataset[tuple[torch.Tensor, int]]):
    """A patch of a picture, and which picture it came from. The key names both, so runs can be compared."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, key: tuple[int, int]) -> tuple[torch.Tensor, int]:
        index, patch = key
        image, place = decode(self.paths[index]), random.Random(patch)
        side = max(min(image.size) // 3, 1)
        left, top = place.randint(0, image.width - side), place.randint(0, image.height - side)
        image = image.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side), reducing_gap=2.0)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, index % _CLASSES


class AugmentedPictures(Dataset[tuple[torch.Tensor, int]]):
    """A random crop, flip, rotation and blur of each picture, as ImageNet's recipes have them."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = decode(self.paths[index])
        width, height = (side * random.uniform(0.5, 1) for side in image.size)
        left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
        image = image.resize((_EVERYDAY_SIDE, _EVERYDAY_SIDE), box=(left, top, left + width, top + height))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        image = image.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255, index % _CLASSES


class Classifier(pl.LightningModule):
    """A small network that also hashes every batch that it sees."""

    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())
            for inputs, outputs in ((3, 16), (16, 32), (32, 64))
        ]
        self.net = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, _CLASSES))
        self.seen = xxhash.xxh3_64()
        self.losses: list[float] = []

    def training_step(self, batch: list[torch.Tensor], batch_index: int) -> torch.Tensor:
        for part in batch:
            self.seen.update(part.cpu().contiguous().numpy().data)
        stride = -(-batch[0].shape[-1] // _SIDE)  # So that a CPU steps as quickly as an accelerator would.
        loss = nn.functional.cross_entropy(self.net(batch[0][..., ::stride, ::stride]), batch[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


class _DemoRun(NamedTuple):
    """The timings of one training run, and the hashes that show whether it matches the others."""

    loop: LoopReport
    cause: Finding | None
    total_s: float
    losses: list[float]
    samples: str
    weights: str


def run(paths: list[Path], seconds: float, everyday: bool) -> int:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    return (_everyday(seconds) if everyday else 0) or _photographs(paths, seconds)


def _everyday(seconds: float) -> int:
    def loader() -> DataLoader[Any]:
        options: dict[str, Any] = {"shuffle": True, "num_workers": _EVERYDAY_WORKERS, "persistent_workers": True}
        return DataLoader(dataset, _EVERYDAY_BATCH_SIZE, **options)

    epochs = max(round(seconds * _EVERYDAY_EPOCHS_A_SECOND), 2)
    print(f"Everyday training: {epochs} epochs of {_EVERYDAY_PICTURES} ImageNet-sized JPEGs, with random augmentation.")
    with tempfile.TemporaryDirectory(prefix="dataperf-") as folder, _empty_cache() as cache:
        dataset = AugmentedPictures(write_everyday_pictures(Path(folder), _EVERYDAY_PICTURES))
        print(f"\n1. Stock: a DataLoader with {_EVERYDAY_WORKERS} workers", flush=True)
        stock = _train(loader(), [], max_epochs=epochs)
        print("\n2. Fast: the same loader, with FastLoading() and an empty DecodeCache()", flush=True)
        with FastLoading() as loading:
            next(iter(loader()))  # The kernels are compiled once for a machine, which is left out of the time.
            fast = _train(loader(), [loading, cache], max_epochs=epochs)
    _print_table({"stock": stock, "--fast --cache": fast})
    print(f"Speed-up: {stock.total_s / fast.total_s:.1f}x, with filling the cache included.")
    code = _compare([stock, fast])
    print("\n")
    return code


def _photographs(paths: list[Path], seconds: float) -> int:
    def loader() -> DataLoader[Any]:
        keys: list[Any] = [(patch % len(paths), patch) for patch in range(_SAMPLES)]
        return DataLoader(PicturePatches(paths), batch_size=_BATCH_SIZE, sampler=SubsetRandomSampler(keys))

    print(f"Training a small network to tell {count(len(paths), 'picture')} apart from {_SIDE}-pixel patches.")
    print(f"\n1. Stock: a DataLoader with its default settings, for {seconds:g} s", flush=True)
    stock = _train(loader(), [], max_time=datetime.timedelta(seconds=seconds))
    print(f"\n2. Tuned: the same {count(stock.loop.steps, 'step')}, with WorkerTuner() and AutoPinMemory()", flush=True)
    tuned = _train(loader(), [WorkerTuner(), AutoPinMemory()], max_steps=stock.loop.steps)
    print("\n3. Cached: the same dataset again, with a DecodeCache() too, which starts empty", flush=True)
    with _empty_cache() as cache:
        cached = _train(loader(), [WorkerTuner(), AutoPinMemory(), cache], max_steps=stock.loop.steps)
    _print_table({"stock": stock, "tuned": tuned, "cached": cached})
    if (cause := stock.cause) is not None:
        call = f", in {cause.call}" if cause.call else ""
        print(f"Culprit: {cause.where}{call} ({cause.code}; {cause.share or 0:.0%} of the stock run's wait).")
    print(
        f"Speed-up: {stock.total_s / tuned.total_s:.1f}x tuned and {stock.total_s / cached.total_s:.1f}x cached, with "
        f"tuning and filling included. Each picture was read {stock.loop.samples / len(paths):.3g} times."
    )
    return _compare([stock, tuned, cached])


def _print_table(runs: dict[str, _DemoRun]) -> None:
    columns = list(map(_column, runs.values()))
    rows = [["", *runs], *([label, *(each[label] for each in columns)] for label in columns[0])]
    print("", *table(rows), "", sep="\n")


def _compare(runs: list[_DemoRun]) -> int:
    """Returns the exit code."""
    if len({each.samples for each in runs}) > 1:
        print("The runs saw DIFFERENT samples. Unless the pictures changed meanwhile, that is a bug.")
        return 1
    same_weights = len({each.weights for each in runs}) == 1
    ending = ", and ended with the same weights, bit for bit" if same_weights else ""
    print(f"The model saw the same samples in the same order{ending}.")
    return 0


@contextlib.contextmanager
def _empty_cache() -> Iterator[DecodeCache]:
    """On the disk that a real run would use, and deleted afterwards."""
    folders.create(root := folders.cache_root())
    with tempfile.TemporaryDirectory(prefix="demo-", dir=root) as folder:
        yield DecodeCache(folder)


def _train(loader: DataLoader[Any], callbacks: list[pl.Callback], max_epochs: int = 1, **limit: Any) -> _DemoRun:
    torch.manual_seed(0)
    model = Classifier()
    monitor = DataTimeMonitor(_REPORTS)
    trainer = pl.Trainer(
        devices=1,
        callbacks=[monitor, *callbacks],
        max_epochs=max_epochs,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **limit,
    )
    began = time.perf_counter()
    trainer.fit(model, loader)
    total_s = time.perf_counter() - began
    weights = hashlib.sha256(b"".join(value.cpu().numpy().tobytes() for value in model.state_dict().values()))
    report = monitor.report()
    cause = next((finding for finding in report.findings if finding.loop and finding.where), None)
    return _DemoRun(report.loops["train"], cause, total_s, model.losses, model.seen.hexdigest(), weights.hexdigest())


def _column(result: _DemoRun) -> dict[str, str]:
    return {
        "data time a step": duration(result.loop.data_time.mean_s),
        "step time": duration(result.loop.step_time.mean_s),
        "waiting for data": f"{result.loop.data_fraction:.0%}",
        "whole run": duration(result.total_s),
        "loss": f"{result.losses[0]:.2f} to {result.losses[-1]:.2f}",
        "hash of samples": result.samples[:12],
        "hash of weights": result.weights[:12],
    }
