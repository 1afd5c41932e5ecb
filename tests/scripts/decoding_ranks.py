"""Two ranks that decode one folder for three epochs. The argument is the strategy."""

import json
import sys
from pathlib import Path

from torch.utils.data import DataLoader

from lightning_dataperf import DecodeCache
from tests import support
from tests.decoding.support import Crops, counts, everything_pays

everything_pays()

if __name__ == "__main__":
    trainer = support.trainer(cache := DecodeCache("cache"), devices=2, strategy=sys.argv[1], max_epochs=3)
    dataset = Crops([f"{number}.jpg" for number in range(8)])
    trainer.fit(support.Recorder(), DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork"))
    if trainer.is_global_zero:
        Path("stats.json").write_text(json.dumps(counts(cache.stats())))
