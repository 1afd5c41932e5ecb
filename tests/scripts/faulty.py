"""Runs for tests/test_faults.py that need a process of their own. Each writes down what it saw."""

import json
import os
import resource
import signal
import sys
from pathlib import Path

import lightning.pytorch as pl
import psutil
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_dataperf import WorkerTuner
from tests import support
from tests.ecosystem.support import EVERY_KIND, callbacks, fit


class Ending(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_before_backward(self, trainer, module, loss):
        family = [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]
        Path(f"rank{trainer.global_rank}.json").write_text(json.dumps({"seen": module.seen, "family": family}))
        if trainer.global_step == self.step and trainer.global_rank == trainer.world_size - 1:
            if trainer.world_size > 1:
                sys.exit(3)
            os.kill(os.getpid(), signal.SIGKILL)


def ends(kind, step, devices):
    saving = ModelCheckpoint(".", "last", every_n_train_steps=1, enable_version_counter=False)
    fit(kind, *callbacks(), saving, Ending(int(step)), enable_checkpointing=True, devices=int(devices))


class Large(support.Features):
    def sample(self, index):
        return super().sample(index)[0].repeat(100_000), index


def starved(logs):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    seen = {kind: fit(kind, *callbacks(), default_root_dir=logs) for kind in EVERY_KIND}
    model, tuner = support.Recorder(), WorkerTuner(min_workers=8)
    support.trainer(tuner).fit(model, DataLoader(Large(), 4))
    assert all(
        row.equal(Large()[index][0])
        for rows, indices in model.batches
        for row, index in zip(rows, indices, strict=True)
    )
    seen["large"] = [support.column(model.batches, 1), tuner.decisions[-1].workers]
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    {"ends": ends, "starved": starved}[sys.argv[1]](*sys.argv[2:])
