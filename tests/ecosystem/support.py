"""One small job for each way of getting data, so that a test can hold a run against the plain one."""

import os

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import AutoPinMemory, CachedDataset, DataTimeMonitor, StageProfiler, WorkerTuner
from tests import support
from tests.speech import support as speech

needs_video = pytest.mark.skipif(not support.HAS_VIDEO, reason="needs Linux")
KINDS = ["loader", "speech", pytest.param("video", marks=needs_video)]
EVERY_KIND = ["loader", "speech", *["video"] * support.HAS_VIDEO]


def callbacks():
    return [DataTimeMonitor(), WorkerTuner(min_workers=1), AutoPinMemory(), StageProfiler(warmup=1, steps=1)]


def data(kind):
    """Arguments for `fit`. Files that are there already stay, so that several ranks can ask."""
    if kind == "loader":
        return {
            "train_dataloaders": DataLoader(CachedDataset(support.Features(48), key=1), 4, shuffle=True),
            "val_dataloaders": DataLoader(support.Features(8), 4),
        }
    if kind == "speech":
        if not os.path.exists("cuts.jsonl"):
            speech.saved(speech.corpus({"en": 60, "de": 12}))
        return {"datamodule": speech.module("cuts.jsonl", "cuts.jsonl", batches_per_epoch=6, dataset=None)}
    from tests.video import support as video

    if not os.path.exists("list.txt"):
        video.file_list((path, 0) for path in video.videos(60, 36))
    return {"datamodule": video.module("list.txt", "list.txt")}


def names(batch):
    if not isinstance(batch, dict):
        return batch[1].tolist()
    return batch.get("cut_ids") or [
        f"{path}:{first}" for path, first in zip(batch["path"], batch["frame_num"].tolist(), strict=True)
    ]


class Steps:
    """For a module of either namespace."""

    def __init__(self):
        super().__init__()
        self.layer, self.seen, self.evaluated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch, batch_index):
        self.seen.append(names(batch))
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch, batch_index):
        self.evaluated.append(names(batch))
        self.log("score", 1.0, batch_size=len(self.evaluated[-1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(kind, *given, namespace=pl, resume=None, **options):
    """The batches of training, and of validation."""
    arguments = data(kind)
    support.seed()
    model = type("Model", (Steps, namespace.LightningModule), {})()
    options = {"max_epochs": 2, "log_every_n_steps": 2, **options}
    support.trainer(*given, namespace=namespace, **options).fit(model, ckpt_path=resume, **arguments)
    return model.seen, model.evaluated
