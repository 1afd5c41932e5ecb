"""Two ranks, seeded apart, train and write down what they saw. The arguments are the strategy and the data."""

import json
import os
import sys
from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_dataperf import WeightedLangDataModule, WorkerTuner
from tests import support
from tests.speech.support import Listener


class Data(WeightedLangDataModule):
    def setup(self, stage):
        os.environ["PL_GLOBAL_SEED"] = str(100 + self.trainer.global_rank)
        super().setup(stage)


class Reporting(Listener):
    def on_train_end(self):
        assert self.trainer.callback_metrics["score"] == 1  # Of 21 cuts, which two ranks cannot halve.
        Path(f"rank{self.global_rank}.json").write_text(json.dumps({"seen": self.seen, "evaluated": self.evaluated}))


if __name__ == "__main__":
    saving = ModelCheckpoint(".", "one", every_n_train_steps=11)
    options = {"max_epochs": 2, "num_sanity_val_steps": 0, "enable_checkpointing": True}
    workers = int(sys.argv[1] == "ddp")
    trainer = support.trainer(saving, *[WorkerTuner()] * workers, devices=2, strategy=sys.argv[1], **options)
    trainer.fit(Reporting(), Data(sys.argv[2], "val.jsonl", max_duration=40, batches_per_epoch=8, num_workers=workers))
