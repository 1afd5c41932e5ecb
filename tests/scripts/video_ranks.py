"""Two ranks train on train.txt and write down what they saw."""

import json
import sys
from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint

from tests import support
from tests.video.support import Watcher, module


class Reporting(Watcher):
    def on_train_end(self):
        assert self.trainer.callback_metrics["score"] == 1
        seen = {"seen": self.seen, "evaluated": self.evaluated, "meta": self.trainer.datamodule.reader_meta("val")}
        Path(f"rank{self.global_rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    saving = ModelCheckpoint(".", "one", every_n_train_steps=5)
    options = {"max_epochs": 2, "num_sanity_val_steps": 0, "enable_checkpointing": True}
    data = module("train.txt", "val.txt", **json.loads(sys.argv[2]))
    support.trainer(saving, devices=2, strategy=sys.argv[1], **options).fit(Reporting(), data)
