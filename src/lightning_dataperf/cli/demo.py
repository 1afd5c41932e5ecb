"""`dataperf demo`: the same training run, stock, then tuned, then cached."""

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
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

from lightning_dataperf.callbacks.auto_pin_memory import AutoPinMemory
from lightning_dataperf.callbacks.data_time_monitor import DataTimeMonitor
from lightning_dataperf.callbacks.decode_cache import DecodeCache
from lightning_dataperf.callbacks.worker_tuner import WorkerTuner
from lightning_dataperf.cli.photographs import decode
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.records import LoopReport
from lightning_dataperf.report.schema import Finding
from lightning_dataperf.util import folders
from lightning_dataperf.util.log import count, duration, table

labels.user_modules.add(__name__)

_CLASSES, _BATCH_SIZE, _SIDE = 8, 8, 48
_SAMPLES = 50_000
_REPORTS = "lightning_logs/demo"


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


class Classifier(pl.LightningModule):
    """A small network that also hashes every batch that it sees."""

    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())
            for inputs, outputs in ((3, 16), (16, 32), (32, 64))
        ]
        self.net = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, _CLASSES))
        self.seen = hashlib.sha256()
        self.losses: list[float] = []

    def training_step(self, batch: list[torch.Tensor], batch_index: int) -> torch.Tensor:
        for part in batch:
            self.seen.update(part.cpu().numpy().tobytes())
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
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


def run(paths: list[Path], seconds: float) -> int:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    print(f"Training a small network to tell {count(len(paths), 'picture')} apart from {_SIDE}-pixel patches.")
    print(f"\n1. Stock: a DataLoader with its default settings, for {seconds:g} s", flush=True)
    stock = _train(paths, [], max_time=datetime.timedelta(seconds=seconds))
    print(f"\n2. Tuned: the same {count(stock.loop.steps, 'step')}, with WorkerTuner() and AutoPinMemory()", flush=True)
    tuned = _train(paths, [WorkerTuner(), AutoPinMemory()], max_steps=stock.loop.steps)
    print("\n3. Cached: the same dataset again, with a DecodeCache() too, which starts empty", flush=True)
    with _empty_cache() as cache:
        cached = _train(paths, [WorkerTuner(), AutoPinMemory(), cache], max_steps=stock.loop.steps)
    columns = list(map(_column, (stock, tuned, cached)))
    rows = [["", "stock", "tuned", "cached"], *([label, *(each[label] for each in columns)] for label in columns[0])]
    print("", *table(rows), "", sep="\n")
    if (cause := stock.cause) is not None:
        call = f", in {cause.call}" if cause.call else ""
        print(f"Culprit: {cause.where}{call} ({cause.code}; {cause.share or 0:.0%} of the stock run's wait).")
    print(
        f"Speed-up: {stock.total_s / tuned.total_s:.1f}x tuned and {stock.total_s / cached.total_s:.1f}x cached, with "
        f"tuning and filling included. Each picture was read {stock.loop.samples / len(paths):.3g} times."
    )
    if not stock.samples == tuned.samples == cached.samples:
        print("The runs saw DIFFERENT samples. Unless the pictures changed meanwhile, that is a bug.")
        return 1
    same_weights = stock.weights == tuned.weights == cached.weights
    ending = ", and ended with the same weights, bit for bit" if same_weights else ""
    print(f"The model saw the same samples in the same order{ending}.")
    return 0


@contextlib.contextmanager
def _empty_cache() -> Iterator[DecodeCache]:
    """On the disk that a real run would use, and deleted afterwards."""
    folders.create(root := folders.cache_root())
    with tempfile.TemporaryDirectory(prefix="demo-", dir=root) as folder:
        yield DecodeCache(folder)


def _train(paths: list[Path], callbacks: list[pl.Callback], **limit: Any) -> _DemoRun:
    torch.manual_seed(0)
    model = Classifier()
    monitor = DataTimeMonitor(_REPORTS)
    trainer = pl.Trainer(
        devices=1,
        callbacks=[monitor, *callbacks],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **limit,
    )
    keys: list[Any] = [(patch % len(paths), patch) for patch in range(_SAMPLES)]
    began = time.perf_counter()
    trainer.fit(model, DataLoader(PicturePatches(paths), batch_size=_BATCH_SIZE, sampler=SubsetRandomSampler(keys)))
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
