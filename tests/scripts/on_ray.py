"""An unedited script with modules of its own, for `dataperf run --tune --ray`. It trains until every rank has had
batches from another node, and writes what it saw."""

import functools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from on_ray_types import Sample
from torch.utils.data import DataLoader, Dataset


@functools.cache
def scale():
    return SCALE


class Slow(Dataset):
    def __init__(self):
        self.bytes = np.memmap("large.bin", np.uint8, "r")  # More than could be sent.

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        import on_ray_helper  # Nothing else imports it.

        time.sleep(0.25)
        value = on_ray_helper.value(index) * scale() + int(self.bytes[index])
        return Sample(value, index, os.getpid() * 2 + (b"NODE" in os.environb))


def note(batch, seen):
    assert batch.value.tolist() == [[index * 3.0] for index in batch.index.tolist()]
    seen["indices"] += batch.index.tolist()
    seen["remote"] += int(batch.origin[0] % 2)
    return seen["remote"] >= 3


def plain_loop(seen):
    next(batch for batch in DataLoader(Slow(), batch_size=2) if note(batch, seen))
    return 0


def two_ranks(seen):
    import lightning.pytorch as pl

    from lightning_dataperf import WorkerTuner

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            self.trainer.should_stop = self.trainer.strategy.reduce_boolean_decision(note(batch, seen), all=True)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", callbacks=[WorkerTuner(max_workers=1)], **quiet)
    trainer.fit(Model(), DataLoader(Slow(), batch_size=2, num_workers=1))
    return trainer.global_rank


SCALE = int(sys.argv[2])
scale()
result = {"indices": [], "remote": 0}
rank = {"plain": plain_loop, "ddp": two_ranks}[sys.argv[1]](result)
assert "ray" not in sys.modules
Path(f"seen-{rank}.json").write_text(json.dumps(result))
